"""Compresses and decompresses whole files and folders to a copy, in one process or in all that `torchrun` starts."""

import contextlib
import datetime
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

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
        """Return every rank's `value`."""
        return [value]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all the results. If one fails, all do."""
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

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and return its result on every rank. If it fails, all do."""
        return cast(T, self.together(lambda: work() if self.rank == 0 else None)[0])


class _TorchrunRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def exchange(self, value: T) -> list[T]:
        values = [value] * self.size
        torch.distributed.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Yield all ranks under torchrun, and otherwise this process alone."""
    if not torch.distributed.is_available() or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Ranks()
        return
    # A rank with a small share waits for the one with the largest.
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(hours=12))
    try:
        yield _TorchrunRanks()
    finally:
        torch.distributed.destroy_process_group()


def convert_file(
    weights: WeightSet, destination: Path, target: Target, safeguard: Safeguard, advance: Advance, ranks: Ranks
) -> None:
    """Convert the single file `weights` to the file `destination`."""
    [shard] = weights.shards.values()
    folder = destination.parent
    safeguard = replace(safeguard, entries=[destination.name])
    safeguard.check([destination])
    _refuse_to_hide_a_model(destination)

    def work() -> None:
        staging.tidy(folder)
        is_last_compressed = not target.recipe and compressed_files(folder) == [destination.name]
        with staging.staged(folder, safeguard, by_name=True) as area:
            draft = disk.create(area / destination.name, _mode_from(shard.source.name))
            convert_shard(shard, weights, draft, target, advance)
            if is_last_compressed:
                set_guard(area, folder, folder)

    ranks.on_first(work)


def _refuse_to_hide_a_model(destination: Path) -> None:
    """Refuse a name under which one weight file would keep the model in its folder from loading."""
    if destination.name == names.CONFIG or names.is_index(destination.name):
        raise PtwmError(f"{destination}: it is the name of a config or an index; choose another destination")
    staging.recover(destination.parent)
    single, *others = names.entries_of(names.family(destination.name))
    if destination.name != single or destination.exists():
        return
    for index in map(destination.with_name, filter(names.is_safetensors, others)):
        if index.exists():
            raise PtwmError(
                f"{destination}: loaders would take it instead of the sharded model there ({index.name}); "
                "choose another destination, or convert the source's whole folder to replace that model"
            )


def convert_folder(
    source: Folder,
    files: list[str],
    models: Sequence[WeightSet],
    destination: Path,
    target: Target,
    safeguard: Safeguard,
    advance: Advance,
    ranks: Ranks,
) -> list[str]:
    """Convert `models`, and copy the rest of `files`. Return the names of what was written."""
    converted = {name: names.as_safetensors(name) for weights in models for name in weights.files}
    copied = _files_to_copy(source, files, converted, warn=ranks.rank == 0)
    written = sorted({*converted.values(), *copied})
    safeguard = replace(safeguard, entries=[names.as_safetensors(weights.entry) for weights in models])
    ranks.on_first(lambda: safeguard.check(staging.displaced(destination, written)))
    with contextlib.ExitStack() as stack:
        area = ranks.on_first(lambda: stack.enter_context(staging.staged(destination, safeguard)))
        shares = ranks.together(lambda: write_shards(models, area, target, advance, ranks))

        def complete() -> None:
            checksums = {name: checksum for share in shares for name, checksum in share.items()}
            if not all((area / converted[name]).exists() for name in checksums):
                raise PtwmError(f"{destination}: it is not on a file system that all ranks share")
            for name in copied:
                disk.copy(source.path / name, area / name)
                if (source.path / name).is_symlink():  # as in a cache, which makes what it shares read-only
                    disk.set_mode(area / name, _mode_from(source.path / name))
            write_indexes(models, area, checksums if target.recipe else None)
            _set_guards(source, models, area, destination, target.recipe is not None)
            stack.close()  # commits
            warn_of_old_adapter(destination, written)

        ranks.on_first(complete)
    return written


def _files_to_copy(source: Folder, files: list[str], converted: dict[str, str], warn: bool) -> list[str]:
    """List those of `files` that are copied as they are. `converted` has the new name of each weight file."""
    copied, taken = [], set(converted.values())
    for name in sorted(set(files).difference(converted)):
        path = source.path / name
        if name not in taken and os.path.isfile(path) and os.access(path, os.R_OK):
            copied.append(name)
        elif warn:
            cause = "converted weights take its name" if name in taken else "it is not a file that can be read"
            warnings.warn(printable(f"{path} is left out: {cause}"), stacklevel=3)
    return copied


def write_shards(
    models: Sequence[WeightSet], area: Path, target: Target, advance: Advance, ranks: Ranks
) -> dict[str, str | None]:
    """Convert this rank's share of the shards, largest first. Return their checksums, by their old names."""
    shards = {weights.name_of(file): (shard, weights) for weights in models for file, shard in weights.shards.items()}
    by_size = sorted(shards, key=lambda name: (-shards[name][0].plain_size, name))
    checksums = {}
    for name in by_size[ranks.rank :: ranks.size]:
        shard, weights = shards[name]
        path = disk.create(area / names.as_safetensors(name), _mode_from(shard.source.name))
        checksums[name] = convert_shard(shard, weights, path, target, advance)
    return checksums


