"""The numba kernels that multiply a few vectors by a tiered blob's matrix, summing in float32.

A tiered stream is cut into blocks of TIER_BLOCK weights, in row-major order, so a row may begin and end anywhere in a
block. Each block holds its weights' raw low bytes, and the codes of their exponents (see `codec/kernels`). A *group*
is 64 weights. A work item takes whole rows, decodes them a block at a time, and uses the weights while they are in the
cache. The matrix never exists.

Scratch holds the decoder's own TIER_SCRATCH bytes; then each vector as float32, padded to whole groups; then the
decoded weights that do not yet make a whole row.

`dot` keeps 64 sums for a row, one for each column modulo 64, and adds them up by halves. torch's own kernel for
16-bit floats does the same on x86, for rows of whole groups, so the two give the same bits.
"""

from typing import Any, NamedTuple

from numba import types

from ptwm_hf.codec.jobs import TIER_BLOCK, TIER_SCRATCH, Kernel, TierStream
from ptwm_hf.codec.kernels import tier_blocks
from ptwm_hf.codec.kernels.fields import PACE, bfloat16_bytes, read_masks, top_bits
from ptwm_hf.codec.kernels.tier_blocks import STARTS, TILE_SYMBOLS, width_of
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get16, get64, groups_of, move, opaque, prefetch, routine
from ptwm_hf.codec.language.vector import fma, store
from ptwm_hf.layouts.tiered import jobs
from ptwm_hf.layouts.tiered.jobs import DOUBTFUL, MALFORMED, TierProduct

_as_floats, _as_integers = v.viewer(types.float32), v.viewer(types.uint32)
_to_integers, _to_halves, _one_lane = v.resizer(types.uint32), v.resizer(types.uint16), v.repeater(types.uint32, 1)
_BLOCK_GROUPS, _RESOLVED_GROUPS = TIER_BLOCK // 64, tier_blocks.TILE // 64  # in groups


def conversions(dtype: str) -> tuple[int, Any, Any]:
    """Return the word size; `widen(lanes)`, which makes a loader of float32; and `narrow`, which rounds back."""

    def widen(lanes: int) -> Any:
        load = v.loader(types.float32 if dtype == "float32" else types.uint16, lanes)
        if dtype == "bfloat16":
            return routine(lambda address: _as_floats(_to_integers(load(address)) << 16))
        return routine(lambda address: v.from_half(load(address))) if dtype == "float16" else load

    def to_bfloat16(x: Any) -> Any:
        bits = _as_integers(x)
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return _to_halves(v.where(v.below(bits & 0x7FFFFFFF, 0x7F800001), rounded, (bits >> 16) | 0x40))

    narrow = {"bfloat16": routine(to_bfloat16), "float16": v.to_half, "float32": _as_floats}[dtype]
    return 4 if dtype == "float32" else 2, widen, narrow


def emitter(dtype: str) -> Any:
    """Make `emit(job, vector, row, total)`, which adds the bias in float32, rounds once, and stores the result."""
    size, widen, narrow = conversions(dtype)
    load_one = widen(1)

    @routine
    def emit(job: TierProduct, vector: int, row: int, total: Any) -> None:
        if job.bias:
            total = total + load_one(job.bias + row * size)
        v.store(job.out + (vector * job.rows + row) * size, narrow(total))

    return emit


