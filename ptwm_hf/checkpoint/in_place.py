"""Replaces weights in a folder by their other form, where they are."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ptwm_hf.checkpoint import conversion, discovery, disk, guard, inventory, names, origins, staging
from ptwm_hf.checkpoint.conversion import Target, Team
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.writer import Advance
from ptwm_hf.errors import PtwmError, located


def needs_converting(shard: Shard, recipe: Recipe | None, to_difference: bool = False) -> bool:
    """Whether `shard` is not yet in the form that is asked for.

    Lossy files and differences are as small as their owner wants them; other packages' could not be restored.
    """
    if not (record := shard.manifest):
        return bool(recipe) and shard.format == "safetensors"
    if not recipe:
        return True
    return (to_difference or record.recipe.method != recipe.method) and not record.recipe.lossy and not record.base


def has_links(folder: Path, sets: Sequence[WeightSet]) -> bool:
    """Whether the shards are links. Where links are not to be had, the Hub client keeps ordinary files instead."""
    return all((folder / file).is_symlink() for weights in sets for file in weights.shards)


def convert(folder: Path, target: Target, safeguard: Safeguard, with_config: bool, advance: Advance) -> bool:
    """Replace the safeguard's originals, which lie in `folder`, all at once. False if there was nothing to do."""
    sets = safeguard.originals
    files = {name for weights in sets for name in weights.files}

    def config_now() -> bytes | None:
        return config_after(folder, files, compressed=bool(target.recipe)) if with_config else None

    def recheck() -> None:
        if config_now() != config:
            raise PtwmError(f"{folder / names.CONFIG}: it or its weights were changed meanwhile; try again")

    config = config_now()
    if not sets and config is None:
        return False
    for shard in (shard for weights in sets for shard in weights.shards.values() if not shard.manifest):
        origins.record(Path(shard.source.name))
    with staging.staged(folder, replace(safeguard, recheck=recheck), by_name=True) as area:
        checksums = conversion.write_shards(sets, area, replace(target, is_in_place=True), advance, Team())
        conversion.write_indexes(sets, area, checksums if target.recipe else None)
        if config is not None:
            disk.create(area / names.CONFIG, disk.mode_of(folder / names.CONFIG)).write_bytes(config)
        for name in Folder(area).names():
            disk.flush(area / name)
            disk.inherit(area / name, folder / name)
    return True


def config_after(folder: Path, converted: set[str], compressed: bool) -> bytes | None:
    """The folder's config once the files `converted` are `compressed` or plain. None if it stays as it is."""
    if not (folder / names.CONFIG).is_file():
        return None
    staying = discovery.described_by_config(folder) - converted
    is_needed = (compressed and bool(converted)) or any(is_marked(folder / name) for name in staying)
    if not converted:
        # On its own, a guard is only added for compressed weights, or taken from a folder that has none at all.
        may_change = is_needed if compressed else not is_needed and not inventory.holds_compressed(folder)
        if not may_change:
            return None
    with located(folder / names.CONFIG):
        old = (folder / names.CONFIG).read_bytes()
        if is_needed == (guard.remove(old) != old):
            return None
        new = guard.add(old) if is_needed else guard.remove(old)
        if guard.remove(new) != guard.remove(old):
            raise PtwmError("it could not be restored byte for byte")
    return new if new != old else None
