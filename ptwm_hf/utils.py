"""Small helpers, with the names, signatures and dtype codes of the ptwm package's `ptwm.utils`."""

import math
import operator
from enum import Enum
from typing import Any, TypedDict

import numpy as np
import torch

from ptwm_hf.api import files
from ptwm_hf.api.tensors import decode
from ptwm_hf.codec.blob import MAGIC
from ptwm_hf.codec.nodes.lossy import divide_int, multiply_if_max_below
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.container import bounded_json, manifest
from ptwm_hf.integrations.patches import multi_process_patcher

__all__ = [
    "COMPRESSED_DTYPE",
    "COMPRESSION_METHOD",
    "DType",
    "decode_ptwm_tensor",
    "divide_int",
    "get_compressed_tensors_metadata",
    "get_dtype_bits",
    "is_floating_point",
    "multi_process_patcher",
    "multiply_if_max_below",
    "pack_features",
    "pack_shape",
    "raw_to_tensor",
    "unpack_features",
    "unpack_shape",
]


COMPRESSED_DTYPE = torch.uint8
COMPRESSION_METHOD = "HUFFMAN"
_BYTES, _TORCH, _NUMPY = 1, 2, 3  # the ptwm package's formats of data
_WIDTHS = (1, 2, 4, 8)  # in bytes, that a packed dimension may have


class DType(Enum):
    """A dtype in torch, in NumPy and in Python, with its name and the ptwm package's code. Our blobs have others."""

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
        """Return the match with the lowest code for a torch, NumPy or Python type or a name; else NONE."""
        if isinstance(dtype, str):
            name = dtype.lower().removeprefix("torch.")
            return next((member for member in cls if member.dtype_str == name), cls.NONE)
        wanted = dtype.type if isinstance(dtype, np.dtype) else dtype
        return next((member for member in cls if any(wanted is kind for kind in member.value[:3])), cls.NONE)

    @classmethod
    def from_code(cls, code: int) -> str:
        """Return the name of the member with this code, or "NONE"."""
        return next((member for member in cls if member.code == code), cls.NONE).name


def get_dtype_bits(dtype: torch.dtype) -> tuple[int, torch.dtype]:
    """Return a float dtype's width in bits, and the signed integer dtype of that width."""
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


class CompressedTensorInfo(TypedDict):
    dtype: str
    shape: str  # as JSON, such as "[576, 1536]"


def get_compressed_tensors_metadata(metadata: dict[str, str]) -> dict[str, CompressedTensorInfo]:
    """Return the compressed tensors that a file's raw `__metadata__` lists; `{}` for a plain file."""
    if not metadata or manifest.VECTORS not in metadata:
        return {}
    manifest.parse_vectors(metadata[manifest.VECTORS])
    return bounded_json.parse_object(metadata[manifest.VECTORS].encode(), "the list of compressed tensors")


def decode_ptwm_tensor(blob: bytes, name: str) -> torch.Tensor:
    """Decode the tensor `name` from the bytes of a compressed file. A lone blob holds one tensor, of any name."""
    data = bytes(memoryview(blob))
    if data.startswith(MAGIC):
        return decode(raw_to_tensor(data, None, "uint8"))
    return files.SafeFile(files.shard_of_bytes(data)).get_tensor(name)


