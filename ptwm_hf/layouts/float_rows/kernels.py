"""The Triton kernels that decode rows of 12-bit floats, and multiply from them. `format` describes the rows.

Every product of a small float and its scale is exact. Kernels that take two weights at a time read words as uint32.
"""

import triton
import triton.language as tl

from ptwm_hf.layouts.device.triton_common import (
    add_product,
    expert_of,
    halves,
    kernel,
    load_floats,
    load_pairs,
    rounded,
    source_and_target,
    store_sums,
    widened,
)

# Four pairs of weights from the pairs of words $4 to $6 and of scales $7. Adding -0 changes nothing, not even a zero.
_QUARTERS_PTX = tl.constexpr("""{
.reg .b32 t, d, z;
mov.b32 z, 0x80008000;
and.b32 t, $4, 0x87FF87FF; fma.rn.bf16x2 $0, t, $7, z;
and.b32 t, $5, 0x87FF87FF; fma.rn.bf16x2 $1, t, $7, z;
and.b32 t, $6, 0x87FF87FF; fma.rn.bf16x2 $2, t, $7, z;
shr.b32 t, $4, 11; and.b32 d, t, 0x000F000F;
shr.b32 t, $5, 7; lop3.b32 d, t, 0x00F000F0, d, 0xEA;
shr.b32 t, $6, 3; lop3.b32 d, t, 0x07000700, d, 0xEA;
shl.b32 t, $6, 1; lop3.b32 d, t, 0x80008000, d, 0xEA;
fma.rn.bf16x2 $3, d, $7, z;
}""")


@kernel
def read_kernel(
    out: tl.tensor, indices: tl.tensor, words: tl.tensor, scales: tl.tensor, starts: tl.tensor, places: tl.tensor,
    values: tl.tensor, first: tl.int64, height: tl.int64, group: tl.int32, in_place: tl.int32, columns: tl.int32,
    groups: tl.int32, IS_PADDED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program decodes one row."""
    row, target = source_and_target(indices, first, height, group, in_place)
    pairs = 4 * groups
    words = words.to(tl.pointer_type(tl.uint32)) + row * 3 * pairs
    out = out.to(tl.pointer_type(tl.int16))
    scale = widened(tl.load(scales + row))
    begin, end = tl.load(starts + row), tl.load(starts + row + 1)
    for at in range(0, pairs, STEP):
        pair = at + tl.arange(0, STEP)
        quarters = _load_quarters(words + pair, pairs, pair < pairs)
        for quarter in tl.static_range(4):
            low, high = _weights(quarters[quarter], scale)
            low, high = low.to(tl.uint32, bitcast=True) >> 16, high.to(tl.uint32, bitcast=True)
            place = quarter * pairs + pair
            if IS_PADDED:
                left = out + target * columns + 2 * place
                tl.store(left, low.to(tl.int16), (pair < pairs) & (2 * place < columns))
                tl.store(left + 1, (high >> 16).to(tl.int16), (pair < pairs) & (2 * place + 1 < columns))
            else:
                tl.store(out.to(tl.pointer_type(tl.uint32)) + target * 4 * pairs + place, low | high, pair < pairs)
    tl.debug_barrier()  # other threads have written the zeros that the exceptions replace
    for at in range(begin, end, 32):
        entry = at + tl.arange(0, 32)
        there = entry < end
        tl.store(out + target * columns + tl.load(places + entry, there, 0), tl.load(values + entry, there, 0), there)


@kernel
def vector_kernel(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, experts: tl.tensor, words: tl.tensor, scales: tl.tensor,
    starts: tl.tensor, places: tl.tensor, values: tl.tensor, first: tl.int32, rows: tl.int32, groups: tl.int32,
    has_bias: tl.int32, ROWS: tl.constexpr, STEP: tl.constexpr, IS_EVEN: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies one vector by ROWS rows of the matrix that begins at the row `first`.

    If it IS_EVEN, STEP divides a quarter's pairs, and loads need no mask.
    """
    output, vector, pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), 4 * groups
    row = first + expert_of(experts) * rows + tl.minimum(output, rows - 1)
    words = words.to(tl.pointer_type(tl.uint32)) + row[:, None].to(tl.int64) * (3 * pairs)
    x += vector.to(tl.int64) * (8 * pairs)
    scale = widened(tl.load(scales + row))[:, None]
    begin, end = tl.load(starts + row), tl.load(starts + row + 1)
    total = tl.zeros((ROWS, STEP), tl.float32)
    for at in range(0, pairs, STEP):
        pair = at + tl.arange(0, STEP)[None, :]
        inside = tl.full((1, STEP), True, tl.int1) if IS_EVEN else pair < pairs
        quarters = _load_quarters(words + pair, pairs, inside)
        for quarter in tl.static_range(4):
            low, high = _weights(quarters[quarter], scale)
            x_low, x_high = load_pairs(x, quarter * pairs + pair, inside)
            total = total + low * x_low + high * x_high
    sums = tl.sum(total, 1)
    for at in range(0, tl.max(end - begin), 8):
        entry = begin[:, None] + at + tl.arange(0, 8)[None, :]
        there = entry < end[:, None]
        sums += tl.sum(
            load_floats(values + entry, there) * load_floats(x + tl.load(places + entry, there, 0), there), 1
        )
    store_sums(out, sums, bias, has_bias, vector, tl.minimum(output, rows - 1), rows, output < rows)