def judge(dtype: str) -> Any:
    """Make `verdict(job, row, last)`, which says whether torch might have other bits for these rows' 16-bit results.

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
                doubts += (word != 0) & (((word & 0x7FFF) <= tiny) | ((word & 0x7FFF) >= infinite))
        return DOUBTFUL if doubts else 0

    return verdict


class RowPiece(NamedTuple):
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
def load_group_bytes(piece: RowPiece, g: int, palette: Any, deeper: int, top: Any) -> Any:
    """Return the low and high bytes of the group `g`, and how far `deeper` was read. Take the groups in order."""
    prefetch(piece.ahead + (PACE << piece.direct) * g)
    if piece.direct:
        prefetch(piece.ahead + 2 * PACE * g + PACE)
        symbols, deeper = tier_blocks.resolve_group(piece.source + 16 * g, 2, palette, deeper)
    else:
        symbols = v.load_bytes(piece.source + 64 * g)
    low, high = bfloat16_bytes(symbols, v.load_bytes(piece.raw + 64 * g), top)
    return low, high, deeper


def piece_walker(use_piece: Any) -> Any:
    """Make `walk(job, stream, row, last, scratch)`, for bfloat16's usual fields and rows of whole groups.

    It calls `use_piece(job, piece, palette, deeper, scratch)`, which returns how far it has read `deeper`.
    With AVX-512 the symbols stay in registers. Elsewhere there are too few, and a tile is resolved first.
    """
    open_block, resolve = tier_blocks.block_opener(True), tier_blocks.resolver(True)

    @routine
    def walk(job: TierProduct, s: TierStream, row: int, last: int, scratch: int) -> int:
        at, stop = (job.start + row * job.columns) >> 6, (job.start + last * job.columns) >> 6
        symbols, palette, width = scratch + TILE_SYMBOLS, tier_blocks.load_palette(s.code, 1), width_of(s.code, 0)
        direct, column = v.can_expand() != 0 and width == 2 and job.batch == 1, 0
        while at < stop:
            block, g = at // _BLOCK_GROUPS, at % _BLOCK_GROUPS
            end, raw = min(g + stop - at, _BLOCK_GROUPS), job.origin + get64(s.offsets, block)
            at += end - g
            ahead = job.origin + get64(s.offsets, block + 1) if at < stop else raw
            deeper = open_block(s, job.origin, block, 64 * g, ahead, scratch)
            if not deeper:
                return MALFORMED
            planes, first, ready = get64(scratch + STARTS, 0), g, end if direct else g
            while g < end:
                if g == ready:
                    first, ready = g, min(g + _RESOLVED_GROUPS, end)
                    deeper = resolve(
                        planes + 8 * width * g, s.code, ready - g, 1, deeper, symbols, ahead + 2 * PACE * g
                    )
                groups = min(ready - g, (job.columns >> 6) - column)
                if direct:
                    piece = RowPiece(row, last, column, groups, 1, planes + 16 * g, raw + 64 * g, ahead + 2 * PACE * g)
                    deeper = use_piece(job, piece, palette, deeper, scratch)
                else:
                    source = symbols + 64 * (g - first)
                    piece = RowPiece(row, last, column, groups, 0, source, raw + 64 * g, ahead + PACE * (ready + g))
                    use_piece(job, piece, palette, deeper, scratch)
                g, column = g + groups, column + groups
                if column == job.columns >> 6:
                    row, column = row + 1, 0
        return 0

    return walk


_floats, _zeros = v.loader(types.float32, 64), v.repeater(types.float32, 64)
_repeat_integer = v.repeater(types.uint32, 32)
_both, _first_lane = v.shuffler(list(range(64))), v.shuffler([0] * 64)
_TAIL = TIER_SCRATCH - 256  # room for a row's last, partial, group
_SUMS = tier_blocks.TILE_WORDS  # of each vector, between the pieces of a row
# Interleaving within each 16 bytes is what x86 does in one instruction; the vectors are reordered to match.
_pair_up = v.shuffler([i // 16 % 4 * 16 + i // 64 * 8 + i % 16 // 2 + 64 * (i % 2) for i in range(128)])
_ORDER = [i // 4 % 4 * 16 + i // 16 % 2 * 8 + i % 4 * 2 + i // 32 for i in range(64)]
_reorder, _reordered_total = v.shuffler(_ORDER), v.totaller(_ORDER)


@routine
def _load_weights(piece: RowPiece, g: int, palette: Any, deeper: int, top: Any, upper: Any) -> Any:
    """Load as `load_group_bytes` does, but give the weights as float32 in `_ORDER`."""
    low, high, deeper = load_group_bytes(piece, g, palette, deeper, top)
    pairs = _as_integers(_pair_up(low, high))
    return _as_floats(_both(pairs << 16, pairs & upper)), deeper


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    size, widen, _ = conversions(variant)
    load_group, load_one, emit, verdict = widen(64), widen(1), emitter(variant), judge(variant)
    decode_span, is_bfloat16 = tier_blocks.span_decoder(size, True), variant == "bfloat16"

    @routine
    def load_tail(words: int, count: int, scratch: int) -> Any:
        fill(scratch + _TAIL, 0, 256)
        move(scratch + _TAIL, words, count * size)
        return load_group(scratch + _TAIL)

    @routine
    def dot_row(job: TierProduct, row: int, words: int, vectors: int, scratch: int) -> None:
        whole, groups = job.columns >> 6, groups_of(job.columns)
        for vector in range(job.batch):
            x, sums = vectors + vector * groups * 256, _zeros(0)
            for g in range(whole):
                sums = fma(load_group(words + g * 64 * size), _floats(x + 256 * g), sums)
            if whole < groups:
                tail = load_tail(words + whole * 64 * size, job.columns & 63, scratch)
                sums = fma(tail, _floats(x + 256 * whole), sums)
            emit(job, vector, row, v.total(sums))

    @routine
    def add_row(job: TierProduct, row: int, words: int, sums: int, scratch: int) -> None:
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
        def walk(job: TierProduct, s: TierStream, row: int, last: int, state: int, scratch: int) -> int:
            pending = scratch + TIER_SCRATCH + job.batch * groups_of(job.columns) * 256
            at, stop, held = job.start + row * job.columns, job.start + last * job.columns, 0
            while at < stop:
                block, first = at // TIER_BLOCK, at % TIER_BLOCK
                count = min(TIER_BLOCK - first, stop - at)
                out, ahead = pending + held * size, job.origin + get64(s.offsets, block + 1)
                if not decode_span(s, job.origin, block, first, first + count, out, ahead, 0, scratch):
                    return MALFORMED
                at, held, used = at + count, held + count, 0
                while held - used >= job.columns:
                    use_row(job, row, pending + used * size, state, scratch)
                    row, used = row + 1, used + job.columns
                if used:
                    held -= used
                    move(pending, pending + used * size, held * size)
            return 0

        return walk

    @routine
    def open_sums(job: TierProduct, piece: RowPiece, vector: int, scratch: int) -> Any:
        """Where the piece's part of a vector lies, and the row's sums so far."""
        x = scratch + TIER_SCRATCH + 4 * min(vector, job.batch - 1) * job.columns + 256 * piece.column
        return x, _floats(scratch + _SUMS + 256 * vector) if piece.column else _zeros(0)

    @routine
    def close_sums(job: TierProduct, piece: RowPiece, vector: int, sums: Any, scratch: int) -> None:
        if piece.column + piece.groups < job.columns >> 6:
            store(scratch + _SUMS + 256 * vector, sums)
        elif vector < job.batch:
            emit(job, vector, piece.row, _reordered_total(sums))

    @routine
    def dot_piece(job: TierProduct, piece: RowPiece, palette: Any, deeper: int, scratch: int) -> int:
        top, upper = top_bits(), _repeat_integer(opaque(0xFFFF0000))
        if not piece.direct and job.batch > 1 and v.can_expand():  # AVX-512 has the registers for four vectors
            for i in range(0, job.batch, 4):
                (w, a), (x, b) = open_sums(job, piece, i, scratch), open_sums(job, piece, i + 1, scratch)
                (y, c), (z, d) = open_sums(job, piece, i + 2, scratch), open_sums(job, piece, i + 3, scratch)
                for g in range(piece.groups):
                    group, at = _load_weights(piece, g, palette, deeper, top, upper)[0], 256 * g
                    a, b = fma(group, _floats(w + at), a), fma(group, _floats(x + at), b)
                    c, d = fma(group, _floats(y + at), c), fma(group, _floats(z + at), d)
                close_sums(job, piece, i, a, scratch)
                close_sums(job, piece, i + 1, b, scratch)
                close_sums(job, piece, i + 2, c, scratch)
                close_sums(job, piece, i + 3, d, scratch)
            return deeper
        for vector in range(job.batch):
            x, sums = open_sums(job, piece, vector, scratch)
            for g in range(piece.groups):
                group, deeper = _load_weights(piece, g, palette, deeper, top, upper)
                sums = fma(group, _floats(x + 256 * g), sums)
            close_sums(job, piece, vector, sums, scratch)
        return deeper

    walk_dots, walk_sums, walk_pieces = row_walker(dot_row), row_walker(add_row), piece_walker(dot_piece)

    @routine
    def dot(job: TierProduct, item: int, scratch: int) -> int:
        """out[b, r] = sum over c of x[b, c] * matrix[r, c], plus bias[r]."""
        s, row = tier_blocks.read_stream(job.stream), item * job.rows_per_item
        last, groups = min(row + job.rows_per_item, job.rows), groups_of(job.columns)
        in_pieces = is_bfloat16 and ((job.columns | job.start) & 63) == 0 and read_masks(s.masks).is_bfloat16 != 0
        vectors = scratch + TIER_SCRATCH
        for vector in range(job.batch):
            for g in range(groups):
                words, count = job.x + (vector * job.columns + 64 * g) * size, job.columns - 64 * g
                group = load_group(words) if count >= 64 else load_tail(words, count, scratch)
                store(vectors + 256 * (vector * groups + g), _reorder(group, group) if in_pieces else group)
        if is_bfloat16 and in_pieces:
            status = walk_pieces(job, s, row, last, scratch)
        else:
            status = walk_dots(job, s, row, last, vectors, scratch)
        return status or verdict(job, row, last)

    @routine
    def weighted_rows(job: TierProduct, item: int, scratch: int) -> int:
        """out[item, b, c] += sum over the item's r of x[b, r] * matrix[r, c], in float32 and whole groups."""
        row, sums = item * job.rows_per_item, job.out + item * job.batch * groups_of(job.columns) * 256
        return walk_sums(
            job, tier_blocks.read_stream(job.stream), row, min(row + job.rows_per_item, job.rows), sums, scratch
        )

    return {jobs.DOT: dot, jobs.WEIGHTED_ROWS: weighted_rows}
