"""The Triton functions that decode tiles. `format` describes them.

A program has one tile for each of its warps. Weights are blocks of [run, warp, lane, 8], and pairs of
[pair, warp, lane]. Triton deals a block to threads by the shape of its loads and stores, and its releases order axes
differently. So those are all made on blocks that are flattened, which leaves each thread its own lane of both, and
nothing to pass through shared memory.

No load leaves its buffer, whatever the buffers hold: tiles and literals are each held to their number.
"""

import triton
import triton.language as tl

from ptwm_hf.layouts.tiles import jobs

WARPS = tl.constexpr(jobs.WARPS)
TILE, LANES, RUN = (tl.constexpr(size) for size in (jobs.TILE, jobs.LANES, jobs.TILE // 4))


@triton.jit
def places(GROUP: tl.constexpr) -> tl.tensor:
    """Where each weight is in its tile; with a GROUP of 8, only the first of each 8, which then stands for them."""
    firsts = tl.arange(0, 4)[:, None, None, None] * RUN + tl.arange(0, LANES)[None, None, :, None] * 8
    return firsts + tl.arange(0, 8 // GROUP)[None, None, None, :]


@triton.jit
def neighbours(firsts: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Pointers [first, COUNT] to the elements from each of `firsts` on. With a GROUP of 8, those are aligned."""
    flat = tl.reshape(firsts, firsts.numel)
    if GROUP == 8:
        flat = tl.multiple_of(flat, min(COUNT * firsts.dtype.element_ty.primitive_bitwidth // 8, 16))
    return flat[:, None] + tl.arange(0, COUNT)[None, :]


@triton.jit
def in_lines(block: tl.tensor) -> tl.tensor:
    """`block` with all axes but the last as one, to go with `neighbours`."""
    return tl.reshape(block, block.numel // block.shape[-1], block.shape[-1])


@triton.jit
def gathered(pointers: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.load(tl.reshape(pointers, pointers.numel)), pointers.shape)


@triton.jit
def words_of(buffers: tl.tuple, tiles: tl.tensor, BYTES: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The weights of `tiles`, each in the upper bits of an int32."""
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
        upper |= (tl.load(lanes + (2 + plane) * LANES)[None] >> pair & 0x10001) << (7 + plane)
    planes = record.to(tl.pointer_type(tl.uint8))[None, :, :, None] + places(8)
    low, next_low = tl.split(tl.reshape(_eights(planes).to(tl.int32), 4, WARPS, LANES, 4, 2))
    heads = (_by_run(upper) | low | next_low << 16) + base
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
