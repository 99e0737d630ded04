"""Rows of packed levels, as integers or as exactly the values that the format defines."""

from typing import Any

from numba import types

from ptwm_hf.codec import jobs, level_jobs
from ptwm_hf.codec.kernels import level_tiles as tiles
from ptwm_hf.codec.language import floats
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.floats import from_signed, to_double
from ptwm_hf.codec.language.memory import get8, get16, move, prefetch, routine
from ptwm_hf.codec.language.vector import store
from ptwm_hf.codec.level_jobs import BLOCK, CENTRED, GROUP, ROWWISE, SORTED_TOGETHER, STEPS, TILE, PackedBand, Unpack

_load_levels, _repeat_double = v.loader(types.uint32, GROUP), v.repeater(types.float64, GROUP)
_factors, _factor = floats.float_loader("bfloat16", GROUP), floats.float_loader("bfloat16", 1)
_bound, _spread = v.loader(types.float32, 1), v.shuffler([0] * GROUP)
_join4, _join8, _join16, _join32 = (v.shuffler(list(range(2 * lanes))) for lanes in (4, 8, 16, 32))
_row0, _row1, _row2, _row3 = (v.shuffler(list(range(row, 64, TILE))) for row in range(TILE))


@routine
def _four_columns(places: int, levels: int) -> Any:
    first = _join4(tiles.load_column(levels + 16 * get16(places, 0)), tiles.load_column(levels + 16 * get16(places, 1)))
    last = _join4(tiles.load_column(levels + 16 * get16(places, 2)), tiles.load_column(levels + 16 * get16(places, 3)))
    return _join8(first, last)


@routine
def _unsort(band: PackedBand, levels: int, rows: int, ahead: int) -> None:
    """From [sorted column][row] to [row][column]."""
    stride = 4 * GROUP * band.groups
    for group in range(band.groups):
        prefetch(ahead + 192 * group)
        prefetch(ahead + 192 * group + 64)
        prefetch(ahead + 192 * group + 128)
        places, start = band.places + 2 * GROUP * group, levels + 16 * (GROUP * group & -SORTED_TOGETHER)
        low = _join16(_four_columns(places, start), _four_columns(places + 8, start))
        both = _join32(low, _join16(_four_columns(places + 16, start), _four_columns(places + 24, start)))
        at = rows + 4 * GROUP * group
        store(at, _row0(both, both))
        store(at + stride, _row1(both, both))
        store(at + 2 * stride, _row2(both, both))
        store(at + 3 * stride, _row3(both, both))


@routine
def _repeated(one: Any) -> Any:
    return _spread(one, one)


@routine
def _stepped(band: PackedBand, levels: Any, group: int, step: Any, centre: Any) -> Any:
    return from_signed(levels) * (step * _factors(band.column_steps + 2 * GROUP * group))


@routine
def _centred(band: PackedBand, levels: Any, group: int, step: Any, centre: Any) -> Any:
    shifted = from_signed(levels) + centre * _factors(band.column_centres + 2 * GROUP * group)
    return shifted * (step * _factors(band.column_steps + 2 * GROUP * group))


@routine
def _rowwise(band: PackedBand, levels: Any, group: int, low: Any, high: Any) -> Any:
    levels = levels + (band.top + 1 >> 1)
    step = floats.quotient(to_double(high) - to_double(low), _repeat_double(band.top))
    return v.where(
        v.below(levels, band.top), floats.to_single(to_double(low) + to_double(from_signed(levels)) * step), high
    )


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size, narrow = 4 if variant == "float32" else 2, floats.narrower(variant, may_be_nan=False)

    def row_writer(values: Any) -> Any:
        @routine
        def write(band: PackedBand, levels: int, first: Any, second: Any, out: int, scratch: int) -> None:
            whole = band.columns // GROUP
            for group in range(whole):
                found = values(band, _load_levels(levels + 4 * GROUP * group), group, first, second)
                store(out + size * GROUP * group, narrow(found))
            if whole < band.groups:
                store(
                    scratch + tiles.OWN,
                    narrow(values(band, _load_levels(levels + 4 * GROUP * whole), whole, first, second)),
                )
                move(out + size * GROUP * whole, scratch + tiles.OWN, size * (band.columns % GROUP))

        return write

    write_stepped, write_centred, write_rowwise = map(row_writer, (_stepped, _centred, _rowwise))

    @routine
    def write_row(job: Unpack, band: PackedBand, row: int, levels: int, scratch: int) -> None:
        out = job.out + (row - job.first) * band.columns * (4 if job.as_integers else size)
        if job.as_integers:
            move(out, levels, 4 * band.columns)
        elif band.kind == ROWWISE:
            low, high = _repeated(_bound(band.row_steps + 4 * row)), _repeated(_bound(band.row_centres + 4 * row))
            write_rowwise(band, levels, low, high, out, scratch)
        else:
            step = _repeated(_factor(band.row_steps + 2 * row))
            if band.kind == STEPS:
                write_stepped(band, levels, step, step, out, scratch)
            elif band.kind == CENTRED:
                write_centred(band, levels, step, _repeated(_factor(band.row_centres + 2 * row)), out, scratch)

    @routine
    def unpack(job: Unpack, item: int, scratch: int) -> int:
        band, start = tiles.read_band(job.band), (job.first & -BLOCK) + item * job.blocks_per_item * BLOCK
        levels = tiles.begin(band, scratch)
        rows, stop = levels + 256 * band.groups, min(start + job.blocks_per_item * BLOCK, job.last + BLOCK - 1 & -BLOCK)
        for tile in range(start // TILE, (min(stop, band.rows) + TILE - 1) // TILE):
            is_unpacked = False
            for slot in range(min(TILE, band.rows - TILE * tile)):
                row = (TILE * tile & -BLOCK) + get8(band.order, TILE * tile + slot)
                if job.first <= row < job.last:
                    if not is_unpacked:
                        tiles.unpack_tile(band, tile, levels, scratch)
                        _unsort(band, levels, rows, tiles.words_of(band, tile + 1))
                        is_unpacked = True
                    write_row(job, band, row, rows + 4 * GROUP * band.groups * slot, scratch)
        return 0

    return {level_jobs.UNPACK: unpack}
