"""Fits the entropy coders to a tensor: bit fields, the tiered code, and row and column scales.

Choices rest on a fixed sample and on integer arithmetic, so they never depend on threads or the CPU.
A sample that misleads costs size, never exactness.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ptwm_hf.codec.fields import Fields, kernel_masks
from ptwm_hf.codec.kernels.jobs import Scales
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.rans import MAX_COLUMNS, Grid
from ptwm_hf.codec.nodes.tiered import MAX_WIDTH, palette_size
from ptwm_hf.dtypes import ElementType

_RUN = 32
_TIERS = 4  # a fifth saves under 0.01 % on real models
_SHAPES = [w for n in range(1, _TIERS + 1) for w in itertools.product(range(1, MAX_WIDTH + 1), repeat=n)]
# For each shape of tree and each level of it, literals included: the bits spent, and the symbols ahead.
_COSTS = np.array([[*w, 8] + [0] * (_TIERS - len(w)) for w in _SHAPES]).T.copy()
_AHEAD = np.array([[palette_size(w[:level]) for level in range(_TIERS + 1)] for w in _SHAPES]).T.copy()
_SCALE_BITS = 2  # mantissa bits in a rANS symbol, so scales come in quarters of an octave


class TierCode(NamedTuple):
    bits: int  # for the sample
    fields: Fields
    widths: tuple[int, ...]
    palette: bytes


def sample(words: np.ndarray) -> np.ndarray:
    """Short runs from all over `words`. An odd step keeps them from falling on the same columns."""
    runs = min(max(len(words) >> 13, 256), 8192)
    step = (len(words) // runs - 1) | 1
    if step <= _RUN:
        return words
    return words[: runs * step].reshape(runs, step)[:, :_RUN].reshape(-1)


def bit_usage(words: np.ndarray) -> tuple[int, int]:
    """The bits that vary among `words`, and those that are always set."""
    always = int(np.bitwise_and.reduce(words))
    return int(np.bitwise_or.reduce(words)) ^ always, always


def tier_code(words: np.ndarray, seen: np.ndarray, element: ElementType, exact: bool) -> TierCode:
    """The best code for the sample `seen`. Unless `exact`, floats' constant bits are judged from it too."""
    if element.mantissa:
        usage = bit_usage(words if exact else seen)
        exponent_bits = 8 * element.word - 1 - element.mantissa
        shifts = range(max(element.mantissa - max(7 - exponent_bits, 0), 0), element.mantissa + 1)
        candidates = [_float_fields(element.word, shift, *usage) for shift in shifts]
    else:
        ordered = words.view(f"i{element.word}") if element.signed else words
        low, high = int(ordered.min()), int(ordered.max())
        bits, dropped = (high - low).bit_length(), _trailing_zeros(bit_usage(words)[0])
        shifts = range(max(bits - 8, dropped), min(bits, 8 * element.word - 1) + 1)
        candidates = [_integer_fields(element.word, low, bits, dropped, shift) for shift in shifts]
    return min((_fit_tiers(seen, fields) for fields in candidates), key=lambda code: code.bits)


def rans_fields(seen: np.ndarray, element: ElementType) -> Fields:
    """Fields that hold nearly all words like `seen`; the coder patches the rest."""
    word = element.word
    if word == 1:
        return Fields(1, 0, 0, 0, 8, 0, 0, 0)
    varying, always = bit_usage(seen)
    if element.mantissa:
        shift, sign = element.mantissa - _SCALE_BITS, 8 * word - 1
        fields = _float_fields(word, shift, varying, always)._replace(high_shift=sign, high_bits=varying >> sign)
        # The symbol spans 64 octaves, which end a little above the largest value seen.
        lowest = max((int((seen << 1).max()) >> shift + 1) - 232 & -4, 0)
        outside = always & ((1 << shift) - 1 | 1 << sign) & ~fields.held
        return fields._replace(constant=outside | lowest << shift)
    ordered = np.sort(seen.view(f"i{word}") if element.signed else seen)
    low, high = int(ordered[len(seen) >> 12]), int(ordered[-1 - (len(seen) >> 12)])
    dropped = _trailing_zeros(varying)
    shift = min(max((high - low).bit_length() - 8, dropped), 8 * word - 8)
    low -= (255 - (high - low >> shift)) // 2 << shift
    return _integer_fields(word, low, shift + 8, min(dropped, shift), shift)


