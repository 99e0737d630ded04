"""Compresses, rounds, decompresses and measures a model in memory: a torch module or a diffusers pipeline."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, TypeVar

import torch

from ptwm_hf import nn
from ptwm_hf.codec.recipe import CALIBRATED, DEFAULT_BITS, Recipe
from ptwm_hf.save_settings import SaveSettings, excluded_by, steps_of

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.quantize.data import Data, Tokenizer

Model = TypeVar("Model")
Module = TypeVar("Module", bound=torch.nn.Module)


def compress_model(model: Model, config: "PtwmConfig | None" = None) -> Model:
    """Keep the weights of `model` compressed in memory, in place, and return the model. Its results do not change.

    `config` adds `fused` and `modules_to_not_convert`, and says how a transformers or diffusers model saves.
    Without one, the model keeps its earlier settings. With `lossy="calibrated"` this is `quantize_model`, and the
    results do change.
    """
    if config is not None and getattr(config, "quant_method", None) != "ptwm":
        raise TypeError(f"config must be a PtwmConfig or None, not {type(config).__name__}")
    whole = _as_module(model)
    if config and config.lossy == CALIBRATED:
        quantize_model(whole, config=config)
        return model
    nn.keep_weights(whole, config.fused if config else None, excluded_by(config, whole), steps_of(whole))
    for module in whole.modules():
        if hasattr(type(module), "save_pretrained"):
            SaveSettings.of(module, config or True).attach(module)
    return model


def quantize_model(
    model: Module,
    bits: float = DEFAULT_BITS,
    data: "Data" = None,
    config: "PtwmConfig | None" = None,
    *,
    tokenizer: "Tokenizer" = None,
    device: str | int | torch.device | None = None,
) -> Module:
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
    from ptwm_hf.quantize import model as pipeline
    from ptwm_hf.quantize.running import check_module

    check_module(model)
    recipe = pipeline.recipe_for(bits, config)
    fused, excluded = config.fused if config else nn.is_fused(model), excluded_by(config, model)
    request = pipeline.Request(recipe, data, tokenizer, excluded, pipeline.work_device(device))
    # The model itself is among them in any case: it may be a part of one that saves.
    savers = [part for part in model.modules() if part is model or hasattr(type(part), "save_pretrained")]
    settings = {part: SaveSettings.of(part, config or True) for part in savers}
    earlier = [SaveSettings.of(part, True).recipe for part in savers]
    layouts = (nn.own_layout(weight.detach()) for weight in model.parameters())
    if any(r and r.lossy and r.already_rounded for r in earlier) or any(one and one.levels() for one in layouts):
        pipeline.warn_of_second_rounding()

    def record(calibrated: Recipe) -> None:
        for part in savers:
            dataclasses.replace(settings[part], recipe=calibrated).attach(part)

    pipeline.round_in_place(model, request, fused, record)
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


def decompress_model(model: Model) -> Model:
    """Make every compressed weight of `model` an ordinary one, in place, and return the model. Ties hold."""
    nn.release_weights(nn.slots(_as_module(model)))
    return model


def memory_footprint(model: object) -> int:
    """The bytes that `model` holds for its parameters and buffers. Memory that they share counts once."""
    return nn.held_bytes(slot.tensor for slot in nn.slots(_as_module(model)))


def _as_module(model: object) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    if not isinstance(components := getattr(model, "components", None), dict):
        raise TypeError(f"expected a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    whole = torch.nn.Module()
    whole._modules.update({name: part for name, part in components.items() if isinstance(part, torch.nn.Module)})
    return whole
