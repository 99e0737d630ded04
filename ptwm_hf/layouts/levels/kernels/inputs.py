"""A vector of inputs as 15-bit integers, and a class's program for multiplying by it.

With 15 bits, four products with 16-bit words fit an int32. Each group of columns has a power of two as its unit, so
an input is off by at most 2**-14 of its group's largest. Where that is much beside the largest of the quietest group,
what is left over is multiplied as well, as a second limb.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import get32, popcount, put32, routine
from ptwm_hf.codec.language.vector import as_floats, as_integers, fma, store
from ptwm_hf.layouts.levels.jobs import GROUP, LANES, WORD_BITS, PackedBand
from ptwm_hf.layouts.levels.kernels import tiles
from ptwm_hf.layouts.levels.kernels.tiles import BOTH, IN_ALL, IN_WORDS, PART, PARTS, TOP

_one, _group = (v.loader(types.float32, lanes) for lanes in (1, GROUP))
_fill1, _fill_group = (v.repeater(types.float32, lanes) for lanes in (1, GROUP))
_bits1, _bits_group = (v.repeater(types.uint32, lanes) for lanes in (1, GROUP))
_low, _high = (v.shuffler([at + tiles.LANE_OF.index(lane) for lane in range(LANES)]) for at in (0, LANES))

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_FEW_GROUPS = 8  # of fewer, each may hold one input far above the rest; so all get two limbs
_FURTHEST, _WIDEST = 60, 20  # octaves from the largest input to 1, and to the geometric mean
_LEAST_EXPONENT, _INFINITE = 32, 255  # as float32 stores them. The first keeps every unit and scale a normal number
# A vector: float32 [sorted column], integers [limb][group][lane], a note for each [limb][group], and its programs.
_NOTE = 8  # bytes: the unit's bits, or 0 for a limb that is not needed; and the sum of the limb's values
# In the head of a program for one vector: what takes the fields' offsets out of a row's sum, and the bytes for each
# part that keep fetching abreast of the words.
CONSTANT, PACE = 12, 4


@routine
def size_of(band: PackedBand) -> int:
    return program_at(band, band.classes, 0) + 63 & -64


@routine
def program_at(band: PackedBand, number: int, x: int) -> int:
    return x + (8 * GROUP + 2 * _NOTE) * band.groups + number * 2 * extras_from(band)


@routine
def extras_from(band: PackedBand) -> int:
    """From a part of a careful program to its shift and its offset."""
    return PARTS + 2 * tiles.MOST_PARTS * PART * band.groups


@routine
def _integers_at(band: PackedBand, limb: int, group: int) -> int:
    return 4 * GROUP * band.groups + 2 * GROUP * (limb * band.groups + group)


@routine
def _note_at(band: PackedBand, limb: int, group: int) -> int:
    return 8 * GROUP * band.groups + _NOTE * (limb * band.groups + group)


@routine
def _exponent(values: Any) -> int:
    """That of the largest magnitude; the next, if it would round up to 2**14 units."""
    return min(v.largest(as_integers(values) & 0x7FFFFFFF) + 0x400 >> 23, _INFINITE)


@routine
def _write_limb(band: PackedBand, x: int, limb: int, group: int, values: Any, exponent: int) -> Any:
    """Returns what is left over."""
    unit, note = max(exponent, _LEAST_EXPONENT) - 13, x + _note_at(band, limb, group)
    shifted = fma(values, as_floats(_bits_group(254 - unit << 23)), _fill_group(_ROUNDER))
    bits, rounded = as_integers(shifted), (shifted - _ROUNDER) * as_floats(_bits_group(unit << 23))
    store(x + _integers_at(band, limb, group), _low(bits, bits) & 0xFFFF | _high(bits, bits) << WORD_BITS)
    put32(note, 0, unit << 23 if exponent else 0)
    store(note + 4, v.total(rounded))
    return values - rounded


@routine
def to_integers(band: PackedBand, x: int, precision: int) -> bool:
    """From the vector's floats. Each is off by at most 2**-precision of the quietest group, or 2**-28 of its own.

    False if they are not finite, or so large, so small or so far apart that a product could lose the most of them.
    """
    quietest, loudest = _INFINITE if band.groups >= _FEW_GROUPS else 0, 0
    exponents = counts = _bits_group(0)
    for group in range(band.groups):
        values = _group(x + 4 * GROUP * group)
        exponent, each = _exponent(values), as_integers(values) >> 23 & 255
        put32(x + _note_at(band, 0, group), 0, exponent)
        quietest, loudest = min(quietest, exponent or _INFINITE), max(loudest, exponent)
        exponents, counts = exponents + each, counts + (each + 255 >> 8)
    count = v.sum_of(counts)
    if count and (abs(loudest - 127) > _FURTHEST or (loudest - _WIDEST) * count > v.sum_of(exponents)):
        return False
    for group in range(band.groups):
        exponent = get32(x + _note_at(band, 0, group), 0)
        left = _write_limb(band, x, 0, group, _group(x + 4 * GROUP * group), exponent)
        put32(x + _note_at(band, 1, group), 0, 0)
        if exponent - 14 > quietest - precision:
            _write_limb(band, x, 1, group, left, _exponent(left))
    return True


@routine
def write_program(band: PackedBand, number: int, parts: int, x: int, is_careful: bool) -> None:
    """From the class's program `parts`. Here a part has the word's offset, its mask for both halves of a lane, the
    float that scales its product, and the offset of its integers in `x`. Parts that add nothing are left out.

    A field's offset goes to the program's constant, where it cancels to within float32's rounding of the whole sum.
    If that is too coarse, the program `is_careful`, and each part is shifted down and loses its offset at once.
    """
    program, count, in_words, constant = program_at(band, number, x), 0, 0, _fill1(0)
    for index in range(get32(parts, IN_ALL)):
        part = parts + PARTS + PART * index
        mask, (shift, done), group = get32(part, 1), tiles.places_of(part), get32(part, 3)
        # Half the range is the field's highest bit. A word's flipped top bit takes its own value off.
        is_last = done + popcount(mask) == tiles.width_of(band, number, group)
        highest = (mask & ~(mask >> 1)) >> shift
        taken = (highest if is_last or mask == 0xFFFF else 0) if is_careful else (mask & TOP) >> shift
        offset = taken - (highest if is_last else 0) << done
        for limb in range(2):
            note, step = x + _note_at(band, limb, group), program + PARTS + PART * count
            if mask and get32(note, 0):
                put32(step, 0, get32(part, 0))
                put32(step, 1, mask * BOTH)
                store(step + 8, _one(note) * as_floats(_bits1(127 + done - (0 if is_careful else shift) << 23)))
                put32(step, 3, _integers_at(band, limb, group))
                if is_careful:
                    put32(step + extras_from(band), 0, shift)
                    put32(step + extras_from(band), 1, taken)
                constant, count = fma(_one(note + 4), _fill1(offset), constant), count + 1
        if index < get32(parts, IN_WORDS):
            in_words = count
    put32(program, IN_WORDS, in_words)
    put32(program, IN_ALL, count)
    store(program + CONSTANT, constant)
    put32(program, PACE, tiles.WORD // WORD_BITS * get32(parts, tiles.BITS) // max(count, 1))
