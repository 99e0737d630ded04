"""Matrix products straight from packed levels, for a few vectors at a time, accumulating in float32.

Column steps fold into x, and row steps into the result. A field is never shifted down: it is masked where it
lies, and x is scaled to match. That leaves three instructions for 16 weights, and memory sets the pace.
"""

from typing import Any

from numba import types

from ptwm_hf.codec import jobs, level_jobs
from ptwm_hf.codec.kernels import level_tiles as tiles
from ptwm_hf.codec.kernels.level_tiles import CONSTANTS, PART, PARTS, TOP, load_words
from ptwm_hf.codec.language import floats
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.floats import from_signed
from ptwm_hf.codec.language.memory import fill, get8, get32, move, prefetch, put32, routine
from ptwm_hf.codec.language.vector import fma, store
from ptwm_hf.codec.level_jobs import BLOCK, CENTRED, GROUP, MAX_BATCH, ROWWISE, TILE, LevelProduct, PackedBand

_one, _four, _group, _block = (v.loader(types.float32, lanes) for lanes in (1, TILE, GROUP, 64))
_fill4, _fill16, _fill64 = (v.repeater(types.float32, lanes) for lanes in (TILE, GROUP, 64))
_to4, _to16, _to64 = (v.shuffler([0] * lanes) for lanes in (TILE, GROUP, 64))
_for_each_row, _for_each_column = (v.shuffler([i % lanes for i in range(64)]) for lanes in (GROUP, TILE))
_group_factors, _block_factors = (floats.float_loader("bfloat16", lanes) for lanes in (GROUP, 64))
_factor = floats.float_loader("bfloat16", 1)
# Halving each row's lanes in turn; the last two steps stay within 128 bits, where shuffles are cheap.
_low8, _high8 = (v.shuffler([i // 8 * 16 + i % 8 + at for i in range(32)]) for at in (0, 8))
_low4, _high4 = (v.shuffler([i // 4 * 8 + i % 4 + at for i in range(16)]) for at in (0, 4))
_swap2, _swap1 = (v.shuffler([i ^ bit for i in range(16)]) for bit in (2, 1))
_firsts = v.shuffler([0, 4, 8, 12])

_AHEAD = 3072  # bytes between the words being used and those being fetched
# In the kernel's own scratch: a block's sums for each vector, x's product with the centres, and a partial block.
_SUMS = tiles.OWN
_CENTRES = _SUMS + 4 * BLOCK * MAX_BATCH
_SPARE = _CENTRES + 64


@routine
def _row_totals(x: Any) -> Any:
    eights = _low8(x, x) + _high8(x, x)
    fours = _low4(eights, eights) + _high4(eights, eights)
    twos = fours + _swap2(fours, fours)
    ones = twos + _swap1(twos, twos)
    return _firsts(ones, ones)


@routine
def _row_factors(band: PackedBand, first: int) -> Any:
    """For a block: a weight is `(scale * level + shift * column centre) * column step`."""
    if band.kind == ROWWISE:
        low = _block(band.row_steps + 4 * first)
        scale = floats.quotient(_block(band.row_centres + 4 * first) - low, _fill64(band.top))
        return scale, fma(scale, _fill64(band.top + 1 >> 1), low)
    scale = _block_factors(band.row_steps + 2 * first)
    return scale, scale * _block_factors(band.row_centres + 2 * first) if band.kind == CENTRED else _fill64(0)


@routine
def _prepare_class(band: PackedBand, number: int, program: int, batch: int, vectors: int) -> None:
    """Write the program, and the sums to start from: they take out each field's offset, and the flipped bits."""
    tiles.write_program(band, number, program)
    for vector in range(batch):
        x, sums, group = vectors + 4 * GROUP * band.groups * vector, _fill16(0), -1
        for index in range(get32(program, tiles.IN_ALL)):
            part = program + PARTS + PART * index
            offset = (get32(part, 1) & TOP) >> -min(tiles.distance(part), 0)  # a part at the top only moves right
            offset -= tiles.half_range(band, number, part) if get32(part, 3) != group else 0
            group = get32(part, 3)
            sums = fma(_group(x + group), _fill16(offset), sums)
        store(program + CONSTANTS + 64 * vector, sums)


@routine
def _add_parts(part: int, stop: int, words: int, x: int, ahead: int, sums: Any) -> Any:
    while part < stop:
        at, scale = get32(part, 0), _one(part + 8)
        prefetch(ahead + at + (part & 48) * 4)  # a word has four lines, and as a rule at least four parts
        scaled = _group(x + get32(part, 3)) * _to16(scale, scale)
        sums = fma(from_signed(load_words(words + at) & get32(part, 1)), _for_each_row(scaled, scaled), sums)
        part += PART
    return sums


@routine
def _add_outlier(entry: int, x: int, excesses: int, sums: Any) -> Any:
    x += 4 * get8(entry, 0)
    factor = _one(x)
    return x, fma(_to4(factor, factor), _four(excesses + 16 * get8(entry, 1)), sums)


@routine
def _outlier_sums(band: PackedBand, tile: int, x: int) -> Any:
    at, stop = band.outliers + 4 * get32(band.tiles, 2 * tile + 1), band.outliers + 4 * get32(band.tiles, 2 * tile + 3)
    excesses = band.excesses + 4096
    a = b = c = d = _fill4(0)  # four sums, so that none waits for the last
    for line in range(4):
        prefetch(stop + 512 + 64 * line)
    while at + 8 <= stop:
        x, a = _add_outlier(at, x, excesses, a)
        x, b = _add_outlier(at + 2, x, excesses, b)
        x, c = _add_outlier(at + 4, x, excesses, c)
        x, d = _add_outlier(at + 6, x, excesses, d)
        at += 8
    if at < stop:
        x, a = _add_outlier(at, x, excesses, a)
        x, b = _add_outlier(at + 2, x, excesses, b)
    return (a + b) + (c + d)


@routine
def _dot_tile(band: PackedBand, tile: int, batch: int, vectors: int, scratch: int) -> None:
    number, words = tiles.class_of(band, tile), tiles.words_of(band, tile)
    program = tiles.program_at(band, number, scratch)
    if not get8(scratch, number):
        fill(scratch + number, 1, 1)
        _prepare_class(band, number, program, batch, vectors)
    parts, tail = program + PARTS, tiles.open_tail(program, words, scratch)
    middle, stop = parts + PART * get32(program, tiles.IN_WORDS), parts + PART * get32(program, tiles.IN_ALL)
    for vector in range(batch):
        x, start = vectors + 4 * GROUP * band.groups * vector, _group(program + CONSTANTS + 64 * vector)
        sums = _add_parts(parts, middle, words, x, words + _AHEAD, _for_each_row(start, start))
        sums = _add_parts(middle, stop, tail, x, words + _AHEAD, sums)
        store(scratch + _SPARE, _row_totals(sums) + _outlier_sums(band, tile, x))
        for slot in range(TILE):
            put32(scratch + _SUMS, BLOCK * vector + get8(band.order, TILE * tile + slot), get32(scratch + _SPARE, slot))


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size, narrow = 4 if variant == "float32" else 2, floats.narrower(variant)
    load_group, load_block = floats.float_loader(variant, GROUP), floats.float_loader(variant, BLOCK)

    @routine
    def sort_vector(band: PackedBand, x: int, out: int, centres: int, scratch: int) -> None:
        """x times the column steps, in the columns' order; and the product of that with their centres."""
        sums, spare = _fill16(0), scratch + _SPARE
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
        for vector in range(job.batch):
            x, out = job.x + size * job.x_stride * vector, vectors + 4 * GROUP * band.groups * vector
            sort_vector(band, x, out, scratch + _CENTRES + 4 * vector, scratch)
        for start in range(begin, min(begin + job.blocks_per_item * BLOCK, job.last), BLOCK):
            for tile in range(start // TILE, (min(start + BLOCK, band.rows) + TILE - 1) // TILE):
                _dot_tile(band, tile, job.batch, vectors, scratch)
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
        levels, stride = tiles.begin(band, scratch), 256 * band.groups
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
                    for at in range(0, stride, 256):
                        store(sums + at, fma(from_signed(load_words(levels + at)), factors, _block(sums + at)))
        for vector in range(job.batch):
            sums, out = levels + stride * (vector + 1), job.out + 4 * job.out_stride * (item * job.batch + vector)
            for column in range(band.columns):
                total = v.total(_four(sums + 16 * tiles.place_of(band, column)))
                if band.column_centres:
                    total = fma(_one(scratch + _CENTRES + 4 * vector), _factor(band.column_centres + 2 * column), total)
                store(out + 4 * column, fma(total, _factor(band.column_steps + 2 * column), _one(out + 4 * column)))
        return 0

    return {level_jobs.LEVEL_DOT: dot, level_jobs.LEVEL_ROWS: weighted_rows}
