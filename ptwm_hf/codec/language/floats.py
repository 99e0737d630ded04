"""Conversions between vectors of integers and of floats of each width."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import I32, routine

as_floats, as_integers = v.viewer(types.float32), v.viewer(types.uint32)
_to_integers, _as_halves = v.resizer(types.uint32), v.viewer(types.uint16)


def _converter(instruction: str, dtype: Any) -> Any:
    @intrinsic
    def convert(_: Any, x: Any) -> Any:
        vector = v.Vector(dtype, x.lanes)
        return vector(x), lambda c, b, s, a: getattr(b, instruction)(a[0], c.get_value_type(vector))

    return convert


from_signed = _converter("sitofp", types.float32)
to_double, to_single = _converter("fpext", types.float64), _converter("fptrunc", types.float32)


@intrinsic
def quotient(_: Any, x: Any, y: Any) -> Any:
    return x(x, y), lambda c, b, s, a: b.fdiv(*a)


@intrinsic
def _upper_halves(_: Any, x: Any) -> Any:
    """One shuffle, where a shift and a truncation take several."""
    odd = ir.VectorType(I32, x.lanes // 2)(list(range(1, x.lanes, 2)))
    return v.Vector(x.dtype, x.lanes // 2)(x), lambda c, b, s, a: b.shuffle_vector(a[0], a[0], odd)


def float_loader(dtype: str, lanes: int) -> Any:
    """`load(address)`: floats of that dtype, as float32."""
    load = v.loader(types.float32 if dtype == "float32" else types.uint16, lanes)
    if dtype == "bfloat16":
        return routine(lambda address: as_floats(_to_integers(load(address)) << 16))
    return routine(lambda address: v.from_half(load(address))) if dtype == "float16" else load


@routine
def _finite_to_bfloat16(x: Any) -> Any:
    bits = as_integers(x)
    return _upper_halves(_as_halves(bits + (bits >> 16 & 1) + 0x7FFF))


@routine
def _to_bfloat16(x: Any) -> Any:
    bits = as_integers(x)
    return _finite_to_bfloat16(as_floats(v.where(v.below(bits & 0x7FFFFFFF, 0x7F800001), bits, bits & 0 | 0x7FC00000)))


def narrower(dtype: str, may_be_nan: bool = True) -> Callable[[Any], Any]:
    """`narrow(x)`: float32 lanes rounded to that dtype, to nearest even."""
    to_bfloat16 = _to_bfloat16 if may_be_nan else _finite_to_bfloat16
    return {"bfloat16": to_bfloat16, "float16": v.to_half, "float32": as_floats}[dtype]
