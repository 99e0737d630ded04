"""Nodes that need no kernel of ours: stored bytes, one repeated element, and zstd for repetition.

Pruned tensors: each word's kind (+0, a value, or -0), then the values alone.

Pruning by a mask leaves -0 wherever a weight was negative, so both zeros have to be cheap.
"""

import threading
from typing import Any

import numpy as np
import zstandard

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import SPARSE_SEGMENT, Scatter
from ptwm_hf.codec.native.engine import Engine, address, memory_at
from ptwm_hf.codec.nodes.node import UNSIGNED, ChildWriter, Cursor, Node, Sink, running_total, windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.dtypes import BYTE, ElementType
from ptwm_hf.errors import CorruptCheckpointError

ZSTD_BLOCK = 1 << 20
_local = threading.local()


class Verbatim(Node):
    KIND = 0

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._at = cursor.skip(size)

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        for first, last in windows(start, stop, WINDOW):
            memory_at(out + first - start, last - first)[:] = self.pages.fetch(self._at + first, self._at + last)

    @classmethod
    def write(cls, sink: Sink, words: np.ndarray) -> None:
        with sink.node(cls.KIND):
            sink.write(words)


class Constant(Node):
    KIND = 1

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._element = cursor.take(unit).view(f"<u{unit}" if unit <= 8 else "V16")

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        memory_at(out, stop - start).view(self._element.dtype)[:] = self._element

    @classmethod
    def write(cls, sink: Sink, element: np.ndarray) -> None:
        with sink.node(cls.KIND):
            sink.write(element)


class Zstd(Node):
    KIND = 2

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._offsets = cursor.block_offsets(-(-size // ZSTD_BLOCK))

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        for first, last in windows(start, stop, ZSTD_BLOCK):
            memory_at(out + first - start, last - first)[:] = self._within_block(first, last)

    def words(self, start: int, stop: int, engine: Engine) -> np.ndarray:
        if self.unit == 1 and start < stop <= ZSTD_BLOCK:  # a matrix's scales, without a copy
            return self._within_block(start, stop)
        return super().words(start, stop, engine)

    def _within_block(self, start: int, stop: int) -> np.ndarray:
        block, skip = divmod(start, ZSTD_BLOCK)
        frame = self.pages.fetch(self._offsets.item(block), self._offsets.item(block + 1))
        return from_frame(frame, min(ZSTD_BLOCK, self.size - block * ZSTD_BLOCK))[skip : skip + stop - start]

    @classmethod
    def write(cls, sink: Sink, words: np.ndarray) -> None:
        data = words.view(np.uint8)
        with sink.node(cls.KIND):
            sizes = sink.reserve(4 * -(-len(data) // ZSTD_BLOCK)).view("<u4")
            for block in range(len(sizes)):
                frame = to_frame(data[block * ZSTD_BLOCK : (block + 1) * ZSTD_BLOCK])
                sink.write(frame)
                sizes[block] = len(frame)


def _context(kind: type, *arguments: int) -> Any:
    """This thread's own compressor or decompressor: making one costs more than a small frame does."""
    contexts = vars(_local)
    if (key := f"{kind.__name__}{arguments}") not in contexts:
        contexts[key] = kind(*arguments)
    return contexts[key]


def to_frame(data: np.ndarray, level: int = 3) -> bytes:
    return _context(zstandard.ZstdCompressor, level).compress(data.data)


def from_frame(frame: np.ndarray, size: int) -> np.ndarray:
    """The content of a zstd frame that must declare, and hold, exactly `size` bytes."""
    try:
        if zstandard.frame_content_size(frame.data) == size:
            content = _context(zstandard.ZstdDecompressor).decompress(frame.data, allow_extra_data=False)
            return np.frombuffer(bytearray(content), np.uint8)
    except zstandard.ZstdError as error:
        raise CorruptCheckpointError(f"malformed zstd frame ({error})") from error
    raise CorruptCheckpointError("a zstd frame has the wrong size")


_STEP = 32 * SPARSE_SEGMENT


class Sparse(Node):
    KIND = 5

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._word = int(cursor.take(1)[0])
        if self._word not in UNSIGNED or unit % self._word:
            raise CorruptCheckpointError(f"invalid word size {self._word}")
        self._length = size // self._word
        counts = cursor.take(4 * -(-self._length // SPARSE_SEGMENT)).view("<u4")
        self._firsts = running_total(counts)
        if (counts > SPARSE_SEGMENT).any():
            raise CorruptCheckpointError("a sparse segment has more values than words")
        self._kinds = cursor.node(self._length, 1)
        self._values = cursor.node(int(self._firsts[-1]) * self._word, self._word)

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        word = self._word
        for low, high in windows(start // word, stop // word, _STEP):
            first, last = low // SPARSE_SEGMENT, -(-high // SPARSE_SEGMENT)
            kinds = self._kinds.words(first * SPARSE_SEGMENT, min(last * SPARSE_SEGMENT, self._length), engine)
            firsts = self._firsts[first : last + 1] - self._firsts[first]
            values = np.zeros(firsts[-1] + 1, UNSIGNED[word])
            if firsts[-1]:
                span = int(self._firsts[first]) * word, int(self._firsts[last]) * word
                self._values.read(*span, address(values), engine)
            dense = np.empty(len(kinds), UNSIGNED[word])
            job = Scatter(address(kinds), len(kinds), address(values), address(firsts), address(dense))
            if engine.run(jobs.SCATTER, word, job, last - first):
                raise CorruptCheckpointError("a sparse segment disagrees with its count of values")
            wanted = dense[low - first * SPARSE_SEGMENT : high - first * SPARSE_SEGMENT]
            memory_at(out + low * word - start, wanted.nbytes)[:] = wanted.view(np.uint8)

    @classmethod
    def write(cls, sink: Sink, words: np.ndarray, element: ElementType, write_child: ChildWriter) -> None:
        kinds, values = np.empty(len(words), np.uint8), np.empty_like(words)
        counts, found = [], 0
        for first, last in windows(0, len(words), SPARSE_SEGMENT):
            segment = words[first:last]
            is_value = segment << 1 != 0
            kinds[first:last] = (segment != 0).view(np.uint8) * 2 - is_value
            counts.append(int(np.count_nonzero(is_value)))
            np.compress(is_value, segment, out=values[found : found + counts[-1]])
            found += counts[-1]
        with sink.node(cls.KIND):
            sink.write(bytes([element.word]) + np.array(counts, "<u4").tobytes())
            write_child(sink, kinds, BYTE)
            write_child(sink, values[:found], element._replace(size=element.word))
