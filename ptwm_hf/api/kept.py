"""Recognises a kept weight and a model's settings without importing torch, or the tensor's operators."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    import torch

    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.tensor.subclass import CompressedTensor

SETTINGS = "_ptwm_hf"  # the attribute, a plain dictionary, that makes a model save compressed


def is_compressed(tensor: object) -> "TypeGuard[CompressedTensor]":
    # There can be no such tensor until its module is imported, so this never has to import it.
    return isinstance(tensor, getattr(sys.modules.get("ptwm_hf.tensor.subclass"), "CompressedTensor", ()))


def saves_compressed(model: object) -> bool:
    """Whether the model has settings of its own, or a calibrated part, which a plain file would not keep small."""
    return hasattr(model, SETTINGS) or bool(calibrated_parts(model))


def calibrated_parts(model: object) -> list[dict[str, Any]]:
    """The recipe of each calibrated module in the model, as its settings hold it."""
    import torch

    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    recipes = (vars(part).get(SETTINGS, {}).get("recipe", {}) for part in parts)
    return [recipe for recipe in recipes if recipe.get("lossy") == "calibrated" and recipe.get("already_rounded")]


def excluded_by(config: "PtwmConfig | None", model: "torch.nn.Module") -> list[str] | None:
    """The config's `modules_to_not_convert`. If it has none, those that the model's parts were loaded with hold on."""
    from ptwm_hf import nn

    if config and config.modules_to_not_convert is not None:
        return config.modules_to_not_convert
    for part in model.modules():
        if names := getattr(part, SETTINGS, {}).get("excluded"):
            nn.exclude(part, names, besides_earlier=True)
    return None
