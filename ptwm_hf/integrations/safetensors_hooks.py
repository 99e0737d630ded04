"""Handlers for the patched safetensors functions. A plain file goes to the original, at almost no cost."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from ptwm_hf import limits
from ptwm_hf.integrations.state import LOAD, SHARD_WRITER

# Our format's three keys, and the marks of the ptwm and ZipNN packages.
_MARK = re.compile(rb'"(ptwm_hf_|ptwm_compressed_vectors"|znn_compressed_vectors"|__ptwm_payload__"|ptwm-shell")')
_PEEK = 512  # our keys come first, so they are found even if the header's length is damaged


def is_marked(path: Any) -> bool:
    try:
        with open(os.fspath(path), "rb") as file:
            head = file.read(_PEEK)
            return _has_mark(head + file.read(min(_header_end(head), os.fstat(file.fileno()).st_size) - len(head)))
    except (OSError, TypeError, ValueError):
        return False  # safetensors reports these in its own way


def safe_open(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    load = LOAD.get()
    shard = load.shards.get(os.path.abspath(filename)) if load else None
    if shard or is_marked(filename):
        from ptwm_hf.api import files

        shard = shard or files.open_shard(filename)
        if shard.format != "safetensors" or (load and load.keeps_compressed):
            return files.SafeFile(shard, *args, **kwargs)
    return original(filename, *args, **kwargs)


def load(original: Any, data: bytes) -> Any:
    if isinstance(data, bytes) and _has_mark(data[: _header_end(data)]):
        from ptwm_hf.api import files

        shard = files.shard_of_bytes(data)
        if shard.format != "safetensors":
            return files.SafeFile(shard).get_tensors()
    return original(data)


def save(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_decoded(tensors), *args, **kwargs)


def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None, **kwargs: Any) -> Any:
    write = SHARD_WRITER.get()
    if write and write(tensors, filename, metadata):
        return None
    return original(_decoded(tensors), filename, metadata, **kwargs)


def storage_ptr(original: Callable[[Any], int], tensor: Any) -> int:
    return tensor.store.token if is_compressed(tensor) else original(tensor)


def storage_id(original: Callable[[Any], Any], tensor: Any) -> Any:
    return (
        (tensor.device, tensor.store.token, tensor.store.payload.numel) if is_compressed(tensor) else original(tensor)
    )


def is_compressed(tensor: Any) -> bool:
    # There can be no such tensor until its module is imported, so this never has to import it.
    module = sys.modules.get("ptwm_hf.tensor.subclass")
    return isinstance(tensor, getattr(module, "CompressedTensor", ()))


def _decoded(tensors: Any) -> Any:
    if not isinstance(tensors, dict) or not any(map(is_compressed, tensors.values())):
        return tensors
    return {name: tensor.decoded() if is_compressed(tensor) else tensor for name, tensor in tensors.items()}


def _header_end(head: bytes) -> int:
    end = 8 + int.from_bytes(head[:8], "little")
    return max(end, _PEEK) if end <= 8 + limits.HEADER_BYTES else _PEEK


def _has_mark(head: bytes) -> bool:
    return head.startswith(b"\x89PTWM") or ((b"ptwm" in head or b"znn_" in head) and bool(_MARK.search(head)))
