"""Decodes tiles of levels into rows of floats, or of integers. `jobs` has the bytes.

Data in scratch: the unpacked tile, as `tile_kernels` writes it, and a *chunk* of its columns, put back in their order.

Invariant: decoded values have the bits of `Band.values`.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fence, get16, move, prefetch, routine
from ptwm_hf.codec.language.vector import from_signed, store, to_double
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels import tile_kernels as tiles
from ptwm_hf.layouts.levels.jobs import GROUP_COLUMNS, HALF_GROUP, TILE_ROWS, PackedBand, Unpack

_CHUNK_COLUMNS = 256  # are put back in order at a time, so that they and the whole tile fit the nearest cache
_CHUNK_ROW_BYTES = 4 * _CHUNK_COLUMNS
# The small arrays: a chunk as int32 [row][column], and the values of a row's last group, if it is not whole.
_CHUNK_AT = jobs.SMALL_ARRAYS_AT
_LAST_GROUP_AT = _CHUNK_AT + TILE_ROWS * _CHUNK_ROW_BYTES
assert _LAST_GROUP_AT + 4 * GROUP_COLUMNS <= jobs.PART_LISTS_AT

_load_levels, _repeat_double = v.loader(types.uint32, GROUP_COLUMNS), v.repeater(types.float64, GROUP_COLUMNS)
_load_factors, _load_factor = v.float_loader("bfloat16", GROUP_COLUMNS), v.float_loader("bfloat16", 1)
_load_float, _first_lane = v.loader(types.float32, 1), v.shuffler([0] * GROUP_COLUMNS)
_join_to8, _join_to16 = v.shuffler(list(range(8))), v.shuffler(list(range(16)))
# The two steps that transpose four vectors within each run of four lanes, where shuffles are cheap.
_low_lanes, _high_lanes, _low_pairs, _high_pairs = (
    v.shuffler([run + lane for run in (0, 4, 8, 12) for lane in lanes])
    for lanes in ([0, 16, 1, 17], [2, 18, 3, 19], [0, 1, 16, 17], [2, 3, 18, 19])
)


@routine
def _every_fourth_column(positions: int, levels: int) -> Any:
    a = tiles.load_column(levels + tiles.COLUMN_BYTES * get16(positions, 0))
    b = tiles.load_column(levels + tiles.COLUMN_BYTES * get16(positions, 4))
    c = tiles.load_column(levels + tiles.COLUMN_BYTES * get16(positions, 8))
    d = tiles.load_column(levels + tiles.COLUMN_BYTES * get16(positions, 12))
    return _join_to16(_join_to8(a, b), _join_to8(c, d))


@routine
def _unsort_chunk(band: PackedBand, levels: int, start: int, chunk: int, next_tile: int) -> None:
    """Copy the chunk that begins at column `start` from [position][row] to [row][column]."""
    levels += tiles.COLUMN_BYTES * (start & -jobs.SORTED_COLUMNS)
    for column in range(start, min(start + _CHUNK_COLUMNS, band.columns), HALF_GROUP):
        prefetch(next_tile + 4 * column)
        positions, out = band.positions + 2 * column, chunk + 4 * (column - start)
        a, b = _every_fourth_column(positions, levels), _every_fourth_column(positions + 2, levels)
        c, d = _every_fourth_column(positions + 4, levels), _every_fourth_column(positions + 6, levels)
        store(out, _low_pairs(_low_lanes(a, b), _low_lanes(c, d)))
        store(out + _CHUNK_ROW_BYTES, _high_pairs(_low_lanes(a, b), _low_lanes(c, d)))
        store(out + 2 * _CHUNK_ROW_BYTES, _low_pairs(_high_lanes(a, b), _high_lanes(c, d)))
        store(out + 3 * _CHUNK_ROW_BYTES, _high_pairs(_high_lanes(a, b), _high_lanes(c, d)))


@routine
def _for_a_group(one: Any) -> Any:
    return _first_lane(one, one)


@routine
def _scaled_values(band: PackedBand, levels: Any, column: int, scale: Any, unused: Any) -> Any:
    return from_signed(levels) * (scale * _load_factors(band.column_scales + 2 * column))


@routine
def _shifted_values(band: PackedBand, levels: Any, column: int, scale: Any, shift: Any) -> Any:
    shifted = from_signed(levels) + shift * _load_factors(band.column_shifts + 2 * column)
    return shifted * (scale * _load_factors(band.column_scales + 2 * column))


@routine
def _rowwise_values(band: PackedBand, levels: Any, column: int, minimum: Any, maximum: Any) -> Any:
    levels = levels + ((band.top + 1) >> 1)
    scale = v.quotient(to_double(maximum) - to_double(minimum), _repeat_double(band.top))
    values = v.to_single(to_double(minimum) + to_double(from_signed(levels)) * scale)
    return v.where(v.below(levels, band.top), values, maximum)


def _unpacker(dtype: str) -> Any:
    """Make the `UNPACK` kernel for values of this dtype."""
    size = 4 if dtype == "float32" else 2
    narrow = v.narrower(dtype, may_be_nan=False)

    def chunk_writer(values_of: Any) -> Any:
        @routine
        def write(job: Unpack, band: PackedBand, row: int, start: int, levels: int, factors: Any, spare: int) -> None:
            out = job.out + size * (row - job.first) * band.columns
            for column in range(start, min(start + _CHUNK_COLUMNS, band.columns), GROUP_COLUMNS):
                values = narrow(values_of(band, _load_levels(levels + 4 * (column - start)), column, *factors))
                if column + GROUP_COLUMNS > band.columns:
                    store(spare, values)
                    move(out + size * column, spare, size * (band.columns - column))
                elif job.past_cache and (out & 63) == 0:
                    v.store_past_cache(out + size * column, values)
                else:
                    store(out + size * column, values)

        return write

    write_scaled, write_shifted, write_rowwise = map(chunk_writer, (_scaled_values, _shifted_values, _rowwise_values))

    @routine
    def write_chunk(job: Unpack, band: PackedBand, row: int, start: int, levels: int, spare: int) -> None:
        """Write one row's share of a chunk to the output."""
        if job.as_integers:
            out = job.out + 4 * ((row - job.first) * band.columns + start)
            move(out, levels, 4 * min(_CHUNK_COLUMNS, band.columns - start))
        elif band.kind == jobs.ROWWISE:
            minimum = _for_a_group(_load_float(band.row_scales + 4 * row))
            maximum = _for_a_group(_load_float(band.row_shifts + 4 * row))
            write_rowwise(job, band, row, start, levels, (minimum, maximum), spare)
        else:
            scale = _for_a_group(_load_factor(band.row_scales + 2 * row))
            if band.kind == jobs.SHIFTED:
                shift = _for_a_group(_load_factor(band.row_shifts + 2 * row))
                write_shifted(job, band, row, start, levels, (scale, shift), spare)
            else:
                write_scaled(job, band, row, start, levels, (scale, scale), spare)

    @routine
    def unpack(job: Unpack, item: int, scratch: int) -> int:
        band = tiles.read_band(job.band)
        (first, last), levels = tiles.item_rows(job, band, item), tiles.open_scratch(band, scratch)
        for tile in range(first // TILE_ROWS, tiles.tiles_in(last)):
            wanted = 0  # a bit for each of the tile's rows
            for slot in range(TILE_ROWS):
                wanted |= (job.first <= tiles.row_of(band, tile, slot) < job.last) << slot
            if not wanted:
                continue
            tiles.unpack_tile(band, tile, levels, scratch)
            for start in range(0, band.columns, _CHUNK_COLUMNS):
                _unsort_chunk(band, levels, start, scratch + _CHUNK_AT, tiles.words_of(band, tile + 1))
                for slot in range(TILE_ROWS):
                    if (wanted >> slot) & 1:
                        own = scratch + _CHUNK_AT + _CHUNK_ROW_BYTES * slot
                        write_chunk(job, band, tiles.row_of(band, tile, slot), start, own, scratch + _LAST_GROUP_AT)
        fence()
        return 0

    return unpack


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    return {jobs.UNPACK: _unpacker(variant)}
