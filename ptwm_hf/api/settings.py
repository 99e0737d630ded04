"""How a model saves."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from ptwm_hf.api.kept import SETTINGS
from ptwm_hf.codec.recipe import Recipe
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

    @classmethod
    def of(cls, model: object, compress: Compress = None, token: bool | str | None = None) -> Settings:
        """The model's own, as changed by the `compress=` and `token=` of one call."""
        held: Mapping[str, Any] = getattr(model, SETTINGS, {})
        access = Access.of(dict(held.get("access", {})) | ({} if token is None else {"token": token}))
        bases_held = held.get("base_model"), held.get("base_files", [])
        own = cls(Recipe(**held.get("recipe", {})), *bases_held, access, held.get("excluded"))
        if compress is None or isinstance(compress, bool):
            return own if (hasattr(model, SETTINGS) if compress is None else compress) else own.plain()
        from ptwm_hf.config import PtwmConfig

        if not isinstance(compress, PtwmConfig):
            raise TypeError(f"compress must be True, False, None or a PtwmConfig, not {compress!r:.80}")
        earlier = own.recipe if own.recipe and own.recipe.already_rounded else None
        base = bases.settle(compress.base_model) if compress.base_model else None
        excluded = own.excluded if compress.modules_to_not_convert is None else compress.modules_to_not_convert
        recipe = recipe_of(compress).after(earlier)
        return dataclasses.replace(own, recipe=recipe, base_model=base, excluded=excluded)

    def plain(self) -> Settings:
        return dataclasses.replace(self, recipe=None)

    def attach(self, model: object) -> None:
        setattr(model, SETTINGS, vars(self) | {"recipe": dict(vars(self.recipe or Recipe()))})


def recipe_of(config: PtwmConfig) -> Recipe:
    return Recipe(config.method, config.lossy, config.lossy_bits)
