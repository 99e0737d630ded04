"""Searches for the base step at which the blobs have the size that was asked for.

A model of the sizes predicts it. The weights are rounded in groups, each like the whole in its make-up, and each
group's real size corrects the prediction for the rest. So most weights are rounded only once.
"""

import math
import warnings
from collections.abc import Callable, Sequence

import torch

from ptwm_hf import limits
from ptwm_hf.codec.blob import encode_bytes
from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe, checked_bits
from ptwm_hf.codec.tensors import bytes_of, check_dense, element_of
from ptwm_hf.quantize import rounding
from ptwm_hf.quantize.rounding import Task
from ptwm_hf.quantize.scratch import Scratch
from ptwm_hf.quantize.statistics import Importance
from ptwm_hf.quantize.weights import MatrixShape, Weight, has_range, streamed

TOLERANCE = 0.05  # bits a parameter by which a result may fall short
_MARGIN = 0.004  # bits a parameter, for the headers of further shards
_FEWEST_BITS = 0.5  # a weight; with less, most of a model is zeros
_COLUMN_FLOOR = 0.05  # of the median importance, so that no column of a lone matrix is given up
_ATTEMPTS = 20
_GROUPS, _SMALLEST_GROUP = 8, 1 << 21  # the most groups, and the fewest weights that are worth one
_CLOSE_ENOUGH = 0.06  # octaves between a group's base step and the best one


class OutOfReach(Exception):
    """The size cannot be met. Its argument is the least number of bytes that can."""


class Search:
    """The tasks share `budget` bytes, for a model of `parameters`. Their blobs go to `scratch`."""

    def __init__(self, tasks: Sequence[Task], budget: float, parameters: int, scratch: Scratch) -> None:
        self._spreads = {task: task.spreads().double() * task.boost for task in tasks}  # of the tasks still to come
        self._surpluses: dict[Task, float] = {}  # bits a weight above the prediction, once a task was rounded
        self._budget, self._spent, self._scratch = budget, 0, scratch
        self._bit = parameters / 8  # the bytes of one bit a parameter

    def run(self, advance: Callable[[int], object] = lambda weights: None) -> None:
        """Round every task. `advance` is told of the weights that are rounded for the first time."""
        self._advance = advance
        *groups, last = _in_groups(list(self._spreads))
        for group in groups:  # those to come make up for a small miss
            self._round(group, step := self._predict(self._left))
            if abs(math.log2((better := self._predict(self._left)) / step)) > _CLOSE_ENOUGH:
                self._round(group, better)
            for task in group:
                self._spent += task.size
                del self._spreads[task]
        self._meet(last)

    @property
    def _left(self) -> float:
        return self._budget - self._spent

    def _round(self, group: Sequence[Task], step: float) -> float:
        """Round the group, and return the bits a parameter that it leaves."""
        for task in group:
            task.round(step, self._scratch)
            if task not in self._surpluses:
                self._advance(task.count)
            predicted = float(_expected_bits([task], self._spreads[task][None] / step))
            self._surpluses[task] = 8 * task.size / task.count - predicted
        return (self._left - sum(task.size for task in group)) / self._bit

    def _meet(self, group: Sequence[Task]) -> None:
        """Fill the budget with the last group: by prediction, then by halving, as small tensors' sizes jump about."""
        too_fine, fitting = 0.0, math.inf
        for attempt in range(_ATTEMPTS):
            step = self._predict(self._left - (0.01 if attempt < 2 else 0.025) * self._bit)
            if too_fine and fitting < math.inf and (attempt > 2 or not too_fine < step < fitting):
                step = math.sqrt(too_fine * fitting)
            if _MARGIN <= (spare := self._round(group, step)) <= (TOLERANCE - _MARGIN if attempt else 0.02):
                return
            if spare > 0 and step == fitting:  # the weights hold no more bits than this
                return
            too_fine, fitting = (too_fine, step) if spare > _MARGIN else (step, fitting)
        if fitting == math.inf:
            raise OutOfReach(self._budget - spare * self._bit)
        self._round(group, fitting)

    def _predict(self, budget: float) -> float:
        """The base step at which the tasks still to come take `budget` bytes."""
        tasks, spreads = list(self._spreads), torch.stack(list(self._spreads.values()))
        counts, usual = spreads.new_tensor([task.count for task in tasks]), self._usual_surplus()
        surplus = float(counts @ spreads.new_tensor([self._surpluses.get(task, usual) for task in tasks]))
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

    def _usual_surplus(self) -> float:
        """The mean over the rounded tasks that are no larger than those to come: an embedding is unlike the rest."""
        largest = max((task.count for task in self._spreads if task not in self._surpluses), default=0)
        alike = [task for task in self._surpluses if task.count <= largest] or list(self._surpluses)
        return sum(self._surpluses[task] * task.count for task in alike) / max(sum(task.count for task in alike), 1)


