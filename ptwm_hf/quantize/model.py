"""Calibrates and rounds a whole model, and checks the result.

1. `data` becomes batches, or the model writes its own (`data`, `generation`). A few are held out.
2. The model runs forwards and backwards on stand-ins for its weights (`running`, `calibration`).
3. Each weight is rounded by its importance, at the base scale that meets the size (`rounding`, `size`).
4. The rounded model is compared with the plain one on the held-out batches (`comparison`).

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
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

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
from ptwm_hf.quantize import calibration, comparison, generation, running
from ptwm_hf.quantize.calibration import Findings
from ptwm_hf.quantize.data import Batches, Data, batches_of
from ptwm_hf.quantize.rounding import Rounder
from ptwm_hf.quantize.running import Batch
from ptwm_hf.quantize.scratch import Scratch, ScratchBlob
from ptwm_hf.quantize.size import TOLERANCE, FileSize, OutOfReach, Search, corrected
from ptwm_hf.quantize.statistics import Importance, Statistics
from ptwm_hf.quantize.weights import Weight, some_names, warn, weights_of
from ptwm_hf.save_settings import SaveSettings, excluded_by, in_own_names

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.quantize.data import Tokenizer

Module = TypeVar("Module", bound=torch.nn.Module)
OWN_TOKENS = 16_384  # that a model writes to be calibrated on. It writes a sixteenth more, to be checked on
# Rows of text in a batch. A device takes more, since each batch sends it all the weights twice.
CPU_ROWS, DEVICE_ROWS = 2, 4
# The smallest matrices, up to this share of all, get finer scales for next to nothing. Routers are among them, whose
# choices of experts no gradient sees.
_SMALL_SHARE, _SMALL_BITS = 0.003, 3
_MOST_CATCHING_UP = 30  # bits; a matrix of zeros would never reach the average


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

    recipe: Recipe  # with what it was calibrated on, and its scales
    matrices: dict[Weight, list[ScratchBlob]]
    biases: dict[Weight, torch.Tensor]

    def values(self) -> dict[Weight, torch.Tensor]:
        """Return the new values of each weight that changes. Matrices are read from their blobs when used."""
        return {weight: nn.adopt(joined(blobs, weight)) for weight, blobs in self.matrices.items()} | self.biases


def quantize_model(
    model: Module,
    bits: float = DEFAULT_BITS,
    data: Data = None,
    config: "PtwmConfig | None" = None,
    *,
    tokenizer: "Tokenizer" = None,
    device: str | int | torch.device | None = None,
) -> Module:
    """Round the matrices of `model`, in place, so that it saves in `bits` a parameter (2 to 8); and return it.

    This is lossy. The weights are then kept small in memory too. After an error, the model is as it was.
    `bits` counts the whole file, with tied weights once; each further shard adds about 500 bytes. All random draws
    have a fixed seed, so a run repeats on the same machine with the same threads.

    `data` is what to calibrate on: the `Path` of a text file; texts, conversations or rows of token ids; or batches,
    each a dictionary of the arguments of `forward`, a tuple of them, `(args, kwargs)` or a tensor. A causal language
    model needs none, and writes its own. A part is held out, and the loss on it is reported.
    `config` adds `fused`, `modules_to_not_convert` (which stay exact) and the `method` for what is not rounded.
    Without it, the model keeps those that it was loaded with.
    `tokenizer` is for texts, in place of the one where the model was loaded from.
    `device` is where the work is done. It need not hold the model, which stays where it is.
    """
    running.check_module(model)
    recipe = _recipe(bits, config)
    fused = config.fused if config else nn.is_fused(nn.slots(model))
    request = Request(recipe, data, tokenizer, excluded_by(config, model), work_device(device))
    # The model itself is among them in any case: it may be a part of one that saves.
    savers = [part for part in model.modules() if part is model or hasattr(type(part), "save_pretrained")]
    settings = {part: SaveSettings.of(part, config or True) for part in savers}
    if _was_rounded(model, savers):
        warn_of_second_rounding()
    with torch.inference_mode(False):
        with Scratch() as scratch:
            _install(round_model(model, request, scratch), fused, settings)
        nn.keep_weights(model, fused, request.excluded)
    return model


def round_as_loaded(model: torch.nn.Module, config: "PtwmConfig", recipe: Recipe, earlier: Recipe | None) -> None:
    """Do what `config.lossy` asks of a model that was just loaded, from a checkpoint that `earlier` wrote."""
    is_stored_so = earlier and (earlier.lossy, earlier.lossy_bits) == (recipe.lossy, recipe.lossy_bits)
    if recipe.needs_calibration:
        quantize_model(model, config=config)
    elif config.lossy == CALIBRATED and not config.keep_compressed:  # it was rounded before, and is to be as small
        nn.keep_weights(model, False, config.modules_to_not_convert, recipe.steps)
    elif config.keep_compressed and not (is_stored_so or recipe.already_rounded):
        warnings.warn(
            f"lossy={recipe.lossy!r} rounds weights only when they are saved: until the model is saved and loaded "
            "again, it runs exact and at the lossless size. lossy='calibrated' is smaller in memory at once",
            stacklevel=2,
        )


def joined(pieces: Sequence[Layout], weight: Weight) -> Source:
    """Join a weight's pieces into one source."""
    return join([Segment(Source(piece), 0, piece.numel) for piece in pieces], tuple(weight.values.shape))


