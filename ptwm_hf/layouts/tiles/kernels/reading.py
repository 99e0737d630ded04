"""The Triton kernels that decode tiles, and multiply from them.

Integers are never specialised on, so one binary serves every tensor of a kind, and it is the one that was checked.
What alignment there is comes as GROUP, 8 or 1, which divides `start` and `width`.
"""

import triton
import triton.language as tl

from ptwm_hf.layouts.device.arithmetic import load_floats, rounded
from ptwm_hf.layouts.tiles.kernels.unpacking import (
    LANES,
    TILE,
    WARPS,
    gathered,
    in_lines,
    neighbours,
    places,
    values_of,
    words_of,
)

_INTEGERS = ["count", "last_literal", "start", "width", "height", "span", "units", "in_place", "batch", "has_bias"]
_INTEGERS += ["phases"]
_kernel = triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["indices", "bias", "experts"])


@_kernel
def read_kernel(
    out: tl.tensor, indices: tl.tensor,
    records: tl.tensor, headers: tl.tensor, literals: tl.tensor, count: tl.int32, last_literal: tl.int32,
    start: tl.int64, width: tl.int64, height: tl.int64, span: tl.int32, units: tl.int32, in_place: tl.int32,
    BYTES: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Decodes the rows that `indices` name, of a table of `height`, or without them its first. A warp takes one of
    the `span` tiles of a row."""
    buffers = records, headers, literals, count, last_literal
    unit = tl.program_id(0) * WARPS + tl.arange(0, WARPS)
    start, width = tl.cast(start, tl.int64), tl.cast(width, tl.int64)
    if indices is None:
        step, first, target = unit, start, 0
    else:
        step, slot = unit % span, tl.minimum(unit, units - 1) // span
        row = tl.minimum(tl.maximum(tl.load(indices + slot), 0), height - 1)
        first, target = start + row * width, tl.where(in_place != 0, row, slot) * width
    tiles = (first >> 10).to(tl.int32) + step
    words = words_of(buffers, tiles, BYTES, BITS)
    if out.dtype.element_ty != tl.float32:
        words = (words >> 16).to(tl.int16)
    column = tiles.to(tl.int64) * TILE - first
    begin, end = tl.maximum(-column, 0).to(tl.int32), tl.minimum(width - column, TILE).to(tl.int32)
    end = tl.where(unit < units, end, 0)
    inside = (places(GROUP) >= begin[None, :, None, None]) & (places(GROUP) < end[None, :, None, None])
    at = neighbours((out + (target + column))[None, :, None, None] + places(8), 8, GROUP)
    tl.store(at, in_lines(words).to(out.dtype.element_ty, bitcast=True), in_lines(inside))


@_kernel
def dot_kernel(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, experts: tl.tensor,
    records: tl.tensor, headers: tl.tensor, literals: tl.tensor, count: tl.int32, last_literal: tl.int32,
    start: tl.int64, width: tl.int32, height: tl.int32, span: tl.int32, batch: tl.int32, has_bias: tl.int32,
    BYTES: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BATCH: tl.constexpr,
) -> None:  # fmt: skip
    """out[vector, row] = x[vector] . matrix[row] + bias[row]. A warp takes one row, and BATCH vectors."""
    buffers = records, headers, literals, count, last_literal
    row = tl.program_id(0) * WARPS + tl.arange(0, WARPS)
    vector = tl.program_id(1) * BATCH + tl.arange(0, BATCH)
    first = _matrix_start(start, width, height, experts) + row.to(tl.int64) * width
    tiles, skipped = (first >> 10).to(tl.int32), (first & (TILE - 1)).to(tl.int32)
    vectors = (x + tl.minimum(vector, batch - 1).to(tl.int64) * width)[:, None, None, None, None]
    sums = tl.zeros([BATCH, WARPS, LANES], tl.float32)
    for step in range(span):
        words = words_of(buffers, tiles + step, BYTES, BITS)
        column = -(skipped - step * TILE)[None, :, None, None]
        inside = ((column + places(GROUP)).to(tl.uint32) < width.to(tl.uint32))[None]
        inside = tl.broadcast_to(inside, BATCH, 4, WARPS, LANES, 8 // GROUP)
        terms = tl.load(neighbours(vectors + (column + places(8))[None], 8, GROUP), in_lines(inside))
        terms = tl.reshape(terms, BATCH, 4, WARPS, LANES, 8).to(tl.float32)
        terms *= values_of(words, x.dtype.element_ty)[None]
        if GROUP == 8:
            terms = tl.sum(terms, 4, keep_dims=True)
        # Dropped, not multiplied by zero: a neighbouring row may hold a NaN.
        sums += tl.sum(tl.sum(tl.where(inside, terms, 0.0), 4), 1)
    result = tl.sum(sums, 2) + load_floats(bias + row, row < height * has_bias)[None, :]
    at = out + vector.to(tl.int64)[:, None] * height + row[None, :]
    tl.store(at, rounded(result, out.dtype.element_ty), (vector < batch)[:, None] & (row < height)[None, :])


@_kernel
def weighted_rows_kernel(
    out: tl.tensor, x: tl.tensor, experts: tl.tensor,
    records: tl.tensor, headers: tl.tensor, literals: tl.tensor, count: tl.int32, last_literal: tl.int32,
    start: tl.int64, width: tl.int32, height: tl.int32, span: tl.int32, batch: tl.int32, phases: tl.int32,
    BYTES: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BATCH: tl.constexpr,
) -> None:  # fmt: skip
    """out[vector, phase] = the sum of x[vector, row] * matrix[row] over the rows `phase`, `phase + phases` and so on.

    Those rows begin at the same place in their tiles, so a warp, which takes one tile of each, keeps its columns.
    GROUP is 8.
    """
    buffers = records, headers, literals, count, last_literal
    unit = tl.program_id(0) * WARPS + tl.arange(0, WARPS)
    vector = tl.program_id(1) * BATCH + tl.arange(0, BATCH)
    phase, step = unit // span, unit % span
    first = _matrix_start(start, width, height, experts) + phase.to(tl.int64) * width
    tiles, stride = (first >> 10).to(tl.int32) + step, (tl.cast(phases, tl.int64) * width >> 10).to(tl.int32)
    vectors = (x + tl.minimum(vector, batch - 1).to(tl.int64) * height)[:, None, None, None, None]
    sums = tl.zeros([BATCH, 4, 8, WARPS, LANES], tl.float32)  # lanes last, so that each stays with its thread
    for turn in range(tl.cdiv(height, phases)):
        words = words_of(buffers, tiles + turn * stride, BYTES, BITS)
        row = (phase + turn * phases)[None, None, None, :, None] + tl.zeros([1, 1, 1, 1, LANES], tl.int32)
        values = values_of(tl.where(row < height, tl.permute(words, 0, 3, 1, 2)[None], 0), x.dtype.element_ty)
        sums += tl.where(row < height, gathered(vectors + tl.minimum(row, height - 1)).to(tl.float32), 0.0) * values
    column = ((step * TILE - (first & (TILE - 1)).to(tl.int32))[None, :, None, None] + places(8))[None]
    vector, phase = vector[:, None, None, None, None], phase[None, None, :, None, None]
    inside = (column.to(tl.uint32) < width.to(tl.uint32)) & (phase < phases) & (vector < batch)
    at = neighbours(out + (vector.to(tl.int64) * phases + phase) * width + column, 4, GROUP)
    # Four at a time, as a thread can store them; all eight would be dealt to two threads, through shared memory.
    left, right = tl.split(tl.permute(tl.reshape(sums, BATCH, 4, 2, 4, WARPS, LANES), 0, 1, 4, 5, 3, 2))
    tl.store(at, in_lines(left), in_lines(inside))
    tl.store(at + 4, in_lines(right), in_lines(inside))


@triton.jit
def _matrix_start(start: tl.tensor, width: tl.tensor, height: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """With `experts`, a program has one vector, and the matrix of that vector's expert."""
    first = tl.cast(start, tl.int64)
    if experts is not None:
        first += tl.load(experts + tl.program_id(1)) * height * width
    return first
