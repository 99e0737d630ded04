"""Pruned tensors: each word's kind (+0, a value, or -0), then the values alone.

Pruning by a mask leaves -0 wherever a weight was negative, so both zeros have to be cheap.
"""

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import SPARSE_SEGMENT, Scatter
from ptwm_hf.codec.native.engine import Engine, address, memory_at
from ptwm_hf.codec.nodes.node import UNSIGNED, ChildWriter, Cursor, Node, running_total, windows
from ptwm_hf.codec.sink import Sink
from ptwm_hf.dtypes import BYTE, ElementType
from ptwm_hf.errors import CorruptCheckpointError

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
