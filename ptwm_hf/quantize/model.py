"""Calibrates and rounds a whole model, and checks the result. The model itself does not change here.

1. `data` becomes batches, or the model writes its own (`data`, `generation`). A few are held out.
2. The model runs forwards and backwards on stand-ins for its weights (`running`, `calibration`).
3. Each weight is rounded by its importance, at the base step that meets the size (`task`, `search`).
4. The rounded model is compared with the plain one on the held-out batches (`checks`).

A weight is read from where it lies whenever it is needed, and all else that grows with the model goes to scratch
space. So neither the process nor the device ever holds the model.
"""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ptwm_hf import nn, progress
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import CALIBRATED, DEFAULT_BITS, Recipe, checked_bits
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container.writer import Item
from ptwm_hf.errors import printable
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import Layout
from ptwm_hf.layouts.joined import Segment, join
from ptwm_hf.layouts.source import Source
from ptwm_hf.quantize import calibration, comparison, generation, running, texts
from ptwm_hf.quantize.calibration import Findings
from ptwm_hf.quantize.data import Batches, Data, batches_of
from ptwm_hf.quantize.file_size import Ledger, shifted
from ptwm_hf.quantize.rounding import Task
from ptwm_hf.quantize.running import Batch
from ptwm_hf.quantize.scratch import Scratch, ScratchBlob
from ptwm_hf.quantize.search import OutOfReach, Search
from ptwm_hf.quantize.statistics import Importance, Statistics
from ptwm_hf.quantize.weights import Weight, listed, warn, weights_of

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.quantize.data import Tokenizer

OWN_TOKENS = 16_384  # that a model writes to be calibrated on. It writes a sixteenth more, to be checked on
# Rows of text in a batch. A device takes more, since each batch sends it all the weights twice.
_CPU_ROWS, _DEVICE_ROWS = 2, 4
# The smallest matrices, up to this share of all, get finer steps for next to nothing. Routers are among them, whose
# choices of experts no gradient sees.
_SMALL_SHARE, _SMALL_BITS = 0.003, 3


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    recipe: Recipe
    data: Data = None
    tokenizer: "Tokenizer" = None
    excluded: Collection[str] | None = None
    device: torch.device | None = None  # where the work is done; by default, where each weight is
    carried: Mapping[str, Item] = field(default_factory=dict)  # tensors that the file will hold besides the model's


@dataclass
class Rounded:
    """What is to change in the model. Its blobs lie in scratch space."""

    recipe: Recipe  # with what it was calibrated on, and its steps
    matrices: dict[Weight, list[ScratchBlob]]
    biases: dict[Weight, torch.Tensor]

    def values(self) -> dict[Weight, torch.Tensor]:
        """The new values of each weight that changes. Matrices are read from their blobs when they are used."""
        return {weight: nn.adopt(joined(blobs, weight)) for weight, blobs in self.matrices.items()} | self.biases


def joined(pieces: Sequence[Layout], weight: Weight) -> Source:
    """The source of a weight that has these pieces."""
    return join([Segment(Source(piece), 0, piece.numel) for piece in pieces], tuple(weight.values.shape))


def work_device(name: str | int | torch.device | None) -> torch.device | None:
    """The device that the user named, with its index, if it works."""
    if name is None:
        return None
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(printable(f"the device {str(name)!r} cannot be used: {cause}")) from None
    return probe.device


def round_model(model: torch.nn.Module, request: Request, scratch: Scratch) -> Rounded:
    """Calibrate, round and check. The results lie in `scratch`, and other scratch space is made beside it."""
    with _plain_torch(model, request.device):
        weights = _weights(model, request)
        for_calibration, held_out = _batches(model, weights, request, scratch.folder).split()
        record = for_calibration.source, sum(for_calibration.counts)
        recipe = dataclasses.replace(request.recipe, calibration=record)
        with Scratch(scratch.folder) as for_moments:
            findings = calibration.calibrate(model, weights, for_calibration.batches, request.device, for_moments)
            calibration.judge_data(findings, for_calibration, request.data)
            heap.trim()
            tasks = _round(weights, findings, recipe.lossy_bits, Ledger(model, recipe, request.carried), scratch)
        rounded = _results(tasks, recipe)
        heap.trim()
        comparison.judge_result(
            model, weights, rounded.values(), recipe.lossy_bits, for_calibration, held_out, request.device
        )
    return rounded


