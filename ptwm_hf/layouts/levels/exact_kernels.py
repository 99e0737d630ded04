"""A matmul from packed levels that has the bits of torch's own with the decoded weight. `jobs` has the bytes.

Each weight is rounded to the dtype, as decoding would, but never leaves the registers. The sums follow torch's order:
a row has 64 of them, one for each column modulo 64, which are added up by halves at the end. Registers hold 8 of the 64
for a tile's four rows, so a tile takes 8 *turns*, and each turn takes 8 columns of every 64.

Data in scratch:

- A tile's levels as int16 `[group][column of 16][half][row]`, so that the four rows of a column are one load.
- The *column lists*, written once for each matmul, with four bytes a column, in the order in which the turns use
  them: the column's offset in that tile; its scale; its shift; and then its value in each row of x.

Invariants: the dtype has 16 bits, the levels fit 16 bits, rows are whole multiples of 64, and the band is not ROWWISE.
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
from ptwm_hf.layouts.levels import tile_kernels as tiles
from ptwm_hf.layouts.levels.jobs import GROUP_COLUMNS, HALF_GROUP, TILE_ROWS, TILE_WORD_BYTES, ExactMatmul, PackedBand
from ptwm_hf.layouts.tiered.kernels import emitter, judge

_SUMS, _SUMS_IN_A_TURN = 64, 8  # of a row
_AHEAD = 4096  # bytes between the words being unpacked and those being fetched
_COLUMN_BYTES = 2 * TILE_ROWS
_SCALES, _SHIFTS, _INPUTS = 1, 2, 3  # the column lists that follow that of the offsets
# The small arrays: float32 [turn][even or odd rows][column of 8][row of 2], and a float32 for each row.
_TURN_BYTES = 4 * TILE_ROWS * _SUMS_IN_A_TURN
_SUMS_AT = jobs.SMALL_ARRAYS_AT
_SPARE_AT = _SUMS_AT + 4 * TILE_ROWS * _SUMS
assert _SPARE_AT + 4 * TILE_ROWS <= jobs.PART_LISTS_AT

_load_word = v.loader(types.uint16, TILE_WORD_BYTES // 2)
# From a tile word's [run][row][lane of 8][half] to [column][half][row]. These shuffles stay within 128 bits.
_IN_FIRST_ROW = [64 * (lane // 8) + 2 * (lane % 8) + half for lane in tiles.LANE_OF for half in (0, 1)]
_by_column = v.shuffler([index + 16 * row for index in _IN_FIRST_ROW for row in range(TILE_ROWS)])
_load_column, _as_pairs = v.loader(types.uint64, 1), v.viewer(types.uint32)
# The number in each name is that of the result's lanes.
_join2, _join4, _join8 = (v.shuffler(list(range(lanes))) for lanes in (2, 4, 8))
_load1, _load4, _load8, _load16 = (v.loader(types.float32, lanes) for lanes in (1, 4, 8, 16))
_fill16 = v.repeater(types.float32, 16)
_factors1, _factors8 = floats.float_loader("bfloat16", 1), floats.float_loader("bfloat16", 8)
_low8, _low4, _low2 = (v.shuffler(list(range(lanes))) for lanes in (8, 4, 2))
_high8, _high4, _high2 = (v.shuffler(list(range(lanes, 2 * lanes))) for lanes in (8, 4, 2))
# Eight columns' numbers are listed as 0 4 1 5 2 6 3 7: doubling them then takes the cheapest shuffles.
_as_listed = v.shuffler([0, 4, 1, 5, 2, 6, 3, 7])
_doubled = v.shuffler([0, 0, 2, 2, 4, 4, 6, 6, 1, 1, 3, 3, 5, 5, 7, 7])
_even_rows, _odd_rows = v.shuffler([0, 2] * _SUMS_IN_A_TURN), v.shuffler([1, 3] * _SUMS_IN_A_TURN)
_in_row_order = v.shuffler([0, 2, 1, 3])


@routine
def _offset_of(position: int) -> int:
    """Where the column at this position lies in the unpacked tile."""
    group, half, column = position // GROUP_COLUMNS, (position // HALF_GROUP) % 2, position % HALF_GROUP
    return TILE_WORD_BYTES * group + _COLUMN_BYTES * (2 * column + half)


@routine
def _unpack_tile(band: PackedBand, tile: int, out: int, scratch: int) -> None:
    """Write the tile's levels to `out`, as int16. Each tile word is loaded and shuffled once, for all its parts."""
    tile_class, words = tiles.class_of(band, tile), tiles.words_of(band, tile)
    parts = tiles.part_list(band, tile, scratch)[0]
    tail, word_parts = tiles.open_tail(parts, words, scratch), get32(parts, tiles.WORD_PARTS)
    index, count = 0, get32(parts, tiles.ALL_PARTS)
    while index < count:
        part = tiles.part_at(parts, index)
        offset = get32(part, tiles.OFFSET)
        for line in range(0, TILE_WORD_BYTES, 64):
            prefetch(words + offset + _AHEAD + line)
        word = _load_word((words if index < word_parts else tail) + offset)
        word = _by_column(word, word) ^ tiles.TOP_BIT
        while index < count and get32(part, tiles.OFFSET) == offset:
            (in_word, in_field), group = tiles.low_bits_of(part), get32(part, tiles.GROUP)
            bits, own = (word & get32(part, tiles.MASK)) >> in_word, out + TILE_WORD_BYTES * group
            if not in_field:
                half_range = (1 << tiles.width_of(band, tile_class, group)) >> 1
                store(own, bits - half_range)
            elif in_field < jobs.WORD_BITS:
                store(own, _load_word(own) + (bits << in_field))
            index, part = index + 1, part + jobs.PART_BYTES
    position = 0
    for outlier in range(tiles.outliers_of(band, tile), tiles.outliers_of(band, tile + 1), 2):
        position += get8(outlier, 0)
        column, code = out + _offset_of(position), get8(outlier, 1)
        row = code % TILE_ROWS
        put16(column, row, get16(column, row) + get32(band.outlier_values, TILE_ROWS * code + row))


