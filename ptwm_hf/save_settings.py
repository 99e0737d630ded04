"""How a model saves: the settings that it gets from its load or from `compress_model`, and carries from then on."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ptwm_hf.checkpoint import names
from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container.shard import fits_in_bits
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases
from ptwm_hf.hub.bases import HubAccess

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

    Compress: TypeAlias = PtwmConfig | bool | None  # the `compress=` argument

# A model holds its settings under this name, as a plain dictionary that later releases can read from its pickle.
_ATTRIBUTE = "_ptwm_hf"


@dataclass(frozen=True)
class SaveSettings:
    recipe: Recipe | None  # None for plain files
    base_model: str | None = None
    base_files: list[str] = field(default_factory=list)  # those that its own checkpoint needs
    access: HubAccess = field(default_factory=HubAccess)
    excluded: list[str] | None = None  # its `modules_to_not_convert`
    is_partly_calibrated: bool = False
    asked_bits: float | None = None  # the calibrated size that one save's `compress=` names. It is not attached

    @classmethod
    def of(cls, model: object, compress: Compress = None, token: bool | str | None = None) -> SaveSettings:
        """Return the model's own settings, as changed by the `compress=` and `token=` of one call."""
        own = cls._read(model, token)
        if compress is None:
            compress = saves_compressed(model)
        if isinstance(compress, bool):
            return own if compress else dataclasses.replace(own, recipe=None)
        from ptwm_hf.config import PtwmConfig  # which imports transformers

        if not isinstance(compress, PtwmConfig):
            raise TypeError(f"compress must be True, False, None or a PtwmConfig, not {compress!r:.80}")
        rounded_by = own.recipe if own.recipe and own.recipe.already_rounded else None
        return dataclasses.replace(
            own,
            recipe=recipe_of(compress).after(rounded_by),
            base_model=bases.absolute_if_local(compress.base_model) if compress.base_model else None,
            excluded=own.excluded if compress.modules_to_not_convert is None else compress.modules_to_not_convert,
            asked_bits=compress.lossy_bits if compress.lossy == CALIBRATED else None,
        )

    @classmethod
    def _read(cls, model: object, token: bool | str | None) -> SaveSettings:
        stored = _stored(model)
        access = dict(stored.get("access", {}))
        if token is not None:
            access["token"] = token
        recipe, is_partly_calibrated = Recipe(**stored.get("recipe", {})), stored.get("is_partly_calibrated", False)
        if not recipe.lossy and (parts := _recipes_of_calibrated_parts(model)):
            steps = StepBook.joined(part["steps"] for part in parts if part.get("steps"))
            recipe, is_partly_calibrated = recipe.after(dataclasses.replace(Recipe(**parts[0]), steps=steps)), True
        return cls(
            recipe,
            stored.get("base_model"),
            stored.get("base_files", []),
            HubAccess.of(access),
            stored.get("excluded"),
            is_partly_calibrated=is_partly_calibrated,
        )

    def attach(self, model: object) -> None:
        """Make these the model's own settings."""
        attached = "base_model", "base_files", "access", "excluded", "is_partly_calibrated"
        stored = {name: getattr(self, name) for name in attached}
        stored["recipe"] = dict(vars(self.recipe or Recipe()))
        setattr(model, _ATTRIBUTE, stored)

    def check_size(self, files: Iterable[Path], parameters: int) -> None:
        """Refuse a calibrated save that is larger than it was asked to be, and warn of one that has grown."""
        sizes = [path.stat().st_size for path in files if path.suffix == names.SUFFIX]
        if not (self.recipe and self.recipe.lossy == CALIBRATED and sizes and parameters):
            return
        if self.is_partly_calibrated:
            cause = "Only a part of this model is calibrated"
        else:
            cause = "Calibrated weights were changed, as by a merge or a conversion to another dtype"
        found = f"{cause}, so it takes {8 * sum(sizes) / parameters:.2f} bits a parameter"
        if self.asked_bits:
            if not fits_in_bits(self.asked_bits, sizes, parameters):
                raise PtwmError(
                    f"{found}, not {self.asked_bits:g}. Nothing was saved. Call quantize_model(model, "
                    f"{self.asked_bits:g}) first, or save with compress=True, which keeps every value"
                )
        elif not self.is_partly_calibrated and not fits_in_bits(self.recipe.lossy_bits, sizes, parameters):
            warnings.warn(f"{found}, not {self.recipe.lossy_bits:g}. quantize_model makes it small again", stacklevel=2)


def recipe_of(config: PtwmConfig) -> Recipe:
    return Recipe(config.method, config.lossy, config.lossy_bits)


def family_of(stem: str, variant: str | None) -> str:
    """Return the name that a model's weight files share, such as "model" or "model.fp16"."""
    return f"{stem}.{variant}" if variant else stem


def saves_compressed(model: object) -> bool:
    """Tell whether the model has settings of its own, or a calibrated part, which a plain file would not keep small."""
    return hasattr(model, _ATTRIBUTE) or bool(_recipes_of_calibrated_parts(model))


def steps_of(model: torch.nn.Module) -> StepBook | None:
    """Return the scales of the calibrated checkpoint that the model, or a part of it, was loaded from."""
    for part in model.modules():
        if steps := _stored(part).get("recipe", {}).get("steps"):
            return steps
    return None


def excluded_by(config: PtwmConfig | None, model: torch.nn.Module) -> list[str] | None:
    """Return the config's `modules_to_not_convert`. If it has none, apply those that the model's parts have stored."""
    from ptwm_hf import nn  # which plain loads and saves never import

    if config and config.modules_to_not_convert is not None:
        return in_own_names(model, config.modules_to_not_convert)
    for part in model.modules():
        if excluded := _stored(part).get("excluded"):
            nn.exclude(part, in_own_names(part, excluded), besides_earlier=True)
    return None


def as_saved(model: torch.nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert a state to the form of transformers' checkpoints, in which each expert may be a tensor of its own."""
    if not hasattr(type(model), "can_generate"):
        return state
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def in_own_names(model: torch.nn.Module, parts: Collection[str]) -> list[str]:
    """Replace each entry of `modules_to_not_convert` that only the model's checkpoint has by the weights it names.

    transformers renames some weights as it loads them, and a class without a head drops the base model's prefix.
    """
    from ptwm_hf import nn

    shapes = {slot.name: slot.tensor.shape for slot in nn.slots(model)} if parts else {}
    unknown = [part for part in parts if not any(nn.is_named(name, [part]) for name in shapes)]
    if not unknown:
        return list(parts)
    keys = {name: list(as_saved(model, {name: torch.empty(shapes[name], device="meta")})) for name in shapes}
    prefix = getattr(model, "base_model_prefix", "")
    found = []
    for part in parts:
        named = [name for name in keys if any(nn.is_named(f"{prefix}.{key}", [part]) for key in keys[name])]
        found += named if named and part in unknown else [part]
    return found


def _stored(model: object) -> Mapping[str, Any]:
    return getattr(model, _ATTRIBUTE, {})


def _recipes_of_calibrated_parts(model: object) -> list[dict[str, Any]]:
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    # Not by `getattr`: a wrapper passes that on to the module inside it, which would then count twice.
    recipes = (vars(part).get(_ATTRIBUTE, {}).get("recipe", {}) for part in parts)
    return [recipe for recipe in recipes if recipe.get("lossy") == CALIBRATED and recipe.get("already_rounded")]
