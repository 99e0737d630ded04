"""`stack` and `cat` of a checkpoint's kept tensors, and taking the result apart again. No blob is decoded or copied.

This is how transformers turns a checkpoint's experts into one weight, and back when it saves.
"""

import itertools
import math

import torch
from torch._ops import OpOverload

from ptwm_hf.layouts.joined import JoinedLayout, Segment, join, segments_of
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.view import KeptView, is_kept


def _is_joinable(x: torch.Tensor, first: KeptView) -> bool:
    """Say whether `x` can be joined to `first` as it is. On a device it cannot: kernels need a weight in one piece."""
    if not is_kept(x) or x.store.is_traced or x.store.is_lent or not x.store.is_checkpoint_part or not x.numel():
        return False
    if not x.store.source.is_on_host or x.device != first.device:
        return False
    return (
        x.is_whole()
        and x.is_contiguous()
        and (x.dtype, x.store.casts) == (first.dtype, first.store.casts)
        and x.store.source.dtype == first.store.source.dtype
    )


def _segment_count(x: KeptView) -> int:
    held = x.store.source.held
    return len(held.segments) if isinstance(held, JoinedLayout) else 1


def _joined_like(x: KeptView, segments: list[Segment], shape: torch.Size) -> KeptView:
    """Return a kept tensor of `shape` that is made of `segments`, with the device, casts and role of `x`."""
    source = join(segments, tuple(shape))
    store = Storage(source if x.is_cpu else Source(source.held, x.device), x.store.casts, x.store.role)
    store.is_checkpoint_part = x.store.is_checkpoint_part
    return x.over(store, shape)


@shortcut(aten.cat.default, aten.stack.default)
def _join(func: OpOverload, tensors: list[KeptView], dim: int = 0) -> object:
    """Serve `cat` and `stack` by listing the inputs' segments in the result's order."""
    first = tensors[0]
    if not is_kept(first) or not all(_is_joinable(x, first) for x in tensors):
        return NotImplemented
    is_stack = func is aten.stack.default
    rank = first.dim() + 1 if is_stack else first.dim()
    shapes = [list(x.shape) for x in tensors]
    if not -rank <= dim < rank or any(len(shape) != first.dim() for shape in shapes):
        return NotImplemented  # torch says what is wrong
    dim %= rank
    if is_stack:
        for shape in shapes:
            shape.insert(dim, 1)
    outer, inner = shapes[0][:dim], shapes[0][dim + 1 :]
    turns = math.prod(outer)  # each input gives a piece in turn, this many times
    if any((shape[:dim], shape[dim + 1 :]) != (outer, inner) for shape in shapes):
        return NotImplemented
    if turns > min(map(_segment_count, tensors)):  # it would cut blobs into small pieces
        return NotImplemented
    segments = [
        segment
        for turn in range(turns)
        for x in tensors
        for segment in segments_of(x.store.source, turn * x.numel() // turns, (turn + 1) * x.numel() // turns)
    ]
    return _joined_like(first, segments, torch.Size([*outer, sum(shape[dim] for shape in shapes), *inner]))


@shortcut(aten.clone.default)
def _clone(func: OpOverload, x: KeptView, memory_format: torch.memory_format | None = None) -> object:
    """Serve `contiguous()` of joined parts without decoding, and `clone()` by decoding once."""
    if memory_format == torch.contiguous_format and x.is_cpu and isinstance(x.store.source.held, JoinedLayout):
        return _take_apart(x)
    if memory_format not in (None, torch.preserve_format) or x.dtype != x.store.dtype or not x.is_contiguous():
        return NotImplemented
    start = int(x.storage_offset())  # the decoded values are a copy already
    return x.store.read(start, start + x.numel()).as_strided(x.shape, x.stride()) if x.numel() else NotImplemented


def _take_apart(x: KeptView) -> object:
    """Serve `contiguous()` of some of the joined parts, by a new join of those."""
    if x.dtype != x.store.dtype or not x.numel():
        return NotImplemented
    # Find the first `axes` axes, behind which all is contiguous, in runs of `length` elements.
    axes, length = x.dim(), 1
    while axes and (x.shape[axes - 1] == 1 or x.stride(axes - 1) == length):
        axes -= 1
        length *= x.shape[axes]
    if x.numel() // length > _segment_count(x):
        return NotImplemented
    steps = (range(0, x.shape[axis] * x.stride(axis), x.stride(axis) or 1) for axis in range(axes))
    starts = [int(x.storage_offset()) + sum(place) for place in itertools.product(*steps)]
    segments = [segment for start in starts for segment in segments_of(x.store.source, start, start + length)]
    are_whole_parts = all(segment.length == math.prod(segment.source.shape) for segment in segments)
    if len(starts) * length != x.numel() or not are_whole_parts:
        return NotImplemented
    return _joined_like(x, segments, x.shape)