@routine
def _column_listed_at(band: PackedBand, index: int) -> int:
    """The column at this index of the column lists, which is a multiple of `_SUMS_IN_A_TURN`."""
    columns_in_a_turn = band.columns // _SUMS * _SUMS_IN_A_TURN
    turn, within = index // columns_in_a_turn, index % columns_in_a_turn
    return turn * _SUMS_IN_A_TURN + within // _SUMS_IN_A_TURN * _SUMS


@routine
def _eight_columns(levels: int, offsets: int) -> Any:
    """Load the levels at eight offsets, as [column][pair of rows]."""
    a = _join2(_load_column(levels + get32(offsets, 0)), _load_column(levels + get32(offsets, 1)))
    b = _join2(_load_column(levels + get32(offsets, 2)), _load_column(levels + get32(offsets, 3)))
    c = _join2(_load_column(levels + get32(offsets, 4)), _load_column(levels + get32(offsets, 5)))
    d = _join2(_load_column(levels + get32(offsets, 6)), _load_column(levels + get32(offsets, 7)))
    return _as_pairs(_join8(_join4(a, b), _join4(c, d)))


@routine
def _for_two_rows(address: int) -> Any:
    """Load eight columns' numbers from a column list, each twice."""
    eight = _load8(address)
    return _doubled(eight, eight)


@routine
def _turns_apart(sums: int, turn: int) -> Any:
    """Add the sums of a turn to those that are 32 columns on."""
    return _load16(sums + _TURN_BYTES * turn) + _load16(sums + _TURN_BYTES * (turn + 4))


@routine
def _add_by_halves(sums: int) -> Any:
    """Add up the 64 sums of each of two rows."""
    eights = (_turns_apart(sums, 0) + _turns_apart(sums, 2)) + (_turns_apart(sums, 1) + _turns_apart(sums, 3))
    fours = _low8(eights, eights) + _high8(eights, eights)
    twos = _low4(fours, fours) + _high4(fours, fours)
    return _low2(twos, twos) + _high2(twos, twos)


@routine
def _row_factors(band: PackedBand, tile: int, factors: int, spare: int) -> Any:
    """Load the scales or the shifts of the tile's rows."""
    for slot in range(TILE_ROWS):
        store(spare + 4 * slot, _factors1(factors + 2 * tiles.row_of(band, tile, slot)))
    return _load4(spare)


@routine
def _to_bfloat16(x: Any) -> Any:
    """Round to 8 bits of precision, with ties to even. This is Veltkamp's splitting."""
    raised = x * 65537.0
    return raised - (raised - x)


