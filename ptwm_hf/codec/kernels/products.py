"""Matrix products computed from a tiered stream, for a few vectors at a time, accumulating in float32.

Weights are decoded a block at a time and used while they are in the cache; the matrix never exists.
Scratch holds the decoder's own, then the vectors as float32, then the decoded words not yet used.
"""

from typing import Any

from numba import types

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import TIER_BLOCK, TIER_SCRATCH, Product, TierStream
from ptwm_hf.codec.kernels import tier_blocks
from ptwm_hf.codec.kernels.fields import bfloat16_bytes, read_masks
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get64, groups_of, move, prefetch, routine
from ptwm_hf.codec.language.vector import fma, load_bytes, store, total

_floats, _zeros = v.loader(types.float32, 64), v.repeater(types.float32, 64)
_as_floats, _as_integers = v.viewer(types.float32), v.viewer(types.uint32)
_to_integers, _to_halves = v.resizer(types.uint32), v.resizer(types.uint16)
_both, _first_lane = v.shuffler(list(range(64))), v.shuffler([0] * 64)
_TAIL = TIER_SCRATCH - 256  # room for a row's last, partial, group
# Interleaving within each 16 bytes is what x86 does in one instruction; the vectors are reordered to match.
_pair_up = v.shuffler([i // 16 % 4 * 16 + i // 64 * 8 + i % 16 // 2 + 64 * (i % 2) for i in range(128)])
_ORDER = [i // 4 % 4 * 16 + i // 16 % 2 * 8 + i % 4 * 2 + i // 32 for i in range(64)]
_reorder = v.shuffler(_ORDER)


def _conversions(dtype: str) -> tuple[int, Any, Any]:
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


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size, widen, narrow = _conversions(variant)
    load_group, load_one = widen(64), widen(1)
    decode_span, open_block, resolve = (
        tier_blocks.span_decoder(size, True),
        tier_blocks.block_opener(True),
        tier_blocks.resolver(True),
    )
    is_bfloat16 = variant == "bfloat16"

    @routine
    def load_tail(words: int, count: int, scratch: int) -> Any:
        fill(scratch + _TAIL, 0, 256)
        move(scratch + _TAIL, words, count * size)
        return load_group(scratch + _TAIL)

    @routine
    def emit(job: Product, vector: int, row: int, sums: Any) -> None:
        result = total(sums)
        if job.bias:
            result = result + load_one(job.bias + row * size)
        store(job.out + (vector * job.rows + row) * size, narrow(result))

    @routine
    def dot_row(job: Product, row: int, words: int, vectors: int, scratch: int) -> None:
        whole, groups = job.columns >> 6, groups_of(job.columns)
        for vector in range(job.batch):
            x, sums = vectors + vector * groups * 256, _zeros(0)
            for g in range(whole):
                sums = fma(load_group(words + g * 64 * size), _floats(x + 256 * g), sums)
            if whole < groups:
                tail = load_tail(words + whole * 64 * size, job.columns & 63, scratch)
                sums = fma(tail, _floats(x + 256 * whole), sums)
            emit(job, vector, row, sums)

    @routine
    def add_row(job: Product, row: int, words: int, sums: int, scratch: int) -> None:
        whole, groups = job.columns >> 6, groups_of(job.columns)
        for vector in range(job.batch):
            x, y = load_one(job.x + (vector * job.rows + row) * size), sums + vector * groups * 256
            factor = _first_lane(x, x)
            for g in range(whole):
                store(y + 256 * g, fma(load_group(words + g * 64 * size), factor, _floats(y + 256 * g)))
            if whole < groups:
                tail = load_tail(words + whole * 64 * size, job.columns & 63, scratch)
                store(y + 256 * whole, fma(tail, factor, _floats(y + 256 * whole)))

    def row_walker(use_row: Any) -> Any:
        @routine
        def walk(job: Product, s: TierStream, row: int, last: int, state: int, scratch: int) -> int:
            pending = scratch + TIER_SCRATCH + job.batch * groups_of(job.columns) * 256
            at, stop, held = job.start + row * job.columns, job.start + last * job.columns, 0
            while at < stop:
                block, first = at // TIER_BLOCK, at % TIER_BLOCK
                count = min(TIER_BLOCK - first, stop - at)
                out, ahead = pending + held * size, job.origin + get64(s.offsets, block + 1)
                if not decode_span(s, job.origin, block, first, first + count, out, ahead, scratch):
                    return 1
                at, held, used = at + count, held + count, 0
                while held - used >= job.columns:
                    use_row(job, row, pending + used * size, state, scratch)
                    row, used = row + 1, used + job.columns
                if used:
                    held -= used
                    move(pending, pending + used * size, held * size)
            return 0

        return walk

    walk_dots, walk_sums = row_walker(dot_row), row_walker(add_row)

    @routine
    def dot_bfloat16(job: Product, s: TierStream, row: int, last: int, x: int, scratch: int) -> int:
        """One vector, and rows of whole groups: weights go from the stream to the sums without being stored."""
        groups, width, symbols = job.columns >> 6, tier_blocks.width_of(s.code, 0), scratch + tier_blocks.TILE_SYMBOLS
        for g in range(groups):
            store(x + 256 * g, _reorder(_floats(x + 256 * g), _zeros(0)))
        at, stop = (job.start + row * job.columns) >> 6, (job.start + last * job.columns) >> 6
        sums, column = _zeros(0), 0
        for block in range(at // (TIER_BLOCK // 64), (stop - 1) // (TIER_BLOCK // 64) + 1):
            deeper = open_block(s, job.origin, block, scratch)
            if not deeper:
                return 1
            raw, planes = job.origin + get64(s.offsets, block), get64(scratch + tier_blocks.STARTS, 0)
            ahead, base = job.origin + get64(s.offsets, block + 1), block * (TIER_BLOCK // 64)
            for first in range(0, min(stop - base, TIER_BLOCK // 64), tier_blocks.TILE // 64):
                end = min(first + tier_blocks.TILE // 64, stop - base)
                deeper = resolve(planes + 8 * width * first, width, end - first, s.code, deeper, symbols)
                for g in range(max(first, at - base), end):
                    prefetch(ahead + 96 * g)
                    prefetch(ahead + 96 * g + 64)
                    low, high = bfloat16_bytes(load_bytes(symbols + 64 * (g - first)), load_bytes(raw + 64 * g))
                    pairs = _as_integers(_pair_up(low, high))
                    sums = fma(_as_floats(_both(pairs << 16, pairs & 0xFFFF0000)), _floats(x + 256 * column), sums)
                    column += 1
                    if column == groups:
                        emit(job, 0, row, sums)
                        sums, column, row = _zeros(0), 0, row + 1
        return 0

    @routine
    def dot(job: Product, item: int, scratch: int) -> int:
        """out[b, r] = sum over c of x[b, c] * matrix[r, c], plus bias[r]."""
        s, row = tier_blocks.read_stream(job.stream), item * job.rows_per_item
        last, groups = min(row + job.rows_per_item, job.rows), groups_of(job.columns)
        vectors = scratch + TIER_SCRATCH
        for vector in range(job.batch):
            for g in range(groups):
                words, count = job.x + (vector * job.columns + 64 * g) * size, job.columns - 64 * g
                group = load_group(words) if count >= 64 else load_tail(words, count, scratch)
                store(vectors + 256 * (vector * groups + g), group)
        if is_bfloat16 and job.batch == 1 and (job.columns | job.start) & 63 == 0 and read_masks(s.masks).is_bfloat16:
            return dot_bfloat16(job, s, row, last, vectors, scratch)
        return walk_dots(job, s, row, last, vectors, scratch)

    @routine
    def weighted_rows(job: Product, item: int, scratch: int) -> int:
        """out[item, b, c] += sum over the item's r of x[b, r] * matrix[r, c], in float32 and whole groups."""
        row, sums = item * job.rows_per_item, job.out + item * job.batch * groups_of(job.columns) * 256
        return walk_sums(
            job, tier_blocks.read_stream(job.stream), row, min(row + job.rows_per_item, job.rows), sums, scratch
        )

    return {jobs.DOT: dot, jobs.WEIGHTED_ROWS: weighted_rows}
