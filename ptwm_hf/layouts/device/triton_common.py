"""The Triton functions that the kernels of several layouts share.

Those for floats give the same bits on a GPU and in Triton's interpreter, which has no bfloat16.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Convert floats to float32. 16-bit integers are taken as the bits of bfloat16."""
    if values.dtype.is_bf16() or values.dtype.is_int():
        result = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of DTYPE."""
    if _INTERPRETED and DTYPE.is_bf16():  # its own conversion truncates
        words = values.to(tl.uint32, bitcast=True)
        words = tl.where(values == values, (words + 0x7FFF + ((words >> 16) & 1)) >> 16, 0x7FFF)
        result = words.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return `total + left @ right`, for bfloat16 blocks."""
    if _INTERPRETED:
        left, right = widened(left), widened(right)
    return tl.dot(left, right, total)


@triton.jit
def halves(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the two bfloat16 numbers in each uint32, as float32."""
    return (words << 16).to(tl.float32, bitcast=True), (words & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def load_pairs(start: tl.tensor, pairs: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load elements `2 * pairs` and `2 * pairs + 1` from `start`, as float32. Zeros where not `inside`, if given."""
    WORD: tl.constexpr = tl.uint64 if start.dtype.element_ty.is_fp32() else tl.uint32
    pointers = start.to(tl.pointer_type(WORD)) + pairs
    words = tl.load(pointers) if inside is None else tl.load(pointers, inside, 0)
    if start.dtype.element_ty.is_fp32():
        low = words.to(tl.uint32).to(tl.float32, bitcast=True)
        high = (words >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    elif start.dtype.element_ty.is_fp16():
        low = words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (words >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        low, high = halves(words)
    return low, high


@triton.jit
def load_floats(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Load floats as float32, and zeros where not `inside`."""
    return tl.where(inside, widened(tl.load(pointers, inside)), 0.0)


# No kernel is specialised on an integer, so one binary serves every tensor of a kind, and it is the one that was
# checked. Lengths come in groups of 32 columns, from which the compiler knows how addresses are aligned.
_INTEGERS = ["first", "height", "group", "in_place", "rows", "columns", "groups", "count", "has_bias", "split"]
_INTEGERS += ["first_block", "matrix_blocks", "first_band", "column_bits", "entry_bits", "chunks"]
kernel = triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["indices", "bias", "experts"])


@triton.jit
def source_and_target(
    indices: tl.tensor, first: tl.tensor, height: tl.tensor, group: tl.tensor, in_place: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of the stack that this program decodes, and the row of the result that it goes to.

    A row of the table is a `group` of the stack's rows. It has `height` of them, from the stack's row `first`.
    """
    unit = tl.program_id(0).to(tl.int64)
    row, target = unit, unit
    if indices is not None:
        pick = tl.minimum(tl.maximum(tl.load(indices + tl.program_id(0) // group), 0), height - 1)
        row = pick * group + tl.program_id(0) % group
        target = tl.where(in_place != 0, row, unit)
    return first + row, target


@triton.jit
def expert_of(experts: tl.tensor) -> tl.tensor:
    """Return the number of the matrix for this program's vector: its expert's, or else 0."""
    expert = 0
    if experts is not None:
        expert = tl.load(experts + tl.program_id(1)).to(tl.int32)
    return expert


@triton.jit
def store_sums(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, has_bias: tl.tensor, vector: tl.tensor, row: tl.tensor,
    rows: tl.tensor, inside: tl.tensor,
) -> None:  # fmt: skip
    """Set out[vector, row] = sums + bias[row], where `inside`. Every `row` is below `rows`."""
    sums += load_floats(bias + row, row < rows * has_bias)
    tl.store(out + vector.to(tl.int64) * rows + row, rounded(sums, out.dtype.element_ty), inside)
