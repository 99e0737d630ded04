"""A product from packed levels that has the bits of torch's own with the decoded weight, for 16-bit floats.

Each weight is rounded to the dtype, as decoding would, and the sums follow torch's order: a row has 64 of them, one
for each column modulo 64, which are added up by halves at the end. The weights never leave the registers.

A tile's levels are first unpacked to scratch as int16 [group][column of 16][half][row], so that the four rows of a
column are one load. They are then fetched in the columns' true order, for 8 of the 64 sums at a time. Whatever belongs
to a column (its place in the tile, its step, its centre and x) is listed once for each product, in the order of use.

It needs levels that fit 16 bits, rows of whole multiples of 64, and a band that is not ROWWISE.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import floats
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.floats import from_signed
from ptwm_hf.codec.language.memory import get8, get16, get32, prefetch, put16, put32, routine
from ptwm_hf.codec.language.vector import fma, store
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import BLOCK, CENTRED, LANES, TILE, WORD_BITS, ExactProduct, PackedBand
from ptwm_hf.layouts.levels.kernels import tiles
from ptwm_hf.layouts.levels.kernels.tiles import PART, PARTS, WORD
from ptwm_hf.layouts.tiered.kernels import emitter, judge

_SUMS, _AT_ONCE = 64, 8  # of a row; and how many of them are in registers
_AHEAD = 4096  # bytes between the words being unpacked and those being fetched
_PARTIAL, _SPARE = tiles.OWN, tiles.OWN + 4 * TILE * _SUMS

_load_word = v.loader(types.uint16, WORD // 2)
# From a word's [run][row][lane of 8][half] to [column][half][row]. These shuffles stay within 128 bits.
_FIRST_ROW = [lane // 8 * 64 + lane % 8 * 2 + half for lane in tiles.LANE_OF for half in (0, 1)]
_by_column = v.shuffler([place + 16 * row for place in _FIRST_ROW for row in range(TILE)])
_load_column, _as_pairs = v.loader(types.uint64, 1), v.viewer(types.uint32)
_join2, _join4, _join8 = (v.shuffler(list(range(lanes))) for lanes in (2, 4, 8))
_load8, _load16, _load1 = (v.loader(types.float32, lanes) for lanes in (8, 16, 1))
_load4, _repeat16 = v.loader(types.float32, TILE), v.repeater(types.float32, 16)
_factor, _factors = floats.float_loader("bfloat16", 1), floats.float_loader("bfloat16", _AT_ONCE)
# Eight columns' numbers are listed as 0 4 1 5 2 6 3 7: doubling them then takes the cheapest shuffles.
_listed = v.shuffler([0, 4, 1, 5, 2, 6, 3, 7])
_doubled = v.shuffler([0, 0, 2, 2, 4, 4, 6, 6, 1, 1, 3, 3, 5, 5, 7, 7])
_even_rows, _odd_rows = v.shuffler([0, 2] * _AT_ONCE), v.shuffler([1, 3] * _AT_ONCE)
_low8, _low4, _low2 = (v.shuffler(list(range(lanes))) for lanes in (8, 4, 2))
_high8, _high4, _high2 = (v.shuffler(list(range(lanes, 2 * lanes))) for lanes in (8, 4, 2))
_in_row_order = v.shuffler([0, 2, 1, 3])


@routine
def _offset_of(place: int) -> int:
    """Where in the unpacked tile the column lies that was sorted to `place`."""
    return WORD * (place >> 5) + 16 * (place & LANES - 1) + (place & LANES) // 2


@routine
def _unpack(band: PackedBand, tile: int, out: int, scratch: int) -> None:
    """As `tiles.unpack_tile`, modulo 2**16."""
    number, words = tiles.class_of(band, tile), tiles.words_of(band, tile)
    program = tiles.program_at(band, number, scratch)
    if tiles.is_new(number, scratch):
        tiles.write_program(band, tile, program)
    tail, in_words = tiles.open_tail(program, words, scratch), get32(program, tiles.IN_WORDS)
    index, count = 0, get32(program, tiles.IN_ALL)
    while index < count:
        part = program + PARTS + PART * index
        offset = get32(part, 0)
        for line in range(0, WORD, 64):
            prefetch(words + offset + _AHEAD + line)
        word = _load_word((words if index < in_words else tail) + offset)
        word = _by_column(word, word) ^ tiles.TOP
        while index < count and get32(part, 0) == offset:
            (shift, done), group = tiles.places_of(part), get32(part, 3)
            bits, at = (word & get32(part, 1)) >> shift, out + WORD * group
            if not done:
                store(at, bits - (1 << tiles.width_of(band, number, group) >> 1))
            elif done < WORD_BITS:
                store(at, _load_word(at) + (bits << done))
            index, part = index + 1, part + PART
    place = 0
    for entry in range(2 * get32(band.tiles, 2 * tile + 1), 2 * get32(band.tiles, 2 * tile + 3)):
        place += get8(band.outliers, 2 * entry)
        kind = get8(band.outliers, 2 * entry + 1)
        at, row = out + _offset_of(place), kind & TILE - 1
        put16(at, row, get16(at, row) + get32(band.excesses, TILE * kind + row))


@routine
def _column_at(band: PackedBand, position: int) -> int:
    """The column that is used at this position, a multiple of `_AT_ONCE`, of the lists."""
    each_turn = band.columns // _SUMS * _AT_ONCE
    return position // each_turn * _AT_ONCE + position % each_turn // _AT_ONCE * _SUMS


@routine
def _fetch(levels: int, offsets: int) -> Any:
    """Eight columns, as [column][pair of rows]."""
    a = _join2(_load_column(levels + get32(offsets, 0)), _load_column(levels + get32(offsets, 1)))
    b = _join2(_load_column(levels + get32(offsets, 2)), _load_column(levels + get32(offsets, 3)))
    c = _join2(_load_column(levels + get32(offsets, 4)), _load_column(levels + get32(offsets, 5)))
    d = _join2(_load_column(levels + get32(offsets, 6)), _load_column(levels + get32(offsets, 7)))
    return _as_pairs(_join8(_join4(a, b), _join4(c, d)))


@routine
def _for_both_rows(address: int) -> Any:
    eight = _load8(address)
    return _doubled(eight, eight)


@routine
def _total(sums: int) -> Any:
    """Add up by halves the 64 sums of two rows, which lie as [turn][column of 8][row] with gaps between turns."""
    first = (_load16(sums) + _load16(sums + 512)) + (_load16(sums + 256) + _load16(sums + 768))
    second = (_load16(sums + 128) + _load16(sums + 640)) + (_load16(sums + 384) + _load16(sums + 896))
    eights = first + second
    fours = _low8(eights, eights) + _high8(eights, eights)
    twos = _low4(fours, fours) + _high4(fours, fours)
    return _low2(twos, twos) + _high2(twos, twos)


@routine
def _to_bfloat16(x: Any) -> Any:
    """Veltkamp's splitting: the nearest number with 8 bits of precision, and of two the even one."""
    raised = x * 65537.0
    return raised - (raised - x)


