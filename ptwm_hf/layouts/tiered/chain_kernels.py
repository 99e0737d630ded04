"""A bfloat16 product that sums as oneDNN does on a CPU with AVX-512's bfloat16 instructions.

There each lane of a register belongs to one row, and takes that row's columns two at a time, in order. After a
chain of some hundred columns its sum is added to the row's total, and a new chain starts. So rows are decoded
into a band in scratch, and read from there as columns.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import TIER_SCRATCH, Kernel
from ptwm_hf.codec.kernels import tier_blocks
from ptwm_hf.codec.kernels.fields import interleave, top_bits
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import routine
from ptwm_hf.codec.language.vector import store
from ptwm_hf.layouts.tiered import jobs
from ptwm_hf.layouts.tiered.jobs import CHAIN_ROWS, CHAIN_STEP, MAX_BATCH, TierProduct
from ptwm_hf.layouts.tiered.kernels import RowPiece, emitter, judge, load_group_bytes, piece_walker

_load_sums, _load_band_sums, _load_sum = (v.loader(types.float32, lanes) for lanes in (16, CHAIN_ROWS, 1))
_repeat = v.repeater(types.float32, CHAIN_ROWS)
_SUMS = tier_blocks.TILE_WORDS  # float32 [vector, row], of the chain at hand
_TOTALS = _SUMS + 4 * MAX_BATCH * CHAIN_ROWS
_emit, _verdict = emitter("bfloat16"), judge("bfloat16")


@routine
def _stride(job: TierProduct) -> int:
    """Return the bytes between the rows of the band. Padding keeps them out of one another's cache sets."""
    return 2 * job.columns + 64


@routine
def _sum_chain(job: TierProduct, start: int, stop: int, scratch: int) -> None:
    for vector in range(job.batch):
        store(scratch + _SUMS + 4 * CHAIN_ROWS * vector, _repeat(0.0))
    for column in range(start, stop, 32):
        for row in range(0, CHAIN_ROWS, 16):  # independent sums, which hide each other's latency
            pairs = v.load_columns(scratch + TIER_SCRATCH + row * _stride(job) + 2 * column, _stride(job))
            for vector in range(job.batch):
                kept, x = scratch + _SUMS + 4 * (CHAIN_ROWS * vector + row), job.x + 2 * (vector * job.columns + column)
                store(kept, v.add_pairs(_load_sums(kept), pairs, x))
    for at in range(scratch, scratch + 4 * CHAIN_ROWS * job.batch, 4 * CHAIN_ROWS):
        sums_of_chain = _load_band_sums(at + _SUMS)
        store(at + _TOTALS, _load_band_sums(at + _TOTALS) + sums_of_chain if start else sums_of_chain)


@routine
def _sum_band(job: TierProduct, first: int, count: int, scratch: int) -> None:
    """Sum a band's rows. An item's last band may be short: its spare rows hold anything, and their sums are dropped."""
    start, whole = 0, job.columns & -CHAIN_STEP
    while start < job.columns:
        stop = min(start + job.chain, whole) if start < whole else job.columns
        _sum_chain(job, start, stop, scratch)
        start = stop
    for vector in range(job.batch):
        for i in range(count):
            _emit(job, vector, first + i, _load_sum(scratch + _TOTALS + 4 * (CHAIN_ROWS * vector + i)))


@routine
def _add_piece(job: TierProduct, piece: RowPiece, palette: Any, deeper: int, scratch: int) -> int:
    place, top = piece.row % CHAIN_ROWS, top_bits()  # items start at multiples of CHAIN_ROWS
    words = scratch + TIER_SCRATCH + place * _stride(job) + 128 * piece.column
    for g in range(piece.groups):
        low, high, deeper = load_group_bytes(piece, g, palette, deeper, top)
        store(words + 128 * g, interleave(low, high))
    if piece.column + piece.groups == job.columns >> 6 and (place == CHAIN_ROWS - 1 or piece.row == piece.last - 1):
        _sum_band(job, piece.row - place, place + 1, scratch)
    return deeper


_walk = piece_walker(_add_piece)


@routine
def dot(job: TierProduct, item: int, scratch: int) -> int:
    """Multiply as `kernels.dot` does, for the matrices that `piece_walker` serves."""
    row = item * job.rows_per_item
    last = min(row + job.rows_per_item, job.rows)
    return _walk(job, tier_blocks.read_stream(job.stream), row, last, scratch) or _verdict(job, row, last)


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    return {jobs.CHAINED_DOT: dot}
