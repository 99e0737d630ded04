"""`quantize_model` and `quantize_tensor`: calibrated lossy compression, to any size."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from huggingface_hub.utils import tqdm
from torch.utils._pytree import tree_leaves

from ptwm_hf import nn
from ptwm_hf.api import texts
from ptwm_hf.api.kept import excluded_by
from ptwm_hf.api.ledger import FileLedger
from ptwm_hf.api.settings import Settings
from ptwm_hf.api.tensors import encode
from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import CALIBRATED, DEFAULT_BITS, Recipe, checked_bits
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.codec.tensors import check_dense
from ptwm_hf.errors import printable
from ptwm_hf.quantize.calibration import Batch
from ptwm_hf.quantize.model import commit, round_model
from ptwm_hf.quantize.search import OutOfReach, Search, Task
from ptwm_hf.quantize.statistics import Importance
from ptwm_hf.quantize.weights import Layout, Weight, has_range, standing_in, weights_of

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

Model = TypeVar("Model", bound=torch.nn.Module)
Data = Iterable[str] | Iterable[Batch] | Batch | None
_EXPERTS = "_experts_implementation_internal"
_COLUMN_FLOOR = 0.05  # of the median importance, so that no column of a lone matrix is given up


def quantize_model(
    model: Model, bits: float = DEFAULT_BITS, data: Data = None, config: "PtwmConfig | None" = None
) -> Model:
    """Round the matrices of `model`, in place, so that it saves in `bits` a parameter (2 to 8); and return it.

    This is lossy. The weights are then kept small in memory too. After an error, the model is as it was.

    `data` is what to calibrate on: texts, for the model's own tokenizer; or batches, each a dictionary of the
    arguments of `forward`, a tuple of them, or a tensor. A causal language model needs none, and writes its own.
    `config` adds `fused`, `modules_to_not_convert` (which stay exact) and the `method` for what is not rounded.
    Without it, the model keeps those that it was loaded with.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}; of a pipeline, pass one component")
    recipe = _recipe(bits, config)
    fused, excluded = config.fused if config else nn.is_fused(model), excluded_by(config, model)
    with torch.inference_mode(False), _without_autocast(model), torch.compiler.set_stance("force_eager"):
        _quantize(model, recipe, data, config, fused, excluded)
        nn.keep_weights(model, fused, excluded)
    return model


def _quantize(
    model: torch.nn.Module,
    recipe: Recipe,
    data: Data,
    config: "PtwmConfig | None",
    fused: bool,
    excluded: list[str] | None,
) -> None:
    weights, names = weights_of(model, excluded), [slot.name for slot in nn.slots(model)]
    if unknown := [part for part in excluded or () if not any(nn.is_named(name, [part]) for name in names)]:
        warnings.warn(printable(f"modules_to_not_convert has {unknown[0]!r}, which names no weight"), stacklevel=3)
    savers = {
        part: Settings.of(part, config or True) for part in model.modules() if hasattr(type(part), "save_pretrained")
    }
    if not any(weight.is_wanted and weight.layout.is_roundable for weight in weights):
        raise ValueError(f"{type(model).__name__} has no matrix of 16- or 32-bit floats to round")
    earlier = [Settings.of(part, True).recipe for part in savers]
    layouts = [nn.own_layout(weight.slots[0].tensor) for weight in weights]
    if any(r and r.lossy and r.already_rounded for r in earlier) or any(one and one.levels() for one in layouts):
        warnings.warn(
            "This model was rounded before, so the errors add up; the plain one would do better", stacklevel=3
        )
    with standing_in(model, weights), _eager_experts(model):
        batches, calibration = _batches(model, data)
        recipe = dataclasses.replace(recipe, calibration=calibration)
        tasks = round_model(model, weights, batches, recipe.lossy_bits, FileLedger(model, recipe), progress)

    def remember(steps: StepBook) -> None:
        for part, settings in savers.items():
            dataclasses.replace(settings, recipe=dataclasses.replace(recipe, steps=steps)).attach(part)

    if tasks:
        commit(tasks, fused, remember)


