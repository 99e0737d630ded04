"""Which bits of a word are entropy-coded, which are stored raw, and which never vary."""

import functools
import struct
from array import array
from typing import NamedTuple

from ptwm_hf.codec.jobs import FieldMasks
from ptwm_hf.errors import CorruptCheckpointError

FIELDS = struct.Struct("<7BQ")


class Fields(NamedTuple):
    """word = constant + (low << low_shift) + (symbol << symbol_shift) + (high << high_shift), wrapping.

    float32 that was upcast from bfloat16 is Fields(4, 16, 7, 23, 8, 31, 1, 0): sixteen zero bits are
    dropped, seven mantissa bits and the sign are raw, and the exponent is the symbol.
    """

    word: int  # bytes
    low_shift: int
    low_bits: int
    symbol_shift: int
    symbol_bits: int
    high_shift: int
    high_bits: int
    constant: int

    @property
    def raw_bits(self) -> int:
        return self.low_bits + self.high_bits

    @property
    def held(self) -> int:
        """The mask of the bits that the three fields hold."""
        return sum(((1 << bits) - 1) << shift for shift, bits in self._spans())

    def check(self, unit: int) -> None:
        """Refuse fields that overlap or leave the word, and words that do not tile `unit` bytes."""
        width, end = 8 * self.word, 0
        valid = self.word in (1, 2, 4, 8) and unit % self.word == 0
        for shift, bits in self._spans():
            valid &= shift < width and bits < width + 1 and (not bits or shift >= end)
            end = shift + bits if bits else end
        if not valid or end > width or self.symbol_bits > 8 or self.low_bits >= width or self.constant >> width:
            raise CorruptCheckpointError(f"invalid bit fields {tuple(self)}")

    def _spans(self) -> list[tuple[int, int]]:
        return [self[1:3], self[3:5], self[5:7]]


BFLOAT16 = Fields(2, 0, 7, 7, 8, 15, 1, 0)


def signed(value: int) -> int:
    """An unsigned 64-bit value as the int64 that kernels compute with."""
    return value - (value >> 63 << 64)


@functools.lru_cache(1024)
def kernel_masks(f: Fields, unit: int) -> array:
    """The checked fields, in the form that kernels read."""
    f.check(unit)
    masks = FieldMasks(
        low_shift=f.low_shift,
        low_bits=f.low_bits,
        low_mask=(1 << f.low_bits) - 1,
        symbol_shift=f.symbol_shift,
        symbol_mask=(1 << f.symbol_bits) - 1,
        high_shift=f.high_shift,
        high_mask=(1 << f.high_bits) - 1,
        raw_bits=f.raw_bits,
        lost_mask=(1 << 8 * f.word) - 1 - f.held,
        constant=f.constant,
        is_bfloat16=f == BFLOAT16,
    )
    return array("q", map(signed, masks))
