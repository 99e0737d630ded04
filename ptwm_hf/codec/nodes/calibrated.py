"""The node of format 2: bands of integer levels, with the steps that turn them into values (see `codec.levels`)."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec.levels import CENTRE_LIMIT, STEP_LIMIT, Band, Cuts, Levels, from_words, to_words
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.nodes.lossy import FLOATS
from ptwm_hf.codec.nodes.node import ChildWriter, Cursor, Node, windows
from ptwm_hf.codec.sink import Sink
from ptwm_hf.codec.step_book import CORNER, StepBook
from ptwm_hf.dtypes import BY_NAME
from ptwm_hf.errors import CorruptCheckpointError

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
