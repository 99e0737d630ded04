"""The node behind method "rans": interleaved rANS with context tables (see `kernels.rans`)."""

import struct
from array import array
from typing import NamedTuple

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import RANS_BITS, RANS_BLOCK, RANS_LANES, RANS_SCRATCH
from ptwm_hf.codec.native.engine import Engine, address, workspace
from ptwm_hf.codec.nodes.blocks import FIELDS, BlockNode, Fields, kernel_masks, write_blocks
from ptwm_hf.codec.nodes.node import ChildWriter, Cursor, Sink, windows
from ptwm_hf.codec.nodes.simple import from_frame, to_frame
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.dtypes import BYTE
from ptwm_hf.errors import CorruptCheckpointError

_HEADER = struct.Struct("<BBII")  # source of contexts, tables, columns, size of the frequencies' frame
_NONE, _GRID, _PARENT = range(3)
_TOTAL = 1 << RANS_BITS
_FULLY_COUNTED = 1 << 19  # words; above this a quarter of them gives frequencies as good
MAX_COLUMNS = 1 << 24
GRID_TABLES, PARENT_TABLES = 4, 32


class MatrixContexts(NamedTuple):
    """A matrix's contexts: a word's is the sum of its row's and its column's."""

    rows: np.ndarray
    columns: np.ndarray
    tables: int = GRID_TABLES


class Rans(BlockNode):
    KIND = 4
    DECODE, BLOCK, SCRATCH = jobs.RANS_DECODE, RANS_BLOCK, RANS_SCRATCH

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit, Fields(*cursor.unpack(FIELDS)))
        source, self._tables, self._columns, frame_size = cursor.unpack(_HEADER)
        is_grid = 0 < self._columns <= MAX_COLUMNS and self.length % self._columns == 0
        valid_source = is_grid if source == _GRID else source in (_NONE, _PARENT) and not self._columns
        if not valid_source or self._tables not in (1, 2, 4, 8, 16, 32):
            raise CorruptCheckpointError("invalid rANS header")
        self.needs_contexts = source == _PARENT
        self._frequencies = from_frame(cursor.take(frame_size), 512 * self._tables)
        if source == _GRID:
            self._row_contexts = cursor.node(self.length // self._columns, 1)
            self._column_contexts = cursor.node(self._columns, 1)
        self.offsets = cursor.block_offsets(self.blocks)

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        if not self._columns:
            self._decode(start, stop, out, engine)
            return
        columns = self._column_contexts.words(0, self._columns, engine)
        block_size = RANS_BLOCK * self.fields.word
        for low, high in windows(start, stop, 16 * WINDOW):
            first = low // block_size * RANS_BLOCK // self._columns
            last = -(-min(-(-high // block_size) * RANS_BLOCK, self.length) // self._columns)
            rows = self._row_contexts.words(first, last, engine)
            self._decode(low, high, out + low - start, engine, address(rows) - first, address(columns))

    def read_with(self, contexts: np.ndarray, start: int, engine: Engine) -> np.ndarray:
        """One byte for each of `contexts`, which must cover whole blocks from `start` on."""
        out = np.empty_like(contexts)
        self._decode(start, start + len(out), address(out), engine, contexts=address(contexts) - start)
        return out

    def _decode(
        self, start: int, stop: int, out: int, engine: Engine, rows: int = 0, columns: int = 0, contexts: int = 0
    ) -> None:
        table = workspace("rans_table", 4 * _TOTAL * PARENT_TABLES)
        low = address(self._frequencies)
        job = jobs.RansTable(low, low + 256 * self._tables, table)
        if engine.run(jobs.RANS_TABLE, self.fields.word, job, self._tables):
            raise CorruptCheckpointError(f"rANS frequencies do not sum to {_TOTAL}")
        tables = self.masks.buffer_info()[0], table, self._tables - 1
        stream = jobs.RansStream(*tables, self.length, address(self.offsets), self._columns, rows, columns, contexts)
        self.decode(array("q", stream), start, stop, out, engine)

    @classmethod
    def write(
        cls,
        sink: Sink,
        words: np.ndarray,
        fields: Fields,
        contexts: MatrixContexts | np.ndarray | None,
        write_child: ChildWriter,
        engine: Engine,
    ) -> None:
        """`contexts` as an array has a byte for each word, and the parent node must supply it again."""
        if isinstance(contexts, MatrixContexts):
            source, tables = _GRID, contexts.tables
            lookup = len(contexts.columns), address(contexts.rows), address(contexts.columns), 0
        elif contexts is not None:
            source, tables, lookup = _PARENT, PARENT_TABLES, (0, 0, 0, address(contexts))
        else:
            source, tables, lookup = _NONE, 1, (0, 0, 0, 0)
        masks, blocks = kernel_masks(fields, fields.word), -(-len(words) // RANS_BLOCK)
        table = np.empty((tables, 256), np.uint32)
        stream = array("q", jobs.RansStream(masks.buffer_info()[0], address(table), tables - 1, len(words), 0, *lookup))

        # With many tables, some serve only a few rows, which a part of each block could miss.
        is_sampled = len(words) > _FULLY_COUNTED and (source != _GRID or tables <= GRID_TABLES)
        most = RANS_BLOCK // 4 if is_sampled else RANS_BLOCK
        per_item = -(-blocks // engine.threads)
        counts = np.zeros((-(-blocks // per_item), tables, 256), np.int64)
        count_job = jobs.RansCount(stream.buffer_info()[0], address(words), per_item, most, address(counts))
        engine.run(jobs.RANS_COUNT, fields.word, count_job, len(counts), RANS_SCRATCH)
        frequencies = _frequencies(counts.sum(0))
        table[:] = _encoding_table(frequencies)
        frame = to_frame(np.stack([frequencies & 255, frequencies >> 8]).astype(np.uint8))
        # At worst every word is patched, and costs a 16-bit word besides its raw bits.
        slot_size = 64 + 4 * RANS_LANES + RANS_BLOCK * (6 + 2 * fields.word)

        def encode(first: int, count: int, slots: int, sizes: int) -> None:
            job = jobs.RansEncode(stream.buffer_info()[0], address(words), first, slots, slot_size, sizes)
            engine.run(jobs.RANS_ENCODE, fields.word, job, count, RANS_SCRATCH)

        with sink.node(cls.KIND):
            sink.write(FIELDS.pack(*fields) + _HEADER.pack(source, tables, lookup[0], len(frame)) + frame)
            if isinstance(contexts, MatrixContexts):
                write_child(sink, contexts.rows, BYTE)
                write_child(sink, contexts.columns, BYTE)
            write_blocks(sink, blocks, slot_size, encode, engine)


def _frequencies(counts: np.ndarray) -> np.ndarray:
    """Scale each table's counts to sum to 4096. A symbol too rare to earn a slot gets 0, and is patched."""
    counts[~counts.any(1), 0] = 1
    total = counts.sum(1, keepdims=True)
    kept = counts * _TOTAL * 12 >= total
    claims = np.cumsum(np.maximum(counts * _TOTAL - total, 0), 1)
    spare = _TOTAL - kept.sum(1, keepdims=True)
    bounds = (claims * spare + claims[:, -1:] // 2) // claims[:, -1:]
    return kept + np.diff(bounds, prepend=0)


def _encoding_table(frequencies: np.ndarray) -> np.ndarray:
    entries = frequencies << 16 | np.cumsum(frequencies, 1) - frequencies
    commonest = np.take_along_axis(entries, frequencies.argmax(1)[:, None], 1)
    return np.where(frequencies > 0, entries, commonest | 1 << 31)
