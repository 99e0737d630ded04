"""The nodes of rounded tensors. Each holds integers, which a child node stores exactly.

`FixedPoint` and `Rowwise`, of format 1, do the rounding themselves. Both are idempotent: a tensor that one of them
decoded encodes, with the same bits, to itself. `Calibrated`, of format 2, stores the `Levels` that `quantize` made.
"""

import struct
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec.levels import (
    DTYPES,
    SCALE_LIMIT,
    SHIFT_LIMIT,
    Band,
    Cuts,
    Levels,
    band_rows,
    even_heights,
    from_words,
    matrix_columns,
    to_words,
)
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.nodes.node import ChildWriter, Cursor, Node, Sink, windows
from ptwm_hf.codec.step_book import CORNER, StepBook
from ptwm_hf.dtypes import BY_NAME, BYTE, ElementType
from ptwm_hf.errors import CorruptCheckpointError

FLOATS = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_WINDOW = 1 << 18  # elements that format 1's nodes convert at a time
_CALIBRATED_WINDOW = 1 << 20  # the same for a calibrated node
_HEADER = struct.Struct("<II")  # of a calibrated node: columns, and the most rows in a band
_HEIGHT = struct.Struct("<I")
_HAS_SHIFTS, _HAS_HEIGHT = 1, 2  # a band's flags


