"""Rows of packed levels, as integers or as exactly the values that the format defines."""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fence, get16, move, prefetch, routine
from ptwm_hf.codec.language.vector import from_signed, store, to_double
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import BLOCK, CENTRED, GROUP, LANES, ROWWISE, SORTED_TOGETHER, TILE, PackedBand, Unpack
from ptwm_hf.layouts.levels.kernels import tiles

_load_levels, _repeat_double = v.loader(types.uint32, GROUP), v.repeater(types.float64, GROUP)
_factors, _factor = v.float_loader("bfloat16", GROUP), v.float_loader("bfloat16", 1)
_bound, _spread = v.loader(types.float32, 1), v.shuffler([0] * GROUP)
_join4, _join8 = (v.shuffler(list(range(2 * lanes))) for lanes in (4, 8))
# The two steps that transpose four vectors within each run of four lanes, where shuffles are cheap.
_low, _high = (v.shuffler([i // 4 * 4 + i % 4 // 2 + 16 * (i % 2) + at for i in range(16)]) for at in (0, 2))
_low_pairs, _high_pairs = (
    v.shuffler([i // 4 * 4 + i % 2 + 16 * (i % 4 // 2) + at for i in range(16)]) for at in (0, 2)
)

_CHUNK = 256  # columns put back in order at a time, so that they and the whole tile fit the nearest cache
_ROWS, _SPARE = tiles.OWN, tiles.OWN + 4 * TILE * _CHUNK


@routine
def _every_fourth(places: int, levels: int) -> Any:
    first = _join4(tiles.load_column(levels + 16 * get16(places, 0)), tiles.load_column(levels + 16 * get16(places, 4)))
    last = _join4(tiles.load_column(levels + 16 * get16(places, 8)), tiles.load_column(levels + 16 * get16(places, 12)))
    return _join8(first, last)


@routine
def _unsort(band: PackedBand, levels: int, start: int, rows: int, ahead: int) -> None:
    """The chunk from column `start`, from [sorted column][row] to [row][column]."""
    levels += 16 * (start & -SORTED_TOGETHER)
    for column in range(start, min(start + _CHUNK, band.columns), LANES):
        prefetch(ahead + 4 * column)
        places, at = band.places + 2 * column, rows + 4 * (column - start)
        a, b = _every_fourth(places, levels), _every_fourth(places + 2, levels)
        c, d = _every_fourth(places + 4, levels), _every_fourth(places + 6, levels)
        store(at, _low_pairs(_low(a, b), _low(c, d)))
        store(at + 4 * _CHUNK, _high_pairs(_low(a, b), _low(c, d)))
        store(at + 8 * _CHUNK, _low_pairs(_high(a, b), _high(c, d)))
        store(at + 12 * _CHUNK, _high_pairs(_high(a, b), _high(c, d)))


@routine
def _repeated(one: Any) -> Any:
    return _spread(one, one)


@routine
def _stepped(band: PackedBand, levels: Any, column: int, step: Any, centre: Any) -> Any:
    return from_signed(levels) * (step * _factors(band.column_steps + 2 * column))


@routine
def _centred(band: PackedBand, levels: Any, column: int, step: Any, centre: Any) -> Any:
    shifted = from_signed(levels) + centre * _factors(band.column_centres + 2 * column)
    return shifted * (step * _factors(band.column_steps + 2 * column))


@routine
def _rowwise(band: PackedBand, levels: Any, column: int, low: Any, high: Any) -> Any:
    levels = levels + (band.top + 1 >> 1)
    step = v.quotient(to_double(high) - to_double(low), _repeat_double(band.top))
    return v.where(v.below(levels, band.top), v.to_single(to_double(low) + to_double(from_signed(levels)) * step), high)


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    size, narrow = 4 if variant == "float32" else 2, v.narrower(variant, may_be_nan=False)

    def chunk_writer(values: Any) -> Any:
        @routine
        def write(job: Unpack, band: PackedBand, row: int, start: int, levels: int, factors: Any, spare: int) -> None:
            out = job.out + size * (row - job.first) * band.columns
            for column in range(start, min(start + _CHUNK, band.columns), GROUP):
                found = narrow(values(band, _load_levels(levels + 4 * (column - start)), column, *factors))
                if column + GROUP > band.columns:
                    store(spare, found)
                    move(out + size * column, spare, size * (band.columns - column))
                elif job.past_cache and out & 63 == 0:
                    v.store_past_cache(out + size * column, found)
                else:
                    store(out + size * column, found)

        return write

    write_stepped, write_centred, write_rowwise = map(chunk_writer, (_stepped, _centred, _rowwise))

    @routine
    def write_chunk(job: Unpack, band: PackedBand, row: int, start: int, levels: int, spare: int) -> None:
        if job.as_integers:
            move(
                job.out + 4 * ((row - job.first) * band.columns + start), levels, 4 * min(_CHUNK, band.columns - start)
            )
        elif band.kind == ROWWISE:
            bounds = _repeated(_bound(band.row_steps + 4 * row)), _repeated(_bound(band.row_centres + 4 * row))
            write_rowwise(job, band, row, start, levels, bounds, spare)
        else:
            step = _repeated(_factor(band.row_steps + 2 * row))
            if band.kind == CENTRED:
                centre = _repeated(_factor(band.row_centres + 2 * row))
                write_centred(job, band, row, start, levels, (step, centre), spare)
            else:
                write_stepped(job, band, row, start, levels, (step, step), spare)

    @routine
    def unpack(job: Unpack, item: int, scratch: int) -> int:
        band, begin = tiles.read_band(job.band), (job.first & -BLOCK) + item * job.blocks_per_item * BLOCK
        levels = tiles.begin(band, scratch)
        stop = min(begin + job.blocks_per_item * BLOCK, job.last + BLOCK - 1 & -BLOCK, band.rows)
        for tile in range(begin // TILE, (stop + TILE - 1) // TILE):
            wanted = 0
            for slot in range(TILE):
                wanted |= (job.first <= tiles.row_of(band, tile, slot) < job.last) << slot
            if not wanted:
                continue
            tiles.unpack_tile(band, tile, levels, scratch)
            for start in range(0, band.columns, _CHUNK):
                _unsort(band, levels, start, scratch + _ROWS, tiles.words_of(band, tile + 1))
                for slot in range(TILE):
                    if wanted >> slot & 1:
                        chunk = scratch + _ROWS + 4 * _CHUNK * slot
                        write_chunk(job, band, tiles.row_of(band, tile, slot), start, chunk, scratch + _SPARE)
        fence()
        return 0

    return {jobs.UNPACK: unpack}
