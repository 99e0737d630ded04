"""Fixed-width vectors as a numba type, so that SIMD kernels read as ordinary Python.

Kernels use wide logical vectors (64 bytes, 16 states), which LLVM splits into the registers that the
target has. Operators act on each lane; a scalar on the right is repeated across the lanes. The few
operations that LLVM cannot express portably are declared here and defined in `primitives`.

An `@intrinsic` returns its signature, and a function `(c, b, s, a)` that emits its LLVM IR: numba passes that its
context, the IR builder, the signature and the arguments.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from ptwm_hf.codec.language.memory import I8, I32, I64, INT, call, hide, pointer, routine

UNSIGNED = {1: types.uint8, 2: types.uint16, 4: types.uint32, 8: types.uint64}


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, vector: Vector) -> Any:
    if isinstance(source, Vector):
        return value
    lane = context.cast(builder, value, source, vector.dtype)
    first = builder.insert_element(context.get_value_type(vector)(ir.Undefined), lane, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, vector.lanes)(None))


def _define_operator(op: Any, on_integers: str, on_floats: str = "") -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        name = on_floats if isinstance(x.dtype, types.Float) else on_integers
        return x(x, y), lambda c, b, s, a: getattr(b, name)(a[0], _broadcast(c, b, a[1], y, x))

    overload(op, jit_options={"_nrt": False})(
        lambda x, y: (lambda x, y: apply(x, y)) if isinstance(x, Vector) else None
    )


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "lshr")


def loader(dtype: Any, lanes: int) -> Any:
    """Make `load(address)`, at any alignment."""
    vector = Vector(dtype, lanes)

    @intrinsic
    def load(_: Any, address: Any) -> Any:
        return vector(INT), lambda c, b, s, a: b.load(pointer(b, a[0], c.get_value_type(vector)), align=1)

    return load


def repeater(dtype: Any, lanes: int) -> Any:
    """Make `repeat(value)`: a vector with `value` in every lane."""
    vector = Vector(dtype, lanes)

    @intrinsic
    def repeat(_: Any, value: Any) -> Any:
        return vector(value), lambda c, b, s, a: _broadcast(c, b, a[0], value, vector)

    return repeat


def constant(values: list[int]) -> Any:
    """Make `make()`: these 16 bytes, four times over. Like `opaque`, so make it before a loop."""

    @intrinsic
    def make(_: Any) -> Any:
        def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
            run = hide(b, ir.VectorType(I8, 16)(values))
            return b.shuffle_vector(run, run, ir.VectorType(I32, 64)([*range(16)] * 4))

        return Vector(types.uint8, 64)(), emit

    return make


def resizer(dtype: Any) -> Any:
    """Make `resize(x)`: each unsigned lane, zero-extended or truncated to `dtype`."""

    @intrinsic
    def resize(_: Any, x: Any) -> Any:
        vector = Vector(dtype, x.lanes)
        if vector == x:
            return x(x), lambda c, b, s, a: a[0]
        name = "zext" if dtype.bitwidth > x.dtype.bitwidth else "trunc"
        return vector(x), lambda c, b, s, a: getattr(b, name)(a[0], c.get_value_type(vector))

    return resize


def viewer(dtype: Any) -> Any:
    """Make `view(x)`: the same bits as lanes of `dtype`."""

    @intrinsic
    def view(_: Any, x: Any) -> Any:
        vector = Vector(dtype, x.lanes * x.dtype.bitwidth // dtype.bitwidth)
        return vector(x), lambda c, b, s, a: b.bitcast(a[0], c.get_value_type(vector))

    return view


def shuffler(order: list[int]) -> Any:
    """Make `shuffle(x, y)`: the lanes `order` of x followed by y."""

    @intrinsic
    def shuffle(_: Any, x: Any, y: Any) -> Any:
        picks = ir.VectorType(I32, len(order))(order)
        return Vector(x.dtype, len(order))(x, y), lambda c, b, s, a: b.shuffle_vector(a[0], a[1], picks)

    return shuffle


def _comparison(relation: str) -> Any:
    @intrinsic
    def compare(_: Any, x: Any, y: Any) -> Any:
        def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
            return b.icmp_unsigned(relation, a[0], _broadcast(c, b, a[1], y, x))

        return Vector(types.boolean, x.lanes)(x, y), emit

    return compare


equal, differs, below = _comparison("=="), _comparison("!="), _comparison("<")


@intrinsic
def where(_: Any, condition: Any, x: Any, y: Any) -> Any:
    return y(condition, x, y), lambda c, b, s, a: b.select(a[0], _broadcast(c, b, a[1], x, y), a[2])


@intrinsic
def store(_: Any, address: Any, x: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        b.store(a[1], pointer(b, a[0], a[1].type), align=1)

    return types.none(INT, x), emit


@intrinsic
def store_past_cache(_: Any, address: Any, x: Any) -> Any:
    """Store to a multiple of 64 without first reading the memory. Follow the last one with `fence`."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        written = b.store(a[1], pointer(b, a[0], a[1].type), align=64)
        written.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))

    return types.none(INT, x), emit


