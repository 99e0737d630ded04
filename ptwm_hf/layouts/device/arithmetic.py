"""Triton functions for floats that give the same bits on a GPU and in the interpreter, which has no bfloat16."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Floats as float32. 16-bit integers are the bits of bfloat16."""
    if values.dtype.is_bf16() or values.dtype.is_int():
        result = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 values to the nearest of DTYPE."""
    if _INTERPRETED and DTYPE.is_bf16():  # its own conversion truncates
        words = values.to(tl.uint32, bitcast=True)
        words = tl.where(values == values, (words + 0x7FFF + (words >> 16 & 1)) >> 16, 0x7FFF)
        result = words.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`total + left @ right`, for bfloat16 blocks."""
    if _INTERPRETED:
        left, right = widened(left), widened(right)
    return tl.dot(left, right, total)


@triton.jit
def halves(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two bfloat16 numbers in each uint32, as float32."""
    return (words << 16).to(tl.float32, bitcast=True), (words & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def load_pairs(start: tl.tensor, pairs: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Elements `2 * pairs` and `2 * pairs + 1` from `start`, as float32. Zeros where not `inside`, if given."""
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
    """As float32, and zeros where not `inside`."""
    return tl.where(inside, widened(tl.load(pointers, inside)), 0.0)
