"""The real size of rounded files, and how values that were read from them are written again."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from ptwm_hf.codec.levels import reopening
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container.manifest import PARAMETERS
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.stored import CodedTensor
from ptwm_hf.container.writer import Item

_SLACK = 0.02  # bits a parameter, by which the same levels may grow when they are saved under other names
_SHARD_BYTES = 1024  # that each further shard may add


def is_within(bits: float, sizes: Collection[int], parameters: int) -> bool:
    """Whether weight files of these sizes have that many bits a parameter, or fewer."""
    return sum(sizes) <= (bits + _SLACK) * parameters / 8 + _SHARD_BYTES * (len(sizes) - 1)


def real_bits(shards: Iterable[Shard]) -> float | None:
    """The bits a parameter that the lossy ones among these files take, if there are any."""
    lossy = _lossy(shards)
    return 8 * sum(shard.source.size for shard in lossy) / max(_parameters(lossy), 1) if lossy else None


def _lossy(shards: Iterable[Shard]) -> dict[Shard, Recipe]:
    return {shard: shard.manifest.recipe for shard in shards if shard.manifest and shard.manifest.recipe.lossy}


def _parameters(shards: Iterable[Shard]) -> int:
    """A file that holds more than its model's parameters says how many those are."""
    total = 0
    for shard in shards:
        stated = (shard.metadata or {}).get(PARAMETERS, "")
        elements = sum(math.prod(spec.shape) for spec in shard.specs.values())
        total += min(int(stated), elements) if stated.isdecimal() and len(stated) < 20 else elements
    return total


def needs_calibration(asked: Recipe, shards: Iterable[Shard]) -> bool:
    """By their real size too: weights that changed after calibration are stored exactly, under the old recipe."""
    if not asked.needs_calibration:
        return False
    lossy = _lossy(shards)
    if asked.after(next(iter(lossy.values()), None)).needs_calibration:
        return True
    return not is_within(asked.lossy_bits, [shard.source.size for shard in lossy], _parameters(lossy))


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
        assert isinstance(stored, CodedTensor)
        pages = stored.load_blob().pages
        assert isinstance(pages, MemoryPages)
        return pages.blob

    return item._replace(blob=blob, levels=levels)
