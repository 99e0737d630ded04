"""Calibrates and rounds a whole model. Nothing in it changes until every weight is ready."""

import contextlib
import functools
import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from ptwm_hf import nn
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.errors import printable
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.joined import Run, join
from ptwm_hf.layouts.source import Source
from ptwm_hf.quantize import calibration
from ptwm_hf.quantize.calibration import Batch
from ptwm_hf.quantize.search import OutOfReach, Search, Task
from ptwm_hf.quantize.statistics import Importance, Statistics, moment_bytes
from ptwm_hf.quantize.weights import Weight

# show(label, total) gives a function to call once for each of `total` steps.
Progress = Callable[[str, int], contextlib.AbstractContextManager[Callable[[], object]]]

_MOMENT_SHARE, _MOMENT_BYTES = 0.35, 288 << 20  # moments are held for this share of the weights' bytes, or this many
# The smallest matrices, up to this share of all, get finer steps for next to nothing. Routers are among them, whose
# choices of experts no gradient sees.
_SMALL_SHARE, _SMALL_BITS = 0.003, 3


class Ledger(Protocol):
    """The sizes in the file that the model is saved to."""

    parameters: int

    def pieces(self, weight: Weight) -> Sequence[int]:
        """The rows of each tensor that the weight is saved as."""

    def besides(self, weights: Sequence[Weight]) -> int:
        """The bytes of everything but these weights' blobs."""

    def exact_size(self, weight: Weight) -> int: ...

    def growth(self, bias: Weight, shift: torch.Tensor) -> int: ...


def round_model(
    model: torch.nn.Module, weights: list[Weight], batches: Sequence[Batch], bits: float, ledger: Ledger, show: Progress
) -> list[Task]:
    """The rounded weights, for `commit`. `weights` stand in for the model's own."""
    allowed = max(_MOMENT_SHARE * sum(weight.values.nbytes for weight in weights), _MOMENT_BYTES)
    gathered: dict[Weight, Statistics] = {}

    def survey(weight: Weight) -> Statistics:
        """The first pass has the diagonals of all weights, and the moments of the first that it meets."""
        if weight not in gathered:
            held = sum(moment_bytes(other.layout) for other in gathered)
            gathered[weight] = Statistics(weight, not gathered or held + moment_bytes(weight.layout) <= allowed)
        return gathered[weight]

    with show("Calibrating", len(batches)) as advance:
        calibration.observe(model, batches, weights, survey, advance)
    biases = {use.bias for found in gathered.values() for use in found.means}
    chosen = [
        w for w in dict.fromkeys([*gathered, *weights]) if w.is_wanted and w.layout.is_roundable and w not in biases
    ]
    broken = [w for w in chosen if not (w.is_in_range and (w not in gathered or gathered[w].is_finite))]
    _warn_of(broken)
    tasks = [_task(w, gathered.get(w), ledger) for w in chosen if w not in broken]
    if not tasks:
        return []
    _boost(tasks, {task for task in tasks if task.weight not in gathered or not gathered[task.weight].is_informed})
    # What cannot be rounded must not take its room from the rest.
    parameters = ledger.parameters - sum(weight.values.numel() for weight in broken)
    fixed = ledger.besides(chosen)
    search, groups = Search(tasks, bits * parameters / 8 - fixed, parameters), _groups(tasks, gathered, allowed)
    for number, group in enumerate(groups):
        label = f" ({number + 1} of {len(groups)})" * (len(groups) > 1)
        if number:
            gathered = {task.weight: Statistics(task.weight, is_full=True) for task in group}
            with show(f"Calibrating{label}", len(batches)) as advance:
                calibration.observe(model, batches, weights, gathered.get, advance)
            for task in group:
                found = gathered[task.weight]
                if found.is_finite and found.is_informed:  # as before, unless the model draws random numbers
                    task.importance = found.importance
        heap.trim()
        try:
            search.settle(group, functools.partial(_round_all, group, ledger, show, f"Rounding{label}"))
        except OutOfReach as error:
            least = math.ceil(800 * (fixed + error.args[0]) / parameters + 5) / 100
            raise ValueError(
                f"{bits:g} bits is too few for this model, which needs about {least:g}: "
                f"the header and the tensors that stay exact take {8 * fixed / parameters:.2f}"
            ) from None
        for found in gathered.values():
            found.drop_moments()
    return [task for task in tasks if task.blobs]


