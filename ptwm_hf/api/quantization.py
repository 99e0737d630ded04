"""`quantize_model`, `quantize_tensor` and `compare_models`: calibrated lossy compression, and what it costs."""

import contextlib
import dataclasses
import functools
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

import torch

from ptwm_hf import limits, nn
from ptwm_hf.api.kept import excluded_by
from ptwm_hf.api.settings import Settings
from ptwm_hf.api.tensors import encode
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import CALIBRATED, DEFAULT_BITS, Recipe, checked_bits
from ptwm_hf.codec.tensors import check_dense
from ptwm_hf.layouts import choice
from ptwm_hf.quantize import comparison, generation, running, texts
from ptwm_hf.quantize.arithmetic import QuickProducts
from ptwm_hf.quantize.comparison import Comparison
from ptwm_hf.quantize.data import Data, batches_of
from ptwm_hf.quantize.model import Request, Rounded, joined, round_model, work_device
from ptwm_hf.quantize.running import Batch
from ptwm_hf.quantize.scratch import Scratch
from ptwm_hf.quantize.search import OutOfReach, Search
from ptwm_hf.quantize.statistics import Importance
from ptwm_hf.quantize.task import Task
from ptwm_hf.quantize.weights import MatrixShape, Weight, has_range, streamed

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.quantize.data import Tokenizer

Model = TypeVar("Model", bound=torch.nn.Module)
COMPARED_TOKENS = 4096  # that a model writes to be compared on
_COLUMN_FLOOR = 0.05  # of the median importance, so that no column of a lone matrix is given up


def quantize_model(
    model: Model,
    bits: float = DEFAULT_BITS,
    data: Data = None,
    config: "PtwmConfig | None" = None,
    *,
    tokenizer: "Tokenizer" = None,
    device: str | int | torch.device | None = None,
) -> Model:
    """Round the matrices of `model`, in place, so that it saves in `bits` a parameter (2 to 8); and return it.

    This is lossy. The weights are then kept small in memory too. After an error, the model is as it was.

    `data` is what to calibrate on: the `Path` of a text file; texts, conversations or rows of token ids; or batches,
    each a dictionary of the arguments of `forward`, a tuple of them, `(args, kwargs)` or a tensor. A causal language
    model needs none, and writes its own. A part is held out, and the loss on it is reported.
    `config` adds `fused`, `modules_to_not_convert` (which stay exact) and the `method` for what is not rounded.
    Without it, the model keeps those that it was loaded with.
    `tokenizer` is for texts, in place of the one where the model was loaded from.
    `device` is where the work is done. It need not hold the model, which stays where it is.
    """
    _check_module(model)
    recipe = _recipe(bits, config)
    fused, excluded = config.fused if config else nn.is_fused(model), excluded_by(config, model)
    request = Request(recipe, data, tokenizer, excluded, work_device(device))
    # The model itself is among them in any case: it may be a part of one that saves.
    parts = [part for part in model.modules() if part is model or hasattr(type(part), "save_pretrained")]
    savers = {part: Settings.of(part, config or True) for part in parts}
    earlier = [Settings.of(part, True).recipe for part in savers]
    layouts = (nn.own_layout(weight.detach()) for weight in model.parameters())
    if any(r and r.lossy and r.already_rounded for r in earlier) or any(one and one.levels() for one in layouts):
        warn_of_second_rounding()
    with torch.inference_mode(False):
        with Scratch() as scratch:
            _install(round_model(model, request, scratch), fused, savers)
        nn.keep_weights(model, fused, excluded)
    return model


def _install(rounded: Rounded, fused: bool, savers: dict[torch.nn.Module, Settings]) -> None:
    """Put the rounded weights and the corrected biases in the model: all of them, or after an error none."""
    changes = dict(rounded.biases)
    for weight, blobs in rounded.matrices.items():
        pieces = [choice.of_blob(Blob(MemoryPages(blob.blob(), Engine.default(), verified=True))) for blob in blobs]
        role = nn.role_of(weight.slots, fused)
        changes[weight] = nn.adopt(joined(pieces, weight).to(weight.slots[0].tensor.device, role), role)
    with _uninterrupted():
        for weight, new in changes.items():
            nn.replace(weight.slots, lambda old, new=new: new.detach())  # type: ignore[misc]
        for part, settings in savers.items():
            dataclasses.replace(settings, recipe=rounded.recipe).attach(part)


def warn_of_second_rounding() -> None:
    warnings.warn("This model was rounded before, so the errors add up; the plain one would do better", stacklevel=3)


def compare_models(
    model: torch.nn.Module, plain: torch.nn.Module, data: Data = None, *, tokenizer: "Tokenizer" = None
) -> Comparison:
    """Measure how far the outputs of `model` are from those of `plain`. Each runs in its own dtype, on its own device.

    The result has `relative_error` and `cosine`; `kl` and `top1` where there are logits; and `perplexity` and
    `plain_perplexity` for causal language models. Those that do not apply are None.

    `data` and `tokenizer` are as for `quantize_model`. Without data, `plain` must be a causal language model, and
    writes a text that is not the one that it would be calibrated on.
    """
    _check_module(model)
    _check_module(plain)
    if data is not None:
        batches = batches_of(plain, data, tokenizer, rows=1).batches
    elif texts.writes_text(plain):
        batches = generation.text_to_compare_on(plain, COMPARED_TOKENS)
    else:
        raise ValueError(f"{type(plain).__name__} is not a causal language model, so it needs data= to be compared on")
    return compare_on(model, plain, batches)


def compare_on(model: torch.nn.Module, plain: torch.nn.Module, batches: list[Batch]) -> Comparison:
    def run(module: torch.nn.Module, batch: Batch) -> object:
        with running.evaluating(module), running.configured(module, "use_cache", False), QuickProducts():
            return running.call(module, batch)

    with torch.compiler.set_stance("force_eager"):
        found = comparison.compare(
            functools.partial(run, model), functools.partial(run, plain), batches, texts.writes_text(plain)
        )
    if found is None:
        raise ValueError(f"{type(plain).__name__} has no finite floating-point output for this data to compare with")
    return found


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
        return encode(tensor, "rans")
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


def _check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}; of a pipeline, pass one component")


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
