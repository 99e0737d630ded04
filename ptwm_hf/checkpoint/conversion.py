"""Compresses and decompresses whole files and folders."""

import os
import posixpath
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ptwm_hf.checkpoint import guard, index, names
from ptwm_hf.checkpoint.staging import replacing, staged
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container import bounded_json, writer
from ptwm_hf.container.manifest import BaseReference
from ptwm_hf.container.shard import BaseLookup, Shard
from ptwm_hf.container.source import FileSource
from ptwm_hf.container.writer import Advance, Compression, Item
from ptwm_hf.errors import PtwmError, located

# For a family of weights, the base model to take differences from.
ChooseBase = Callable[[str], tuple[BaseReference, BaseLookup] | None]


@dataclass(frozen=True)
class Target:
    """What to convert to: with no recipe, plain files."""

    recipe: Recipe | None
    choose_base: ChooseBase | None = None


class Team:
    """The processes that share a conversion; by default this one alone. All see the same file system."""

    rank, size = 0, 1

    def exchange(self, value: Any) -> list[Any]:
        return [value]

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """Every member's result of `work`. If one fails, all do."""
        try:
            result = work()
        except Exception as error:
            self.exchange((None, f"rank {self.rank} failed: {error}"))
            raise
        outcomes = self.exchange((result, None))
        for _, failure in outcomes:
            if failure:
                raise PtwmError(failure)
        return [result for result, _ in outcomes]


def convert_file(weights: WeightSet, destination: Path, target: Target, advance: Advance, team: Team) -> None:
    (shard,) = weights.shards.values()
    refuse_overwrite([shard.source.name], [destination], "the source")

    def work() -> None:
        if team.rank == 0:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with replacing(destination) as draft:
                _convert_shard(shard, weights, draft, target, advance)

    team.together(work)


def convert_folder(
    source: Folder,
    files: list[str],
    models: Sequence[WeightSet],
    destination: Path,
    target: Target,
    advance: Advance,
    team: Team,
) -> None:
    """Convert `models`, and copy the rest of `files`."""
    shards = {posixpath.join(w.folder, file): (shard, w) for w in models for file, shard in w.shards.items()}
    outputs = [destination / names.as_safetensors(name) for name in shards] + [destination / name for name in files]
    refuse_overwrite([source.path / name for name in files], outputs, "the source")
    with ExitStack() as stack:
        area = team.together(lambda: stack.enter_context(staged(destination)) if team.rank == 0 else None)[0]

        def convert_my_share() -> dict[str, str | None]:
            checksums = {}
            for name in sorted(shards, key=lambda name: (-shards[name][0].plain_size, name))[team.rank :: team.size]:
                path = _new_file(area, names.as_safetensors(name))
                checksums[name] = _convert_shard(*shards[name], path, target, advance)
            return checksums

        checksums = {name: value for part in team.together(convert_my_share) for name, value in part.items()}

        def complete() -> None:
            if team.rank == 0:
                if not all((area / names.as_safetensors(name)).exists() for name in shards):
                    raise PtwmError(f"{destination}: it is not on a file system that all ranks share")
                for name in set(files).difference(*(weights.files for weights in models)):
                    shutil.copyfile(source.path / name, _new_file(area, name))
                for weights in models:
                    _write_index(weights, area, checksums if target.recipe else None)
                for folder in {weights.folder for weights in models}:
                    set_guard(area / folder / names.CONFIG, target.recipe is not None, source.path / folder)
                stack.close()

        team.together(complete)


def set_guard(config: Path, guarded: bool, origin: Path) -> None:
    if config.is_file():
        with located(origin / config.name):
            text = bounded_json.read(FileSource(config), "the config")
            config.write_bytes(guard.add(text) if guarded else guard.remove(text))


def refuse_overwrite(precious: Sequence[str | Path], outputs: Sequence[Path], what: str) -> None:
    """A rename replaces a link, not what it points to; so an output is harmful where it is, not where it leads."""

    def place(path: str | Path) -> str:
        return os.path.join(os.path.realpath(os.path.dirname(os.path.abspath(path))), os.path.basename(path))

    protected = {place(path) for path in precious} | {os.path.realpath(path) for path in precious}
    for output in outputs:
        if place(output) in protected:
            raise PtwmError(f"{output}: writing it would overwrite {what}; choose another destination")


def _convert_shard(shard: Shard, weights: WeightSet, path: Path, target: Target, advance: Advance) -> str | None:
    if target.recipe is None:
        writer.write_plain(path, shard, advance)
        return None
    with located(shard.source.name):
        original = writer.original_header(shard)
    how = Compression(
        target.recipe.after(shard.manifest.recipe if shard.manifest else None),
        shard.engine,
        base=target.choose_base(names.family(weights.entry)) if target.choose_base else None,
        index=posixpath.basename(names.as_safetensors(weights.entry)) if weights.index else None,
        parameters=weights.parameters,
        original_header=original,
    )
    items = {name: Item(spec, partial(_read_whole, shard, name)) for name, spec in shard.specs.items()}
    return writer.write_compressed(path, items, shard.metadata, how, advance)


def _read_whole(shard: Shard, name: str) -> Any:
    return shard.open(name).read_bytes(0, shard.specs[name].size)


def _write_index(weights: WeightSet, area: Path, checksums: dict[str, Any] | None) -> None:
    if weights.index:
        renamed = {file: names.as_safetensors(file) for file in weights.shards}
        text = weights.index.plain(renamed)
        if checksums:
            own = {new: checksums[posixpath.join(weights.folder, old)] for old, new in renamed.items()}
            text = index.compressed(text, own, weights.parameters)
        _new_file(area, names.as_safetensors(weights.entry)).write_bytes(text)


def _new_file(area: Path, name: str) -> Path:
    (area / name).parent.mkdir(parents=True, exist_ok=True)
    return area / name
