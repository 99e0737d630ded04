"""What all nodes share: their interface, the cursor that parses them, and the sink that they are written to."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ptwm_hf import limits
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.pages import Pages
from ptwm_hf.dtypes import ElementType
from ptwm_hf.errors import UPGRADE, CorruptCheckpointError, UnsupportedFormatError

NODE_HEADER = struct.Struct("<BQ")  # kind, then the size of the rest
UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}

# Writes some node that holds these words.
ChildWriter = Callable[["Sink", np.ndarray, ElementType], None]


class BaseWeight(Protocol):
    """The tensor of a base model that a difference is taken from."""

    description: str
    size: int

    def read_bytes(self, start: int, stop: int) -> np.ndarray: ...


class Node:
    """Decodes any range of `size` bytes, made of elements of `unit` bytes. Ranges never cut an element."""

    KIND: ClassVar[int]
    VERSION: ClassVar[int] = 1  # of the format that introduced it
    ROOT_ONLY: ClassVar[bool] = False
    kinds: ClassVar[dict[int, type["Node"]]] = {}
    needs_contexts = False

    def __init_subclass__(cls) -> None:
        if "KIND" in vars(cls):
            Node.kinds[cls.KIND] = cls

    def __init__(self, cursor: "Cursor", size: int, unit: int) -> None:
        self.pages, self.size, self.unit = cursor.pages, size, unit

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        """Write bytes `start` to `stop`, a range that is not empty, to the address `out`."""
        raise NotImplementedError

    def words(self, start: int, stop: int, engine: Engine) -> np.ndarray:
        """Read elements `start` to `stop` as unsigned integers."""
        result = np.empty(stop - start, UNSIGNED[self.unit])
        if stop > start:
            self.read(start * self.unit, stop * self.unit, address(result), engine)
        return result


class Root(NamedTuple):
    """What a root node may need to know about its tensor."""

    element: ElementType
    shape: tuple[int, ...]
    find_base: Callable[[], BaseWeight]


class Cursor:
    """A position in a blob that cannot pass the end of the node being parsed."""

    def __init__(self, pages: Pages, at: int, end: int, root: Root, depth: int = 0) -> None:
        self.pages, self.at, self.end, self.root, self.depth = pages, at, end, root, depth

    def skip(self, size: int) -> int:
        """Pass over `size` bytes, and return where they start."""
        if size > self.end - self.at:
            raise CorruptCheckpointError("the compressed data ends early")
        self.at += size
        return self.at - size

    def take(self, size: int) -> np.ndarray:
        start = self.skip(size)
        return self.pages.fetch(start, self.at)

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size).tobytes())

    def block_offsets(self, blocks: int) -> np.ndarray:
        """Parse the sizes of `blocks` blocks, and pass over the blocks. Return their `blocks + 1` bounds."""
        offsets = running_total(self.take(4 * blocks).view("<u4"), self.at)
        self.skip(int(offsets[-1]) - self.at)
        return offsets

    def node(self, size: int, unit: int, has_contexts: bool = False) -> Node:
        """Parse the next node, which must decode to `size` bytes in elements of `unit`."""
        limits.check("the depth of nodes", self.depth + 1, limits.NODE_DEPTH)
        kind, length = self.unpack(NODE_HEADER)
        if kind not in Node.kinds:
            raise UnsupportedFormatError(f"unknown kind of node {kind}: {UPGRADE}")
        if self.depth and Node.kinds[kind].ROOT_ONLY:
            raise CorruptCheckpointError(f"a node of kind {kind} is inside another")
        inner = Cursor(self.pages, self.skip(length), self.at, self.root, self.depth + 1)
        node = Node.kinds[kind](inner, size, unit)
        if inner.at != inner.end:
            raise CorruptCheckpointError("a node has bytes left over")
        if node.needs_contexts and not has_contexts:
            raise CorruptCheckpointError("a node needs contexts that nothing supplies")
        return node


class Full(Exception):
    """The output has outgrown the size that it had to beat."""


class Sink:
    """An append-only buffer. Its capacity is only reserved: pages that are never written cost nothing."""

    def __init__(self, capacity: int) -> None:
        heap.before_allocating(capacity)
        self.buffer = np.empty(capacity, np.uint8)
        self.size, self.limit = 0, capacity

    def reserve(self, size: int) -> np.ndarray:
        """Append `size` bytes, and return them to be filled in."""
        if self.size + size > self.limit:
            raise Full
        self.size += size
        return self.buffer[self.size - size : self.size]

    def make_room(self, size: int) -> None:
        """Grow, if `size` more bytes would not fit. No result of `reserve` may be used afterwards."""
        if self.size + size > len(self.buffer):
            self.limit = self.size + size
            self.buffer.resize(self.limit, refcheck=False)

    def write(self, data: bytes | np.ndarray) -> None:
        flat = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.view(np.uint8)
        self.reserve(len(flat))[:] = flat

    @contextmanager
    def node(self, kind: int) -> Iterator[None]:
        """Make what the block writes the content of a node of that kind."""
        self.reserve(NODE_HEADER.size)
        start = self.size
        yield
        NODE_HEADER.pack_into(self.buffer.data, start - NODE_HEADER.size, kind, self.size - start)

    def write_smallest(self, writers: Sequence[Callable[["Sink"], None]], below: int) -> bool:
        """Keep the smallest output of `writers`, the earliest on a tie. Return whether any is under `below` bytes."""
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


def running_total(sizes: np.ndarray, start: int = 0) -> np.ndarray:
    """Return [start, start + sizes[0], start + sizes[0] + sizes[1], ...] as int64."""
    if len(sizes) < 64:  # NumPy's calls cost more than so short a loop
        return np.array(list(itertools.accumulate(sizes.tolist(), initial=start)), np.int64)
    totals = np.empty(len(sizes) + 1, np.int64)
    totals[0], totals[1:] = start, sizes
    return np.add.accumulate(totals, out=totals)


def windows(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield the range `start` to `stop` in pieces, cut at the multiples of `step`."""
    while start < stop:
        end = min(start - start % step + step, stop)
        yield start, end
        start = end
