"""Shapes as bytes: the rank, then for each dimension its width in bytes and its little-endian value."""

import operator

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
