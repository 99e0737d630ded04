"""Fixed-point scaling of float tensors.

The two lossy nodes of format 1. Each rounds a tensor to integers, which a child node stores exactly.

Both are idempotent: a tensor that one of them decoded encodes, with the same bits, to itself.

The node of format 2: bands of integer levels, with the steps that turn them into values (see `codec.levels`).
"""

import struct
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec.levels import (
    CENTRE_LIMIT,
    STEP_LIMIT,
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
from ptwm_hf.codec.nodes.node import UNSIGNED, ChildWriter, Cursor, Node, Sink, windows
from ptwm_hf.codec.step_book import CORNER, StepBook
from ptwm_hf.dtypes import BY_NAME, BYTE, ElementType
from ptwm_hf.errors import CorruptCheckpointError


def multiply_if_max_below(
    tensor: torch.Tensor, max_val: float, multiplier: float, dtype: torch.dtype
) -> tuple[torch.Tensor, bool]:
    """`((tensor * multiplier).to(dtype), True)` if every magnitude is below `max_val`, else `(tensor, False)`."""
    if tensor.numel() and not tensor.abs().max().item() < max_val:  # NaN is not below anything
        return tensor, False
    return (tensor * multiplier).to(dtype), True


def divide_int(tensor: torch.Tensor, divisor: float) -> torch.Tensor:
    """Undo `multiply_if_max_below`, in float32."""
    if not divisor:
        raise ValueError("divisor must not be zero")
    return tensor.to(torch.float32) / divisor


FLOATS = ("bfloat16", "float16", "float32")
_STEP = 1 << 18


class Lossy(Node):
    ROOT_ONLY = True
    BITS: ClassVar[range]

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self.element, self.shape, self.bits = cursor.root.element, cursor.root.shape, int(cursor.take(1)[0])
        if self.element.name not in FLOATS or self.bits not in self.BITS or not size or not cursor.root.shape:
            raise CorruptCheckpointError("invalid lossy node")

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        for low, high in windows(start // self.unit, stop // self.unit, _STEP):
            words = _to_words(self._values(low, high, engine), self.element)
            memory_at(out + low * self.unit - start, words.nbytes)[:] = words.view(np.uint8)

    def _values(self, start: int, stop: int, engine: Engine) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def prepare(
        cls, rows: np.ndarray, element: ElementType, bits: int, exact: bool, write_child: ChildWriter
    ) -> Callable[[Sink], None] | None:
        """A writer of the rounded matrix. None if it has to stay lossless, or if `exact` and a value moved."""
        raise NotImplementedError


class FixedPoint(Lossy):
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

        dtype = getattr(torch, self.element.name)
        return Levels(dtype, self.shape, columns, even_heights(rows, height), band, self.bits)

    @classmethod
    def prepare(
        cls, rows: np.ndarray, element: ElementType, bits: int, exact: bool, write_child: ChildWriter
    ) -> Callable[[Sink], None] | None:
        words, integers = rows.reshape(-1), np.empty(rows.size, np.uint32)
        for low, high in windows(0, len(words), _STEP):
            values = _to_floats(words[low:high], element)
            scaled, fits = multiply_if_max_below(values, 2.0 ** (31 - bits), 2.0**bits, torch.int32)
            if not fits:
                return None
            if exact and not np.array_equal(_to_words(divide_int(scaled, 2.0**bits), element), words[low:high]):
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
            np.repeat(_to_floats(bound.words(first, last, engine), self.element).double().numpy(), lengths)
            for bound in (self._minima, self._maxima)
        )
        return _level_values(self._levels.words(start, stop, engine), low, high, self.bits)

    def rows(self, first: int, last: int, engine: Engine) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These rows' minima and maxima in float32, and their levels."""
        low, high = (_to_floats(part.words(first, last, engine), self.element) for part in (self._minima, self._maxima))
        levels = self._levels.words(first * self._columns, last * self._columns, engine)
        return low.numpy(), high.numpy(), levels.reshape(-1, self._columns)

    @classmethod
    def prepare(
        cls, rows: np.ndarray, element: ElementType, bits: int, exact: bool, write_child: ChildWriter
    ) -> Callable[[Sink], None] | None:
        top = (1 << bits) - 1
        levels, bounds = np.empty(rows.shape, np.uint8), np.empty((2, len(rows)), rows.dtype)
        for first, last in windows(0, len(rows), max(_STEP // rows.shape[1], 1)):
            words = rows[first:last]
            values = _to_floats(words, element).double().numpy()
            if not np.isfinite(values).all():
                return None
            # Adding zero turns -0 into +0, either of which min and max may return.
            low, high = values.min(1, keepdims=True) + 0.0, values.max(1, keepdims=True) + 0.0
            nearest = np.rint((values - low) * top / np.where(high > low, high - low, 1))
            # Where the dtype is coarser than the levels, a neighbour may be the one that gives the value back.
            best, hit = nearest, np.zeros(words.shape, bool)
            for level in (np.maximum(nearest - 1, 0), np.minimum(nearest + 1, top), nearest):
                same = _to_words(_level_values(level, low, high, bits), element) == words
                best, hit = np.where(same, level, best), hit | same
            if exact and not hit.all():
                return None
            levels[first:last] = best
            bounds[:, first:last] = _to_words(torch.from_numpy(np.stack([low, high])[..., 0]).float(), element)

        def write(sink: Sink) -> None:
            with sink.node(cls.KIND):
                sink.write(bytes([bits]))
                write_child(sink, bounds[0], element)
                write_child(sink, bounds[1], element)
                write_child(sink, levels.reshape(-1), BYTE)

        return write


MODES: dict[str, type[Lossy]] = {"fixed_point": FixedPoint, "rowwise": Rowwise}


def applies(element: ElementType, shape: tuple[int, ...]) -> bool:
    """Only matrices of 16- or 32-bit floats are rounded; a vector is not one, even with extra axes of size 1."""
    return element.name in FLOATS and sum(size > 1 for size in shape) > 1


def _level_values(levels: np.ndarray, low: np.ndarray, high: np.ndarray, bits: int) -> torch.Tensor:
    top = (1 << bits) - 1
    with np.errstate(all="ignore"):  # a malformed node may hold any bounds
        values = np.where(levels >= top, high, low + levels * ((high - low) / top))
        return torch.from_numpy(values.astype(np.float32))


def _to_floats(words: np.ndarray, element: ElementType) -> torch.Tensor:
    return torch.from_numpy(words.copy()).view(getattr(torch, element.name)).float()


def _to_words(values: torch.Tensor, element: ElementType) -> np.ndarray:
    rounded = values.to(getattr(torch, element.name))
    return rounded.view(torch.int16 if element.size == 2 else torch.int32).numpy().view(UNSIGNED[element.size])


_HEADER = struct.Struct("<II")  # columns, the most rows in a band
_HEIGHT = struct.Struct("<I")
_CENTRED, _LOW = 1, 2  # a band's flags
_WINDOW = 1 << 20  # elements turned into values at a time


class _StoredBand(NamedTuple):
    rows: int
    factors: list[Node]  # in the order of `Band`'s vectors: rows and columns in turn
    integers: Node


class Calibrated(Node):
    KIND, VERSION = 10, 2
    ROOT_ONLY = True

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self.columns, highest = cursor.unpack(_HEADER)
        element, self._shape = cursor.root.element, cursor.root.shape
        if element.name not in FLOATS or not (size and self.columns and highest) or size // unit % self.columns:
            raise CorruptCheckpointError("invalid calibrated node")
        self._dtype, rows = getattr(torch, element.name), size // unit // self.columns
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
        (rows,) = cursor.unpack(_HEIGHT) if flags & _LOW else (most,)
        if flags > _CENTRED | _LOW or not 0 < rows <= most:
            raise CorruptCheckpointError("invalid band in a calibrated node")
        factors = [cursor.node(2 * length, 2) for length in (rows, self.columns) * (1 + (flags & _CENTRED))]
        return _StoredBand(rows, factors, cursor.node(4 * rows * self.columns, 4))

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        width, unit = self.columns, self.unit
        for number, first, last, done in self._cuts.spans(start // unit, stop // unit):
            for low, high in windows(first, last, max(_WINDOW // width, 1) * width):
                values = self._band(number, engine, low // width, -(-high // width)).values(self._dtype).view(-1)
                wanted = values[low % width :][: high - low].view(torch.uint8).numpy()
                memory_at(out + (done + low - first) * unit, len(wanted))[:] = wanted

    def _band(self, number: int, engine: Engine, first: int = 0, last: int | None = None) -> Band:
        """A band, or only its rows `first` to `last`."""
        stored = self._bands[number]
        last = stored.rows if last is None else min(last, stored.rows)
        integers = stored.integers.words(first * self.columns, last * self.columns, engine).view(np.int32)
        return Band(torch.from_numpy(integers).view(-1, self.columns), *self._factors(number, engine, first, last))

    def _factors(self, number: int, engine: Engine, first: int = 0, last: int | None = None) -> list[torch.Tensor]:
        """A band's steps and any centres."""
        stored = self._bands[number]
        spans = [(first, stored.rows if last is None else last), (0, self.columns)] * 2
        words = (node.words(*span, engine) for node, span in zip(stored.factors, spans, strict=False))
        vectors = list(map(from_words, words))
        steps_hold = all(_within(part, STEP_LIMIT) for part in vectors[:2])
        if not steps_hold or not all(_within(part[part != 0].abs(), CENTRE_LIMIT) for part in vectors[2:]):
            raise CorruptCheckpointError("a step or a centre is out of range")
        return vectors

    def remember_steps(self, steps: StepBook, engine: Engine) -> None:
        for number in range(len(self._bands)):
            steps.add(self._band(number, engine, 0, CORNER).values(self._dtype), self._factors(number, engine))

    def levels(self, engine: Engine) -> Levels:
        heights = tuple(band.rows for band in self._bands)
        return Levels(self._dtype, self._shape, self.columns, heights, lambda number: self._band(number, engine))

    @classmethod
    def write(
        cls, sink: Sink, levels: Levels, write_child: ChildWriter, write_integers: Callable[[Sink, np.ndarray], None]
    ) -> None:
        with sink.node(cls.KIND):
            highest, left = max(levels.heights), levels.rows
            sink.write(_HEADER.pack(levels.columns, highest))
            for band in levels.bands():
                rows, flags = len(band.integers), _CENTRED * (band.row_centres is not None)
                sink.write(bytes([flags | _LOW]) + _HEIGHT.pack(rows) if rows < min(highest, left) else bytes([flags]))
                left -= rows
                for vector in (part for part in band[1:] if part is not None):
                    write_child(sink, to_words(vector), BY_NAME["bfloat16"])
                write_integers(sink, band.integers.contiguous().numpy())


def _within(values: torch.Tensor, limit: float) -> bool:
    return bool(((values >= 1 / limit) & (values <= limit)).all())