def scale_grid(words: np.ndarray, seen: np.ndarray, fields: Fields, columns: int, engine: Engine) -> Grid | None:
    """Each row's and column's scale relative to the matrix's, where that saves more than it costs."""
    rows = len(words) // columns
    if min(rows, columns) < 16 or max(rows, columns) > MAX_COLUMNS:
        return None
    per_item = -(-rows // engine.threads)
    row_sums, column_sums = np.empty(rows, np.int64), np.zeros((-(-rows // per_item), columns), np.uint32)
    below = np.cumsum(np.bincount(_symbols(seen, fields)))
    floor = int(np.searchsorted(below, len(seen) // 12))
    masks = kernel_masks(fields, fields.word)
    job = Scales(
        masks.buffer_info()[0],
        address(words),
        rows,
        columns,
        per_item,
        floor,
        address(row_sums),
        address(column_sums),
    )
    engine.run("rans", fields.word, "scales", job, len(column_sums))
    grid = Grid(_scales(row_sums, columns), _scales(column_sums.sum(0, dtype=np.int64), rows))
    return grid if np.ptp(grid.rows) or np.ptp(grid.columns) else None


def _scales(sums: np.ndarray, length: int) -> np.ndarray:
    """The rounded means of lines of `length` symbols, about 128; or zeros if they are too alike to pay."""
    centre = int(np.partition(sums, len(sums) // 2)[len(sums) // 2])
    steps = np.clip((2 * (sums - centre) + length) // (2 * length), -127, 127)
    # Being one step off costs about 1/32 bit a word, and a scale about 4 bits a line.
    if int(steps @ steps) * length < 32 * (4 * len(sums) + 2000):
        return np.zeros(len(sums), np.uint8)
    return (steps + 128).astype(np.uint8)


def _trailing_zeros(value: int) -> int:
    return max((value & -value).bit_length() - 1, 0)


def _float_fields(word: int, shift: int, varying: int, always: int) -> Fields:
    symbol_bits = min(8, 8 * word - 1 - shift)
    low, high = varying & (1 << shift) - 1, varying >> shift + symbol_bits << shift + symbol_bits
    low_shift, high_shift = _trailing_zeros(low), _trailing_zeros(high)
    low_bits = shift - low_shift if low else 0
    fields = Fields(word, low_shift, low_bits, shift, symbol_bits, high_shift, (high >> high_shift).bit_length(), 0)
    return fields._replace(constant=always & ~fields.held)


def _integer_fields(word: int, lowest: int, bits: int, dropped: int, shift: int) -> Fields:
    return Fields(word, dropped, shift - dropped, shift, bits - shift, 0, 0, lowest % (1 << 8 * word))


def _symbols(words: np.ndarray, fields: Fields) -> np.ndarray:
    return (words - fields.constant >> fields.symbol_shift).astype(np.uint8) & (1 << fields.symbol_bits) - 1


def _fit_tiers(seen: np.ndarray, fields: Fields) -> TierCode:
    raw = fields.raw_bits * len(seen)
    if not fields.symbol_bits:
        return TierCode(raw, fields, (), b"")
    counts = np.bincount(_symbols(seen, fields), minlength=256)
    order = np.argsort(-counts, kind="stable")
    remaining = np.cumsum(counts[order[::-1]])[::-1]
    # A tier is charged a little for its palette and padding.
    costs = ((remaining[_AHEAD] + 16) * _COSTS).sum(0)
    widths = _SHAPES[best := int(costs.argmin())]
    return TierCode(raw + int(costs[best]), fields, widths, order[: palette_size(widths)].astype(np.uint8).tobytes())