def quantize_tensor(tensor: torch.Tensor, bits: float, importance: torch.Tensor | None = None) -> torch.Tensor:
    """Round a matrix to a blob of `bits` an element (2 to 8), for `decode`. This is lossy.

    `importance` has a number for each column (the last axis), such as the mean square of that input. What is made
    small is the sum of the squared errors, each times its column's importance.
    """
    bits = checked_bits(bits)
    check_dense(tensor)
    if tensor.dtype not in DTYPES or tensor.dim() < 2 or not tensor.numel():
        raise ValueError(f"expected a matrix of 16- or 32-bit floats, not {tensor.dtype} {list(tensor.shape)}")
    values, length = nn.plain(tensor.detach()).contiguous(), tensor.shape[-1]
    given = torch.ones(length) if importance is None else torch.as_tensor(importance).detach().cpu().double()
    if given.shape != (length,) or (given < 0).any():
        raise ValueError(f"importance must have one number, not negative, for each of the {length} columns")
    if not (given.isfinite().all() and has_range(values)):
        warnings.warn(
            "The tensor is left exact, as it or its importance is not finite, or far out of range", stacklevel=2
        )
        return encode(tensor, "rans")
    columns = (given / (given[given > 0].median() if given.any() else 1) + _COLUMN_FLOOR).clamp(max=1e8)
    weight = Weight("", values, seen_as=Layout(1, values.numel() // length, length))
    ones = values.new_ones(weight.layout.rows, dtype=torch.float32)
    task = Task(weight, lambda *_: Importance(ones, columns.to(ones)), [weight.layout.rows])
    try:
        search = Search([task], bits * values.numel() / 8, values.numel())
        search.settle([task], lambda dial: task.round(dial, lambda *_: 0, Engine.default()))
    except OutOfReach:
        raise ValueError(
            f"a matrix of shape {list(tensor.shape)} is too small to hold its steps in {bits:g} bits"
        ) from None
    return torch.from_numpy(task.blobs[0])


def round_as_loaded(model: torch.nn.Module, config: "PtwmConfig", recipe: Recipe, earlier: Recipe | None) -> None:
    """Do what `config.lossy` asks of a model that was just loaded, from a checkpoint that `earlier` wrote."""
    is_stored_so = earlier and (earlier.lossy, earlier.lossy_bits) == (recipe.lossy, recipe.lossy_bits)
    if recipe.needs_calibration:
        nn.release_weights(nn.slots(model))  # or the model would be held twice
        quantize_model(model, config=config)
    elif config.lossy == CALIBRATED and not config.keep_compressed:  # it was rounded before, and is to be as small
        nn.keep_weights(model, False, config.modules_to_not_convert, recipe.steps)
    elif config.keep_compressed and not (is_stored_so or recipe.already_rounded):
        warnings.warn(
            f"lossy={recipe.lossy!r} rounds weights only when they are saved: until the model is saved and loaded "
            "again, it runs exact and at the lossless size. lossy='calibrated' is smaller in memory at once",
            stacklevel=2,
        )


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], object]]:
    """A bar on stderr, if that is a terminal or a notebook, and the Hub's switch for progress bars is on."""
    with tqdm(desc=label, total=total, leave=False, disable=None) as bar:
        yield bar.update


def _recipe(bits: float, config: "PtwmConfig | None") -> Recipe:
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


def _batches(model: Any, data: Data) -> tuple[list[Any], tuple[str, int]]:
    """The batches, and what they are in the terms of `Recipe.calibration`."""
    # A backward pass holds a row's activations, which for a large model are a good part of its weights' size.
    rows = 2 if sum(weight.numel() for weight in model.parameters()) < 3e8 else 1
    if data is None:
        if not texts.writes_text(model):
            raise ValueError(
                f"{type(model).__name__} is not a causal language model, so it cannot write its own calibration "
                "data; call quantize_model(model, bits, data=...) with texts or batches of its inputs"
            )
        with progress("Writing calibration text", texts.row_length(model) - 1) as advance:
            tokens = texts.written(model, texts.OWN_TOKENS, 0, advance)
        return texts.in_batches(tokens, rows), ("generated", tokens.numel())
    if not isinstance(data, Iterable):
        raise TypeError(f"data must hold texts or batches, which a {type(data).__name__} does not; read a file first")
    given = [data] if isinstance(data, str | Mapping | torch.Tensor) else list(data)
    if not given or all(torch.is_tensor(leaf) and not leaf.numel() for leaf in tree_leaves(given)):
        raise ValueError("data is empty")
    if all(isinstance(item, str) for item in given):
        batches = texts.batches_of(model, given, rows)  # type: ignore[arg-type]
        counts = (
            batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
            for batch in batches
        )
        return batches, ("text", int(sum(counts)))
    for item in given:
        if not isinstance(item, Mapping | torch.Tensor | tuple | list):
            raise TypeError(
                f"data must hold only texts, or only dictionaries, tuples and tensors; not {type(item).__name__}"
            )
    return given, ("batches", len(given))


def _without_autocast(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Under autocast, products see copies of the weights."""
    kind = next((weight.device.type for weight in model.parameters()), "cpu")
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext()


@contextlib.contextmanager
def _eager_experts(model: torch.nn.Module) -> Iterator[None]:
    """One product for each expert: some of transformers' other ways copy the weights, or hide them in a kernel."""
    configs = {id(config): config for module in model.modules() if (config := getattr(module, "config", None))}
    ways = [(config, way) for config in configs.values() if (way := getattr(config, _EXPERTS, None))]
    try:
        for config, _ in ways:
            setattr(config, _EXPERTS, "eager")
        yield
    finally:
        for config, way in ways:
            setattr(config, _EXPERTS, way)