class Lossy(Node):
    """What the two nodes of format 1 share."""

    ROOT_ONLY = True
    BITS: ClassVar[range]

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self.element, self.shape, self.bits = cursor.root.element, cursor.root.shape, int(cursor.take(1)[0])
        if self.element.name not in FLOATS or self.bits not in self.BITS or not size or not cursor.root.shape:
            raise CorruptCheckpointError("invalid lossy node")
        self.dtype = FLOATS[self.element.name]

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        for low, high in windows(start // self.unit, stop // self.unit, _WINDOW):
            words = to_words(self._values(low, high, engine), self.dtype)
            memory_at(out + low * self.unit - start, words.nbytes)[:] = words.view(np.uint8)

    def _values(self, start: int, stop: int, engine: Engine) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def prepare(
        cls, rows: np.ndarray, element: ElementType, bits: int, exact: bool, write_child: ChildWriter
    ) -> Callable[[Sink], None] | None:
        """Round a matrix, and return its writer. None if it has to stay lossless, or if `exact` and a value moved."""
        raise NotImplementedError


class FixedPoint(Lossy):
    """Each value is an int32 divided by 2**bits."""

    KIND = 8
    BITS = range(1, 31)

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._integers = cursor.node(size // unit * 4, 4)

    def _values(self, start: int, stop: int, engine: Engine) -> torch.Tensor:
        integers = self._integers.words(start, stop, engine).view(np.int32)
        return divide_int(torch.from_numpy(integers), 2.0**self.bits)

    def levels(self, engine: Engine) -> Levels | None:
        if (columns := matrix_columns(self.shape)) > limits.BAND_ELEMENTS:
            return None
        rows = self.size // self.unit // columns
        height = band_rows(rows, columns)

        def band(number: int) -> Band:
            first, last = number * height, min((number + 1) * height, rows)
            integers = torch.from_numpy(self._integers.words(first * columns, last * columns, engine).view(np.int32))
            return Band(integers.view(-1, columns), torch.full((last - first,), 2.0**-self.bits), torch.ones(columns))

        return Levels(self.dtype, self.shape, columns, even_heights(rows, height), band, self.bits)

    @classmethod
    def prepare(
        cls, rows: np.ndarray, element: ElementType, bits: int, exact: bool, write_child: ChildWriter
    ) -> Callable[[Sink], None] | None:
        words, integers, dtype = rows.reshape(-1), np.empty(rows.size, np.uint32), FLOATS[element.name]
        for low, high in windows(0, len(words), _WINDOW):
            values = from_words(words[low:high], dtype)
            scaled, fits = multiply_if_max_below(values, 2.0 ** (31 - bits), 2.0**bits, torch.int32)
            if not fits:
                return None
            if exact and not np.array_equal(to_words(divide_int(scaled, 2.0**bits), dtype), words[low:high]):
                return None
            integers[low:high] = scaled.numpy().view(np.uint32)

        def write(sink: Sink) -> None:
            with sink.node(cls.KIND):
                sink.write(bytes([bits]))
                write_child(sink, integers, BY_NAME["int32"])

        return write


class Rowwise(Lossy):
    """Each row's offset is its minimum, and its scale follows from its maximum."""

    KIND = 9
    BITS = range(2, 9)

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._columns = cursor.root.shape[-1]
        self._minima = cursor.node(size // self._columns, unit)
        self._maxima = cursor.node(size // self._columns, unit)
        self._levels = cursor.node(size // unit, 1)

    def _values(self, start: int, stop: int, engine: Engine) -> torch.Tensor:
        first, last = start // self._columns, -(-stop // self._columns)
        lengths = np.diff(np.clip(np.arange(first, last + 1) * self._columns, start, stop)).astype(int)
        low, high = (
            np.repeat(from_words(bound.words(first, last, engine), self.dtype).double().numpy(), lengths)
            for bound in (self._minima, self._maxima)
        )
        return _level_values(self._levels.words(start, stop, engine), low, high, self.bits)

    def rows(self, first: int, last: int, engine: Engine) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return these rows' minima and maxima in float32, and their levels."""
        low, high = (from_words(part.words(first, last, engine), self.dtype) for part in (self._minima, self._maxima))
        levels = self._levels.words(first * self._columns, last * self._columns, engine)
        return low.numpy(), high.numpy(), levels.reshape(-1, self._columns)

    @classmethod
    def prepare(
        cls, rows: np.ndarray, element: ElementType, bits: int, exact: bool, write_child: ChildWriter
    ) -> Callable[[Sink], None] | None:
        top, dtype = (1 << bits) - 1, FLOATS[element.name]
        levels, bounds = np.empty(rows.shape, np.uint8), np.empty((2, len(rows)), rows.dtype)
        for first, last in windows(0, len(rows), max(_WINDOW // rows.shape[1], 1)):
            words = rows[first:last]
            values = from_words(words, dtype).double().numpy()
            if not np.isfinite(values).all():
                return None
            # Adding zero turns -0 into +0, either of which min and max may return.
            low, high = values.min(1, keepdims=True) + 0.0, values.max(1, keepdims=True) + 0.0
            nearest = np.rint((values - low) * top / np.where(high > low, high - low, 1))
            # Where the dtype is coarser than the levels, a neighbour may be the one that gives the value back.
            best, hit = nearest, np.zeros(words.shape, bool)
            for level in (np.maximum(nearest - 1, 0), np.minimum(nearest + 1, top), nearest):
                same = to_words(_level_values(level, low, high, bits), dtype) == words
                best, hit = np.where(same, level, best), hit | same
            if exact and not hit.all():
                return None
            levels[first:last] = best
            bounds[:, first:last] = to_words(torch.from_numpy(np.stack([low, high])[..., 0]).float(), dtype)

        def write(sink: Sink) -> None:
            with sink.node(cls.KIND):
                sink.write(bytes([bits]))
                write_child(sink, bounds[0], element)
                write_child(sink, bounds[1], element)
                write_child(sink, levels.reshape(-1), BYTE)

        return write


MODES: dict[str, type[Lossy]] = {"fixed_point": FixedPoint, "rowwise": Rowwise}


def applies(element: ElementType, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is a matrix of 16- or 32-bit floats, and so is rounded. Axes of size 1 do not count."""
    return element.name in FLOATS and sum(size > 1 for size in shape) > 1


def multiply_if_max_below(
    tensor: torch.Tensor, max_val: float, multiplier: float, dtype: torch.dtype
) -> tuple[torch.Tensor, bool]:
    """Scale floats to fixed point.

    It returns `((tensor * multiplier).to(dtype), True)` if all magnitudes are below `max_val`, else `(tensor, False)`.
    """
    if tensor.numel() and not tensor.abs().max().item() < max_val:  # NaN is not below anything
        return tensor, False
    return (tensor * multiplier).to(dtype), True


def divide_int(tensor: torch.Tensor, divisor: float) -> torch.Tensor:
    """Undo `multiply_if_max_below`, in float32."""
    if not divisor:
        raise ValueError("divisor must not be zero")
    return tensor.to(torch.float32) / divisor


def _level_values(levels: np.ndarray, low: np.ndarray, high: np.ndarray, bits: int) -> torch.Tensor:
    top = (1 << bits) - 1
    with np.errstate(all="ignore"):  # a malformed node may hold any bounds
        values = np.where(levels >= top, high, low + levels * ((high - low) / top))
        return torch.from_numpy(values.astype(np.float32))


class _StoredBand(NamedTuple):
    rows: int
    factors: list[Node]  # in the order of `Band`'s vectors: rows and columns in turn
    integers: Node


class Calibrated(Node):
    """Bands of levels, each with its scales and any shifts (see `codec.levels`)."""

    KIND, VERSION = 10, 2
    ROOT_ONLY = True

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self.columns, highest = cursor.unpack(_HEADER)
        element, self._shape = cursor.root.element, cursor.root.shape
        if element.name not in FLOATS or not (size and self.columns and highest) or size // unit % self.columns:
            raise CorruptCheckpointError("invalid calibrated node")
        self._dtype, rows = FLOATS[element.name], size // unit // self.columns
        limits.check("the number of bands", -(-rows // highest), limits.BANDS)
        limits.check("the number of elements in a band", self.columns * highest, limits.BAND_ELEMENTS)
        self._bands: list[_StoredBand] = []
        while rows:
            limits.check("the number of bands", len(self._bands) + 1, limits.BANDS)
            self._bands.append(self._parse_band(cursor, min(highest, rows)))
            rows -= self._bands[-1].rows
        self._cuts = Cuts(band.rows * self.columns for band in self._bands)

    def _parse_band(self, cursor: Cursor, most: int) -> _StoredBand:
        flags = int(cursor.take(1)[0])
        (rows,) = cursor.unpack(_HEIGHT) if flags & _HAS_HEIGHT else (most,)
        if flags > (_HAS_SHIFTS | _HAS_HEIGHT) or not 0 < rows <= most:
            raise CorruptCheckpointError("invalid band in a calibrated node")
        lengths = [rows, self.columns, rows, self.columns] if flags & _HAS_SHIFTS else [rows, self.columns]
        factors = [cursor.node(2 * length, 2) for length in lengths]
        return _StoredBand(rows, factors, cursor.node(4 * rows * self.columns, 4))

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        width, unit = self.columns, self.unit
        for number, first, last, done in self._cuts.spans(start // unit, stop // unit):
            for low, high in windows(first, last, max(_CALIBRATED_WINDOW // width, 1) * width):
                values = self._band(number, engine, low // width, -(-high // width)).values(self._dtype).view(-1)
                wanted = values[low % width :][: high - low].view(torch.uint8).numpy()
                memory_at(out + (done + low - first) * unit, len(wanted))[:] = wanted

    def _band(self, number: int, engine: Engine, first: int = 0, last: int | None = None) -> Band:
        """Read a band, or only its rows `first` to `last`."""
        stored = self._bands[number]
        last = stored.rows if last is None else min(last, stored.rows)
        integers = stored.integers.words(first * self.columns, last * self.columns, engine).view(np.int32)
        return Band(torch.from_numpy(integers).view(-1, self.columns), *self._factors(number, engine, first, last))

    def _factors(self, number: int, engine: Engine, first: int = 0, last: int | None = None) -> list[torch.Tensor]:
        """Read a band's scales and any shifts."""
        stored = self._bands[number]
        spans = [(first, stored.rows if last is None else last), (0, self.columns)] * 2
        words = (node.words(*span, engine) for node, span in zip(stored.factors, spans, strict=False))
        vectors = list(map(from_words, words))
        are_scales_valid = all(_within(part, SCALE_LIMIT) for part in vectors[:2])
        if not are_scales_valid or not all(_within(part[part != 0].abs(), SHIFT_LIMIT) for part in vectors[2:]):
            raise CorruptCheckpointError("a scale or a shift is out of range")
        return vectors

    def remember_steps(self, steps: StepBook, engine: Engine) -> None:
        for number in range(len(self._bands)):
            steps.add(self._band(number, engine, 0, CORNER).values(self._dtype), self._factors(number, engine))

    def levels(self, engine: Engine) -> Levels:
        heights = tuple(band.rows for band in self._bands)
        return Levels(self._dtype, self._shape, self.columns, heights, lambda number: self._band(number, engine))

    @staticmethod
    def largest_band(rows: int, columns: int) -> int:
        """Return the most bytes that a band takes: 4 for each level, row and column, and some for headers."""
        return 4 * (rows * columns + rows + columns + 16)

    @classmethod
    def write(
        cls, sink: Sink, levels: Levels, write_child: ChildWriter, write_integers: Callable[[Sink, np.ndarray], None]
    ) -> None:
        with sink.node(cls.KIND):
            highest, left = max(levels.heights), levels.rows
            sink.write(_HEADER.pack(levels.columns, highest))
            for band in levels.bands():
                rows = len(band.integers)
                sink.make_room(cls.largest_band(rows, levels.columns))
                flags = 0 if band.row_shifts is None else _HAS_SHIFTS
                if rows < min(highest, left):
                    sink.write(bytes([flags | _HAS_HEIGHT]) + _HEIGHT.pack(rows))
                else:
                    sink.write(bytes([flags]))
                left -= rows
                for vector in (part for part in band[1:] if part is not None):
                    write_child(sink, to_words(vector), BY_NAME["bfloat16"])
                write_integers(sink, band.integers.contiguous().numpy())


def _within(values: torch.Tensor, limit: float) -> bool:
    return bool(((values >= 1 / limit) & (values <= limit)).all())