@routine
def _to_float16(x: Any) -> Any:
    return v.from_half(v.to_half(x))


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    rounded = _to_bfloat16 if variant == "bfloat16" else _to_float16
    load_inputs, emit, verdict = floats.float_loader(variant, _AT_ONCE), emitter(variant), judge(variant)

    def tile_summer(is_centred: bool) -> Any:
        @routine
        def sum_tile(band: PackedBand, levels: int, lists: int, x: int, steps: Any, centres: Any, scratch: int) -> Any:
            """The four rows' totals. Levels are read as their 2**16-fold, which `steps` and `centres` allow for."""
            even_steps, odd_steps = _even_rows(steps, steps), _odd_rows(steps, steps)
            even_centres, odd_centres = _even_rows(centres, centres), _odd_rows(centres, centres)
            length, at = 4 * band.columns, 0
            for turn in range(_SUMS // _AT_ONCE):
                even_sums, odd_sums = _repeat16(0), _repeat16(0)
                for _ in range(band.columns // _SUMS):
                    pairs = _fetch(levels, lists + at)
                    even, odd = from_signed(pairs << 16), from_signed(pairs & 0xFFFF0000)
                    if is_centred:
                        column_centres = _for_both_rows(lists + 2 * length + at)
                        even, odd = fma(even_centres, column_centres, even), fma(odd_centres, column_centres, odd)
                    column_steps, inputs = _for_both_rows(lists + length + at), _for_both_rows(x + at)
                    even_sums = fma(rounded(even * (even_steps * column_steps)), inputs, even_sums)
                    odd_sums = fma(rounded(odd * (odd_steps * column_steps)), inputs, odd_sums)
                    at += 4 * _AT_ONCE
                store(scratch + _PARTIAL + 128 * turn, even_sums)
                store(scratch + _PARTIAL + 128 * turn + 64, odd_sums)
            return _in_row_order(_total(scratch + _PARTIAL), _total(scratch + _PARTIAL + 64))

        return sum_tile

    sum_stepped, sum_centred = tile_summer(False), tile_summer(True)

    @routine
    def write_lists(job: ExactProduct, band: PackedBand, lists: int) -> None:
        """Four bytes for each column, in each of: its offset in the tile, its step, its centre, and each vector."""
        length = 4 * band.columns
        for position in range(0, band.columns, _AT_ONCE):
            column, at = _column_at(band, position), lists + 4 * position
            for lane in range(_AT_ONCE):
                put32(at, lane, _offset_of(tiles.place_of(band, column + lane)))
            steps = _factors(band.column_steps + 2 * column)
            store(at + length, _listed(steps, steps))
            if band.kind == CENTRED:
                centres = _factors(band.column_centres + 2 * column)
                store(at + 2 * length, _listed(centres, centres))
            for vector in range(job.batch):
                inputs = load_inputs(job.x + 2 * (vector * band.columns + column))
                store(at + (3 + vector) * length, _listed(inputs, inputs))

    @routine
    def row_factors(band: PackedBand, tile: int, factors: int, spare: int) -> Any:
        for slot in range(TILE):
            store(spare + 4 * slot, _factor(factors + 2 * tiles.row_of(band, tile, slot)))
        return _load4(spare)

    @routine
    def dot(job: ExactProduct, item: int, scratch: int) -> int:
        """out[b, r] = sum over c of x[b, c] * band[r, c], plus bias[r]."""
        band, begin = tiles.read_band(job.band), (job.first & -BLOCK) + item * job.blocks_per_item * BLOCK
        end = min(begin + job.blocks_per_item * BLOCK, job.last + BLOCK - 1 & -BLOCK, band.rows)
        levels, spare = tiles.begin(band, scratch), scratch + _SPARE
        lists = levels + WORD * band.groups
        write_lists(job, band, lists)
        for tile in range(begin // TILE, (end + TILE - 1) // TILE):
            _unpack(band, tile, levels, scratch)
            steps = centres = row_factors(band, tile, band.row_steps, spare) * 2.0**-16
            if band.kind == CENTRED:
                centres = row_factors(band, tile, band.row_centres, spare) * 2.0**16
            for vector in range(job.batch):
                x = lists + 4 * band.columns * (3 + vector)
                if band.kind == CENTRED:
                    store(spare, sum_centred(band, levels, lists, x, steps, centres, scratch))
                else:
                    store(spare, sum_stepped(band, levels, lists, x, steps, centres, scratch))
                for slot in range(TILE):
                    row = tiles.row_of(band, tile, slot)
                    if job.first <= row < job.last:
                        emit(job, vector, job.done + row - job.first, _load1(spare + 4 * slot))
        skipped = job.done - job.first
        return verdict(job, max(begin, job.first) + skipped, min(end, job.last) + skipped)

    return {jobs.EXACT_DOT: dot}
