"""Writes the inline PTX that turns words of fields into bfloat16 levels, two at a time.

Operands 0 to 15 are the levels. Then come the planes of the widest width, and the block's own width in both halves.
"""

import functools

from ptwm_hf.layouts.level_rows.format import FIELDS, WIDTHS

_BOTH = 0x10001  # puts a 16-bit number in both halves
_ONE, _TWO_TO_7, _TWO_TO_14, _MINUS = 0x3F80, 0x4300, 0x4680, 0x8000  # as bfloat16
_MANTISSA = 7
_AND_OR = "0xEA"  # lop3's table for (a & b) | c


def constraints(narrowest: int) -> str:
    return ",".join(["=&r"] * FIELDS + ["r"] * (narrowest + WIDTHS))


@functools.cache
def levels(narrowest: int) -> str:
    widths = range(narrowest, narrowest + WIDTHS)
    lines = [".reg .b32 low, high, t, k, one;", ".reg .pred p;", f"mov.b32 one, {_ONE * _BOTH};"]
    for width in widths[1:]:
        lines += [f"setp.eq.b32 p, ${FIELDS + widths[-1]}, {width * _BOTH};", f"@p bra.uni WIDTH_{width};"]
    for width in widths:
        lines += [
            f"WIDTH_{width}:",
            *(line for field in range(FIELDS) for line in _level(width, field)),
            "bra.uni DONE;",
        ]
    return "\n".join(["{", *lines, "DONE:", "}"])


def _level(width: int, field: int) -> list[str]:
    """2^7 with up to 7 bits for its mantissa is 128 plus those bits, exactly. A wider field takes two such numbers."""
    first, half = width * field, 1 << (width - 1)
    lines = _among("low", _TWO_TO_7, first, min(width, _MANTISSA))
    if width <= _MANTISSA:
        return [*lines, *_less(f"${field}", "low", _TWO_TO_7 + half)]
    lines += _among("high", _TWO_TO_14, first + _MANTISSA, width - _MANTISSA)
    lines += _less("high", "high", _TWO_TO_14 + (half >> _MANTISSA) + 1)  # the 1 takes off the 128 in `low`
    return [*lines, f"fma.rn.bf16x2 ${field}, low, one, high;"]


def _among(register: str, number: int, first: int, count: int) -> list[str]:
    """Sets the register to `number`, with `count` bits from the planes' bit `first` on as its lowest."""
    plane, offset = divmod(first, 16)
    here = min(count, 16 - offset)
    lines = [f"shr.b32 t, ${FIELDS + plane}, {offset};"]
    lines.append(f"lop3.b32 {register}, t, {((1 << here) - 1) * _BOTH}, {number * _BOTH}, {_AND_OR};")
    if here < count:
        lines.append(f"shl.b32 t, ${FIELDS + plane + 1}, {here};")
        lines.append(f"lop3.b32 {register}, t, {((1 << count) - (1 << here)) * _BOTH}, {register}, {_AND_OR};")
    return lines


def _less(result: str, register: str, number: int) -> list[str]:
    return [f"mov.b32 k, {(_MINUS | number) * _BOTH};", f"fma.rn.bf16x2 {result}, {register}, one, k;"]
