"""Nodes that need no kernel of ours: stored bytes, one repeated element, and zstd for repetition."""

import threading
from typing import Any

import numpy as np
import zstandard

from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.nodes.node import Cursor, Node, windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.codec.sink import Sink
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
