"""Chooses the nodes that store a tensor."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ptwm_hf.codec import fitting
from ptwm_hf.codec.fitting import Sample
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes import delta, lossy
from ptwm_hf.codec.nodes.calibrated import Calibrated
from ptwm_hf.codec.nodes.node import BaseWeight
from ptwm_hf.codec.nodes.plain import Constant, Verbatim, Zstd, to_frame
from ptwm_hf.codec.nodes.rans import Grid, Rans
from ptwm_hf.codec.nodes.sparse import Sparse
from ptwm_hf.codec.nodes.tiered import BitsLost, Tiered
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.sink import NODE_HEADER, Sink
from ptwm_hf.dtypes import BY_NAME, BYTE, ElementType

Writer = Callable[[Sink], None]

_SMALLEST_CODED = 64  # bytes; below this no header pays
_SMALLEST_RANS = 2048  # words; below this its states and tables do not pay
_SURELY_GRIDDED = 1 << 17  # levels; from here on the tables of a grid cost too little to try without
_REPETITION_PROBE = 1 << 16  # bytes


class Encoder:
    """Tries the nodes that could suit a tensor, and keeps the smallest.

    "rans" tries all that "huffman" tries, which is why it is never larger.
    """

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._recipe, self._engine, self._thorough = recipe, engine, recipe.method == "rans"

    def write_root(
        self, sink: Sink, words: np.ndarray, element: ElementType, shape: tuple[int, ...], base: BaseWeight | None
    ) -> None:
        if words.nbytes < _SMALLEST_CODED:
            Verbatim.write(sink, words)
            return
        recipe, sample = self._recipe, Sample(words, element, self._engine)
        rivals: list[Writer] = []
        # The kinds cost the tiered code a bit a word, and rANS only their entropy.
        if sample.found.zeros * 8 * element.word > sample.count // (64 if self._thorough else 2):
            rivals.append(partial(Sparse.write, words=words, element=element, write_child=self.write))
        if base is not None:
            difference = partial(delta.write, write_plane=self._plane, with_contexts=self._thorough)
            rivals.append(partial(difference, words=words, element=element, base=base))
        if recipe.lossy in lossy.MODES and lossy.applies(element, shape):
            rows, mode = words.reshape(-1, shape[-1]), lossy.MODES[recipe.lossy]
            if rounded := mode.prepare(rows, element, int(recipe.lossy_bits), recipe.already_rounded, self.write):
                rivals.append(rounded)
        self._write_best(sink, sample, len(words) // shape[0], rivals)

    def write(self, sink: Sink, words: np.ndarray, element: ElementType, rivals: Sequence[Writer] = ()) -> None:
        if words.nbytes < _SMALLEST_CODED:
            Verbatim.write(sink, words)
        else:
            self._write_best(sink, Sample(words, element, self._engine), 0, rivals)

    def write_levels(self, sink: Sink, levels: Levels) -> None:
        Calibrated.write(sink, levels, self.write, self._integers)

    def _integers(self, sink: Sink, integers: np.ndarray) -> None:
        words, grid = integers.reshape(-1).view(np.uint32), fitting.level_grid(integers)
        fields = fitting.level_fields(integers, grid)

        def coded(grid: Grid | None, sink: Sink) -> None:
            Rans.write(sink, words, fields, grid, self.write, self._engine)

        writers: list[Writer] = [partial(coded, grid)] if len(words) >= _SMALLEST_RANS else []
        if len(words) < _SURELY_GRIDDED:
            writers += [partial(coded, None), partial(self.write, words=words, element=BY_NAME["int32"])]
        if not sink.write_smallest(writers, below=NODE_HEADER.size + words.nbytes):
            Verbatim.write(sink, words)

    def _write_best(self, sink: Sink, sample: Sample, columns: int, rivals: Sequence[Writer]) -> None:
        words, element = sample.words, sample.element
        if not sample.found.varying and not fitting.bit_usage(words)[0]:
            Constant.write(sink, words[: element.size // element.word])
            return
        views = [sample]
        if element.word > 1 and not element.mantissa:  # perhaps narrower integers, packed
            views.append(Sample(words.view(np.uint8), BYTE, self._engine))
        writers: list[Writer] = [partial(self._tiered, view) for view in views]
        if self._thorough and len(words) >= _SMALLEST_RANS:
            writers = [*(partial(self._rans, view, columns) for view in views), *writers]
        if self._repeats(sample):
            writers.append(partial(Zstd.write, words=words))
        if not sink.write_smallest([*writers, *rivals], below=NODE_HEADER.size + words.nbytes):
            Verbatim.write(sink, words)

    def _repeats(self, sample: Sample) -> bool:
        # Trained floats hardly ever repeat, so the fast method probes only those whose neighbours often do.
        if sample.element.mantissa and not self._thorough and sample.found.repeats < sample.count // 2:
            return False
        data = sample.words.view(np.uint8)
        start = max(len(data) - _REPETITION_PROBE, 0) // 2
        probe = data[start : start + _REPETITION_PROBE]
        return len(to_frame(probe, level=-1)) < len(probe) // 3

    def _tiered(self, sample: Sample, sink: Sink) -> None:
        start = sink.size
        try:
            Tiered.write(sink, sample.words, *fitting.tier_code(sample, exact=False)[1:], self._engine)
        except BitsLost:
            sink.size = start
            Tiered.write(sink, sample.words, *fitting.tier_code(sample, exact=True)[1:], self._engine)

    def _rans(self, sample: Sample, columns: int, sink: Sink) -> None:
        fields, grid = fitting.rans_fields(sample), None
        if columns and sample.element.mantissa and sample.element.word > 1:
            grid = fitting.scale_grid(sample, fields, columns, self._engine)
        Rans.write(sink, sample.words, fields, grid, self._scales, self._engine)

    def _scales(self, sink: Sink, scales: np.ndarray, element: ElementType) -> None:
        """Scales are few, so one quick try is enough."""
        if (scales == scales[0]).all():
            Constant.write(sink, scales[:1])
        else:
            Zstd.write(sink, scales)

    def _plane(self, sink: Sink, digits: np.ndarray, contexts: np.ndarray | None) -> None:
        def with_contexts(sink: Sink) -> None:
            Rans.write(sink, digits, fitting.WHOLE_BYTE, contexts, self.write, self._engine)

        worthwhile = self._thorough and len(digits) >= _SMALLEST_RANS
        self.write(sink, digits, BYTE, rivals=[with_contexts] if worthwhile else [])