@intrinsic
def bits(_: Any, condition: Any) -> Any:
    """Return a comparison's result as an integer: bit i is lane i."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.zext(b.bitcast(a[0], ir.IntType(condition.lanes)), ir.IntType(64))

    return INT(condition), emit


@intrinsic
def rough_quotient(_: Any, x: Any, y: Any) -> Any:
    """x // y in float32, for 32-bit lanes: off by at most one while the quotient is below 2**22."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        floats = ir.VectorType(ir.FloatType(), x.lanes)
        return b.fptosi(b.fdiv(b.uitofp(a[0], floats), b.sitofp(a[1], floats)), a[0].type)

    return x(x, y), emit


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return x(x, y, z), lambda c, b, s, a: call(b, f"llvm.fma.v{x.lanes}f32", a[0].type, *a)


def _reducer(operation: str) -> Any:
    """Make `reduce(x)`, of unsigned 32-bit lanes, as an integer."""

    @intrinsic
    def reduce(_: Any, x: Any) -> Any:
        name = f"llvm.vector.reduce.{operation}.v{x.lanes}i32"
        return INT(x), lambda c, b, s, a: b.zext(call(b, name, I32, a[0]), I64)

    return reduce


largest, sum_of = _reducer("umax"), _reducer("add")


def totaller(places: list[int] | None = None) -> Any:
    """Make `total(x)`: the sum of the lanes, as a vector of one lane. Lane i counts as being at `places[i]`, or at i.

    The upper half of the places is added to the lower half, again and again.
    """

    @intrinsic
    def add_up(_: Any, x: Any) -> Any:
        def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
            value, left = a[0], places or list(range(x.lanes))
            while (half := len(left) // 2) > 0:
                low = [place for place in left if place < half]
                sides = (ir.VectorType(I32, half)([left.index(place + at) for place in low]) for at in (0, half))
                value, left = b.fadd(*(b.shuffle_vector(value, value, side) for side in sides)), low
            return value

        return Vector(x.dtype, 1)(x), emit

    return add_up


total = totaller()


@intrinsic
def load_columns(_: Any, address: Any, stride: Any) -> Any:
    """Load a tuple of the 16 columns of 16 rows of 32-bit integers. The rows lie `stride` bytes apart."""
    line = Vector(types.uint32, 16)
    result = types.UniTuple(line, 16)

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        starts = (b.add(a[0], b.mul(a[1], a[1].type(i))) for i in range(16))
        rows = [b.load(pointer(b, start, c.get_value_type(line)), align=1) for start in starts]
        for step in (1, 2, 4, 8):  # each step swaps one bit of the row's number with that of the column's
            for i in (i for i in range(16) if not i & step):
                sides = ([16 * bool(j & step) + (j & ~step) + at for j in range(16)] for at in (0, step))
                rows[i], rows[i + step] = [
                    b.shuffle_vector(rows[i], rows[i + step], ir.VectorType(I32, 16)(side)) for side in sides
                ]
        return c.make_tuple(b, result, rows)

    return result(INT, INT), emit


@intrinsic
def from_half(_: Any, x: Any) -> Any:
    """Make float32 lanes from the bits of float16 ones."""
    vector = Vector(types.float32, x.lanes)
    halves = ir.VectorType(ir.HalfType(), x.lanes)
    return vector(x), lambda c, b, s, a: b.fpext(b.bitcast(a[0], halves), c.get_value_type(vector))


@intrinsic
def to_half(_: Any, x: Any) -> Any:
    vector = Vector(types.uint16, x.lanes)
    halves = ir.VectorType(ir.HalfType(), x.lanes)
    return vector(x), lambda c, b, s, a: b.bitcast(b.fptrunc(a[0], halves), c.get_value_type(vector))


def _primitive(name: str, signature: Any) -> Any:
    # numba links what it compiles, though nothing runs it: the real definition is linked in later.
    llvm.add_symbol(f"ptwm_{name}", 1)

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return call(b, f"ptwm_{name}", c.get_value_type(s.return_type), *a)

    typed = signature, emit
    typers = [lambda _: typed, lambda _, x: typed, lambda _, x, y: typed, lambda _, x, y, z: typed]
    return intrinsic(typers[len(signature.args)])


_BYTES, _FLAGS, _STATES = Vector(types.uint8, 64), Vector(types.boolean, 64), Vector(types.uint32, 16)
_SUMS, _PAIRS = Vector(types.float32, 16), Vector(types.uint32, 64)
load_bytes, repeat_byte, to_bytes = loader(types.uint8, 64), repeater(types.uint8, 64), resizer(types.uint8)

# lookup(table, x): table[x] for lanes below 16.
lookup = _primitive("lookup", _BYTES(Vector(types.uint8, 16), _BYTES))
# lookup_runs(tables, x): a lookup within each run of 16 lanes. Lanes from 128 to 191 give 0.
lookup_runs = _primitive("lookup_runs", _BYTES(_BYTES, _BYTES))
# can_expand(): 1 if `expand` is one instruction, else 0. The other branch of a test on it is not compiled.
can_expand = _primitive("can_expand", INT())
# load_flags(address): a condition from 64 bits in memory; the inverse of `bits`.
load_flags = _primitive("load_flags", _FLAGS(INT))
# expand(condition, address, y): consecutive bytes from memory in the true lanes, y in the rest. Reads up to 64.
expand = _primitive("expand", _BYTES(_FLAGS, INT, _BYTES))
# compress(mask, address, x): stores the set lanes side by side and returns their number. Writes up to 64.
compress = _primitive("compress", INT(INT, INT, _BYTES))
# gather(table, indices): 32-bit integers from `table`. Both are addresses.
gather = _primitive("gather", _STATES(INT, INT))
# refill(x, address, out): shifts consecutive 16-bit values from memory into the lanes below 2**16, stores
# the lanes at `out`, and returns the address after the values. Reads up to 32 bytes.
refill = _primitive("refill", INT(_STATES, INT, INT))
# compress16(mask, address, x): as `compress` for the low 16 bits of each lane. Writes up to 32 bytes.
compress16 = _primitive("compress16", INT(INT, INT, _STATES))
# add_pairs(sums, columns, address): for each of `load_columns` in turn, adds the products of a lane's two bfloat16
# values with the next two in memory. It is x86's vdpbf16ps, and exists only with AVX-512.
add_pairs = _primitive("add_pairs", _SUMS(_SUMS, types.UniTuple(_STATES, 16), INT))
# pair_products(x, y): in each lane, the sum of the products of its two signed 16-bit halves. It is x86's pmaddwd.
pair_products = _primitive("pair_products", _PAIRS(_PAIRS, _PAIRS))
# crc8(crc, byte) and crc64(crc, word): CRC-32C steps.
crc8 = _primitive("crc8", INT(INT, INT))
crc64 = _primitive("crc64", INT(INT, INT))


# Conversions between integers and floats of each width.
as_floats, as_integers = viewer(types.float32), viewer(types.uint32)
_to_integers, _as_halves = resizer(types.uint32), viewer(types.uint16)


def _converter(instruction: str, dtype: Any) -> Any:
    @intrinsic
    def convert(_: Any, x: Any) -> Any:
        vector = Vector(dtype, x.lanes)
        return vector(x), lambda c, b, s, a: getattr(b, instruction)(a[0], c.get_value_type(vector))

    return convert


from_signed = _converter("sitofp", types.float32)
to_double, to_single = _converter("fpext", types.float64), _converter("fptrunc", types.float32)


@intrinsic
def quotient(_: Any, x: Any, y: Any) -> Any:
    return x(x, y), lambda c, b, s, a: b.fdiv(*a)


@intrinsic
def _upper_halves(_: Any, x: Any) -> Any:
    """Take the odd lanes: one shuffle, where a shift and a truncation take several."""
    odd = ir.VectorType(I32, x.lanes // 2)(list(range(1, x.lanes, 2)))
    return Vector(x.dtype, x.lanes // 2)(x), lambda c, b, s, a: b.shuffle_vector(a[0], a[0], odd)


def float_loader(dtype: str, lanes: int) -> Any:
    """Make `load(address)`: floats of that dtype, as float32."""
    load = loader(types.float32 if dtype == "float32" else types.uint16, lanes)
    if dtype == "bfloat16":
        return routine(lambda address: as_floats(_to_integers(load(address)) << 16))
    return routine(lambda address: from_half(load(address))) if dtype == "float16" else load


@routine
def _finite_to_bfloat16(x: Any) -> Any:
    bits = as_integers(x)
    return _upper_halves(_as_halves(bits + ((bits >> 16) & 1) + 0x7FFF))


@routine
def _to_bfloat16(x: Any) -> Any:
    bits = as_integers(x)
    return _finite_to_bfloat16(as_floats(where(below(bits & 0x7FFFFFFF, 0x7F800001), bits, (bits & 0) | 0x7FC00000)))


def narrower(dtype: str, may_be_nan: bool = True) -> Callable[[Any], Any]:
    """Make `narrow(x)`: float32 lanes rounded to that dtype, to nearest even."""
    to_bfloat16 = _to_bfloat16 if may_be_nan else _finite_to_bfloat16
    return {"bfloat16": to_bfloat16, "float16": to_half, "float32": as_floats}[dtype]
