"""The non-portable operations declared in `vector`, as LLVM IR for each instruction set.

AVX-512 has an instruction for each. AVX2 and NEON build them from one operation, a byte lookup
within 16 lanes (`pshufb`, `tbl`), so they share their definitions. `b` is an IR builder throughout.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ptwm_hf.codec.language.memory import I8, I32, I64, call, pointer

I1, I16 = ir.IntType(1), ir.IntType(16)
V = ir.VectorType
BYTES, FLAGS, STATES = V(I8, 64), V(I1, 64), V(I32, 16)
CRC32C_POLYNOMIAL = 0x82F63B78


def module_for(isa: str) -> ir.Module:
    """Build the module that defines `ptwm_NAME` for each primitive of the instruction set."""
    module = ir.Module()
    if isa == "scalar":
        _software_crc(module)
        return module
    _hardware_crc(module, isa)
    _lookup_and_gather(module, isa)
    _pair_products(module, isa)
    if isa == "avx512":
        _masked_moves(module)
        _bfloat16_pairs(module)
    else:
        _shuffled_byte_moves(module, isa)
        _shuffled_word_moves(module, isa)
    return module


@contextmanager
def _define(module: ir.Module, name: str, result: Any, *args: Any) -> Iterator[tuple[Any, ...]]:
    function = ir.Function(module, ir.FunctionType(result, args), f"ptwm_{name}")
    function.attributes.add("alwaysinline")
    yield ir.IRBuilder(function.append_basic_block()), *function.args


def _pick(b: Any, x: Any, lanes: Iterable[int], y: Any = None) -> Any:
    order = list(lanes)
    return b.shuffle_vector(x, x if y is None else y, V(I32, len(order))(order))


def _cut(b: Any, x: Any, lanes: int) -> list[Any]:
    return [_pick(b, x, range(at, at + lanes)) for at in range(0, x.type.count, lanes)]


def _join(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [_pick(b, x, range(2 * x.type.count), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(pointer(b, address, kind), align=1)


def _store(b: Any, address: Any, value: Any) -> None:
    b.store(value, pointer(b, address, value.type), align=1)


def _table(module: ir.Module, name: str, kind: Any, rows: list[Any]) -> Any:
    array = ir.ArrayType(kind, len(rows))
    table = ir.GlobalVariable(module, array, name)
    table.initializer, table.global_constant, table.linkage = array([kind(r) for r in rows]), True, "private"
    return lambda b, index: b.load(b.gep(table, [I64(0), index]))


def _mask_part(b: Any, mask: Any, at: int, width: int) -> Any:
    return b.and_(b.lshr(mask, I64(at)), I64((1 << width) - 1))


def _set_below(b: Any, mask: Any, at: int) -> Any:
    return b.ctpop(_mask_part(b, mask, 0, at))


def _after_words(b: Any, address: Any, mask: Any) -> Any:
    return b.add(address, b.shl(b.ctpop(mask), I64(1)))


def _shuffle(b: Any, isa: str, table: Any, index: Any) -> Any:
    """Look bytes up within each run of 16 lanes. A negative index gives 0."""
    name, lanes = {
        "avx512": ("llvm.x86.avx512.pshuf.b.512", 64),
        "avx2": ("llvm.x86.avx2.pshuf.b", 32) if index.type.count > 16 else ("llvm.x86.ssse3.pshuf.b.128", 16),
        "neon": ("llvm.aarch64.neon.tbl1.v16i8", 16),
    }[isa]
    pairs = zip(_cut(b, table, lanes), _cut(b, index, lanes), strict=True)
    return _join(b, [call(b, name, V(I8, lanes), *pair) for pair in pairs])


def _lookup_and_gather(module: ir.Module, isa: str) -> None:
    with _define(module, "lookup", BYTES, V(I8, 16), BYTES) as (b, table, x):
        b.ret(_shuffle(b, isa, _pick(b, table, [i % 16 for i in range(64)]), x))
    with _define(module, "lookup_runs", BYTES, BYTES, BYTES) as (b, tables, x):
        b.ret(_shuffle(b, isa, tables, x))
    with _define(module, "can_expand", I64) as (b,):
        b.ret(I64(int(isa == "avx512")))
    with _define(module, "gather", STATES, I64, I64) as (b, address, indices):
        # Single loads: NEON has no gather, and x86's is microcoded on AMD and on patched Intel CPUs.
        result = STATES(ir.Undefined)
        for i in range(16):
            index = b.zext(b.load(pointer(b, indices, I32, I64(i)), align=4), I64)
            result = b.insert_element(result, b.load(pointer(b, address, I32, index), align=4), I32(i))
        b.ret(result)


def _pair_products(module: ir.Module, isa: str) -> None:
    with _define(module, "pair_products", V(I32, 64), V(I32, 64), V(I32, 64)) as (b, *operands):
        x, y = (b.bitcast(operand, V(I16, 128)) for operand in operands)
        if isa == "neon":
            products = b.mul(b.sext(x, V(I32, 128)), b.sext(y, V(I32, 128)))
            b.ret(b.add(_pick(b, products, range(0, 128, 2)), _pick(b, products, range(1, 128, 2))))
        else:
            name, lanes = ("avx512.pmaddw.d.512", 32) if isa == "avx512" else ("avx2.pmadd.wd", 16)
            pairs = zip(_cut(b, x, lanes), _cut(b, y, lanes), strict=True)
            b.ret(_join(b, [call(b, f"llvm.x86.{name}", V(I32, lanes // 2), *pair) for pair in pairs]))


def _masked_moves(module: ir.Module) -> None:
    # Expanding and compressing between registers is much faster on AMD than the forms that touch memory.
    words = V(I16, 16)

    def lanes(b: Any, mask: Any, count: int) -> Any:
        return b.bitcast(b.trunc(mask, ir.IntType(count)), V(I1, count))

    with _define(module, "load_flags", FLAGS, I64) as (b, address):
        b.ret(lanes(b, _load(b, address, I64), 64))
    with _define(module, "expand", BYTES, FLAGS, I64, BYTES) as (b, chosen, address, y):
        b.ret(call(b, "llvm.x86.avx512.mask.expand.v64i8", BYTES, _load(b, address, BYTES), y, chosen))
    with _define(module, "compress", I64, I64, I64, BYTES) as (b, mask, address, x):
        _store(b, address, call(b, "llvm.x86.avx512.mask.compress.v64i8", BYTES, x, x, lanes(b, mask, 64)))
        b.ret(b.ctpop(mask))
    with _define(module, "refill", I64, STATES, I64, I64) as (b, x, address, out):
        low, new = b.icmp_unsigned("<", x, STATES([1 << 16] * 16)), b.zext(_load(b, address, words), STATES)
        new = call(b, "llvm.x86.avx512.mask.expand.v16i32", STATES, new, STATES(None), low)
        _store(b, out, b.or_(b.select(low, b.shl(x, STATES([16] * 16)), x), new))
        b.ret(_after_words(b, address, b.zext(b.bitcast(low, I16), I64)))
    with _define(module, "compress16", I64, I64, I64, STATES) as (b, mask, address, x):
        packed = call(b, "llvm.x86.avx512.mask.compress.v16i32", STATES, x, x, lanes(b, mask, 16))
        _store(b, address, b.trunc(packed, words))
        b.ret(b.ctpop(mask))


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _bfloat16_pairs(module: ir.Module) -> None:
    floats, halves = V(ir.FloatType(), 16), V(_Bfloat(), 32)
    with _define(module, "add_pairs", floats, floats, ir.ArrayType(STATES, 16), I64) as (b, sums, columns, address):
        for i in range(16):
            factors = _pick(b, _load(b, b.add(address, I64(4 * i)), V(I32, 1)), [0] * 16)
            operands = b.bitcast(b.extract_value(columns, i), halves), b.bitcast(factors, halves)
            sums = call(b, "llvm.x86.avx512bf16.dpbf16ps.512", floats, sums, *operands)
        b.ret(sums)


def _set_lanes(mask: int) -> list[int]:
    """List the positions of the set bits of a byte, padded to eight."""
    lanes = [i for i in range(8) if (mask >> i) & 1]
    return lanes + [0] * (8 - len(lanes))


def _shuffled_byte_moves(module: ir.Module, isa: str) -> None:
    with _define(module, "load_flags", FLAGS, I64) as (b, address):
        repeated = b.bitcast(_pick(b, _load(b, address, V(I64, 1)), [0] * 8), BYTES)
        spread = _shuffle(b, isa, repeated, BYTES([i // 8 for i in range(64)]))
        own_bit = BYTES([1 << (i % 8) for i in range(64)])
        b.ret(b.icmp_unsigned("==", b.and_(spread, own_bit), own_bit))
    with _define(module, "expand", BYTES, FLAGS, I64, BYTES) as (b, chosen, address, y):
        # A running count within each 16 lanes says which of that run's bytes a lane takes. One product counts
        # within each 4: the factor is 0x01010101 / 255 modulo 2**32, as a true lane is 255.
        quads = V(I32, 16)
        count = b.bitcast(b.mul(b.bitcast(b.sext(chosen, BYTES), quads), quads([-0x04030201] * 16)), BYTES)
        for step in (4, 8):
            before = BYTES([i % 16 // step * step - 1 if i & step else -1 for i in range(64)])
            count = b.add(count, _shuffle(b, isa, count, before))
        mask = b.bitcast(chosen, I64)
        runs = [_load(b, b.add(address, _set_below(b, mask, at)), V(I8, 16)) for at in range(0, 64, 16)]
        b.ret(b.select(chosen, _shuffle(b, isa, _join(b, runs), b.sub(count, BYTES([1] * 64))), y))
    with _define(module, "compress", I64, I64, I64, BYTES) as (b, mask, address, x):
        picks = _table(module, "byte_picks", V(I8, 8), [_set_lanes(m) for m in range(256)])
        index = _join(b, [picks(b, _mask_part(b, mask, at, 8)) for at in range(0, 64, 8)])
        packed = _shuffle(b, isa, x, b.add(index, BYTES([i & 8 for i in range(64)])))
        for i, part in enumerate(_cut(b, packed, 8)):
            _store(b, b.add(address, _set_below(b, mask, 8 * i)), part)
        b.ret(b.ctpop(mask))


def _shuffled_word_moves(module: ir.Module, isa: str) -> None:
    half, as_bytes = V(I32, 8), V(I8, 32)

    def word(number: int) -> int:
        """Return the two shuffle indices that pick a 16-bit value."""
        return 0x202 * number + 0x100

    with _define(module, "refill", I64, STATES, I64, I64) as (b, x, address, out):
        ranks = [[(m & ((1 << i) - 1)).bit_count() for i in range(8)] for m in range(256)]
        rows = [[word(ranks[m][i]) | (-1 << 16) if (m >> i) & 1 else -1 for i in range(8)] for m in range(256)]
        places, parts = _table(module, "word_places", half, rows), []
        for part in _cut(b, x, 8):
            low = b.icmp_unsigned("<", part, half([1 << 16] * 8))
            mask, words = b.zext(b.bitcast(low, I8), I64), _pick(b, _load(b, address, V(I8, 16)), [*range(16)] * 2)
            new = b.bitcast(_shuffle(b, isa, words, b.bitcast(places(b, mask), as_bytes)), half)
            parts.append(b.or_(b.select(low, b.shl(part, half([16] * 8)), part), new))
            address = _after_words(b, address, mask)
        _store(b, out, _join(b, parts))
        b.ret(address)
    with _define(module, "compress16", I64, I64, I64, STATES) as (b, mask, address, x):
        picks = _table(module, "word_picks", V(I16, 8), [list(map(word, _set_lanes(m))) for m in range(256)])
        masks = [_mask_part(b, mask, at, 8) for at in (0, 8)]
        words, index = b.trunc(x, V(I16, 16)), _join(b, [picks(b, part) for part in masks])
        low, high = _cut(b, _shuffle(b, isa, b.bitcast(words, as_bytes), b.bitcast(index, as_bytes)), 16)
        _store(b, address, low)
        _store(b, _after_words(b, address, masks[0]), high)
        b.ret(b.ctpop(mask))


def _hardware_crc(module: ir.Module, isa: str) -> None:
    with _define(module, "crc8", I64, I64, I64) as (b, crc, byte):
        name, operand = ("llvm.aarch64.crc32cb", I32) if isa == "neon" else ("llvm.x86.sse42.crc32.32.8", I8)
        b.ret(b.zext(call(b, name, I32, b.trunc(crc, I32), b.trunc(byte, operand)), I64))
    with _define(module, "crc64", I64, I64, I64) as (b, crc, word):
        name, state = ("llvm.aarch64.crc32cx", I32) if isa == "neon" else ("llvm.x86.sse42.crc32.64.64", I64)
        b.ret(b.zext(call(b, name, state, b.trunc(crc, state), word), I64))


def _software_crc(module: ir.Module) -> None:
    remainders = list(range(256))
    for _ in range(8):
        remainders = [(r >> 1) ^ (CRC32C_POLYNOMIAL if r & 1 else 0) for r in remainders]
    table = _table(module, "crc_remainders", I64, remainders)

    def step(b: Any, crc: Any, byte: Any) -> Any:
        return b.xor(table(b, b.and_(b.xor(crc, byte), I64(255))), b.lshr(crc, I64(8)))

    with _define(module, "crc8", I64, I64, I64) as (b, crc, byte):
        b.ret(step(b, crc, byte))
    with _define(module, "crc64", I64, I64, I64) as (b, crc, word):
        for at in range(0, 64, 8):
            crc = step(b, crc, b.lshr(word, I64(at)))
        b.ret(crc)