def write_indexes(models: Sequence[WeightSet], area: Path, checksums: Mapping[str, str | None] | None) -> None:
    """Write the index of each sharded model: a compressed checkpoint's with `checksums`, and otherwise a plain one."""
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
    config, new_families = new / names.CONFIG, set(map(names.family, os.listdir(new)))
    guarded = compressed or any(names.family(name) not in new_families for name in compressed_files(destination))
    if not config.is_file() and (destination / names.CONFIG).is_file():
        disk.copy(destination / names.CONFIG, config)
    if config.is_file():
        with located(origin / config.name):
            text = bounded_json.read(FileSource(config), "the config")
            text = guard.add(text) if guarded else guard.remove(text)
        disk.set_mode(config, disk.mode_of(config) | 0o200)
        config.write_bytes(text)


def _set_guards(source: Folder, models: Sequence[WeightSet], area: Path, destination: Path, compressed: bool) -> None:
    folders = {weights.folder for weights in models}
    if discovery.named_by_config(source) in {weights.entry for weights in models}:
        folders.add("")  # the top config may name weights in a subfolder
    for folder in folders:
        try:
            set_guard(area / folder, destination / folder, source.path / folder, compressed)
        except CorruptCheckpointError as error:
            if not folder:
                raise
            warnings.warn(f"Copied as it is: {error}", stacklevel=2)


def warn_of_old_adapter(destination: Path, written: list[str]) -> None:
    """Warn of an adapter that the new weights would be loaded with. We did not write it, so we keep it."""
    adapter = "adapter_config.json"
    if adapter not in written and (destination / adapter).exists() and any(map(names.is_main, written)):
        message = f"{destination} still holds an older adapter, which from_pretrained applies to the new weights"
        warnings.warn(printable(f"{message}; remove {adapter} unless you want that"), stacklevel=2)


def compressed_files(folder: Path) -> list[str]:
    """List the compressed files that a loader could take for the model in `folder`."""
    found = os.listdir(folder) if folder.is_dir() else []
    return [name for name in found if names.is_main(name) and not names.is_index(name) and is_marked(folder / name)]


def _mode_from(original: str | Path) -> int:
    """Return the mode for a file made from `original`: the same, but writable by its owner."""
    return disk.mode_of(original) | 0o200


def convert_shard(shard: Shard, weights: WeightSet | None, path: Path, target: Target, advance: Advance) -> str | None:
    """Write `shard` to `path` in its new form. Return the checksum of a compressed file.

    Without `weights`, the file belongs to no save, so it can sit under any plain index.
    """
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
