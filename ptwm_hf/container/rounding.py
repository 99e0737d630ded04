"""How values that were read from rounded files are written again."""

from collections.abc import Iterable
from dataclasses import replace

from ptwm_hf.codec.nodes.calibrated import Calibrated
from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import CORNER, StepBook
from ptwm_hf.codec.tensors import dtype_of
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
            stored = shard.open(name)
            if isinstance(stored, CodedTensor) and isinstance(root := stored.load_blob().root, Calibrated):
                with stored.located:
                    for number in range(len(root)):
                        corner = root.band(number, shard.engine, 0, CORNER).values(dtype_of(stored.spec.element))
                        steps.add(corner, root.factors(number, shard.engine))
    return replace(recipe, steps=steps)
