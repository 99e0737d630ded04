"""Patches of the safetensors functions. A plain file goes to the original, at almost no cost.

Nothing here imports torch before a compressed file is met.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.container import marks
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD, READING, SAVING_KEPT, SHARD_WRITER, WRITING

if TYPE_CHECKING:
    import torch

    Tensors = dict[str, torch.Tensor]
    Views = list[tuple[str, dict[str, object]]]


@patch("safetensors", "safe_open", READING, everywhere=True)
def safe_open(original: Callable[..., object], filename: str | os.PathLike[str], *args: Any, **kwargs: Any) -> object:
    if check := getattr(filename, "refuse_if_replaced", None):  # an offloaded model's BoundPath
        check()
    load = LOAD.get()
    if (load and load.shard_at(filename)) or marks.is_marked(filename):
        from ptwm_hf.integrations import reading

        if file := reading.open_file(filename, *args, **kwargs):
            return file
    return original(filename, *args, **kwargs)


@patch("safetensors", "deserialize", READING, everywhere=True)
def deserialize(original: Callable[..., Views], bytes: bytes, *args: Any, **kwargs: Any) -> Views:
    """The `load` of NumPy and of every other framework reads through this."""
    if isinstance(bytes, builtins.bytes) and marks.has_mark(bytes):
        from ptwm_hf.integrations import reading

        if file := reading.open_bytes(bytes):
            return reading.views_of(file)
    return original(bytes, *args, **kwargs)


@patch("safetensors.torch", "load", READING, everywhere=True)
def load(original: Callable[..., Tensors], data: bytes, *args: Any, **kwargs: Any) -> object:
    if (running := LOAD.get()) and running.keeps_compressed and isinstance(data, bytes):
        from ptwm_hf.integrations import reading

        if slices := reading.slices_of(running, data):
            return slices
    if isinstance(data, bytes) and marks.has_mark(data):
        from ptwm_hf.integrations import reading

        if file := reading.open_bytes(data):
            return file.get_tensors()
    return original(data, *args, **kwargs)


@patch("safetensors.torch", "save", SAVING_KEPT, everywhere=True)
def save(original: Callable[..., bytes], tensors: Tensors, *args: Any, **kwargs: Any) -> bytes:
    return original(_decoded(tensors), *args, **kwargs)


@patch("safetensors.torch", "save_file", WRITING, SAVING_KEPT, everywhere=True)
def save_file(
    original: Callable[..., None],
    tensors: Tensors,
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    write = SHARD_WRITER.get()
    if not (write and write(tensors, filename, metadata)):
        original(_decoded(tensors), filename, metadata, *args, **kwargs)


def _decoded(tensors: Tensors) -> Tensors:
    if not isinstance(tensors, dict) or not any(map(is_compressed, tensors.values())):
        return tensors
    return {name: tensor.decoded() if is_compressed(tensor) else tensor for name, tensor in tensors.items()}
