"""Compresses and decompresses whole files and folders.

The processes that `torchrun` starts, as a team that shares one conversion.
"""

import contextlib
import datetime
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed

from ptwm_hf.checkpoint import discovery, disk, guard, names, staging
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet, compressed_index
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container import bounded_json, writer
from ptwm_hf.container.manifest import BaseReference
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import BaseLookup, Shard
from ptwm_hf.container.source import FileSource
from ptwm_hf.container.writer import Advance, Compression, recipe_after, stored_item
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, located, printable

T = TypeVar("T")
# For a family of weights, the base model to take differences from.
ChooseBase = Callable[[str], tuple[BaseReference, BaseLookup] | None]


@dataclass(frozen=True)
class Target:
    """What to convert to: with no recipe, plain files."""

    recipe: Recipe | None
    choose_base: ChooseBase | None = None
    is_in_place: bool = False


class Ranks:
    """The processes that share a conversion; by default this one alone. All see the same file system."""

    rank, size = 0, 1

    def exchange(self, value: T) -> list[T]:
        return [value]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every member's result of `work`. If one fails, all do."""
        try:
            result = work()
        except Exception as error:
            self.exchange((None, f"rank {self.rank} failed: {error}"))
            raise
        outcomes = self.exchange((result, ""))
        for _, failure in outcomes:
            if failure:
                raise PtwmError(failure)
        return [result for result, _ in outcomes]


def convert_file(
    weights: WeightSet, destination: Path, target: Target, safeguard: Safeguard, advance: Advance, team: Ranks
) -> None:
    (shard,) = weights.shards.values()
    folder, safeguard = destination.parent, replace(safeguard, entries=[destination.name])
    safeguard.check([destination])

    def work() -> None:
        if team.rank > 0:
            return
        staging.tidy(folder)
        is_last_compressed = not target.recipe and compressed_files(folder) == [destination.name]
        with staging.staged(folder, safeguard, by_name=True) as area:
            draft = disk.create(area / destination.name, _mode_from(shard.source.name))
            convert_shard(shard, weights, draft, target, advance)
            if is_last_compressed:
                set_guard(area, folder, folder)

    team.together(work)


def convert_folder(
    source: Folder,
    files: list[str],
    models: Sequence[WeightSet],
    destination: Path,
    target: Target,
    safeguard: Safeguard,
    advance: Advance,
    team: Ranks,
) -> list[str]:
    """Convert `models`, and copy the rest of `files`. Returns the names of what was written."""
    converted = {name: names.as_safetensors(name) for weights in models for name in weights.files}
    others = sorted(set(files).difference(converted))
    copied = [name for name in others if name not in converted.values() and _is_readable(source.path / name)]
    for name in sorted(set(others).difference(copied)) if team.rank == 0 else ():
        cause = "converted weights take its name" if name in converted.values() else "it is not a file that can be read"
        warnings.warn(printable(f"{source.path / name} is left out: {cause}"), stacklevel=2)
    written = sorted({*converted.values(), *copied})
    safeguard = replace(safeguard, entries=[names.as_safetensors(weights.entry) for weights in models])
    team.together(lambda: safeguard.check(staging.displaced(destination, written)) if team.rank == 0 else None)
    with ExitStack() as stack:
        area = team.together(
            lambda: stack.enter_context(staging.staged(destination, safeguard)) if team.rank == 0 else Path()
        )[0]
        shares = team.together(lambda: write_shards(models, area, target, advance, team))

        def complete() -> None:
            if team.rank == 0:
                checksums = {name: checksum for share in shares for name, checksum in share.items()}
                if not all((area / converted[name]).exists() for name in checksums):
                    raise PtwmError(f"{destination}: it is not on a file system that all ranks share")
                for name in copied:
                    disk.copy(source.path / name, area / name)
                    if (source.path / name).is_symlink():  # as in a cache, which makes what it shares read-only
                        disk.set_mode(area / name, _mode_from(source.path / name))
                write_indexes(models, area, checksums if target.recipe else None)
                _set_guards(source, models, area, destination, target.recipe is not None)
                stack.close()
                warn_of_old_adapter(destination, written)

        team.together(complete)
    return written


