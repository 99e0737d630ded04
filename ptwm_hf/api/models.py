"""Compresses, decompresses and measures a model in memory: a torch module or a diffusers pipeline."""

from typing import TYPE_CHECKING, TypeVar

import torch

from ptwm_hf import nn
from ptwm_hf.codec.recipe import CALIBRATED
from ptwm_hf.save_settings import SaveSettings, excluded_by, steps_of

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

Model = TypeVar("Model")


def compress_model(model: Model, config: "PtwmConfig | None" = None) -> Model:
    """Keep the weights of `model` compressed in memory, in place, and return the model. Its results do not change.

    Parameters remain the same objects, so an optimizer carries on, and tied weights stay tied. Buffers, PEFT adapters,
    and parameters that share memory with them or with another process stay plain.

    `config` adds `fused` and `modules_to_not_convert`, and says how a transformers or diffusers model saves. These stay
    with the model through copies, pickles, casts and calls without a config. A new config sets `fused`, and replaces
    the excluded modules only if it has a list of them; an empty list clears them. With `lossy="calibrated"` this is
    `quantize_model`, and the results do change.
    """
    if config is not None and getattr(config, "quant_method", None) != "ptwm":
        raise TypeError(f"config must be a PtwmConfig or None, not {type(config).__name__}")
    whole = _as_module(model)
    if config and config.lossy == CALIBRATED:
        from ptwm_hf.quantize.model import quantize_model

        quantize_model(whole, config=config)
        return model
    nn.keep_weights(whole, config.fused if config else None, excluded_by(config, whole), steps_of(whole))
    for module in whole.modules():
        if hasattr(type(module), "save_pretrained"):
            SaveSettings.of(module, config or True).attach(module)
    return model


def decompress_model(model: Model) -> Model:
    """Make every compressed weight of `model` an ordinary one, in place, and return the model. Ties hold."""
    slots = nn.slots(_as_module(model))
    nn.make_plain(slots)
    nn.note_fused(slots, False)
    return model


def memory_footprint(model: object) -> int:
    """Return the bytes that `model` holds for its parameters and buffers.

    Memory that they share counts once. Mapped weights count at their size in the file.
    """
    return nn.held_bytes(slot.tensor for slot in nn.slots(_as_module(model)))


def _as_module(model: object) -> torch.nn.Module:
    """Return a module as it is, and a pipeline as a new module that holds its components."""
    if isinstance(model, torch.nn.Module):
        return model
    if not isinstance(components := getattr(model, "components", None), dict):
        raise TypeError(f"expected a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    whole = torch.nn.Module()
    whole._modules.update({name: part for name, part in components.items() if isinstance(part, torch.nn.Module)})
    return whole