@contextlib.contextmanager
def _plain_torch(model: torch.nn.Module, device: torch.device | None) -> Iterator[None]:
    """Turn off whatever the caller has on that would hide operators or gradients from us."""
    kind = (device or next((weight.device for weight in model.parameters()), torch.device("cpu"))).type
    has_autocast = torch.amp.is_autocast_available(kind)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(kind, enabled=False) if has_autocast else contextlib.nullcontext(),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _weights(model: torch.nn.Module, request: Request) -> list[Weight]:
    names = [slot.name for slot in nn.slots(model)]
    if unknown := [part for part in request.excluded or () if not any(nn.is_named(name, [part]) for name in names)]:
        warn(f"modules_to_not_convert has {unknown[0]!r}, which names no weight")
    weights = weights_of(model, request.excluded, request.device)
    if request.device and any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError("device= cannot move the work of a model that a device_map spreads over devices; leave it out")
    if not any(weight.is_wanted and weight.shape.is_roundable for weight in weights):
        raise ValueError(f"{type(model).__name__} has no matrix of 16- or 32-bit floats to round")
    return weights


def _batches(model: torch.nn.Module, weights: list[Weight], request: Request, folder: Path | None) -> Batches:
    device = weights[0].values.device
    rows = _CPU_ROWS if device.type == "cpu" else _DEVICE_ROWS
    if request.data is not None:
        return batches_of(model, request.data, request.tokenizer, rows)
    if not texts.writes_text(model):
        raise ValueError(
            f"{type(model).__name__} is not a causal language model, so it cannot write its own calibration "
            "data; call quantize_model(model, bits, data=...) with texts or batches of its inputs"
        )
    with (
        running.standing_in(model, generation.values_for_writing(weights), request.device),
        Scratch(folder) as for_cache,
    ):
        tokens = generation.write_text(model, OWN_TOKENS * 17 // 16, generation.CALIBRATION_SEED, for_cache)
    parts = tokens.split(rows)
    return Batches([Batch((), {"input_ids": part}) for part in parts], [part.numel() for part in parts], "generated")


def _round(weights: list[Weight], findings: Findings, bits: float, ledger: Ledger, scratch: Scratch) -> list[Task]:
    informed = {weight: found for weight, found in findings.statistics.items() if found.is_informed}
    biases = {use.bias for found in informed.values() for use in found.means}
    chosen = [weight for weight in weights if weight.is_wanted and weight.shape.is_roundable and weight not in biases]
    broken = [weight for weight in chosen if not weight.is_in_range]
    tasks = [_task(weight, informed.get(weight), ledger) for weight in chosen if weight.is_in_range]
    cause = f"values that are not finite, or far out of range, keep {listed(broken)} exact" if broken else ""
    if not tasks:
        raise ValueError(printable(f"there is no matrix to round: {cause or 'all are too narrow'}"))
    _boost(tasks, {task for task in tasks if task.weight not in informed})
    fixed = ledger.besides([task.weight for task in tasks])
    try:
        with progress.stage("Rounding", sum(task.count for task in tasks)) as advance:
            Search(tasks, bits * ledger.parameters / 8 - fixed, ledger.parameters, scratch).run(advance)
    except OutOfReach as error:
        least = math.ceil(800 * (fixed + error.args[0]) / ledger.parameters + 5) / 100
        message = (
            f"{bits:g} bits is too few for this model, which needs about {least:g}: "
            f"the header and the tensors that stay exact take {8 * fixed / ledger.parameters:.2f}"
        )
        raise ValueError(printable(f"{message}; {cause}" if cause else message)) from None
    if broken:
        warn(f"The other weights have fewer bits, as {cause}")
    return tasks


def _task(weight: Weight, found: Statistics | None, ledger: Ledger) -> Task:
    if not found:
        importance = functools.partial(_by_size, weight)
    elif found.lookups:
        importance = functools.partial(_sparing_short_rows, found, weight.mean_squares(0))
    else:
        importance = functools.partial(found.importance)
    exact_size = functools.cache(functools.partial(ledger.exact_size, weight))
    return Task(weight, importance, ledger.pieces(weight), found.means if found else {}, exact_size, ledger.bias_growth)


def _by_size(weight: Weight, matrix: int, with_moments: bool) -> Importance:
    """Where nothing is known, each row's error is in proportion to its size."""
    sizes = weight.mean_squares(matrix)
    return Importance(1 / (sizes + 0.01 * sizes.mean()).clamp(min=1e-30), sizes.new_ones(weight.shape.inputs))


def _sparing_short_rows(found: Statistics, sizes: torch.Tensor, matrix: int, with_moments: bool) -> Importance:
    """An embedding's shortest rows get finer steps: normalisation enlarges their errors with them."""
    importance = found.importance(matrix, with_moments)
    shortness = (calibration.FAINT**2 * sizes.median() / sizes).nan_to_num(1).clamp(1, 1e8)
    return importance._replace(rows=importance.rows * shortness)


def _boost(tasks: list[Task], unknown: set[Task]) -> None:
    """Weights that calibration never reached get more bits than the average one: the fewer they are, the more."""
    total, known = sum(task.count for task in tasks), [task for task in tasks if task not in unknown]
    if unknown and known:
        octaves = sum(task.count * float(task.spreads().mean().clamp(min=1e-30).log2()) for task in known)
        share = sum(task.count for task in unknown) / total
        for task in unknown:
            task.boost = 2 ** (octaves / (total - share * total) + min(max(0.05 / share, 1), 6))
    counts = [task.count for task in tasks]
    for task in known:
        if sum(count for count in counts if count <= task.count) <= _SMALL_SHARE * total:
            task.boost = 2**_SMALL_BITS


def _results(tasks: list[Task], recipe: Recipe) -> Rounded:
    steps, shifts = StepBook(), dict[Weight, torch.Tensor]()
    for task in tasks:
        for blob in task.blobs:
            blob.parsed().remember_steps(steps, Engine.default())
        for bias, shift in task.shifts.items():
            shifts[bias] = shifts.get(bias, 0) + shift
    matrices = {task.weight: task.blobs for task in tasks if task.blobs}
    biases = {bias: shifted(bias, shift) for bias, shift in shifts.items()}
    return Rounded(dataclasses.replace(recipe, steps=steps), matrices, biases)


def round_in_place(model: torch.nn.Module, request: Request, fused: bool, record: Callable[[Recipe], None]) -> None:
    """Round a model in memory, and keep its weights small. `record` gets the recipe as the weights are replaced."""
    with torch.inference_mode(False):
        with Scratch() as scratch:
            _install(round_model(model, request, scratch), fused, record)
        nn.keep_weights(model, fused, request.excluded)


def _install(rounded: Rounded, fused: bool, record: Callable[[Recipe], None]) -> None:
    """Put the rounded weights and the corrected biases in the model: all of them, or after an error none."""
    changes = dict(rounded.biases)
    for weight, blobs in rounded.matrices.items():
        pieces = [choice.of_blob(Blob(MemoryPages(blob.blob(), Engine.default(), verified=True))) for blob in blobs]
        role = nn.role_of(weight.slots, fused)
        changes[weight] = nn.adopt(joined(pieces, weight).to(weight.slots[0].tensor.device, role), role)
    with _uninterrupted():
        for weight, new in changes.items():
            nn.replace(weight.slots, lambda old, new=new: new.detach())  # type: ignore[misc]
        record(rounded.recipe)


def warn_of_second_rounding() -> None:
    warnings.warn("This model was rounded before, so the errors add up; the plain one would do better", stacklevel=3)


def recipe_for(bits: float, config: "PtwmConfig | None") -> Recipe:
    is_given, bits = bits is not DEFAULT_BITS, checked_bits(bits)
    if config is not None and getattr(config, "quant_method", None) != "ptwm":
        raise TypeError(f"config must be a PtwmConfig or None, not {type(config).__name__}")
    if config and config.lossy:
        chosen = {config.lossy_bits} - {DEFAULT_BITS} | ({bits} if is_given else set())
        if config.lossy != CALIBRATED or len(chosen) > 1:
            raise ValueError(
                f"config asks for {config.lossy} at {config.lossy_bits} bits, not {CALIBRATED} at {bits:g}"
            )
        bits = chosen.pop() if chosen else bits
    return Recipe(config.method if config else "huffman", CALIBRATED, bits, already_rounded=True)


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
