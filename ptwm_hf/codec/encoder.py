"""Fits the entropy coders to a tensor: bit fields, the tiered code, and row and column scales.

Choices rest on a fixed sample, so they never depend on threads. Lossless ones use integer arithmetic
alone, so they do not depend on the CPU either.
A sample that misleads costs size, never exactness.

Chooses the nodes that store a tensor.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ptwm_hf import forks
from ptwm_hf.codec import jobs, levels
from ptwm_hf.codec.jobs import Findings, Scales, Survey
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes import delta, lossy
from ptwm_hf.codec.nodes.blocks import Fields, kernel_masks, signed
from ptwm_hf.codec.nodes.lossy import Calibrated
from ptwm_hf.codec.nodes.node import NODE_HEADER, BaseWeight, Sink
from ptwm_hf.codec.nodes.rans import MAX_COLUMNS, PARENT_TABLES, MatrixContexts, Rans
from ptwm_hf.codec.nodes.simple import Constant, Sparse, Verbatim, Zstd, to_frame
from ptwm_hf.codec.nodes.tiered import BitsLost, Tiered, palette_size
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.dtypes import BY_NAME, BYTE, ElementType

_RUN = 32
WHOLE_BYTE = Fields(1, 0, 0, 0, 8, 0, 0, 0)
_SCALE_BITS = 2  # mantissa bits in a rANS symbol, so scales come in quarters of an octave


class TierCode(NamedTuple):
    bits: int  # for the sample
    fields: Fields
    widths: bytes
    palette: bytes


class Sample:
    """Short runs from all over a tensor. An odd step keeps them from falling on the same columns."""

    def __init__(self, words: np.ndarray, element: ElementType, engine: Engine) -> None:
        self.words, self.element, self._engine = words, element, engine
        runs = min(max(len(words) >> 13, 256), 2048)
        step = (len(words) // runs - 1) | 1
        self._layout = (runs, step, _RUN) if step > _RUN else (1, len(words), len(words))
        self.count = self._layout[0] * self._layout[2]
        self._fits: dict[tuple[int, int, int], tuple[Findings, bytes]] = {}
        # For floats this first fit is usually the only one.
        self.found = self.fit(0, element.mantissa, min(8, 8 * element.word - 1 - element.mantissa))[0]

    @forks.cached_property
    def values(self) -> np.ndarray:
        runs, step, length = self._layout
        return self.words[: runs * step].reshape(runs, step)[:, :length].reshape(-1)

    def fit(self, constant: int, shift: int, bits: int) -> tuple[Findings, bytes]:
        """The best tiered code for these bits of each word less `constant`, and its symbols, commonest first."""
        if (key := (constant, shift, bits)) not in self._fits:
            size = len(Findings._fields)
            out = array("Q", bytes(8 * size + 64))
            start, symbol = out.buffer_info()[0], (signed(constant), shift, (1 << bits) - 1)
            job = Survey(address(self.words), *self._layout, *symbol, start, start + 8 * size)
            self._engine.run(jobs.SURVEY, self.element.word, job, 1, 4096)
            self._fits[key] = Findings._make(out[:size]), out[size:].tobytes()
        return self._fits[key]


def bit_usage(words: np.ndarray) -> tuple[int, int]:
    """The bits that vary among `words`, and those that are always set."""
    always = int(np.bitwise_and.reduce(words))
    return int(np.bitwise_or.reduce(words)) ^ always, always


def tier_code(sample: Sample, exact: bool) -> TierCode:
    """The best code for the sample. Unless `exact`, floats' constant bits are judged from it too."""
    words, element = sample.words, sample.element
    if element.mantissa:
        usage = bit_usage(words) if exact else sample.found[:2]
        exponent_bits = 8 * element.word - 1 - element.mantissa
        shifts = range(max(element.mantissa - max(7 - exponent_bits, 0), 0), element.mantissa + 1)
        candidates = [_float_fields(element.word, shift, *usage) for shift in shifts]
    else:
        ordered = words.view(f"i{element.word}") if element.signed else words
        low, high = int(ordered.min()), int(ordered.max())
        bits, dropped = (high - low).bit_length(), _trailing_zeros(bit_usage(words)[0])
        shifts = range(max(bits - 8, dropped), min(bits, 8 * element.word - 1) + 1)
        candidates = [_integer_fields(element.word, low, bits, dropped, shift) for shift in shifts]
    return min(_fit_tiers(sample, fields) for fields in candidates)


