"""How values that were read from rounded files are written again."""

from collections.abc import Iterable
from dataclasses import replace

from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.stored import CodedTensor


def recipe_after(asked: Recipe, shards: Iterable[Shard]) -> Recipe:
    """`asked`, for the values of `shards`. Rounded ones are stored at their old size, with no further error."""
    ours = {shard: shard.manifest for shard in shards if shard.manifest}
    recipe = asked.after(next((manifest.recipe for manifest in ours.values() if manifest.recipe.lossy), None))
    if recipe.lossy != CALIBRATED or recipe.needs_calibration:
        return recipe
    steps = StepBook()
    for shard, manifest in ours.items():
        for name in manifest.blobs:
            if isinstance(stored := shard.open(name), CodedTensor):
                blob = stored.load_blob()
                with stored.located:
                    blob.remember_steps(steps, shard.engine)
    return replace(recipe, steps=steps)
