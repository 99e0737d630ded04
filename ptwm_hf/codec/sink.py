"""The buffer that encoders write to."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ptwm_hf.codec.native import huge_pages

NODE_HEADER = struct.Struct("<BQ")  # kind, then the size of the rest


class Full(Exception):
    """The output has outgrown the size that it had to beat."""


class Sink:
    """An append-only buffer. Its capacity is only reserved: pages that are never written cost nothing."""

    def __init__(self, capacity: int) -> None:
        huge_pages.before_allocating(capacity)
        self.buffer = np.empty(capacity, np.uint8)
        self.size, self.limit = 0, capacity

    def reserve(self, size: int) -> np.ndarray:
        if self.size + size > self.limit:
            raise Full
        self.size += size
        return self.buffer[self.size - size : self.size]

    def write(self, data: bytes | np.ndarray) -> None:
        flat = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.view(np.uint8)
        self.reserve(len(flat))[:] = flat

    @contextmanager
    def node(self, kind: int) -> Iterator[None]:
        header = self.reserve(NODE_HEADER.size)
        start = self.size
        yield
        NODE_HEADER.pack_into(header.data, 0, kind, self.size - start)

    def write_smallest(self, writers: Sequence[Callable[["Sink"], None]], below: int) -> bool:
        """Keep the smallest output of `writers`, the earliest on a tie. False if none is under `below` bytes."""
        start, limit, written = self.size, self.limit, False
        for write in writers:
            try:
                if written:
                    rival = Sink(self.size - start - 1)
                    write(rival)
                    self.size = start
                    self.write(rival.buffer[: rival.size])
                else:
                    self.limit = min(limit, start + below - 1)
                    write(self)
                    written = True
            except Full:
                if not written:
                    self.size = start
            finally:
                self.limit = limit
        return written
