"""The work of rounding one weight: from its importance to its blobs, and the corrections of its biases."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import Band, Levels, band_rows
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize import rounding
from ptwm_hf.quantize.scratch import Scratch, ScratchBlob
from ptwm_hf.quantize.statistics import BiasUse, Importance, Mean
from ptwm_hf.quantize.weights import Weight

_ABOUT_EXACT = 10  # bits a weight; with more, levels may be larger than the weight itself
_QUANTILES = 16
_SAMPLED_ROWS = 512


@dataclass(eq=False)
class Task:
    """A weight to round. `pieces` has the rows of each tensor that it is saved as; each gets a blob."""

    weight: Weight
    importance: Callable[[int, bool], Importance]  # of a matrix; with its moments or not
    pieces: Sequence[int]
    means: dict[BiasUse, Mean] = field(default_factory=dict)
    exact_size: Callable[[], float] = lambda: math.inf
    bias_growth: Callable[[Weight, torch.Tensor], int] = lambda bias, shift: 0  # the bytes that a shift adds
    boost: float = 1.0  # its steps are this many times finer
    # The results of the latest rounding.
    blobs: list[ScratchBlob] = field(default_factory=list)  # none, if it stays exact
    shifts: dict[Weight, torch.Tensor] = field(default_factory=dict)  # for each bias, flat
    size: int = 0

    @property
    def count(self) -> int:
        return self.weight.values.numel()

    def spreads(self) -> torch.Tensor:
        """A sample of the deviations of its levels with a base step of 1, before any boost."""
        found, shape = [], self.weight.shape
        every = -(-shape.outputs // _SAMPLED_ROWS)
        for matrix in range(0, shape.matrices, -(-shape.matrices // _QUANTILES)):
            sample, done = [], 0
            for part in self.weight.in_parts(matrix):
                sample.append(part[-done % every :: every].clone())
                done += len(part)
            rows, columns, _ = self.importance(matrix, False)
            squares = torch.cat(sample).square() * columns
            across = squares.mean(0).clamp(min=1e-30)
            down = (squares / across).mean(1) * rows[::every]
            found.append(torch.outer(_quantiles(down.sqrt()), _quantiles(across.sqrt())).flatten())
        return _quantiles(torch.cat(found))

    def round(self, base_step: float, scratch: Scratch) -> None:
        self.shifts, self.blobs = {}, []
        (_, rows, columns, _), values = self.weight.shape, self.weight.values
        starts = itertools.accumulate(self.pieces, initial=0)
        spans = []  # of each piece's bands
        for start, piece in zip(starts, self.pieces, strict=False):
            height = band_rows(min(piece, rows), columns, must_divide=piece > rows)
            spans.append([(start + first, start + last) for first, last in windows(0, piece, height)])
        bands = self._bands(itertools.chain(*spans), base_step / self.boost)
        for piece, own in zip(self.pieces, spans, strict=True):
            shape = tuple(values.shape) if len(self.pieces) == 1 else (piece, columns)
            heights = tuple(last - first for first, last in own)
            levels = Levels(values.dtype, shape, columns, heights, lambda _: next(bands))  # they are asked for in turn
            self.blobs.append(ScratchBlob(scratch, encode_levels(levels, Engine.default()), values.dtype, shape))
        self.size = sum(blob.size for blob in self.blobs) + sum(
            itertools.starmap(self.bias_growth, self.shifts.items())
        )
        if 8 * self.size > _ABOUT_EXACT * self.count and self.size >= self.exact_size():
            self.shifts, self.blobs, self.size = {}, [], int(self.exact_size())

    def _bands(self, spans: Iterator[tuple[int, int]], base_step: float) -> Iterator[Band]:
        """The band of each span of rows, on the CPU."""
        shape = self.weight.shape
        for matrix, within in itertools.groupby(spans, lambda span: span[0] // shape.rows):
            importance = self.importance(matrix, True)
            feedback, rows, whole = rounding.feedback_of(importance), importance.rows, None
            del importance
            for start, stop in within:
                first, last = start - matrix * shape.rows, stop - matrix * shape.rows
                if shape.inputs_first:
                    whole = whole or self._rounded(matrix, 0, shape.columns, rows, feedback, base_step).transposed()
                    band = whole.rows(first, last)
                else:
                    band = self._rounded(matrix, first, last, rows, feedback, base_step)
                yield Band._make(part if part is None else part.cpu() for part in band)
                del band  # before the next is made

    def _rounded(
        self, matrix: int, first: int, last: int, rows: torch.Tensor, feedback: rounding.Feedback, base_step: float
    ) -> Band:
        """Round these outputs, and add their mean errors to the shifts of their biases."""
        values = self.weight.read(matrix, first, last)
        band = rounding.rounded(values, rows[first:last], feedback, base_step)
        for use, mean in self.means.items():
            low, high = max(first, use.first), min(last, use.last)
            if use.matrix != matrix or low >= high:
                continue
            span = low - first, high - first
            errors = values[slice(*span)].float() - band.rows(*span).values(values.dtype).float()
            outputs = torch.arange(low - use.first, high - use.first, device=values.device)
            groups = outputs // ((use.last - use.first) // len(mean.total))
            mean_errors = (errors @ mean.total.t()).gather(1, groups[:, None])[:, 0] / mean.count.clamp(min=1)
            shift = self.shifts.setdefault(use.bias, errors.new_zeros(use.bias.values.numel()))
            shift[use.offset + outputs] += mean_errors
        return band


def _quantiles(values: torch.Tensor) -> torch.Tensor:
    """The middles of `_QUANTILES` equal shares of the values. torch's own `quantile` refuses a long vector."""
    places = (2 * torch.arange(_QUANTILES, device="cpu") + 1) * len(values) // (2 * _QUANTILES)
    return values.cpu().sort().values[places]