@kernel
def batch_kernel(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, words: tl.tensor, scales: tl.tensor, starts: tl.tensor,
    places: tl.tensor, values: tl.tensor, first: tl.int32, rows: tl.int32, groups: tl.int32, count: tl.int32,
    split: tl.int32, has_bias: tl.int32, ROWS: tl.constexpr, STEP: tl.constexpr, BATCH: tl.constexpr,
    USES_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies `count` vectors by ROWS rows, for one of the `split` parts of their sums.

    `out` is [part, vector, row].
    """
    output, part, length = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), 8 * groups
    row, vector = first + tl.minimum(output, rows - 1), tl.arange(0, BATCH)[None, :]
    words = words.to(tl.pointer_type(tl.uint16)) + row[:, None].to(tl.int64) * (3 * length)
    vectors = x + vector * (4 * length)
    scale = tl.load(scales + row).to(tl.bfloat16, bitcast=True)[:, None]
    begin, end = tl.load(starts + row), tl.load(starts + row + 1)
    total = tl.zeros((ROWS, BATCH), tl.float32)
    for at in range(part * STEP, length, split * STEP):
        column = tl.multiple_of(at, STEP) + tl.arange(0, STEP)
        across, inside = column[None, :], (column < length)[:, None] & (vector < count)
        a = tl.load(words + across, across < length, 0, eviction_policy="evict_first")
        b = tl.load(words + length + across, across < length, 0, eviction_policy="evict_first")
        c = tl.load(words + 2 * length + across, across < length, 0, eviction_policy="evict_first")
        weights = _quarters_by_ptx(a, b, c, scale) if USES_PTX else _quarters(a, b, c, scale)
        for quarter in tl.static_range(4):
            total = add_product(
                total, weights[quarter], tl.load(vectors + quarter * length + column[:, None], inside, 0.0)
            )
    total, vector = tl.trans(total), tl.arange(0, BATCH)[:, None]  # from here on, a thread keeps to one row
    for at in range(part, tl.max(end - begin), split):
        entry, there = begin[None, :] + at, (begin + at < end)[None, :]
        place = vector * (4 * length) + tl.load(places + entry, there, 0)
        total += widened(tl.load(values + entry, there, 0)) * widened(tl.load(x + place, there & (vector < count), 0.0))
    inside = (output < rows)[None, :] & (vector < count)
    store_sums(out, total, bias, has_bias, part * count + vector, tl.minimum(output, rows - 1)[None, :], rows, inside)


@kernel
def sum_kernel(
    out: tl.tensor, partial: tl.tensor, bias: tl.tensor, rows: tl.int32, split: tl.int32, has_bias: tl.int32,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the parts of `batch_kernel`, in order. A kernel of its own needs no counter that streams would share."""
    output, vector = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    row, sums = tl.minimum(output, rows - 1), tl.zeros((ROWS,), tl.float32)
    for part in range(split):
        sums += tl.load(partial + (part * tl.num_programs(1) + vector) * rows + row)
    store_sums(out, sums, bias, has_bias, vector, row, rows, output < rows)


@triton.jit
def _load_quarters(words: tl.tensor, pairs: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Load a pair of small floats from each quarter of a row that has `pairs` of them in each."""
    a = tl.load(words, inside, 0, eviction_policy="evict_first")
    b = tl.load(words + pairs, inside, 0, eviction_policy="evict_first")
    c = tl.load(words + 2 * pairs, inside, 0, eviction_policy="evict_first")
    d = ((a >> 11) & 0x000F000F) | ((b >> 7) & 0x00F000F0) | ((c >> 3) & 0x07000700) | ((c << 1) & 0x80008000)
    return a, b, c, d


@triton.jit
def _weights(pair: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = halves(pair & 0x87FF87FF)
    return low * scale, high * scale


@triton.jit
def _quarters_by_ptx(a: tl.tensor, b: tl.tensor, c: tl.tensor, scale: tl.tensor) -> tl.tuple:
    return tl.inline_asm_elementwise(
        _QUARTERS_PTX,
        "=&r,=&r,=&r,=&r,r,r,r,r",
        [a, b, c, scale],
        (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        True,
        2,
    )


@triton.jit
def _quarters(a: tl.tensor, b: tl.tensor, c: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Compute the same as `_quarters_by_ptx`, without PTX."""
    d = ((a >> 11) & 0xF) | ((b >> 7) & 0xF0) | ((c >> 3) & 0x700) | ((c << 1) & 0x8000)
    return _scaled(a, scale), _scaled(b, scale), _scaled(c, scale), _scaled(d, scale)


@triton.jit
def _scaled(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return rounded(widened(word & 0x87FF) * widened(scale), tl.bfloat16)