def write_shards(
    models: Sequence[WeightSet], area: Path, target: Target, advance: Advance, team: Ranks
) -> dict[str, str | None]:
    """Convert this member's share of the shards. Returns their checksums, by their old names."""
    shards = {w.name_of(file): (shard, w) for w in models for file, shard in w.shards.items()}
    checksums = {}
    for name in sorted(shards, key=lambda name: (-shards[name][0].plain_size, name))[team.rank :: team.size]:
        path = disk.create(area / names.as_safetensors(name), _mode_from(shards[name][0].source.name))
        checksums[name] = convert_shard(*shards[name], path, target, advance)
    return checksums


def write_indexes(models: Sequence[WeightSet], area: Path, checksums: Mapping[str, str | None] | None) -> None:
    for weights in models:
        if weights.index:
            renamed = {file: names.as_safetensors(file) for file in weights.shards}
            text = weights.index.plain(renamed)
            if checksums:
                own = {new: str(checksums[weights.name_of(old)]) for old, new in renamed.items()}
                text = compressed_index(text, own, weights.parameters)
            disk.create(area / names.as_safetensors(weights.entry), _mode_from(weights.index.name)).write_bytes(text)


def set_guard(new: Path, destination: Path, origin: Path, compressed: bool = False) -> None:
    """Guard the config that `destination` will have once the files in `new` are there, if any weights need it.

    `compressed` says whether the new weights do. Errors name the config as one in the folder `origin`.
    """
    config, families = new / names.CONFIG, set(map(names.family, os.listdir(new)))
    guarded = compressed or any(names.family(name) not in families for name in compressed_files(destination))
    if not config.is_file() and (destination / names.CONFIG).is_file():
        disk.copy(destination / names.CONFIG, config)
    if config.is_file():
        with located(origin / config.name):
            text = bounded_json.read(FileSource(config), "the config")
            text = guard.add(text) if guarded else guard.remove(text)
        disk.set_mode(config, disk.mode_of(config) | 0o200)
        config.write_bytes(text)


def _set_guards(source: Folder, models: Sequence[WeightSet], area: Path, destination: Path, compressed: bool) -> None:
    named = discovery.named_by_config(source)  # it may lie in a subfolder
    for folder in {weights.folder for weights in models} | {"" for weights in models if weights.entry == named}:
        try:
            set_guard(area / folder, destination / folder, source.path / folder, compressed)
        except CorruptCheckpointError as error:
            if not folder:
                raise
            warnings.warn(f"Copied as it is: {error}", stacklevel=2)


def warn_of_old_adapter(destination: Path, written: list[str]) -> None:
    """It is the user's file, so it stays."""
    adapter = "adapter_config.json"
    if adapter not in written and (destination / adapter).exists() and any(map(names.is_main, written)):
        message = f"{destination} still holds an older adapter, which from_pretrained applies to the new weights"
        warnings.warn(printable(f"{message}; remove {adapter} unless you want that"), stacklevel=2)


def compressed_files(folder: Path) -> list[str]:
    """Those that a loader could take for the model in `folder`."""
    found = os.listdir(folder) if folder.is_dir() else []
    return [name for name in found if names.is_main(name) and not names.is_index(name) and is_marked(folder / name)]


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _mode_from(original: str | Path) -> int:
    return disk.mode_of(original) | 0o200


def convert_shard(shard: Shard, weights: WeightSet | None, path: Path, target: Target, advance: Advance) -> str | None:
    """Returns its checksum. Without `weights`, the file belongs to no save, so it can sit under any plain index."""
    if target.recipe is None:
        writer.write_plain(path, shard, advance)
        return None
    with located(shard.source.name):
        original = writer.original_header(shard)
    how = Compression(
        recipe_after(target.recipe, [shard]),
        shard.engine,
        base=target.choose_base(names.family(weights.entry)) if weights and target.choose_base else None,
        index=posixpath.basename(names.as_safetensors(weights.entry)) if weights and weights.index else None,
        parameters=weights.parameters if weights else None,
        original_header=original,
        is_copy=not target.is_in_place or bool(shard.manifest and writer.is_copy(shard.manifest)),
    )
    items = {name: stored_item(shard, name, how.recipe) for name in shard.specs}
    return writer.write_compressed(path, items, shard.metadata, how, advance)


class _Ranks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def exchange(self, value: Any) -> list[Any]:
        values = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """All ranks under torchrun, and otherwise this process alone."""
    if not torch.distributed.is_available() or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Ranks()
        return
    # A rank with a small share waits for the one with the largest.
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(hours=12))
    try:
        yield _Ranks()
    finally:
        torch.distributed.destroy_process_group()
