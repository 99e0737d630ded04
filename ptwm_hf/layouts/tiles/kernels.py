"""The Triton kernels that decode tiles, and multiply from them. `format` describes the bytes.

A program has one tile for each of its warps. Weights are blocks of [run, warp, lane, 8], and pairs of
[pair, warp, lane]. Triton deals a block to threads by the shape of its loads and stores, and its releases order axes
differently. So those are all made on blocks that are flattened, which leaves each thread its own lane of both, and
nothing to pass through shared memory.

No load leaves its buffer, whatever the buffers hold: tiles and literals are each held to their number.

Integers are never specialised on, so one binary serves every tensor of a kind, and it is the one that was checked.
What alignment there is comes as GROUP, 8 or 1, which divides `start` and `width`.
"""

import triton
import triton.language as tl

from ptwm_hf.layouts.device.triton_common import load_floats, rounded
from ptwm_hf.layouts.tiles import jobs

WARPS = tl.constexpr(jobs.WARPS)
TILE, LANES, RUN = (tl.constexpr(size) for size in (jobs.TILE, jobs.LANES, jobs.TILE // 4))


@triton.jit
def places(GROUP: tl.constexpr) -> tl.tensor:
    """Return where each weight is in its tile. With a GROUP of 8, the first of each 8 stands for them all."""
    firsts = tl.arange(0, 4)[:, None, None, None] * RUN + tl.arange(0, LANES)[None, None, :, None] * 8
    return firsts + tl.arange(0, 8 // GROUP)[None, None, None, :]


@triton.jit
def neighbours(firsts: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Return pointers [first, COUNT] to the elements from each of `firsts` on. With a GROUP of 8, they are aligned."""
    flat = tl.reshape(firsts, firsts.numel)
    if GROUP == 8:
        flat = tl.multiple_of(flat, min(COUNT * firsts.dtype.element_ty.primitive_bitwidth // 8, 16))
    return flat[:, None] + tl.arange(0, COUNT)[None, :]


@triton.jit
def in_lines(block: tl.tensor) -> tl.tensor:
    """Merge all axes of `block` but the last, to go with `neighbours`."""
    return tl.reshape(block, block.numel // block.shape[-1], block.shape[-1])


@triton.jit
def gathered(pointers: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.load(tl.reshape(pointers, pointers.numel)), pointers.shape)


@triton.jit
def words_of(buffers: tl.tuple, tiles: tl.tensor, BYTES: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Decode the weights of `tiles`, each into the upper bits of an int32."""
    records, headers, literals, count, last_literal = buffers
    tile = tl.minimum(tiles.to(tl.uint32), tl.cast(count - 1, tl.uint32))[:, None]
    record, header = records + tile.to(tl.int64) * (BYTES * RUN + (2 + BITS) * LANES), headers + 2 * tile.to(tl.int64)
    lanes = record + BYTES * RUN + tl.arange(0, LANES)[None, :]
    pair = tl.arange(0, 16)[:, None, None]
    codes = tl.where(pair < 8, tl.load(lanes)[None], tl.load(lanes + LANES)[None])
    codes = (codes >> (2 * (pair & 3) + 4 * (pair & 4))) & 0x0303

    escaped = (codes == 0).to(tl.int32)
    own = tl.sum(escaped, 0)
    first = tl.minimum((tl.load(header) + tl.cumsum(own, 1) - own).to(tl.uint32), tl.cast(last_literal, tl.uint32))
    literal = (literals + first.to(tl.int64) - 1)[None] + tl.cumsum(escaped, 0)
    base = tl.load(header + 1)[None, :, :, None]

    high = _unescaped(literal, codes.to(tl.int16)).to(tl.uint16).to(tl.int32)
    # The product puts each byte of `high` in its half; the sum of the two falls between them, and is dropped.
    upper = (high * (0x101 << (7 + BITS))) & ((0x8000 - (0x80 << BITS)) * 0x10001)
    upper |= (tl.load(lanes + 2 * LANES)[None] << (15 - pair)) & -0x7FFF8000
    for plane in tl.static_range(1, BITS):
        upper |= ((tl.load(lanes + (2 + plane) * LANES)[None] >> pair) & 0x10001) << (7 + plane)
    planes = record.to(tl.pointer_type(tl.uint8))[None, :, :, None] + places(8)
    low, next_low = tl.split(tl.reshape(_eights(planes).to(tl.int32), 4, WARPS, LANES, 4, 2))
    heads = (_by_run(upper) | low | (next_low << 16)) + base
    words = tl.interleave(heads << 16, heads & -0x10000)
    for plane in tl.static_range(1, BYTES):
        words |= _eights(planes + plane * TILE).to(tl.int32) << (16 - 8 * plane)
    return words


@triton.jit
def values_of(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp16():
        values = (words >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = words.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _eights(firsts: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.load(neighbours(firsts, 8, 8)), 4, WARPS, LANES, 8)


@triton.jit
def _unescaped(literals: tl.tensor, codes: tl.tensor) -> tl.tensor:
    flat = tl.reshape(codes, codes.numel)
    return tl.reshape(tl.load(tl.reshape(literals, literals.numel), flat == 0, flat), codes.shape)


@triton.jit
def _by_run(pairs: tl.tensor) -> tl.tensor:
    return tl.permute(tl.reshape(pairs, 4, 4, WARPS, LANES), 0, 2, 3, 1)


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
    """Return where this program's matrix starts. With `experts`, it is that of the program's one vector."""
    first = tl.cast(start, tl.int64)
    if experts is not None:
        first += tl.load(experts + tl.program_id(1)) * height * width
    return first
