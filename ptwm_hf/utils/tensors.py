"""The ptwm package's table of dtypes. Its codes are not those of our blobs, which need more types.

Tensors and their descriptions, from bytes.
"""

import math
from enum import Enum
from typing import Any, TypedDict

import numpy as np
import torch

from ptwm_hf.api import files
from ptwm_hf.api.tensors import decode
from ptwm_hf.codec.blob import MAGIC
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.container import bounded_json, manifest

_BYTES, _TORCH, _NUMPY = 1, 2, 3


class DType(Enum):
    """A dtype in torch, in NumPy and in Python, with its name and its code."""

    NONE = (None, None, None, "none", 0)
    FLOAT32 = (torch.float32, np.float32, float, "float32", 1)
    FLOAT = (torch.float, np.float32, float, "float", 2)
    FLOAT64 = (torch.float64, np.float64, float, "float64", 3)
    FLOAT16 = (torch.float16, np.float16, None, "float16", 4)
    HALF = (torch.half, np.float16, None, "half", 5)
    BFLOAT16 = (torch.bfloat16, None, None, "bfloat16", 6)
    COMPLEX32 = (torch.complex32, None, None, "complex32", 7)
    CHALF = (torch.complex32, None, None, "chalf", 8)
    COMPLEX64 = (torch.complex64, np.complex64, complex, "complex64", 9)
    CFLOAT = (torch.cfloat, np.complex64, complex, "cfloat", 10)
    COMPLEX128 = (torch.complex128, np.complex128, complex, "complex128", 11)
    CDOUBLE = (torch.cdouble, np.complex128, complex, "cdouble", 12)
    UINT8 = (torch.uint8, np.uint8, None, "uint8", 13)
    UINT16 = (None, np.uint16, None, "uint16", 14)
    UINT32 = (None, np.uint32, None, "uint32", 15)
    UINT64 = (None, np.uint64, None, "uint64", 16)
    INT8 = (torch.int8, np.int8, None, "int8", 17)
    INT16 = (torch.int16, np.int16, None, "int16", 18)
    SHORT = (torch.int16, np.int16, None, "short", 19)
    INT32 = (torch.int32, np.int32, int, "int32", 20)
    INT = (torch.int32, np.int32, int, "int", 21)
    INT64 = (torch.int64, np.int64, int, "int64", 22)
    LONG = (torch.int64, np.int64, int, "long", 23)
    BOOL = (torch.bool, np.bool_, bool, "bool", 24)
    QUINT8 = (torch.quint8, None, None, "quint8", 25)
    QINT8 = (torch.qint8, None, None, "qint8", 26)
    QINT32 = (torch.qint32, None, None, "qint32", 27)
    QUINT4X2 = (torch.quint4x2, None, None, "quint4x2", 28)
    FLOAT8_E4M3FN = (torch.float8_e4m3fn, None, None, "float8_e4m3fn", 29)
    FLOAT8_E5M2 = (torch.float8_e5m2, None, None, "float8_e5m2", 30)
    FLOAT4_E2M1FN_X2 = (getattr(torch, "float4_e2m1fn_x2", None), None, None, "float4_e2m1fn_x2", 31)

    def __init__(
        self,
        torch_dtype: torch.dtype | None,
        numpy_dtype: type | None,
        python_dtype: type | None,
        dtype_str: str,
        code: int,
    ) -> None:
        self.torch_dtype, self.numpy_dtype, self.python_dtype = torch_dtype, numpy_dtype, python_dtype
        self.dtype_str, self.code = dtype_str, code

    @classmethod
    def from_dtype(cls, dtype: Any) -> "DType":
        """The match with the lowest code for a torch, NumPy or Python type or a name; else NONE."""
        if isinstance(dtype, str):
            name = dtype.lower().removeprefix("torch.")
            return next((member for member in cls if member.dtype_str == name), cls.NONE)
        wanted = dtype.type if isinstance(dtype, np.dtype) else dtype
        return next((member for member in cls if any(wanted is kind for kind in member.value[:3])), cls.NONE)

    @classmethod
    def from_code(cls, code: int) -> str:
        """The name of the member with this code, or "NONE"."""
        return next((member for member in cls if member.code == code), cls.NONE).name


def get_dtype_bits(dtype: torch.dtype) -> tuple[int, torch.dtype]:
    """A float dtype's width in bits, and the signed integer dtype of that width."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"{dtype!r} is not a floating-point torch dtype")
    return 8 * dtype.itemsize, SAME_SIZE_INTEGER[dtype.itemsize] if dtype.itemsize > 1 else torch.int8


def is_floating_point(data_format_value: int, data: Any, bytearray_dtype: str | None) -> bool | None:
    """Whether `data` holds floats. Formats: 1 bytes of dtype `bytearray_dtype`, 2 torch, 3 NumPy; else None."""
    if data_format_value == _BYTES:
        dtype = getattr(torch, bytearray_dtype, None) if isinstance(bytearray_dtype, str) else bytearray_dtype
        return isinstance(dtype, torch.dtype) and dtype.is_floating_point
    if data_format_value == _TORCH:
        return torch.is_floating_point(data)
    if data_format_value == _NUMPY:
        return bool(np.issubdtype(np.asarray(data).dtype, np.floating))
    return None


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
