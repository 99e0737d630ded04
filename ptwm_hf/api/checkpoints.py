"""`compress_checkpoint` and `decompress_checkpoint`, for a file, a folder or a Hub id."""

import errno
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub.utils import tqdm

from ptwm_hf.checkpoint import conversion, names, weight_sets
from ptwm_hf.checkpoint.conversion import Target, Team
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases, repos

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A checkpoint as the user named it, and how to read it."""

    name: str
    revision: str | None = None
    base_model: str | None = None
    threads: int | None = None

    @property
    def opener(self) -> Opener:
        return replace(bases.opener(self.base_model, self.threads), allow_pickles=True)

    def open(self, fetch: str = "all", without: Path | None = None) -> "Checkpoint":
        """From the Hub, `fetch` says how much is downloaded: "all" that is needed, "weights" or "headers"."""
        path = Path(self.name).expanduser()
        tree: Tree
        if path.exists() and self.revision:
            raise PtwmError(f"{self.name}: it is a local path, so it has no revision {self.revision!r}")
        if path.exists() and not path.is_dir():
            tree = Folder(path.parent)
            return Checkpoint(
                tree, [path.name], [WeightSet(tree, path.name, self.opener)], not names.is_index(path.name)
            )
        if path.exists():
            tree = Folder(path, without)
            files = tree.names()
        elif not repos.is_repo_id(self.name):
            raise FileNotFoundError(errno.ENOENT, "No such file, folder or Hub id", self.name)
        elif fetch == "headers" and (remote := repos.RemoteRepo.of_safetensors(self.name, self.revision)):
            tree, files = remote, remote.names()
        else:
            tree, files = repos.download(self.name, self.revision, weights_only=fetch != "all")
        return Checkpoint(tree, files, weight_sets.open_all(tree, files, self.opener), False)


class Checkpoint(NamedTuple):
    tree: Tree
    files: list[str]
    models: list[WeightSet]
    is_single_file: bool

    @property
    def shards(self) -> list[Shard]:
        return [shard for model in self.models for shard in model.shards.values()]


class Converted(NamedTuple):
    folder: Path
    files: list[str]
    size_before: int  # of the weight files
    size_after: int


def compress_checkpoint(
    src: PathLike,
    dst: PathLike,
    config: "PtwmConfig | None" = None,
    *,
    revision: str | None = None,
    threads: int | None = None,
) -> None:
    """Compress a file to a file, or a folder or Hub repo to a folder, one tensor at a time.

    `config` gives the method, and any base model or lossy mode. Files that are not weights are copied.
    A checkpoint already at `dst` is replaced once the new one is whole; other files there are kept.
    """
    recipe = Recipe(config.method, config.lossy, config.lossy_bits) if config else Recipe()
    run(Location(os.fspath(src), revision, config.base_model if config else None, threads), dst, recipe)


def decompress_checkpoint(
    src: PathLike,
    dst: PathLike,
    *,
    base_model: PathLike | None = None,
    revision: str | None = None,
    threads: int | None = None,
) -> None:
    """Restore the plain checkpoint: weight files and their index byte for byte, as they were compressed.

    `base_model` says where the base is now, if the checkpoint stores differences from one.
    """
    run(Location(os.fspath(src), revision, os.fspath(base_model) if base_model else None, threads), dst, None)


def run(location: Location, dst: PathLike, recipe: Recipe | None, team: Team | None = None) -> Converted:
    """Convert to `recipe`, or with none to plain files."""
    team, destination = team or Team(), Path(dst).expanduser()
    checkpoint = location.open(without=destination)
    if checkpoint.is_single_file and (destination.is_dir() or os.fspath(dst).endswith(("/", os.sep))):
        destination /= names.as_safetensors(checkpoint.files[0])
    base = None
    if recipe and location.base_model:
        base = bases.ChosenBase(location.base_model, location.opener, destination)
        base.require_any(names.family(model.entry) for model in checkpoint.models)
    for ancestor in (ancestor for model in checkpoint.models for ancestor in model.ancestors()):
        bases.refuse_overwrite(ancestor.paths, destination, ancestor.folder)

    target, shards = Target(recipe, base), checkpoint.shards
    label, total = (
        "Compressing" if recipe else "Decompressing",
        sum(shard.plain_size for shard in shards) // team.size,
    )
    with progress(label, total, hidden=team.rank > 0) as bar:
        if checkpoint.is_single_file:
            conversion.convert_file(checkpoint.models[0], destination, target, bar.update, team)
            folder, files = destination.parent, [destination.name]
            outputs = files
        else:
            assert isinstance(checkpoint.tree, Folder)
            conversion.convert_folder(
                checkpoint.tree, checkpoint.files, checkpoint.models, destination, target, bar.update, team
            )
            renamed = {name: names.as_safetensors(name) for model in checkpoint.models for name in model.files}
            folder, files = destination, sorted({renamed.get(name, name) for name in (*checkpoint.files, *renamed)})
            outputs = [name for name in renamed.values() if not names.is_index(name)]
    before = sum(shard.source.size for shard in shards)
    return Converted(folder, files, before, sum((folder / name).stat().st_size for name in outputs))


def progress(label: str, total: int, hidden: bool = False) -> tqdm:
    """A bar on stderr, if that is a terminal and the Hub's switch for progress bars is on."""
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, disable=hidden or None)