@routine
def _to_float16(x: Any) -> Any:
    return v.from_half(v.to_half(x))


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    rounded = _to_bfloat16 if variant == "bfloat16" else _to_float16
    load_inputs, emit, verdict = floats.float_loader(variant, 8), emitter(variant), judge(variant)

    def tile_summer(is_shifted: bool) -> Any:
        @routine
        def sum_tile(band: PackedBand, levels: int, lists: int, x: int, scales: Any, shifts: Any, sums: int) -> Any:
            """The four rows' totals. Levels are read as their 2**16-fold, which `scales` and `shifts` allow for."""
            even_scales, odd_scales = _even_rows(scales, scales), _odd_rows(scales, scales)
            even_shifts, odd_shifts = _even_rows(shifts, shifts), _odd_rows(shifts, shifts)
            list_bytes, at = 4 * band.columns, 0
            for turn in range(_SUMS // _SUMS_IN_A_TURN):
                even_sums, odd_sums = _fill16(0), _fill16(0)
                for _ in range(band.columns // _SUMS):
                    pairs = _eight_columns(levels, lists + at)
                    even, odd = from_signed(pairs << 16), from_signed(pairs & 0xFFFF0000)
                    if is_shifted:
                        column_shifts = _for_two_rows(lists + _SHIFTS * list_bytes + at)
                        even, odd = fma(even_shifts, column_shifts, even), fma(odd_shifts, column_shifts, odd)
                    column_scales, inputs = _for_two_rows(lists + _SCALES * list_bytes + at), _for_two_rows(x + at)
                    even_sums = fma(rounded(even * (even_scales * column_scales)), inputs, even_sums)
                    odd_sums = fma(rounded(odd * (odd_scales * column_scales)), inputs, odd_sums)
                    at += 4 * _SUMS_IN_A_TURN
                store(sums + _TURN_BYTES * turn, even_sums)
                store(sums + _TURN_BYTES * turn + _TURN_BYTES // 2, odd_sums)
            return _in_row_order(_add_by_halves(sums), _add_by_halves(sums + _TURN_BYTES // 2))

        return sum_tile

    sum_scaled, sum_shifted = tile_summer(False), tile_summer(True)

    @routine
    def write_column_lists(job: ExactMatmul, band: PackedBand, lists: int) -> None:
        list_bytes = 4 * band.columns
        for index in range(0, band.columns, _SUMS_IN_A_TURN):
            column, out = _column_listed_at(band, index), lists + 4 * index
            for lane in range(_SUMS_IN_A_TURN):
                put32(out, lane, _offset_of(tiles.position_of(band, column + lane)))
            scales = _factors8(band.column_scales + 2 * column)
            store(out + _SCALES * list_bytes, _as_listed(scales, scales))
            if band.kind == jobs.SHIFTED:
                shifts = _factors8(band.column_shifts + 2 * column)
                store(out + _SHIFTS * list_bytes, _as_listed(shifts, shifts))
            for b in range(job.batch):
                inputs = load_inputs(job.x + 2 * (b * band.columns + column))
                store(out + (_INPUTS + b) * list_bytes, _as_listed(inputs, inputs))

    @routine
    def dot(job: ExactMatmul, item: int, scratch: int) -> int:
        """out[b, r] = sum over c of x[b, c] * band[r, c], plus bias[r]."""
        band, sums, spare = tiles.read_band(job.band), scratch + _SUMS_AT, scratch + _SPARE_AT
        (begin, end), levels = tiles.item_rows(job, band, item), tiles.open_scratch(band, scratch)
        lists = levels + jobs.tile_bytes(band.groups) // 2
        write_column_lists(job, band, lists)
        to_matrix_row = job.done - job.first
        for tile in range(begin // TILE_ROWS, tiles.tiles_in(end)):
            _unpack_tile(band, tile, levels, scratch)
            scales = shifts = _row_factors(band, tile, band.row_scales, spare) * 2.0**-16
            if band.kind == jobs.SHIFTED:
                shifts = _row_factors(band, tile, band.row_shifts, spare) * 2.0**16
            for b in range(job.batch):
                x = lists + (_INPUTS + b) * 4 * band.columns
                if band.kind == jobs.SHIFTED:
                    store(spare, sum_shifted(band, levels, lists, x, scales, shifts, sums))
                else:
                    store(spare, sum_scaled(band, levels, lists, x, scales, shifts, sums))
                for slot in range(TILE_ROWS):
                    row = tiles.row_of(band, tile, slot)
                    if job.first <= row < job.last:
                        emit(job, b, row + to_matrix_row, _load1(spare + 4 * slot))
        return verdict(job, max(begin, job.first) + to_matrix_row, min(end, job.last) + to_matrix_row)

    return {jobs.EXACT_DOT: dot}
