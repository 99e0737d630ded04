"""How values that were read from rounded files are written again."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ptwm_hf.codec.levels import reopening
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.stored import CodedTensor
from ptwm_hf.container.writer import Item

_SLACK = 0.1  # bits a parameter, for the headers of a small model's shards


def needs_calibration(asked: Recipe, shards: Iterable[Shard]) -> bool:
    """By their real size too: weights that changed after calibration are stored exactly, under the old recipe."""
    if not asked.needs_calibration:
        return False
    lossy = {shard: shard.manifest.recipe for shard in shards if shard.manifest and shard.manifest.recipe.lossy}
    if asked.after(next(iter(lossy.values()), None)).needs_calibration:
        return True
    elements = sum(math.prod(spec.shape) for shard in lossy for spec in shard.specs.values())
    return 8 * sum(shard.source.size for shard in lossy) > (asked.lossy_bits + _SLACK) * elements


def recipe_after(asked: Recipe, shards: Iterable[Shard]) -> Recipe:
    """`asked`, for the values of `shards`. Rounded ones are stored at their old size, with no further error."""
    ours = {shard: shard.manifest for shard in shards if shard.manifest}
    if needs_calibration(asked, ours):
        return asked
    recipe = asked.after(next((manifest.recipe for manifest in ours.values() if manifest.recipe.lossy), None))
    if recipe.lossy != CALIBRATED:
        return recipe
    steps = StepBook()
    for shard, manifest in ours.items():
        for name in manifest.blobs:
            if isinstance(stored := shard.open(name), CodedTensor):
                blob = stored.load_blob()
                with stored.located:
                    blob.remember_steps(steps, shard.engine)
    return replace(recipe, steps=steps)


def stored_item(shard: Shard, name: str, recipe: Recipe) -> Item:
    """A tensor of `shard`, to be written by `recipe`. A calibrated one that stays so is copied, not encoded again."""
    spec = shard.specs[name]
    item = Item(spec, lambda: shard.open(name).read_bytes(0, spec.size))
    if recipe.lossy != CALIBRATED or not (levels := reopening(lambda: shard.open(name).levels())):
        return item

    def blob() -> np.ndarray:
        stored = shard.open(name)
        assert isinstance(stored, CodedTensor) and isinstance(pages := stored.load_blob().pages, MemoryPages)
        return pages.blob

    return item._replace(blob=blob, levels=levels)