def raw_to_tensor(raw: bytes, shape: list[int] | tuple[int, ...] | None, dtype_name: str) -> torch.Tensor:
    """Make a tensor with a copy of the bytes `raw`. With no shape it is flat."""
    dtype = getattr(torch, dtype_name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{dtype_name!r} is not the name of a torch dtype")
    data = np.frombuffer(raw, np.uint8)
    shape = (len(data) // dtype.itemsize,) if shape is None else tuple(shape)
    if any(size < 0 for size in shape) or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are not a {dtype} tensor of shape {list(shape)}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if len(data):
        tensor.view(-1).view(torch.uint8).copy_(torch.tensor(data, device="cpu"))
    return tensor


def pack_shape(shape: torch.Size | list[int] | tuple[int, ...]) -> bytes:
    """Pack a shape as its rank, and then for each dimension its width in bytes and its little-endian value.

    (3, 300, 70000) becomes 03 | 01 03 | 02 2c01 | 04 70110100.
    """
    sizes = [operator.index(size) for size in shape]
    if len(sizes) > 255 or not all(0 <= size < 1 << 64 for size in sizes):
        raise ValueError("a shape has at most 255 dimensions, each from 0 to 2**64 - 1")
    packed = bytearray([len(sizes)])
    for size in sizes:
        width = next(width for width in _WIDTHS if size < 256**width)
        packed += bytes([width]) + size.to_bytes(width, "little")
    return bytes(packed)


def unpack_shape(packed_data: bytes) -> tuple[tuple[int, ...], int]:
    """Return the shape at the start of `packed_data`, and the number of bytes that it takes."""
    if not len(packed_data):
        raise ValueError("a packed shape cannot be empty")
    sizes, at = [], 1
    for axis in range(packed_data[0]):
        width = packed_data[at] if at < len(packed_data) else 0
        if width not in _WIDTHS or at + width >= len(packed_data):
            raise ValueError(f"the packed shape is truncated or invalid at dimension {axis}")
        sizes.append(int.from_bytes(packed_data[at + 1 : at + 1 + width], "little"))
        at += 1 + width
    return tuple(sizes), at


def pack_features(features: Any, quantize_bits: int = 4, save_bits: int = 8) -> Any:
    """Round features in [-(N-1)/(2N), 1/2] to N = 2**quantize_bits levels, and pack the last axis into words.

    It takes a tensor or an array, and returns the same kind. With 4 bits in words of 8, the levels 1, 2, 3 become the
    bytes 0x12, 0x30: first in the highest bits, and padded with zeros. A level never spans two words, so 3 bits leave
    the lowest 2 of each byte zero.
    """
    shifts, count = _shifts(quantize_bits, save_bits), 2.0**quantize_bits
    values = (
        features.detach().cpu().double().numpy() if isinstance(features, torch.Tensor) else np.asarray(features, float)
    )
    if not values.ndim or not ((values >= -(count - 1) / (2 * count)) & (values <= 0.5)).all():
        raise ValueError(f"features must have an axis, and lie from {-(count - 1) / (2 * count)} to 0.5")
    # floor(x N + (N - 1) / 2), arranged so that no step rounds at any width.
    is_top = values == 0.5  # set apart, as it would overflow 64 bits
    scaled = np.where(is_top, 0, values) * count
    offsets = np.floor(scaled).astype(np.int64) - (scaled - np.floor(scaled) < 0.5)
    levels = offsets.astype(np.uint64) + (1 << (quantize_bits - 1))
    levels[is_top] = (1 << quantize_bits) - 1
    padded = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % len(shifts))])
    grouped = padded.reshape(*padded.shape[:-1], padded.shape[-1] // len(shifts), len(shifts))
    return _like(np.bitwise_or.reduce(grouped << shifts, -1).astype(f"u{save_bits // 8}"), features)


def unpack_features(features: Any, quantize_bits: int = 4, save_bits: int = 8) -> Any:
    """Return the lowest value of each packed level, padding included: in float32, or float64 above 23 bits."""
    shifts = _shifts(quantize_bits, save_bits)
    words = features.cpu().numpy() if isinstance(features, torch.Tensor) else np.asarray(features)
    if (
        not words.ndim
        or words.dtype.kind not in "iu"
        or (words.size and not 0 <= int(words.min()) <= int(words.max()) < (1 << save_bits))
    ):
        raise ValueError(f"packed features must have an axis, and be unsigned words of {save_bits} bits")
    levels = (words.astype(np.uint64)[..., None] >> shifts) & ((1 << quantize_bits) - 1)
    centred = (
        (levels - (1 << (quantize_bits - 1))).view(np.int64).reshape(*words.shape[:-1], words.shape[-1] * len(shifts))
    )
    values = (centred + 0.5) / 2.0**quantize_bits
    return _like(values.astype(np.float32 if quantize_bits <= 23 else np.float64), features)


def _shifts(quantize_bits: int, save_bits: int) -> np.ndarray:
    if save_bits not in (8, 16, 32, 64) or type(quantize_bits) is not int or not 1 <= quantize_bits <= save_bits:
        raise ValueError("save_bits must be 8, 16, 32 or 64, and quantize_bits from 1 to save_bits")
    return np.arange(save_bits - quantize_bits, -1, -quantize_bits).astype(np.uint64)


def _like(array: np.ndarray, original: Any) -> Any:
    return torch.from_numpy(array).to(original.device) if isinstance(original, torch.Tensor) else array
