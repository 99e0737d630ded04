"""Matrix products straight from packed levels, for a few vectors at a time, accumulating in float32.

Column steps fold into x, and row steps into the result. A field is never shifted down: it is masked where it lies,
multiplied by x as 16-bit integers (see `inputs`), and scaled as it is added to the sum. That leaves seven
instructions for two registers of 16-bit words, and memory sets the pace.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get8, get32, move, prefetch, put32, routine
from ptwm_hf.codec.language.vector import fma, from_signed, store
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import (
    BLOCK,
    CENTRED,
    DECLINED,
    GROUP,
    LANES,
    MAX_BATCH,
    ROWWISE,
    TILE,
    LevelProduct,
    PackedBand,
)
from ptwm_hf.layouts.levels.kernels import inputs, tiles
from ptwm_hf.layouts.levels.kernels.tiles import BOTH, HALF, PART, PARTS, TOP, load_words

_one, _four, _block = (v.loader(types.float32, lanes) for lanes in (1, TILE, 64))
_pairs, _as_halves = v.loader(types.uint32, LANES), v.viewer(types.uint16)
_fill4, _fill_group, _fill64 = (v.repeater(types.float32, lanes) for lanes in (TILE, GROUP, 64))
_to4, _to32, _to64 = (v.shuffler([0] * lanes) for lanes in (TILE, 32, 64))
_for_each_row = v.shuffler([i // 32 * 8 + i % 8 for i in range(64)])
_for_each_column = v.shuffler([i % TILE for i in range(64)])
_first_run, _second_run = (v.shuffler(list(range(at, at + 32))) for at in (0, 32))
_group_factors, _block_factors = (v.float_loader("bfloat16", lanes) for lanes in (GROUP, 64))
_factor = v.float_loader("bfloat16", 1)
# Halving each row's lanes in turn; the last two steps stay within 128 bits, where shuffles are cheap.
_low4, _high4 = (v.shuffler([i // 4 * 8 + i % 4 + at for i in range(16)]) for at in (0, 4))
_swap2, _swap1 = (v.shuffler([i ^ bit for i in range(16)]) for bit in (2, 1))
_firsts = v.shuffler([0, 4, 8, 12])

_AHEAD = 8192  # bytes between the words being used and those being fetched
# In the kernel's own scratch: a block's sums for each vector, x's product with the centres, and a partial block.
_SUMS = tiles.OWN
_CENTRES = _SUMS + 4 * BLOCK * MAX_BATCH
_SPARE = _CENTRES + 64


@routine
def _row_totals(eights: Any) -> Any:
    fours = _low4(eights, eights) + _high4(eights, eights)
    twos = fours + _swap2(fours, fours)
    ones = twos + _swap1(twos, twos)
    return _firsts(ones, ones)


@routine
def _row_factors(band: PackedBand, first: int) -> Any:
    """For a block: a weight is `(scale * level + shift * column centre) * column step`."""
    if band.kind == ROWWISE:
        low = _block(band.row_steps + 4 * first)
        scale = v.quotient(_block(band.row_centres + 4 * first) - low, _fill64(band.top))
        return scale, fma(scale, _fill64(band.top + 1 >> 1), low)
    scale = _block_factors(band.row_steps + 2 * first)
    return scale, scale * _block_factors(band.row_centres + 2 * first) if band.kind == CENTRED else _fill64(0)


@routine
def _add_part(part: int, words: int, x: int, ahead: int, pace: int, extras: int, sums: Any) -> Any:
    prefetch(ahead)
    prefetch(ahead + (pace >> 1))
    pairs, scale = _pairs(x + get32(part, 3)), _one(part + 8)
    fields = load_words(words + get32(part, 0)) & get32(part, 1)
    if extras:
        fields = (fields ^ get32(part, 1) & TOP * BOTH) >> get32(part + extras, 0)
        fields = v.as_integers(_as_halves(fields) - get32(part + extras, 1))
    products = v.pair_products(fields, _for_each_row(pairs, pairs))
    fours = _first_run(products, products) + _second_run(products, products)
    return part + PART, ahead + pace, fma(from_signed(fours), _to32(scale, scale), sums)


@routine
def _add_outlier(entry: int, x: int, excesses: int, sums: Any) -> Any:
    x += 4 * get8(entry, 0)
    factor = _one(x)
    return x, fma(_to4(factor, factor), _four(excesses + 16 * get8(entry, 1)), sums)


@routine
def _tile_sums(band: PackedBand, tile: int, program: int, tail: int, x: int, is_careful: bool) -> Any:
    """Outliers are added among the parts. In a loop of their own, they would leave the memory idle."""
    part, pace, constant = program + PARTS, get32(program, inputs.PACE), _one(program + inputs.CONSTANT)
    middle, last = part + PART * get32(program, tiles.IN_WORDS), part + PART * get32(program, tiles.IN_ALL)
    entry = band.outliers + 4 * get32(band.tiles, 2 * tile + 1)
    stop = band.outliers + 4 * get32(band.tiles, 2 * tile + 3)
    words, excesses, column = tiles.words_of(band, tile), band.excesses + 4096, x
    ahead, sums, even, odd = words + _AHEAD, _fill_group(0), _fill4(0), _fill4(0)
    extras = inputs.extras_from(band) if is_careful else 0
    with_outliers = min(middle, part + PART // 4 * (stop - entry))
    while part < with_outliers:
        part, ahead, sums = _add_part(part, words, x, ahead, pace, extras, sums)
        prefetch(entry + _AHEAD // 8)
        column, even = _add_outlier(entry, column, excesses, even)
        column, odd = _add_outlier(entry + 2, column, excesses, odd)
        entry += 4
    while part < middle:
        part, ahead, sums = _add_part(part, words, x, ahead, pace, extras, sums)
    while part < last:
        part, ahead, sums = _add_part(part, tail, x, ahead, pace, extras, sums)
    while entry < stop:
        column, even = _add_outlier(entry, column, excesses, even)
        column, odd = _add_outlier(entry + 2, column, excesses, odd)
        entry += 4
    return _row_totals(sums) + _to4(constant, constant) + (even + odd)


@routine
def _dot_tile(band: PackedBand, tile: int, batch: int, vectors: int, scratch: int, is_careful: bool) -> None:
    number = tiles.class_of(band, tile)
    parts = tiles.program_at(band, number, scratch)
    if tiles.is_new(number, scratch):
        tiles.write_program(band, tile, parts)
        for vector in range(batch):
            x = vectors + inputs.size_of(band) * vector
            inputs.write_program(band, number, parts, x, is_careful)
    tail = tiles.open_tail(parts, tiles.words_of(band, tile), scratch)
    for vector in range(batch):
        x = vectors + inputs.size_of(band) * vector
        store(scratch + _SPARE, _tile_sums(band, tile, inputs.program_at(band, number, x), tail, x, is_careful))
        for slot in range(TILE):
            put32(scratch + _SUMS, BLOCK * vector + get8(band.order, TILE * tile + slot), get32(scratch + _SPARE, slot))


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    size, narrow = 4 if variant == "float32" else 2, v.narrower(variant)
    precision = {"bfloat16": 9, "float16": 12, "float32": 25}[variant]  # a bit more than the dtype's own
    is_careful = variant == "float32"
    load_group, load_block = v.float_loader(variant, GROUP), v.float_loader(variant, BLOCK)

    @routine
    def sort_vector(band: PackedBand, x: int, out: int, centres: int, scratch: int) -> bool:
        """x times the column steps, in the columns' order; and the product of that with their centres."""
        sums, spare = _fill_group(0), scratch + _SPARE
        for group in range(band.groups):
            source, count = x + size * GROUP * group, band.columns - GROUP * group
            if count < GROUP:
                fill(spare, 0, size * GROUP)
                move(spare, source, size * count)
                source = spare
            stepped = load_group(source) * _group_factors(band.column_steps + 2 * GROUP * group)
            if band.column_centres:
                sums = fma(stepped, _group_factors(band.column_centres + 2 * GROUP * group), sums)
            store(spare, stepped)
            for lane in range(GROUP):
                put32(out, tiles.place_of(band, GROUP * group + lane), get32(spare, lane))
        store(centres, v.total(sums))
        return inputs.to_integers(band, out, precision)

    @routine
    def block_of(job: LevelProduct, values: int, start: int, scratch: int) -> Any:
        """The block from row `start` of `values`, which begins at the job's first row. Rows outside are zero."""
        first, last = max(start, job.first), min(start + BLOCK, job.last)
        if last - first == BLOCK:
            return load_block(values + size * (start - job.first))
        fill(scratch + _SPARE, 0, size * BLOCK)
        move(scratch + _SPARE + size * (first - start), values + size * (first - job.first), size * (last - first))
        return load_block(scratch + _SPARE)

    @routine
    def dot(job: LevelProduct, item: int, scratch: int) -> int:
        """out[b, r] = sum over c of x[b, c] * band[r, c], plus bias[r]."""
        band, begin = tiles.read_band(job.band), (job.first & -BLOCK) + item * job.blocks_per_item * BLOCK
        vectors = tiles.begin(band, scratch)
        for at in range(0, _AHEAD, 64):
            prefetch(tiles.words_of(band, begin // TILE) + at)
        for vector in range(job.batch):
            x, out = job.x + size * job.x_stride * vector, vectors + inputs.size_of(band) * vector
            if not sort_vector(band, x, out, scratch + _CENTRES + 4 * vector, scratch):
                return DECLINED
        for start in range(begin, min(begin + job.blocks_per_item * BLOCK, job.last), BLOCK):
            for tile in range(start // TILE, (min(start + BLOCK, band.rows) + TILE - 1) // TILE):
                _dot_tile(band, tile, job.batch, vectors, scratch, is_careful)
            (scale, shift), first = _row_factors(band, start), max(start, job.first)
            bias = block_of(job, job.bias, start, scratch) if job.bias else _fill64(0)
            for vector in range(job.batch):
                centres, sums = _one(scratch + _CENTRES + 4 * vector), _block(scratch + _SUMS + 4 * BLOCK * vector)
                store(scratch + _SPARE, narrow(fma(sums, scale, fma(_to64(centres, centres), shift, bias))))
                out = job.out + size * (job.out_stride * vector + first - job.first)
                move(out, scratch + _SPARE + size * (first - start), size * (min(start + BLOCK, job.last) - first))
        return 0

    @routine
    def weighted_rows(job: LevelProduct, item: int, scratch: int) -> int:
        """out[item, b, c] += sum over the item's r of x[b, r] * band[r, c], in float32."""
        band, begin = tiles.read_band(job.band), (job.first & -BLOCK) + item * job.blocks_per_item * BLOCK
        levels, stride = tiles.begin(band, scratch), 2 * HALF * band.groups
        fill(levels + stride, 0, stride * job.batch)
        fill(scratch + _CENTRES, 0, 4 * MAX_BATCH)
        for start in range(begin, min(begin + job.blocks_per_item * BLOCK, job.last), BLOCK):
            scale, shift = _row_factors(band, start)
            for vector in range(job.batch):
                x = block_of(job, job.x + size * job.x_stride * vector, start, scratch)
                centres = scratch + _CENTRES + 4 * vector
                store(scratch + _SUMS + 4 * BLOCK * vector, x * scale)
                store(centres, _one(centres) + v.total(x * shift))
            for tile in range(start // TILE, (min(start + BLOCK, band.rows) + TILE - 1) // TILE):
                tiles.unpack_tile(band, tile, levels, scratch)
                for vector in range(job.batch):
                    for slot in range(TILE):
                        row = get8(band.order, TILE * tile + slot)
                        put32(scratch + _SPARE, slot, get32(scratch + _SUMS, BLOCK * vector + row))
                    four, sums = _four(scratch + _SPARE), levels + stride * (vector + 1)
                    factors = _for_each_column(four, four)
                    for at in range(0, stride, HALF):
                        store(sums + at, fma(from_signed(load_words(levels + at)), factors, _block(sums + at)))
        for vector in range(job.batch):
            sums, out = levels + stride * (vector + 1), job.out + 4 * job.out_stride * (item * job.batch + vector)
            for column in range(band.columns):
                total = v.total(_four(sums + 16 * tiles.place_of(band, column)))
                if band.column_centres:
                    total = fma(_one(scratch + _CENTRES + 4 * vector), _factor(band.column_centres + 2 * column), total)
                store(out + 4 * column, fma(total, _factor(band.column_steps + 2 * column), _one(out + 4 * column)))
        return 0

    return {jobs.LEVEL_DOT: dot, jobs.LEVEL_ROWS: weighted_rows}
