"""How a model saves."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ptwm_hf.api.kept import SETTINGS, calibrated_parts, saves_compressed
from ptwm_hf.checkpoint import names
from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container.shard import fits_in_bits
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases
from ptwm_hf.hub.bases import Access

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

    Compress: TypeAlias = PtwmConfig | bool | None


@dataclass(frozen=True)
class Settings:
    """How a model saves. It holds them as a plain dictionary, which later releases can read from its pickle."""

    recipe: Recipe | None  # None for plain files
    base_model: str | None = None
    base_files: list[str] = field(default_factory=list)  # those that its own checkpoint needs
    access: Access = field(default_factory=Access)
    excluded: list[str] | None = None  # its `modules_to_not_convert`
    # These two belong to one save, and are not attached.
    asked_bits: float | None = None  # the calibrated size that its `compress=` names
    is_partly_rounded: bool = False

    @classmethod
    def of(cls, model: object, compress: Compress = None, token: bool | str | None = None) -> Settings:
        """The model's own, as changed by the `compress=` and `token=` of one call."""
        held: Mapping[str, Any] = getattr(model, SETTINGS, {})
        access = Access.of(dict(held.get("access", {})) | ({} if token is None else {"token": token}))
        bases_held = held.get("base_model"), held.get("base_files", [])
        own = cls(Recipe(**held.get("recipe", {})), *bases_held, access, held.get("excluded"))
        if not held.get("recipe", {}).get("lossy") and (parts := calibrated_parts(model)):
            steps = StepBook.joined(part["steps"] for part in parts if part.get("steps"))
            of_parts = Recipe(**parts[0] | {"steps": steps})
            own = dataclasses.replace(own, recipe=(own.recipe or Recipe()).after(of_parts), is_partly_rounded=True)
        if compress is None or isinstance(compress, bool):
            return own if (saves_compressed(model) if compress is None else compress) else own.plain()
        from ptwm_hf.config import PtwmConfig

        if not isinstance(compress, PtwmConfig):
            raise TypeError(f"compress must be True, False, None or a PtwmConfig, not {compress!r:.80}")
        earlier = own.recipe if own.recipe and own.recipe.already_rounded else None
        base = bases.settle(compress.base_model) if compress.base_model else None
        excluded = own.excluded if compress.modules_to_not_convert is None else compress.modules_to_not_convert
        recipe = recipe_of(compress).after(earlier)
        asked_bits = compress.lossy_bits if compress.lossy == CALIBRATED else None
        return dataclasses.replace(own, recipe=recipe, base_model=base, excluded=excluded, asked_bits=asked_bits)

    def plain(self) -> Settings:
        return dataclasses.replace(self, recipe=None)

    def attach(self, model: object) -> None:
        held = {name: getattr(self, name) for name in ("base_model", "base_files", "access", "excluded")}
        setattr(model, SETTINGS, held | {"recipe": dict(vars(self.recipe or Recipe()))})

    def check_size(self, files: Iterable[Path], parameters: int) -> None:
        """Refuse a calibrated save that is larger than it was asked to be, and warn of one that has grown."""
        sizes = [path.stat().st_size for path in files if path.suffix == names.SUFFIX]
        if not (self.recipe and self.recipe.lossy == CALIBRATED and sizes and parameters):
            return
        cause = (
            "Only a part of this model is calibrated"
            if self.is_partly_rounded
            else "Calibrated weights were changed, as by a merge or a conversion to another dtype"
        )
        found = f"{cause}, so it takes {8 * sum(sizes) / parameters:.2f} bits a parameter"
        if self.asked_bits and not fits_in_bits(self.asked_bits, sizes, parameters):
            raise PtwmError(
                f"{found}, not {self.asked_bits:g}. Nothing was saved. Call quantize_model(model, "
                f"{self.asked_bits:g}) first, or save with compress=True, which keeps every value"
            )
        if not (self.asked_bits or self.is_partly_rounded or fits_in_bits(self.recipe.lossy_bits, sizes, parameters)):
            warnings.warn(f"{found}, not {self.recipe.lossy_bits:g}. quantize_model makes it small again", stacklevel=2)


def recipe_of(config: PtwmConfig) -> Recipe:
    return Recipe(config.method, config.lossy, config.lossy_bits)
