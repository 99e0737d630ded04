"""Element types: their names in torch and safetensors, their codes in a blob, and their bit fields."""

from typing import NamedTuple


class ElementType(NamedTuple):
    code: int  # part of the format
    name: str  # the attribute of `torch`
    tag: str | None  # the name in a safetensors header
    size: int  # bytes per element
    word: int  # bytes per coded word: a complex element is two words
    mantissa: int = 0  # 0 for all but sign-exponent-mantissa floats
    signed: bool = False  # for integers

    @property
    def exponent_bits(self) -> int:
        return 8 * self.word - 1 - self.mantissa


_TYPES = [
    ElementType(1, "bfloat16", "BF16", 2, 2, 7),
    ElementType(2, "float16", "F16", 2, 2, 10),
    ElementType(3, "float32", "F32", 4, 4, 23),
    ElementType(4, "float64", "F64", 8, 8, 52),
    ElementType(5, "float8_e4m3fn", "F8_E4M3", 1, 1, 3),
    ElementType(6, "float8_e5m2", "F8_E5M2", 1, 1, 2),
    ElementType(7, "float8_e4m3fnuz", "F8_E4M3FNUZ", 1, 1, 3),
    ElementType(8, "float8_e5m2fnuz", "F8_E5M2FNUZ", 1, 1, 2),
    ElementType(9, "float8_e8m0fnu", "F8_E8M0", 1, 1),
    ElementType(10, "float4_e2m1fn_x2", "F4", 1, 1),
    ElementType(11, "bool", "BOOL", 1, 1),
    ElementType(12, "uint8", "U8", 1, 1),
    ElementType(13, "uint16", "U16", 2, 2),
    ElementType(14, "uint32", "U32", 4, 4),
    ElementType(15, "uint64", "U64", 8, 8),
    ElementType(16, "int8", "I8", 1, 1, signed=True),
    ElementType(17, "int16", "I16", 2, 2, signed=True),
    ElementType(18, "int32", "I32", 4, 4, signed=True),
    ElementType(19, "int64", "I64", 8, 8, signed=True),
    ElementType(20, "complex32", None, 4, 2, 10),
    ElementType(21, "complex64", "C64", 8, 4, 23),
    ElementType(22, "complex128", None, 16, 8, 52),
    ElementType(23, "bits16", None, 2, 2),
    *(ElementType(24 + i, n, None, 1, 1) for i, n in enumerate(["bits8", "bits1x8", "bits2x4", "bits4x2"])),
    *(ElementType(27 + bits, f"uint{bits}", None, 1, 1) for bits in range(1, 8)),
    *(ElementType(34 + bits, f"int{bits}", None, 1, 1) for bits in range(1, 8)),
]
BY_CODE = {t.code: t for t in _TYPES}
BY_NAME = {t.name: t for t in _TYPES}
BY_TAG = {t.tag: t for t in _TYPES if t.tag}
BYTE = BY_NAME["uint8"]

# safetensors counts sub-byte values singly, and has two 6-bit types that torch lacks.
TAG_BITS = {tag: 8 * t.size for tag, t in BY_TAG.items()} | {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