def work_device(name: str | int | torch.device | None) -> torch.device | None:
    """Return the device that the user named, with its index, once it is seen to work."""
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
    """Calibrate, round and check. The model does not change: the results lie in `scratch`."""
    with _plain_torch(model, request.device):
        weights = _weights(model, request)
        for_calibration, held_out = _batches(model, weights, request, scratch.folder).split()
        record = for_calibration.source, sum(for_calibration.counts)
        recipe = dataclasses.replace(request.recipe, calibration=record)
        with Scratch(scratch.folder) as for_hessians:
            findings = calibration.calibrate(model, weights, for_calibration.batches, request.device, for_hessians)
            calibration.check_data(findings, for_calibration, request.data)
            heap.trim()
            rounders = _round(weights, findings, recipe.lossy_bits, FileSize(model, recipe, request.carried), scratch)
        rounded = _results(rounders, recipe)
        heap.trim()
        comparison.check_result(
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
    """List the model's weights, or refuse a model that cannot be rounded."""
    names = [slot.name for slot in nn.slots(model)]
    excluded = None if request.excluded is None else in_own_names(model, request.excluded)
    if unknown := [part for part in excluded or () if not any(nn.is_named(name, [part]) for name in names)]:
        warn(f"modules_to_not_convert has {unknown[0]!r}, which names no weight")
    weights = weights_of(model, excluded, request.device)
    if request.device and any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError("device= cannot move the work of a model that a device_map spreads over devices; leave it out")
    if not any(weight.is_wanted and weight.shape.is_roundable for weight in weights):
        raise ValueError(f"{type(model).__name__} has no matrix of 16- or 32-bit floats to round")
    return weights


def _batches(model: torch.nn.Module, weights: list[Weight], request: Request, folder: Path | None) -> Batches:
    """Make batches of the user's data, or else of a text that the model writes."""
    device = weights[0].values.device
    rows = CPU_ROWS if device.type == "cpu" else DEVICE_ROWS
    if request.data is not None:
        return batches_of(model, request.data, request.tokenizer, rows)
    if not running.is_causal_lm(model):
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


def _round(
    weights: list[Weight], findings: Findings, bits: float, file_size: FileSize, scratch: Scratch
) -> list[Rounder]:
    """Round the weights, so that the whole file takes `bits` a parameter."""
    usable = {weight: found for weight, found in findings.statistics.items() if found.is_usable}
    biases = {use.bias for found in usable.values() for use in found.input_sums}
    chosen = [weight for weight in weights if weight.is_wanted and weight.shape.is_roundable and weight not in biases]
    broken = [weight for weight in chosen if not weight.is_in_range]
    rounders = [_rounder(weight, usable.get(weight), file_size) for weight in chosen if weight.is_in_range]
    cause = f"values that are not finite, or far out of range, keep {some_names(broken)} exact" if broken else ""
    if not rounders:
        raise ValueError(printable(f"there is no matrix to round: {cause or 'all are too narrow'}"))
    _boost(rounders, {rounder for rounder in rounders if rounder.weight not in usable})
    fixed = file_size.bytes_besides([rounder.weight for rounder in rounders])
    try:
        with progress.stage("Rounding", sum(rounder.numel for rounder in rounders)) as advance:
            Search(rounders, bits * file_size.parameters / 8 - fixed, file_size.parameters, scratch).run(advance)
    except OutOfReach as error:
        least_bits = 8 * (fixed + error.least_bytes) / file_size.parameters + TOLERANCE
        least = math.ceil(100 * least_bits) / 100
        message = (
            f"{bits:g} bits is too few for this model, which needs about {least:g}: "
            f"the header and the tensors that stay exact take {8 * fixed / file_size.parameters:.2f}"
        )
        raise ValueError(printable(f"{message}; {cause}" if cause else message)) from None
    if broken:
        warn(f"The other weights have fewer bits, as {cause}")
    return rounders


def _rounder(weight: Weight, found: Statistics | None, file_size: FileSize) -> Rounder:
    if not found:
        importance = functools.partial(_importance_by_size, weight)
    elif found.lookups:
        importance = functools.partial(_importance_of_embedding, found, weight.mean_squares(0))
    else:
        importance = functools.partial(found.importance)
    exact_size = functools.cache(functools.partial(file_size.exact_size, weight))
    return Rounder(
        weight,
        importance,
        file_size.pieces(weight),
        found.input_sums if found else {},
        exact_size,
        file_size.bias_growth,
    )


def _importance_by_size(weight: Weight, matrix: int, with_hessian: bool) -> Importance:
    """Give the importance of a weight of which nothing is known: each row's error follows its size."""
    sizes = weight.mean_squares(matrix)
    return Importance(1 / (sizes + 0.01 * sizes.mean()).clamp(min=1e-30), sizes.new_ones(weight.shape.inputs))


def _importance_of_embedding(found: Statistics, sizes: torch.Tensor, matrix: int, with_hessian: bool) -> Importance:
    """Give an embedding's shortest rows more importance: normalisation enlarges their errors with them."""
    importance = found.importance(matrix, with_hessian)
    shortness = (calibration.FAINT_INPUT**2 * sizes.median() / sizes).nan_to_num(1).clamp(1, 1e8)
    return importance._replace(rows=importance.rows * shortness)


def _boost(rounders: list[Rounder], unreached: set[Rounder]) -> None:
    """Give finer scales to the weights that calibration never reached, and to the smallest ones."""
    total = sum(rounder.numel for rounder in rounders)
    # A weight has one more bit for each doubling of its spread, or of its boost.
    octaves = {
        rounder: float(rounder.spreads.mean().clamp(min=1e-30).log2())
        for rounder in rounders
        if rounder not in unreached
    }
    if not octaves:
        return
    reached_numel = sum(rounder.numel for rounder in octaves)
    average = sum(rounder.numel * own for rounder, own in octaves.items()) / reached_numel
    for rounder in unreached:
        # They get the average weight's bits, and from 1 to 6 more: the fewer they are, the more.
        extra_bits = min(max(0.05 * total / (total - reached_numel), 1), 6)
        rounder.boost = 2 ** (average + extra_bits)
    counts = [rounder.numel for rounder in rounders]
    for rounder, own in octaves.items():
        if sum(count for count in counts if count <= rounder.numel) <= _SMALL_SHARE * total:
            # From the average weight's bits at least: a router that picks one expert has next to no gradient.
            rounder.boost = 2 ** (min(max(average - own, 0), _MOST_CATCHING_UP) + _SMALL_BITS)


def _results(rounders: list[Rounder], recipe: Recipe) -> Rounded:
    steps = StepBook()
    corrections: dict[Weight, torch.Tensor] = {}
    for rounder in rounders:
        for blob in rounder.blobs:
            blob.parsed().remember_steps(steps, Engine.default())
        for bias, correction in rounder.bias_corrections.items():
            corrections[bias] = corrections.get(bias, 0) + correction
    matrices = {rounder.weight: rounder.blobs for rounder in rounders if rounder.blobs}
    biases = {bias: corrected(bias, correction) for bias, correction in corrections.items()}
    return Rounded(dataclasses.replace(recipe, steps=steps), matrices, biases)


def _install(rounded: Rounded, fused: bool, settings: dict[torch.nn.Module, SaveSettings]) -> None:
    """Put the rounded weights and the corrected biases in the model: all of them, or after an error none."""
    changes = dict(rounded.biases)
    for weight, blobs in rounded.matrices.items():
        pieces = [choice.of_blob(Blob(MemoryPages(blob.blob(), Engine.default(), verified=True))) for blob in blobs]
        role = nn.role_of(weight.slots, fused)
        changes[weight] = nn.adopt(joined(pieces, weight).to(weight.slots[0].tensor.device, role), role)
    with _uninterrupted():
        for weight, new in changes.items():
            nn.replace(weight.slots, lambda old, new=new: new.detach())  # type: ignore[misc]
        for part, own in settings.items():
            dataclasses.replace(own, recipe=rounded.recipe, is_partly_calibrated=False).attach(part)


def _was_rounded(model: torch.nn.Module, savers: list[torch.nn.Module]) -> bool:
    """Whether the model's settings say that it is lossy, or it holds levels."""
    recipes = (SaveSettings.of(part, True).recipe for part in savers)
    layouts = (nn.own_layout(weight.detach()) for weight in model.parameters())
    is_recorded = any(recipe and recipe.lossy and recipe.already_rounded for recipe in recipes)
    return is_recorded or any(layout and layout.levels() for layout in layouts)


def warn_of_second_rounding() -> None:
    warnings.warn("This model was rounded before, so the errors add up; the plain one would do better", stacklevel=3)


def _recipe(bits: float, config: "PtwmConfig | None") -> Recipe:
    """Make the recipe that `bits` and `config` ask for. If both name a size, they must agree."""
    is_given = bits is not DEFAULT_BITS
    bits = checked_bits(bits)
    if config is not None and getattr(config, "quant_method", None) != "ptwm":
        raise TypeError(f"config must be a PtwmConfig or None, not {type(config).__name__}")
    if config and config.lossy:
        disagree = is_given and config.lossy_bits not in (bits, DEFAULT_BITS)
        if config.lossy != CALIBRATED or disagree:
            raise ValueError(
                f"config asks for {config.lossy} at {config.lossy_bits} bits, not {CALIBRATED} at {bits:g}"
            )
        bits = bits if is_given else config.lossy_bits
    return Recipe(config.method if config else "huffman", CALIBRATED, bits, already_rounded=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Make Ctrl-C wait until the block is done."""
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
