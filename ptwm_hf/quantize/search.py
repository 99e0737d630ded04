"""Turns the one dial until the blobs have the size that was asked for."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import Band, Levels, band_rows
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize import rounding
from ptwm_hf.quantize.statistics import BiasUse, Importance, Mean
from ptwm_hf.quantize.weights import Weight

TOLERANCE = 0.05  # bits a parameter by which a result may fall short
_MARGIN = 0.004  # bits a parameter, for the headers of further shards
_FEWEST_BITS = 0.5  # a weight; with less, most of a model is zeros
_ABOUT_EXACT = 10  # bits a weight; with more, levels may be larger than the weight itself
_QUANTILES = 16
_ATTEMPTS = 20


class OutOfReach(Exception):
    """The size cannot be met. Its argument is the least number of bytes that can."""


@dataclass(eq=False)
class Task:
    """A weight to round. `pieces` has the rows of each tensor that it is saved as; each gets a blob."""

    weight: Weight
    importance: Callable[[int, bool], Importance]  # of a matrix; with its moments or not
    pieces: Sequence[int]
    means: dict[BiasUse, Mean] = field(default_factory=dict)
    boost: float = 1.0  # its steps are this many times finer
    exact_size: Callable[[], float] = lambda: math.inf
    blobs: list[np.ndarray] = field(default_factory=list)  # none, if it stays exact
    shifts: dict[Weight, torch.Tensor] = field(default_factory=dict)  # for each bias, flat
    size: int = 0
    surplus: float | None = None  # bits a weight above what was expected

    def spreads(self) -> torch.Tensor:
        """A sample of the deviations of its levels with the dial at 1, before any boost."""
        found, matrices = [], self.weight.layout.matrices
        for number in range(0, matrices, -(-matrices // _QUANTILES)):
            values, (rows, columns, _) = self.weight.matrix(number), self.importance(number, False)
            step = -(-len(values) // 512)
            squares = values[::step].float().square() * columns
            across = squares.mean(0).clamp(min=1e-30)
            down = (squares / across).mean(1) * rows[::step]
            found.append(torch.outer(_quantiles(down.sqrt()), _quantiles(across.sqrt())).flatten())
        return _quantiles(torch.cat(found))

    def round(self, dial: float, growth: Callable[[Weight, torch.Tensor], int], engine: Engine) -> None:
        """`growth` says how many bytes a shift adds to a bias."""
        self.shifts, self.blobs, (_, rows, columns, _), values = {}, [], self.weight.layout, self.weight.values
        heights = [band_rows(min(piece, rows), columns, must_divide=piece > rows) for piece in self.pieces]
        starts = itertools.accumulate(self.pieces, initial=0)
        spans = [
            [(start + first, start + last) for first, last in windows(0, piece, height)]
            for start, piece, height in zip(starts, self.pieces, heights, strict=False)
        ]
        bands = self._bands(itertools.chain(*spans), dial / self.boost)
        for piece, own in zip(self.pieces, spans, strict=True):
            shape = tuple(values.shape) if len(self.pieces) == 1 else (piece, columns)
            sizes = tuple(last - first for first, last in own)
            levels = Levels(
                values.dtype, shape, columns, sizes, lambda number: next(bands)
            )  # they are asked for in turn
            self.blobs.append(heap.lasting_copy(encode_levels(levels, engine)))
        self.size = sum(map(len, self.blobs)) + sum(itertools.starmap(growth, self.shifts.items()))
        if 8 * self.size > _ABOUT_EXACT * values.numel() and self.size >= self.exact_size():
            self.shifts, self.blobs, self.size = {}, [], int(self.exact_size())

    def _bands(self, spans: Iterator[tuple[int, int]], dial: float) -> Iterator[Band]:
        layout = self.weight.layout
        for number, within in itertools.groupby(spans, lambda span: span[0] // layout.rows):
            importance = self.importance(number, True)
            feedback, whole = rounding.feedback_of(importance), None
            for start, stop in within:
                first, last = start - number * layout.rows, stop - number * layout.rows
                if layout.takes_rows:
                    whole = whole or self._rounded(number, 0, layout.columns, importance, feedback, dial).transposed()
                    band = whole.rows(first, last)
                else:
                    band = self._rounded(number, first, last, importance, feedback, dial)
                yield Band._make(part if part is None else part.cpu() for part in band)

    def _rounded(
        self, matrix: int, first: int, last: int, importance: Importance, feedback: rounding.Feedback, dial: float
    ) -> Band:
        """These outputs, whose mean errors go to the shifts of their biases."""
        values = self.weight.matrix(matrix)[first:last]
        band = rounding.rounded(values, importance.rows[first:last], feedback, dial)
        for use, mean in self.means.items():
            if use.matrix == matrix and (low := max(first, use.first)) < (high := min(last, use.last)):
                span = low - first, high - first
                errors = values[slice(*span)].float() - band.rows(*span).values(values.dtype).float()
                outputs = torch.arange(low - use.first, high - use.first, device=values.device)
                groups = outputs // ((use.last - use.first) // len(mean.total))
                shift = self.shifts.setdefault(
                    use.bias, torch.zeros_like(use.bias.values, dtype=torch.float32).view(-1)
                )
                shift[use.offset + outputs] += (errors @ mean.total.t()).gather(1, groups[:, None])[:, 0] / mean.count
        return band


class Search:
    """The tasks share `budget` bytes, for a model of `parameters`. They are rounded a group at a time.

    A group's dial comes from a model of the sizes of all tasks still to come, which each rounding corrects.
    """

    def __init__(self, tasks: Sequence[Task], budget: float, parameters: int) -> None:
        self._spreads = {task: task.spreads().double() * task.boost for task in tasks}
        self._budget, self._bit, self._spent = budget, parameters / 8, 0
        self._surpluses: list[float] = []

    def settle(self, group: Sequence[Task], round_all: Callable[[float], object]) -> None:
        """Have `round_all(dial)` round the group, as often as it takes."""
        left = self._budget - self._spent

        def spare_at(dial: float) -> float:
            round_all(dial)
            for task in group:
                expected = float(_expected_bits([task], self._spreads[task][None] / dial))
                task.surplus = 8 * task.size / task.weight.values.numel() - expected
            return (left - sum(task.size for task in group)) / self._bit

        if len(group) < len(self._spreads):  # those to come make up for a small miss
            spare_at(dial := self._dial(left))
            if abs(math.log2((better := self._dial(left)) / dial)) > 0.06:
                spare_at(better)
        else:
            self._meet(left, spare_at)
        for task in group:
            self._surpluses.append(task.surplus or 0)
            self._spent += task.size
            del self._spreads[task]

    def _meet(self, left: float, spare_at: Callable[[float], float]) -> None:
        """By the model of sizes; then by halving, as the sizes of small tensors jump about."""
        too_fine, fitting = 0.0, math.inf
        for attempt in range(_ATTEMPTS):
            dial = self._dial(left - (0.01 if attempt < 2 else 0.025) * self._bit)
            if too_fine and fitting < math.inf and (attempt > 2 or not too_fine < dial < fitting):
                dial = math.sqrt(too_fine * fitting)
            if _MARGIN <= (spare := spare_at(dial)) <= (TOLERANCE - _MARGIN if attempt else 0.015):
                return
            if spare > 0 and dial == fitting:  # the weights hold no more bits than this
                return
            too_fine, fitting = (too_fine, dial) if spare > _MARGIN else (dial, fitting)
        if fitting == math.inf:
            raise OutOfReach(self._budget - spare * self._bit)
        spare_at(fitting)

    def _dial(self, budget: float) -> float:
        tasks, spreads = list(self._spreads), torch.stack(list(self._spreads.values()))
        counts = spreads.new_tensor([task.weight.values.numel() for task in tasks])
        usual = statistics.median([*self._surpluses, *(task.surplus for task in tasks if task.surplus)] or [0])
        surplus = float(
            counts @ spreads.new_tensor([usual if task.surplus is None else task.surplus for task in tasks])
        )
        bits, fewest = 8 * budget - surplus, _FEWEST_BITS * float(counts.sum())
        if bits < fewest:
            raise OutOfReach(self._spent + (fewest + surplus) / 8)
        largest = math.log2(float(spreads.max()) or 1)
        low, high = math.log2(float(spreads.where(spreads > 0, 2**largest).min())) - 24, largest + 4
        for _ in range(28):
            middle = (low + high) / 2
            is_over = float(counts @ _expected_bits(tasks, spreads / 2**middle)) > bits
            low, high = (middle, high) if is_over else (low, middle)
        return 2**high


def _expected_bits(tasks: Sequence[Task], spreads: torch.Tensor) -> torch.Tensor:
    """For a weight of each task. None takes more than its dtype."""
    widths = spreads.new_tensor([8 * task.weight.values.itemsize for task in tasks])
    return rounding.expected_bits(spreads).mean(1).minimum(widths)


def _quantiles(values: torch.Tensor) -> torch.Tensor:
    return values.cpu().quantile((torch.arange(_QUANTILES, dtype=torch.float32, device="cpu") + 0.5) / _QUANTILES)
