"""Scalar building blocks of kernels. Every integer is an int64, addresses included."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
INT = types.int64

# Marks a function as part of a kernel. It is inlined, and may use no Python object.
routine: Callable[[Callable[..., Any]], Any] = register_jitable(_nrt=False, error_model="numpy", forceinline=True)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def pointer(builder: Any, address: Any, element: Any, index: Any = None) -> Any:
    base = builder.inttoptr(address, element.as_pointer())
    return base if index is None else builder.gep(base, [index])


def reader(size: int) -> Any:
    """Make `read(address, i)`: element i of an array of unsigned `size`-byte integers, at any alignment."""
    element = ir.IntType(8 * size)

    @intrinsic
    def read(_: Any, address: Any, index: Any) -> Any:
        return INT(INT, INT), lambda c, b, s, a: b.zext(b.load(pointer(b, a[0], element, a[1]), align=1), I64)

    return read


def writer(size: int) -> Any:
    """Make `write(address, i, value)`: the counterpart of `reader`; keeps the low `size` bytes."""
    element = ir.IntType(8 * size)

    @intrinsic
    def write(_: Any, address: Any, index: Any, value: Any) -> Any:
        def emit(c: Any, b: Any, s: Any, a: Any) -> None:
            b.store(b.trunc(a[2], element), pointer(b, a[0], element, a[1]), align=1)

        return types.none(INT, INT, INT), emit

    return write


get8, get16, get32, get64 = map(reader, (1, 2, 4, 8))
put8, put16, put32, put64 = map(writer, (1, 2, 4, 8))


def record_reader(record: Any) -> Any:
    """Make `read(address)`: the NamedTuple `record`, from consecutive 64-bit integers."""
    size = len(record._fields)
    result = types.NamedUniTuple(INT, size, record)

    @intrinsic
    def read(_: Any, address: Any) -> Any:
        return result(INT), lambda c, b, s, a: b.load(pointer(b, a[0], ir.ArrayType(I64, size)), align=8)

    return read


@intrinsic
def move(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        cgutils.raw_memmove(b, pointer(b, a[0], I8), pointer(b, a[1], I8), a[2], 1)

    return types.none(INT, INT, INT), emit


@intrinsic
def fill(_: Any, target: Any, byte: Any, size: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        cgutils.memset(b, pointer(b, a[0], I8), a[2], b.trunc(a[1], I8))

    return types.none(INT, INT, INT), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for the memory at `address` to be cached. It never faults, whatever the address."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        call(b, "llvm.prefetch.p0", ir.VoidType(), pointer(b, a[0], I8), I32(0), I32(3), I32(1))

    return types.none(INT), emit


@intrinsic
def fence(_: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        b.fence("seq_cst")

    return types.none(), emit


@intrinsic
def fetch_add(_: Any, address: Any, value: Any) -> Any:
    return INT(INT, INT), lambda c, b, s, a: b.atomic_rmw("add", pointer(b, a[0], I64), a[1], "monotonic")


@intrinsic
def call_c(_: Any, function: Any) -> Any:
    """Call the C function `int function(void)` at an address."""
    return INT(INT), lambda c, b, s, a: b.zext(b.call(pointer(b, a[0], ir.FunctionType(I32, [])), []), I64)


@intrinsic
def pread(_: Any, function: Any, descriptor: Any, out: Any, size: Any, offset: Any) -> Any:
    """Call the C library's `pread`, whose address is `function`."""
    kind = ir.FunctionType(I64, [I32, I64, I64, I64])
    return INT(*[INT] * 5), lambda c, b, s, a: b.call(pointer(b, a[0], kind), [b.trunc(a[1], I32), *a[2:]])


def hide(builder: Any, value: Any) -> Any:
    """Pass `value` through a volatile load, so that LLVM cannot know it."""
    slot = cgutils.alloca_once_value(builder, value)
    loaded = builder.load(slot)
    loaded.descr = lambda text: text.append(f"load volatile {value.type}, {slot.type} {slot.get_reference()}\n")
    return loaded


@intrinsic
def opaque(_: Any, value: Any) -> Any:
    """Hide an integer from LLVM, which would load a known one again in every round of a loop."""
    return INT(INT), lambda c, b, s, a: hide(b, a[0])


@intrinsic
def popcount(_: Any, value: Any) -> Any:
    return INT(INT), lambda c, b, s, a: b.ctpop(a[0])


@routine
def groups_of(count: int) -> int:
    """Return how many groups of 64 hold `count` values."""
    return (count + 63) >> 6
