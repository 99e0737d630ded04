"""Converts weights where they are. Nothing is replaced until the result has been read back and compared."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ptwm_hf.checkpoint import conversion, discovery, disk, guard, inventory, locks, names, staging
from ptwm_hf.checkpoint.conversion import Target, Team
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.watch import Watch
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container import writer
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.writer import Advance
from ptwm_hf.errors import PtwmError, located


def needs_converting(shard: Shard, recipe: Recipe | None) -> bool:
    """Lossy files and differences are as small as their owner wants them; other packages' could not be restored."""
    if not (record := shard.manifest):
        return bool(recipe) and shard.format == "safetensors"
    return not recipe or (record.recipe.method != recipe.method and not record.recipe.lossy and not record.base)


def convert(folder: Path, models: Sequence[WeightSet], target: Target, advance: Advance, watch: Watch) -> None:
    """Replace `models`, which lie in `folder`, by their other form, all at once."""
    files = {name for model in models for name in model.files}
    config = config_after(folder, files, compressed=bool(target.recipe))
    before = folder.stat()
    try:
        with staging.staged(folder, lambda displaced: watch.check() if displaced else None, supersedes=False) as area:
            checksums = conversion.write_shards(models, area, target, advance, Team())
            conversion.write_indexes(models, area, checksums if target.recipe else None)
            for model in models:
                _compare_sets(model, WeightSet(Folder(area), model.entry, model.opener))
            if config is not None:
                disk.create(area / names.CONFIG, disk.mode_of(folder / names.CONFIG)).write_bytes(config)
            for name in Folder(area).names():
                disk.flush(area / name)
                disk.inherit(area / name, folder / name)
            if len(files) == 1 and config is None:  # one rename, so the file is never missing
                with locks.turn(folder):
                    watch.check()
                    disk.replace(area / models[0].entry, folder / models[0].entry)
    finally:
        with contextlib.suppress(OSError):  # Trainer tells its oldest checkpoint by the folder's time
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def config_after(folder: Path, converted: set[str], compressed: bool) -> bytes | None:
    """The folder's config once the files `converted` are `compressed` or plain. None if it stays as it is."""
    if not (folder / names.CONFIG).is_file():
        return None
    own = discovery.named_by_config(Folder(folder))
    usual = [name for name in inventory.weight_files(folder) if names.is_main(name)]
    loaded = {*usual, *filter(None, [own])}
    if converted and loaded.isdisjoint(converted):
        return None
    guarded = (compressed and bool(converted)) or any(is_marked(folder / name) for name in loaded - converted)
    with located(folder / names.CONFIG):
        old = (folder / names.CONFIG).read_bytes()
        if guarded == (guard.remove(old) != old):
            return None
        new = guard.add(old) if guarded else guard.remove(old)
        if guard.remove(new) != guard.remove(old):
            raise PtwmError("it could not be restored byte for byte")
    return new if new != old else None


def compare(old: Shard, new: Shard) -> None:
    """Raise unless both stand for the same plain file, byte for byte."""
    with located(old.source.name):
        header = writer.original_header(old)
        if (old.specs, old.metadata or None) != (new.specs, new.metadata or None) or (
            header and header != writer.original_header(new)
        ):
            raise PtwmError("the converted file has another header, so the original stays")
    for name in old.specs:
        first, second = old.open(name), new.open(name)
        for span in windows(0, first.size, 4 * WINDOW):
            if not np.array_equal(first.read_bytes(*span), second.read_bytes(*span)):
                with first.located:
                    raise PtwmError("it differs in the converted file, so the original stays")


def _compare_sets(old: WeightSet, new: WeightSet) -> None:
    if old.index and new.index and old.index.plain({}) != new.index.plain({}):
        raise PtwmError(f"{old.index.name}: it could not be restored byte for byte")
    for file, shard in old.shards.items():
        compare(shard, new.shards[file])
