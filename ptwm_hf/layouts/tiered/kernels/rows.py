"""What the product kernels share: walking the rows of a tiered stream, and finishing a row's sum."""

from typing import Any, NamedTuple

from numba import types

from ptwm_hf.codec.jobs import TIER_BLOCK, TierStream
from ptwm_hf.codec.kernels import tier_blocks
from ptwm_hf.codec.kernels.fields import PACE, bfloat16_bytes
from ptwm_hf.codec.kernels.tier_blocks import STARTS, TILE_SYMBOLS, width_of
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import get16, get64, opaque, prefetch, routine
from ptwm_hf.layouts.tiered.jobs import DOUBTFUL, MALFORMED, TierProduct

_as_floats, _as_integers = v.viewer(types.float32), v.viewer(types.uint32)
_to_integers, _to_halves, _one_lane = v.resizer(types.uint32), v.resizer(types.uint16), v.repeater(types.uint32, 1)
_BLOCK, _TILE = TIER_BLOCK // 64, tier_blocks.TILE // 64  # in groups


def conversions(dtype: str) -> tuple[int, Any, Any]:
    """The word size; `widen(lanes)`, which makes a loader of float32; and `narrow`, which rounds back."""

    def widen(lanes: int) -> Any:
        load = v.loader(types.float32 if dtype == "float32" else types.uint16, lanes)
        if dtype == "bfloat16":
            return routine(lambda address: _as_floats(_to_integers(load(address)) << 16))
        return routine(lambda address: v.from_half(load(address))) if dtype == "float16" else load

    def to_bfloat16(x: Any) -> Any:
        bits = _as_integers(x)
        rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        return _to_halves(v.where(v.below(bits & 0x7FFFFFFF, 0x7F800001), rounded, bits >> 16 | 0x40))

    narrow = {"bfloat16": routine(to_bfloat16), "float16": v.to_half, "float32": _as_floats}[dtype]
    return 4 if dtype == "float32" else 2, widen, narrow


def emitter(dtype: str) -> Any:
    """`emit(job, vector, row, total)`: adds the bias in float32, rounds once, and stores."""
    size, widen, narrow = conversions(dtype)
    load_one = widen(1)

    @routine
    def emit(job: TierProduct, vector: int, row: int, total: Any) -> None:
        if job.bias:
            total = total + load_one(job.bias + row * size)
        v.store(job.out + (vector * job.rows + row) * size, narrow(total))

    return emit


def judge(dtype: str) -> Any:
    """`verdict(job, row, last)`: the status of these finished rows of 16-bit results.

    Libraries that sum in one order still differ in a NaN's bits, in the sign of a zero, and in flushing tiny results.
    And if a thread flushes denormals, it matters which thread took which row.
    """
    tiny, infinite = (0x0080, 0x7F80) if dtype == "bfloat16" else (0, 0x7C00)

    @routine
    def verdict(job: TierProduct, row: int, last: int) -> int:
        if not job.strict:
            return 0
        least = _as_floats(_one_lane(opaque(1)))
        doubts = v.bits(v.equal(_as_integers(least + least), opaque(0)))
        for vector in range(job.batch):
            for at in range(vector * job.rows + row, vector * job.rows + last):
                word = get16(job.out, at)
                doubts += (word != 0) & ((word & 0x7FFF <= tiny) | (word & 0x7FFF >= infinite))
        return DOUBTFUL if doubts else 0

    return verdict


class Run(NamedTuple):
    """Groups that lie in one row and one block."""

    row: int
    last: int  # the row after the item's
    column: int  # in groups
    groups: int
    direct: int  # 1: `source` holds the planes of tier 0, of width 2; 0: it holds the symbols
    source: int
    raw: int
    ahead: int


@routine
def load_group(run: Run, g: int, palette: Any, deeper: int, top: Any) -> Any:
    """The low and the high bytes of a run's group `g`, and how far `deeper` was read. Take the groups in order."""
    prefetch(run.ahead + (PACE << run.direct) * g)
    if run.direct:
        prefetch(run.ahead + 2 * PACE * g + PACE)
        symbols, deeper = tier_blocks.resolve_group(run.source + 16 * g, 2, palette, deeper)
    else:
        symbols = v.load_bytes(run.source + 64 * g)
    low, high = bfloat16_bytes(symbols, v.load_bytes(run.raw + 64 * g), top)
    return low, high, deeper


def run_walker(use_run: Any) -> Any:
    """`walk(job, stream, row, last, scratch)`, for bfloat16's usual fields and rows of whole groups.

    It calls `use_run(job, run, palette, deeper, scratch)`, which returns the `deeper` of its last `load_group`.
    With AVX-512 the symbols stay in registers. Elsewhere there are too few, and a tile is resolved first.
    """
    open_block, resolve = tier_blocks.block_opener(True), tier_blocks.resolver(True)

    @routine
    def walk(job: TierProduct, s: TierStream, row: int, last: int, scratch: int) -> int:
        at, stop = (job.start + row * job.columns) >> 6, (job.start + last * job.columns) >> 6
        symbols, palette, width = scratch + TILE_SYMBOLS, tier_blocks.load_palette(s.code, 1), width_of(s.code, 0)
        direct, column = v.can_expand() != 0 and width == 2 and job.batch == 1, 0
        while at < stop:
            block, g = at // _BLOCK, at % _BLOCK
            end, raw = min(g + stop - at, _BLOCK), job.origin + get64(s.offsets, block)
            at += end - g
            ahead = job.origin + get64(s.offsets, block + 1) if at < stop else raw
            deeper = open_block(s, job.origin, block, 64 * g, ahead, scratch)
            if not deeper:
                return MALFORMED
            planes, first, ready = get64(scratch + STARTS, 0), g, end if direct else g
            while g < end:
                if g == ready:
                    first, ready = g, min(g + _TILE, end)
                    deeper = resolve(
                        planes + 8 * width * g, s.code, ready - g, 1, deeper, symbols, ahead + 2 * PACE * g
                    )
                groups = min(ready - g, (job.columns >> 6) - column)
                if direct:
                    run = Run(row, last, column, groups, 1, planes + 16 * g, raw + 64 * g, ahead + 2 * PACE * g)
                    deeper = use_run(job, run, palette, deeper, scratch)
                else:
                    source = symbols + 64 * (g - first)
                    run = Run(row, last, column, groups, 0, source, raw + 64 * g, ahead + PACE * (ready + g))
                    use_run(job, run, palette, deeper, scratch)
                g, column = g + groups, column + groups
                if column == job.columns >> 6:
                    row, column = row + 1, 0
        return 0

    return walk
