"""Handlers for the functions of safetensors, through which every library reads and writes weights.

A plain file goes to the original, at almost no cost. Nothing here imports torch before a compressed file is met.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ptwm_hf.api import is_kept
from ptwm_hf.container import marks
from ptwm_hf.integrations.state import LOAD, SHARD_WRITER

if TYPE_CHECKING:
    import torch

    from ptwm_hf.api.files import SafeFile

    Tensors = dict[str, torch.Tensor]
    RawTensors = list[tuple[str, dict[str, object]]]


def safe_open(original: Callable[..., object], filename: str | os.PathLike[str], *args: Any, **kwargs: Any) -> object:
    """Open a compressed file, or a file of the running load, with our reader."""
    if hasattr(filename, "refuse_if_replaced"):  # an `offload.BoundPath`
        filename.refuse_if_replaced()
    running = LOAD.get()
    if (running and running.shard_at(filename)) or marks.is_marked(filename):
        from ptwm_hf.integrations import loading

        if file := loading.open_file(filename, *args, **kwargs):
            return file
    return original(filename, *args, **kwargs)


def deserialize(original: Callable[..., RawTensors], bytes: bytes, *args: Any, **kwargs: Any) -> RawTensors:
    """Decode a compressed file's bytes. The `load` of NumPy and of every other framework reads through this."""
    if file := _open_if_compressed(bytes):
        return _raw_tensors(file)
    return original(bytes, *args, **kwargs)


def load(original: Callable[..., Tensors], data: bytes, *args: Any, **kwargs: Any) -> object:
    """Decode a compressed file's bytes to torch tensors. A `keep_compressed` load gets them unread."""
    running = LOAD.get()
    if running and running.keeps_compressed and isinstance(data, bytes):
        from ptwm_hf.integrations import loading

        if slices := loading.slices_for_bytes(running, data):
            return slices
    if file := _open_if_compressed(data):
        return file.get_tensors()
    return original(data, *args, **kwargs)


def save(original: Callable[..., bytes], tensors: Tensors, *args: Any, **kwargs: Any) -> bytes:
    """Serialise tensors, after decoding the kept ones, whose memory safetensors cannot read."""
    return original(_decoded(tensors), *args, **kwargs)


def save_file(
    original: Callable[..., None],
    tensors: Tensors,
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Offer the file to the running save's writer. If none takes it, write it plain."""
    write = SHARD_WRITER.get()
    if not (write and write(tensors, filename, metadata)):
        original(_decoded(tensors), filename, metadata, *args, **kwargs)


def _open_if_compressed(data: object) -> SafeFile | None:
    """Open the bytes of a compressed file. For anything else, return None."""
    if not isinstance(data, bytes) or not marks.has_mark(data):
        return None
    from ptwm_hf.integrations import loading

    return loading.open_bytes(data)


def _raw_tensors(file: SafeFile) -> RawTensors:
    """Return what `safetensors.deserialize` returns for the plain file."""
    file.check_memory()
    tensors: RawTensors = []
    for name in file.offset_keys():
        part = file.get_slice(name)
        data = bytearray(part.stored.read_bytes(0, part.stored.size).data)
        tensors.append((name, {"shape": part.get_shape(), "dtype": part.get_dtype(), "data": data}))
    return tensors


def _decoded(tensors: Tensors) -> Tensors:
    """Return `tensors` with each kept one decoded."""
    if not isinstance(tensors, dict) or not any(map(is_kept, tensors.values())):
        return tensors
    return {name: tensor.decoded() if is_kept(tensor) else tensor for name, tensor in tensors.items()}