def rans_fields(sample: Sample) -> Fields:
    """Fields that hold nearly all words like the sample's; the coder patches the rest."""
    element, word = sample.element, sample.element.word
    if word == 1:
        return WHOLE_BYTE
    seen, (varying, always) = sample.values, sample.found[:2]
    if element.mantissa:
        shift, sign = element.mantissa - _SCALE_BITS, 8 * word - 1
        fields = _float_fields(word, shift, varying, always)._replace(high_shift=sign, high_bits=varying >> sign)
        # The symbol spans 64 octaves, most of them below the typical value. Outliers must not move it.
        magnitudes = np.sort(seen[::31] << 1)
        zeros = len(magnitudes) - np.count_nonzero(magnitudes)
        typical = int(magnitudes[(zeros + len(magnitudes) - 1) // 2]) >> shift + 1
        lowest = max(typical - 176 & -4, 0)
        outside = always & ((1 << shift) - 1 | 1 << sign) & ~fields.held
        return fields._replace(constant=outside | lowest << shift)
    ordered = np.sort(seen.view(f"i{word}") if element.signed else seen)
    low, high = int(ordered[len(seen) >> 12]), int(ordered[-1 - (len(seen) >> 12)])
    dropped = _trailing_zeros(varying)
    shift = min(max((high - low).bit_length() - 8, dropped), 8 * word - 8)
    low -= (255 - (high - low >> shift)) // 2 << shift
    return _integer_fields(word, low, shift + 8, min(dropped, shift), shift)


def scale_grid(sample: Sample, fields: Fields, columns: int, engine: Engine) -> MatrixContexts | None:
    """Each row's and column's scale relative to the matrix's, where that saves more than it costs."""
    words, seen = sample.words, sample.values
    rows = len(words) // columns
    if min(rows, columns) < 16 or max(rows, columns) > MAX_COLUMNS:
        return None
    per_item = -(-rows // engine.threads)
    row_sums, column_sums = np.empty(rows, np.int64), np.zeros((-(-rows // per_item), columns), np.uint32)
    below = np.cumsum(np.bincount(_symbols(seen, fields)))
    floor = int(np.searchsorted(below, len(seen) // 12))
    masks = kernel_masks(fields, fields.word)
    job = Scales(
        masks.buffer_info()[0], address(words), rows, columns, per_item, floor, address(row_sums), address(column_sums)
    )
    engine.run(jobs.SCALES, fields.word, job, len(column_sums))
    grid = MatrixContexts(_scales(row_sums, columns), _scales(column_sums.sum(0, dtype=np.int64), rows))
    return grid if np.ptp(grid.rows) or np.ptp(grid.columns) else None


def _scales(sums: np.ndarray, length: int) -> np.ndarray:
    """The rounded means of lines of `length` symbols, about 128; or zeros if they are too alike to pay."""
    centre = int(np.partition(sums, len(sums) // 2)[len(sums) // 2])
    steps = np.clip((2 * (sums - centre) + length) // (2 * length), -127, 127)
    # Being one step off costs about 1/32 bit a word, and a scale about 4 bits a line.
    if int(steps @ steps) * length < 32 * (4 * len(sums) + 2000):
        return np.zeros(len(sums), np.uint8)
    return (steps + 128).astype(np.uint8)


def level_fields(integers: np.ndarray, grid: MatrixContexts) -> Fields:
    """For levels: raw low bits, as many as keep nearly all the rest within a symbol. The coder patches the others."""
    rows, columns = np.divmod(np.arange(0, integers.size, (integers.size >> 15) | 1), integers.shape[1])
    seen, tables = integers[rows, columns], (grid.rows[rows] + grid.columns[columns]).astype(np.int64) % grid.tables

    def cost(raw: int) -> float:
        symbols = np.clip(seen >> raw, -129, 128) + 129
        counts = np.bincount(258 * tables + symbols, minlength=258 * grid.tables).reshape(-1, 258)
        shares = (counts / counts.sum(1, keepdims=True).clip(1))[counts > 0]
        coded = 64 * counts[:, [0, -1]].sum() - (counts[counts > 0] * np.log2(shares)).sum()
        return raw + coded / len(seen) + 8 * len(shares) / integers.size  # the last is for the tables

    raw = min(range(max(int(np.abs(seen, dtype=np.int64).max()).bit_length() - 4, 1))[:24], key=cost)
    return Fields(4, 0, raw, raw, 8, 0, 0, (-128 << raw) % (1 << 32))


def level_grid(integers: np.ndarray) -> MatrixContexts:
    """Contexts that follow the logarithm of the levels' spread: the more closely, the more levels pay for tables."""
    per_octave = 1 + (integers.size >= 1 << 15) + (integers.size >= 1 << 18) + (integers.size >= 1 << 21)
    logarithms = [np.log2(spread) * per_octave for spread in levels.spreads(integers)]
    rows, columns = (np.rint(part - np.median(part)).astype(np.int64).astype(np.uint8) for part in logarithms)
    return MatrixContexts(rows, columns, PARENT_TABLES)


def _trailing_zeros(value: int) -> int:
    return max((value & -value).bit_length() - 1, 0)


@functools.lru_cache(256)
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


def _fit_tiers(sample: Sample, fields: Fields) -> TierCode:
    raw = fields.raw_bits * sample.count
    if not fields.symbol_bits:
        return TierCode(raw, fields, b"", b"")
    # A float's constant bits lie outside its symbol, so they need no subtracting.
    constant = 0 if sample.element.mantissa else fields.constant
    found, symbols = sample.fit(constant, fields.symbol_shift, fields.symbol_bits)
    widths = found.widths.to_bytes(8, "little").rstrip(b"\0")
    return TierCode(raw + found.bits, fields, widths, symbols[: palette_size(widths)])


Writer = Callable[[Sink], None]

_SMALLEST_CODED = 64  # bytes; below this no header pays
_SMALLEST_RANS = 2048  # words; below this its states and tables do not pay
_SURELY_GRIDDED = 1 << 17  # levels; from here on the tables of a grid cost too little to try without
_REPETITION_PROBE = 1 << 16  # bytes


class Encoder:
    """Tries the nodes that could suit a tensor, and keeps the smallest.

    "rans" tries all that "huffman" tries, which is why it is never larger.
    """

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._recipe, self._engine, self._thorough = recipe, engine, recipe.method == "rans"

    def write_root(
        self, sink: Sink, words: np.ndarray, element: ElementType, shape: tuple[int, ...], base: BaseWeight | None
    ) -> None:
        if words.nbytes < _SMALLEST_CODED:
            Verbatim.write(sink, words)
            return
        recipe, sample = self._recipe, Sample(words, element, self._engine)
        rivals: list[Writer] = []
        # The kinds cost the tiered code a bit a word, and rANS only their entropy.
        if sample.found.zeros * 8 * element.word > sample.count // (64 if self._thorough else 2):
            rivals.append(partial(Sparse.write, words=words, element=element, write_child=self.write))
        if base is not None:
            difference = partial(delta.write, write_plane=self._plane, with_contexts=self._thorough)
            rivals.append(partial(difference, words=words, element=element, base=base))
        if recipe.lossy in lossy.MODES and lossy.applies(element, shape):
            rows, mode = words.reshape(-1, shape[-1]), lossy.MODES[recipe.lossy]
            if rounded := mode.prepare(rows, element, int(recipe.lossy_bits), recipe.already_rounded, self.write):
                rivals.append(rounded)
        self._write_best(sink, sample, len(words) // shape[0], rivals)

    def write(self, sink: Sink, words: np.ndarray, element: ElementType, rivals: Sequence[Writer] = ()) -> None:
        if words.nbytes < _SMALLEST_CODED:
            Verbatim.write(sink, words)
        else:
            self._write_best(sink, Sample(words, element, self._engine), 0, rivals)

    def write_levels(self, sink: Sink, levels: Levels) -> None:
        Calibrated.write(sink, levels, self.write, self._integers)

    def _integers(self, sink: Sink, integers: np.ndarray) -> None:
        words, grid = integers.reshape(-1).view(np.uint32), level_grid(integers)
        fields = level_fields(integers, grid)

        def coded(grid: MatrixContexts | None, sink: Sink) -> None:
            Rans.write(sink, words, fields, grid, self.write, self._engine)

        writers: list[Writer] = [partial(coded, grid)] if len(words) >= _SMALLEST_RANS else []
        if len(words) < _SURELY_GRIDDED:
            writers += [partial(coded, None), partial(self.write, words=words, element=BY_NAME["int32"])]
        if not sink.write_smallest(writers, below=NODE_HEADER.size + words.nbytes):
            Verbatim.write(sink, words)

    def _write_best(self, sink: Sink, sample: Sample, columns: int, rivals: Sequence[Writer]) -> None:
        words, element = sample.words, sample.element
        if not sample.found.varying and not bit_usage(words)[0]:
            Constant.write(sink, words[: element.size // element.word])
            return
        views = [sample]
        if element.word > 1 and not element.mantissa:  # perhaps narrower integers, packed
            views.append(Sample(words.view(np.uint8), BYTE, self._engine))
        writers: list[Writer] = [partial(self._tiered, view) for view in views]
        if self._thorough and len(words) >= _SMALLEST_RANS:
            writers = [*(partial(self._rans, view, columns) for view in views), *writers]
        if self._repeats(sample):
            writers.append(partial(Zstd.write, words=words))
        if not sink.write_smallest([*writers, *rivals], below=NODE_HEADER.size + words.nbytes):
            Verbatim.write(sink, words)

    def _repeats(self, sample: Sample) -> bool:
        # Trained floats hardly ever repeat, so the fast method probes only those whose neighbours often do.
        if sample.element.mantissa and not self._thorough and sample.found.repeats < sample.count // 2:
            return False
        data = sample.words.view(np.uint8)
        start = max(len(data) - _REPETITION_PROBE, 0) // 2
        probe = data[start : start + _REPETITION_PROBE]
        return len(to_frame(probe, level=-1)) < len(probe) // 3

    def _tiered(self, sample: Sample, sink: Sink) -> None:
        start = sink.size
        try:
            Tiered.write(sink, sample.words, *tier_code(sample, exact=False)[1:], self._engine)
        except BitsLost:
            sink.size = start
            Tiered.write(sink, sample.words, *tier_code(sample, exact=True)[1:], self._engine)

    def _rans(self, sample: Sample, columns: int, sink: Sink) -> None:
        fields, grid = rans_fields(sample), None
        if columns and sample.element.mantissa and sample.element.word > 1:
            grid = scale_grid(sample, fields, columns, self._engine)
        Rans.write(sink, sample.words, fields, grid, self._scales, self._engine)

    def _scales(self, sink: Sink, scales: np.ndarray, element: ElementType) -> None:
        """Scales are few, so one quick try is enough."""
        if (scales == scales[0]).all():
            Constant.write(sink, scales[:1])
        else:
            Zstd.write(sink, scales)

    def _plane(self, sink: Sink, digits: np.ndarray, contexts: np.ndarray | None) -> None:
        def with_contexts(sink: Sink) -> None:
            Rans.write(sink, digits, WHOLE_BYTE, contexts, self.write, self._engine)

        worthwhile = self._thorough and len(digits) >= _SMALLEST_RANS
        self.write(sink, digits, BYTE, rivals=[with_contexts] if worthwhile else [])
