"""Shapes as bytes: the rank, then for each dimension its width in bytes and its little-endian value.

Features in [-(N-1)/(2N), 1/2] as N = 2**quantize_bits levels, packed into unsigned words.

With 4 bits in words of 8, the levels 1, 2, 3 become the bytes 0x12, 0x30: first in the highest bits,
and padded with zeros. A level never spans two words, so 3 bits leave the lowest 2 of each byte zero.
"""

import operator
from typing import Any

import numpy as np
import torch

_WIDTHS = (1, 2, 4, 8)


def pack_shape(shape: torch.Size | list[int] | tuple[int, ...]) -> bytes:
    """(3, 300, 70000) becomes 03 | 01 03 | 02 2c01 | 04 70110100."""
    sizes = [operator.index(size) for size in shape]
    if len(sizes) > 255 or not all(0 <= size < 1 << 64 for size in sizes):
        raise ValueError("a shape has at most 255 dimensions, each from 0 to 2**64 - 1")
    packed = bytearray([len(sizes)])
    for size in sizes:
        width = next(width for width in _WIDTHS if size < 1 << 8 * width)
        packed += bytes([width]) + size.to_bytes(width, "little")
    return bytes(packed)


def unpack_shape(packed_data: bytes) -> tuple[tuple[int, ...], int]:
    """The shape at the start of `packed_data`, and the number of bytes that it takes."""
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
    """Quantise and pack the last axis of a tensor or array. The result is of the same kind."""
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
    levels = offsets.astype(np.uint64) + (1 << quantize_bits - 1)
    levels[is_top] = (1 << quantize_bits) - 1
    padded = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % len(shifts))])
    grouped = padded.reshape(*padded.shape[:-1], padded.shape[-1] // len(shifts), len(shifts))
    return _like(np.bitwise_or.reduce(grouped << shifts, -1).astype(f"u{save_bits // 8}"), features)


def unpack_features(features: Any, quantize_bits: int = 4, save_bits: int = 8) -> Any:
    """The lowest value of each packed level, padding included: in float32, or float64 above 23 bits."""
    shifts = _shifts(quantize_bits, save_bits)
    words = features.cpu().numpy() if isinstance(features, torch.Tensor) else np.asarray(features)
    if (
        not words.ndim
        or words.dtype.kind not in "iu"
        or (words.size and not 0 <= int(words.min()) <= int(words.max()) < 1 << save_bits)
    ):
        raise ValueError(f"packed features must have an axis, and be unsigned words of {save_bits} bits")
    levels = words.astype(np.uint64)[..., None] >> shifts & (1 << quantize_bits) - 1
    centred = (
        (levels - (1 << quantize_bits - 1)).view(np.int64).reshape(*words.shape[:-1], words.shape[-1] * len(shifts))
    )
    values = (centred + 0.5) / 2.0**quantize_bits
    return _like(values.astype(np.float32 if quantize_bits <= 23 else np.float64), features)


def _shifts(quantize_bits: int, save_bits: int) -> np.ndarray:
    if save_bits not in (8, 16, 32, 64) or type(quantize_bits) is not int or not 1 <= quantize_bits <= save_bits:
        raise ValueError("save_bits must be 8, 16, 32 or 64, and quantize_bits from 1 to save_bits")
    return np.arange(save_bits - quantize_bits, -1, -quantize_bits).astype(np.uint64)


def _like(array: np.ndarray, original: Any) -> Any:
    return torch.from_numpy(array).to(original.device) if isinstance(original, torch.Tensor) else array