def _in_groups(tasks: Sequence[Task]) -> list[list[Task]]:
    """Deal the tasks out evenly, largest first.

    The first group and the last may be rounded several times, so those with the largest tasks come between.
    """
    count = min(max(sum(task.count for task in tasks) // _SMALLEST_GROUP, 1), _GROUPS, len(tasks))
    groups: list[list[Task]] = [[] for _ in range(count)]
    sizes = [0] * count
    for task in sorted(tasks, key=lambda task: -task.count):
        smallest = sizes.index(min(sizes))
        groups[smallest].append(task)
        sizes[smallest] += task.count
    return [groups[-1], *groups[:-1]]


def _expected_bits(tasks: Sequence[Task], spreads: torch.Tensor) -> torch.Tensor:
    """For a weight of each task. None takes more than its dtype."""
    widths = spreads.new_tensor([8 * task.weight.values.itemsize for task in tasks])
    return rounding.expected_bits(spreads).mean(1).minimum(widths)


def quantize_tensor(tensor: torch.Tensor, bits: float, importance: torch.Tensor | None = None) -> torch.Tensor:
    """Round a matrix to a blob of `bits` an element (2 to 8), for `decode`. This is lossy.

    `importance` has a number for each column (the last axis), such as the mean square of that input. What is made
    small is the sum of the squared errors, each times its column's importance.
    """
    bits = checked_bits(bits)
    check_dense(tensor)
    if tensor.dtype not in DTYPES or tensor.dim() < 2 or not tensor.numel():
        raise ValueError(f"expected a matrix of 16- or 32-bit floats, not {tensor.dtype} {list(tensor.shape)}")
    if (length := tensor.shape[-1]) > limits.BAND_ELEMENTS:
        raise ValueError(f"a row can have at most {limits.BAND_ELEMENTS:,} elements to be rounded, not {length:,}")
    given = torch.ones(length) if importance is None else torch.as_tensor(importance).detach().cpu().double()
    if given.shape != (length,) or (given < 0).any():
        raise ValueError(f"importance must have one number, not negative, for each of the {length} columns")
    if not (given.isfinite().all() and has_range(tensor)):
        warnings.warn(
            "The tensor is left exact, as it or its importance is not finite, or far out of range", stacklevel=2
        )
        exact = encode_bytes(
            bytes_of(tensor), element_of(tensor.dtype), tuple(tensor.shape), Recipe("rans"), Engine.default()
        )
        return torch.from_numpy(exact)
    columns = (given / (given[given > 0].median() if given.any() else 1) + _COLUMN_FLOOR).clamp(max=1e8)
    shape = MatrixShape(1, tensor.numel() // length, length)
    ones = torch.ones(shape.rows, dtype=torch.float32, device=tensor.device)
    weight = Weight("", streamed(tensor, tensor.device), seen_as=shape)
    task = Task(weight, lambda *_: Importance(ones, columns.to(ones)), [shape.rows])
    with Scratch() as scratch:
        try:
            Search([task], bits * tensor.numel() / 8, tensor.numel(), scratch).run()
        except OutOfReach:
            raise ValueError(
                f"a matrix of shape {list(tensor.shape)} is too small to hold its steps in {bits:g} bits"
            ) from None
        return torch.from_numpy(task.blobs[0].blob())
