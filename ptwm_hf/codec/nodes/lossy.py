"""The two lossy nodes of format 1. Each rounds a tensor to integers, which a child node stores exactly.

Both are idempotent: a tensor that one of them decoded encodes, with the same bits, to itself.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec.levels import Band, Levels, band_rows, even_heights, matrix_columns
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.nodes.node import UNSIGNED, ChildWriter, Cursor, Node, windows
from ptwm_hf.codec.scaling import divide_int, multiply_if_max_below
from ptwm_hf.codec.sink import Sink
from ptwm_hf.dtypes import BY_NAME, BYTE, ElementType
from ptwm_hf.errors import CorruptCheckpointError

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