def commit(tasks: list[Task], fused: bool, then: Callable[[StepBook], object]) -> None:
    """Put the rounded weights and the corrected biases in the model, and call `then` with their steps."""
    engine, steps, changes = Engine.default(), StepBook(), {}
    shifts: dict[Weight, torch.Tensor] = {}
    for task in tasks:
        runs = []
        while task.blobs:
            blob = Blob(MemoryPages(task.blobs.pop(0), engine, verified=True))
            blob.remember_steps(steps, engine)
            runs.append(Run(Source(choice.of_blob(blob)), 0, math.prod(blob.shape)))
        values, role = task.weight.values, nn.role_of(task.weight.slots, fused)
        changes[task.weight] = nn.adopt(join(runs, tuple(values.shape)).to(values.device, role), role)
        for bias, shift in task.shifts.items():
            shifts[bias] = shifts.get(bias, 0) + shift
    corrected = {bias: shifted(bias, shift) for bias, shift in shifts.items()}
    with _uninterrupted():
        for weight, new in (changes | corrected).items():
            nn.replace(weight.slots, lambda old, new=new: new.detach())  # type: ignore[misc]
        then(steps)


def shifted(bias: Weight, shift: torch.Tensor) -> torch.Tensor:
    values = nn.plain(bias.slots[0].tensor.detach())
    return (values.float() + shift.view(values.shape)).to(values.dtype)


def _task(weight: Weight, found: Statistics | None, ledger: Ledger) -> Task:
    importance = found.importance if found and found.is_informed else functools.partial(_by_size, weight)
    exact_size = functools.cache(functools.partial(ledger.exact_size, weight))
    return Task(weight, importance, ledger.pieces(weight), found.means if found else {}, exact_size=exact_size)


def _by_size(weight: Weight, matrix: int, with_moments: bool) -> Importance:
    """Where nothing is known, each row's error is in proportion to its size."""
    values = weight.matrix(matrix)
    sizes = torch.cat([rows.float().square().mean(1) for rows in values.split(1024)])
    return Importance(1 / (sizes + 0.01 * sizes.mean()).clamp(min=1e-30), sizes.new_ones(values.shape[1]))


def _boost(tasks: list[Task], unknown: set[Task]) -> None:
    """Weights that calibration never reached get more bits than the average one: the fewer they are, the more."""
    counts = {task: task.weight.values.numel() for task in tasks}
    total, known = sum(counts.values()), [task for task in tasks if task not in unknown]
    if unknown and known:
        octaves = sum(counts[task] * float(task.spreads().mean().clamp(min=1e-30).log2()) for task in known)
        share = sum(map(counts.__getitem__, unknown)) / total
        for task in unknown:
            task.boost = 2 ** (octaves / (total - share * total) + min(max(0.05 / share, 1), 6))
    for task in known:
        if sum(count for count in counts.values() if count <= counts[task]) <= _SMALL_SHARE * total:
            task.boost = 2**_SMALL_BITS


def _groups(tasks: list[Task], gathered: dict[Weight, Statistics], allowed: float) -> list[list[Task]]:
    """Those that need no further pass, then as many at a time as there is room for."""
    groups: list[list[Task]] = [[]]
    held = math.inf
    for task in tasks:
        found = gathered.get(task.weight)
        if not found or found.is_full or not found.is_informed:
            groups[0].append(task)
            continue
        if (held := held + moment_bytes(task.weight.layout)) > allowed:
            groups.append([])
            held = moment_bytes(task.weight.layout)
        groups[-1].append(task)
    return groups


def _round_all(group: list[Task], ledger: Ledger, show: Progress, label: str, dial: float) -> None:
    with show(label, len(group)) as advance, torch.no_grad():
        for task in group:
            task.round(dial, ledger.growth, Engine.default())
            advance()


def _warn_of(broken: list[Weight]) -> None:
    if broken:
        names = ", ".join(repr(weight.name) for weight in broken[:5]) + f" and {len(broken) - 5} more" * (
            len(broken) > 5
        )
        cause = "their values or statistics are not finite, or far out of range"
        message = f"Left exact, beyond the size asked for, as {cause}: {names}"
        warnings.warn(printable(message), stacklevel=4)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the block is done."""
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(signal.SIGINT):
        yield
        return
    caught = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)
