"""Tensors and their descriptions, from bytes."""

import math
from typing import TypedDict

import numpy as np
import torch

from ptwm_hf.api import files
from ptwm_hf.api.tensors import decode
from ptwm_hf.codec.blob import MAGIC
from ptwm_hf.container import bounded_json, manifest

COMPRESSED_DTYPE = torch.uint8
COMPRESSION_METHOD = "HUFFMAN"


class CompressedTensorInfo(TypedDict):
    dtype: str
    shape: str  # as JSON, such as "[576, 1536]"


def get_compressed_tensors_metadata(metadata: dict[str, str]) -> dict[str, CompressedTensorInfo]:
    """The compressed tensors that a file's raw `__metadata__` lists; `{}` for a plain file."""
    if not metadata or manifest.VECTORS not in metadata:
        return {}
    manifest.parse_vectors(metadata[manifest.VECTORS])
    return bounded_json.parse_object(metadata[manifest.VECTORS].encode(), "the list of compressed tensors")


def decode_ptwm_tensor(blob: bytes, name: str) -> torch.Tensor:
    """The tensor `name`, from the bytes of a compressed file. A lone blob holds one tensor, of any name."""
    data = bytes(memoryview(blob))
    if data.startswith(MAGIC):
        return decode(raw_to_tensor(data, None, "uint8"))
    return files.SafeFile(files.shard_of_bytes(data)).get_tensor(name)


def raw_to_tensor(raw: bytes, shape: list[int] | tuple[int, ...] | None, dtype_name: str) -> torch.Tensor:
    """A new tensor with a copy of the bytes `raw`. With no shape it is flat."""
    dtype = getattr(torch, dtype_name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{dtype_name!r} is not the name of a torch dtype")
    data = np.frombuffer(raw, np.uint8)
    shape = (len(data) // dtype.itemsize,) if shape is None else tuple(shape)
    if any(size < 0 for size in shape) or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are not a {dtype} tensor of shape {list(shape)}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if len(data):
        np.from_dlpack(tensor.view(-1).view(torch.uint8))[:] = data
    return tensor
