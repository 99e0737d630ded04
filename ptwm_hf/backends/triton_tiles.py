"""The Triton functions that decode tiles. `device_stream` describes them.

A program has one tile for each of its warps. Weights are blocks of [run, warp, lane, 8], and pairs of
[pair, warp, lane]. Triton deals a block to threads by the shape of its loads and stores, and its releases order axes
differently. So those are all made on blocks that are flattened, which leaves each thread its own lane of both, and
nothing to pass through shared memory.

No load leaves its buffer, whatever the buffers hold: tiles, literals and rows are each held to their number.
"""

import triton
import triton.language as tl

from ptwm_hf.codec.kernels import device_jobs

WARPS = tl.constexpr(4)
TILE, LANES, RUN = (tl.constexpr(size) for size in (device_jobs.TILE, device_jobs.LANES, device_jobs.TILE // 4))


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
def words_of(
    stream: tl.tuple, tiles: tl.tensor, DTYPE: tl.constexpr, BYTES: tl.constexpr, BITS: tl.constexpr,
    FACTORS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights of `tiles`, each in the upper bits of an int32. For levels, GROUP divides the number of columns."""
    records, headers, literals, count, last_literal, grid = stream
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
    base_or_row = tl.load(header + 1)[None, :, :, None]

    if FACTORS:
        if literals.dtype.element_ty == tl.int32:
            high = _by_run(_unescaped(literal, (codes | codes << 8) & 0x30003))
            high = tl.interleave(high << 16, high) >> 16
        else:
            high = _by_run(_unescaped(literal, codes.to(tl.int16)).to(tl.int32))
            high = tl.interleave(high << 24 >> 24, high >> 8)
        low = tl.zeros_like(codes)
        for plane in tl.static_range(BITS):
            low |= (tl.load(lanes + (2 + plane) * LANES)[None] >> pair & 0x10001) << plane
        low = _by_run(low)
        levels = ((high - 2) << BITS) | (tl.interleave(low, low >> 16) & 0xFFFF)
        words = bits_of(_scaled(levels, grid, tile[None, :, :, None], base_or_row, FACTORS, GROUP), DTYPE)
    else:
        high = _unescaped(literal, codes.to(tl.int16)).to(tl.uint16).to(tl.int32)
        # The product puts each byte of `high` in its half; the sum of the two falls between them, and is dropped.
        upper = (high * (0x101 << (7 + BITS))) & ((0x8000 - (0x80 << BITS)) * 0x10001)
        upper |= (tl.load(lanes + 2 * LANES)[None] << (15 - pair)) & -0x7FFF8000
        for plane in tl.static_range(1, BITS):
            upper |= (tl.load(lanes + (2 + plane) * LANES)[None] >> pair & 0x10001) << (7 + plane)
        planes = record.to(tl.pointer_type(tl.uint8))[None, :, :, None] + places(8)
        low, next_low = tl.split(tl.reshape(_eights(planes).to(tl.int32), 4, WARPS, LANES, 4, 2))
        heads = (_by_run(upper) | low | next_low << 16) + base_or_row
        words = tl.interleave(heads << 16, heads & -0x10000)
        for plane in tl.static_range(1, BYTES):
            words |= _eights(planes + plane * TILE).to(tl.int32) << (16 - 8 * plane)
    return words


@triton.jit
def _scaled(
    levels: tl.tensor, grid: tl.tuple, tile: tl.tensor, first_row: tl.tensor, FACTORS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """As `codec.levels.Band.values`. The products of factors are exact, so an FMA gives the same bits."""
    row_factors, column_factors, rows, columns, bands, band_rows = grid
    columns, first_row = tl.cast(columns, tl.uint32), first_row.to(tl.uint32)
    place = tile * TILE - first_row * columns + places(GROUP).to(tl.uint32)  # both products wrap alike
    row = tl.minimum(first_row + place // columns, tl.cast(rows - 1, tl.uint32))
    of_row, band = row_factors + row.to(tl.int64), (row // tl.cast(band_rows, tl.uint32)).to(tl.int64)
    of_column = column_factors + band * columns.to(tl.int64) + (place % columns).to(tl.int64)
    values = levels.to(tl.float32)
    if FACTORS == 2:
        values += _factors(of_row + rows, of_column + bands * columns.to(tl.int64), GROUP)
    return values * _factors(of_row, of_column, GROUP)


@triton.jit
def _factors(of_row: tl.tensor, of_column: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    columns = _eights(of_column) if GROUP == 8 else gathered(of_column)
    return gathered(of_row).to(tl.float32) * columns.to(tl.float32)


@triton.jit
def bits_of(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 values other than NaN, rounded to DTYPE, in the upper bits of an int32."""
    words = values.to(tl.int32, bitcast=True)
    if DTYPE.is_fp16():
        words = values.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) << 16
    elif DTYPE.is_bf16():  # spelled out, because the interpreter's own conversion truncates
        words = (words + 0x7FFF + (words >> 16 & 1)) & -0x10000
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
