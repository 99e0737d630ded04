"""Chooses the nodes that store a tensor."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ptwm_hf.codec import models
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes import delta, lossy
from ptwm_hf.codec.nodes.node import BaseTensor
from ptwm_hf.codec.nodes.plain import Constant, Stored, Zstd, deflate
from ptwm_hf.codec.nodes.rans import Rans
from ptwm_hf.codec.nodes.sparse import Sparse
from ptwm_hf.codec.nodes.tiered import BitsLost, Tiered
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.sink import NODE_HEADER, Sink
from ptwm_hf.dtypes import BYTE, ElementType

Writer = Callable[[Sink], None]

_SMALLEST_CODED = 64  # bytes; below this no header pays
_SMALLEST_RANS = 2048  # words; below this its states and tables do not pay
_REPETITION_PROBE = 1 << 16  # bytes


class Encoder:
    """Tries the nodes that could suit a tensor, and keeps the smallest.

    "rans" tries all that "huffman" tries, which is why it is never larger.
    """

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._recipe, self._engine, self._thorough = recipe, engine, recipe.method == "rans"

    def write_root(
        self,
        sink: Sink,
        words: np.ndarray,
        element: ElementType,
        shape: tuple[int, ...],
        base: BaseTensor | None,
    ) -> None:
        recipe, rivals = self._recipe, []
        if len(words):
            seen = models.sample(words)
            zeros = len(seen) - np.count_nonzero(seen << 1)
            # The kinds cost the tiered code a bit a word, and rANS only their entropy.
            if zeros * 8 * element.word > len(seen) // (64 if self._thorough else 2):
                rivals.append(partial(Sparse.write, words=words, element=element, write_child=self.write))
        if len(words) and base is not None:
            rivals.append(partial(delta.write, words=words, element=element, base=base, write_plane=self._plane))
        if len(words) and recipe.lossy and lossy.applies(element, shape):
            rows, mode = words.reshape(-1, shape[-1]), lossy.MODES[recipe.lossy]
            if rounded := mode.prepare(rows, element, recipe.lossy_bits, recipe.already_rounded, self.write):
                rivals.append(rounded)
        self.write(sink, words, element, len(words) // shape[0] if len(words) and shape else 0, rivals)

    def write(
        self,
        sink: Sink,
        words: np.ndarray,
        element: ElementType,
        columns: int = 0,
        rivals: list[Writer] | None = None,
    ) -> None:
        writers = list(rivals or [])
        if words.nbytes >= _SMALLEST_CODED:
            seen = models.sample(words)
            if seen[0] == seen[-1] and not models.bit_usage(seen)[0] and not models.bit_usage(words)[0]:
                Constant.write(sink, words[: element.size // element.word])
                return
            writers = [*self._coders(words, seen, element, columns), *writers]
        if not sink.write_smallest(writers, below=NODE_HEADER.size + words.nbytes):
            Stored.write(sink, words)

    def write_tiered(self, sink: Sink, words: np.ndarray, element: ElementType) -> None:
        """The one node that devices decode. The words must not all be equal, unless they are floats."""
        self._tiered(words, models.sample(words), element, sink)

    def _coders(self, words: np.ndarray, seen: np.ndarray, element: ElementType, columns: int) -> list[Writer]:
        views = [(words, seen, element)]
        if element.word > 1 and not element.mantissa:  # perhaps narrower integers, packed
            views.append((words.view(np.uint8), seen.view(np.uint8), BYTE))
        writers: list[Writer] = []
        if self._thorough and len(words) >= _SMALLEST_RANS:
            writers += [partial(self._rans, *view, columns) for view in views]
        writers += [partial(self._tiered, *view) for view in views]
        if self._repeats(words, seen, element):
            writers.append(partial(Zstd.write, words=words))
        return writers

    def _repeats(self, words: np.ndarray, seen: np.ndarray, element: ElementType) -> bool:
        # Trained floats hardly ever repeat, so the fast method probes only those whose neighbours often do.
        if element.mantissa and not self._thorough and np.count_nonzero(seen[1:] == seen[:-1]) < len(seen) // 2:
            return False
        data = words.view(np.uint8)
        start = max(len(data) - _REPETITION_PROBE, 0) // 2
        probe = data[start : start + _REPETITION_PROBE]
        return len(deflate(probe, level=-1)) < len(probe) // 3

    def _tiered(self, words: np.ndarray, seen: np.ndarray, element: ElementType, sink: Sink) -> None:
        start = sink.size
        try:
            Tiered.write(sink, words, *models.tier_code(words, seen, element, exact=False)[1:], self._engine)
        except BitsLost:
            sink.size = start
            Tiered.write(sink, words, *models.tier_code(words, seen, element, exact=True)[1:], self._engine)

    def _rans(self, words: np.ndarray, seen: np.ndarray, element: ElementType, columns: int, sink: Sink) -> None:
        fields, grid = models.rans_fields(seen, element), None
        if columns and element.mantissa and element.word > 1:
            grid = models.scale_grid(words, seen, fields, columns, self._engine)
        # Scales are few, so they get the fast method.
        Rans.write(sink, words, fields, grid, Encoder(Recipe(), self._engine).write, self._engine)

    def _plane(self, sink: Sink, digits: np.ndarray, contexts: np.ndarray) -> None:
        def with_contexts(sink: Sink) -> None:
            Rans.write(sink, digits, models.rans_fields(digits, BYTE), contexts, self.write, self._engine)

        worthwhile = self._thorough and len(digits) >= _SMALLEST_RANS
        self.write(sink, digits, BYTE, rivals=[with_contexts] if worthwhile else None)
