"""Decodes part of a tensor, touching only the blocks that the part lies in."""

from collections.abc import Callable, Sequence

import torch

from ptwm_hf.codec.jobs import TIER_BLOCK
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER, allocate

# read(start, stop, out): bytes `start` to `stop` of the whole tensor, to the address `out`.
Read = Callable[[int, int, int], None]

_CHUNK = 1 << 21  # elements decoded at a time when only some of them are wanted


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))


def read_view(read: Read, geometry: torch.Tensor) -> torch.Tensor:
    """The contiguous values of a view. `geometry` gives its dtype, shape, strides and offset."""
    out = allocate(geometry.shape, geometry.dtype)
    if out.numel():
        bits = out.view(SAME_SIZE_INTEGER.get(out.element_size(), out.dtype))
        _fill(read, bits, geometry.stride(), int(geometry.storage_offset()))
    return out


def _fill(read: Read, out: torch.Tensor, stride: tuple[int, ...], offset: int) -> None:
    span, unit = extent(out.shape, stride), out.element_size()
    axes = [axis for axis, size in enumerate(out.shape) if size > 1]
    if out.is_contiguous() and all(out.stride(axis) == stride[axis] for axis in axes):
        read(offset * unit, (offset + span) * unit, out.data_ptr())
        return
    axis = max(axes, key=stride.__getitem__)
    size, step = out.shape[axis], max(stride[axis], 1)
    gap = step * size - span
    piece = 1 if gap >= TIER_BLOCK else max(_CHUNK // step, 1)
    if piece < size:
        for first in range(0, size, piece):
            _fill(read, out.narrow(axis, first, min(piece, size - first)), stride, offset + first * stride[axis])
    else:
        whole = allocate((span,), out.dtype)
        read(offset * unit, (offset + span) * unit, whole.data_ptr())
        out.copy_(whole.as_strided(out.shape, stride))
