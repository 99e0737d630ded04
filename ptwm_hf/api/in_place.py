"""Converts every model under a path where it is, one checkpoint at a time."""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants

from ptwm_hf.api import packed_state
from ptwm_hf.api.checkpoints import Location, progress
from ptwm_hf.checkpoint import in_place, inventory, names, places, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.inventory import Model
from ptwm_hf.checkpoint.sharing import Sharing, has_links
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.watch import Watch
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError, UnsupportedFormatError, describe
from ptwm_hf.hub import bases, cache, repos

_COPY_INSTEAD = "could not be restored byte for byte; `ptwm-hf compress SRC DST` converts a copy"


@dataclass
class Outcome:
    """What became of one model."""

    name: str
    size_before: int
    size_after: int = 0
    is_changed: bool = False
    skipped: list[str] = field(default_factory=list)  # why, for weights that are not for this kind of conversion
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Conversion:
    """Iterating over it does the work. With no recipe, it restores plain files."""

    def __init__(self, location: Location, recipe: Recipe | None) -> None:
        if recipe and recipe.lossy:
            raise ValueError("--in-place refuses lossy modes: it would destroy the original. Give a DST instead")
        if location.revision:
            raise ValueError("--in-place takes no --revision; give the revision's folder in the cache")
        self._location, self._recipe, self._file = location, recipe, None
        path = _path_of(location.name)
        if path.is_dir():
            self._models = [model for model in inventory.models_in(path) if model.folders]
        else:
            repo = inventory.repo_around(path)
            if repo and not places.is_within(path.parent, repo / "snapshots"):
                raise PtwmError(f"{path}: a cache names it by its hash; give the model's folder instead")
            self._models, self._file = [Model(location.name, [path.parent], repo)], path.name
        if not self._models:
            raise UnsupportedFormatError(f"{location.name}: it has no weights; expected *.safetensors")
        if recipe and location.base_model and any(model.repo for model in self._models):
            raise ValueError("a model in a cache cannot be stored as a difference")
        self._sharing = Sharing(self._models)

    def __iter__(self) -> Iterator[Outcome]:
        for model in self._models:
            outcome = Outcome(model.name, self._size([model]))
            with _reported(outcome), cache.opened(model.repo) if model.repo else contextlib.nullcontext():
                for folder in model.folders:
                    with _reported(outcome):
                        self._convert_folder(folder, model.repo, outcome)
            outcome.size_after = self._size([model])
            yield outcome

    def size(self) -> int:
        """The bytes that all of it takes now. A cache's shared store counts, as another repo may keep a file there."""
        stores = {model.repo.parent / "blobs" for model in self._models if model.repo}
        return self._size(self._models, [path for store in stores for path in store.glob("*/*")])

    def _size(self, models: list[Model], more: list[Path] | None = None) -> int:
        blobs = [path for model in models if model.repo for path in model.repo.glob("blobs/*")]
        return places.bytes_on_disk([*self._files(models), *blobs, *(more or ())])

    def _files(self, models: list[Model]) -> list[Path]:
        paths = (path for model in models for folder in model.folders for path in folder.glob("*"))
        if self._file and not names.is_index(self._file):
            return [path for path in paths if path.name == self._file]
        return [path for path in paths if os.path.isfile(path)]

    def _convert_folder(self, folder: Path, repo: Path | None, outcome: Outcome) -> None:
        staging.tidy(folder)
        if (
            self._recipe
            and self._location.base_model
            and places.is_same(folder, os.path.expanduser(self._location.base_model))
        ):
            outcome.skipped.append(f"{folder}: it is the base model")
            return
        if not self._recipe and not self._file:
            if packed_state.is_packed(state := folder / packed_state.OPTIMIZER):
                outcome.notes.append(f"{state} still needs ptwm_hf; torch.save(torch.load(path), path) makes it plain")
            if not any(is_marked(folder / name) for name in inventory.weight_files(folder)) and not names.is_twin(
                folder / names.CONFIG
            ):
                return  # whatever state it is in, it is plain
        if self._recipe and not self._file:
            outcome.skipped += [f"{folder / name}: it {_COPY_INSTEAD}" for name in inventory.other_weights(folder)]
        if self._file and names.as_safetensors(self._file) != self._file:
            outcome.skipped = [f"{folder / self._file}: it {_COPY_INSTEAD}"]
            return
        watch = Watch(folder)
        with watch.checking():
            groups = _sharing_files(self._open(folder, outcome))
        for entries in groups:
            with _reported(outcome):
                # Opened only now and dropped after, since an open file keeps its space.
                watch, opener = Watch(folder), self._location.opener
                models = [WeightSet(Folder(folder), entry, opener) for entry in entries]
                self._convert(folder, repo, models, watch, outcome)
                del models

    def _open(self, folder: Path, outcome: Outcome) -> list[WeightSet]:
        opener = bases.opener(self._location.base_model, self._location.threads)
        if self._file is None:
            found = inventory.open_folder(folder, opener)
            outcome.failures += map(str, found.unreadable.values())
            return found.models
        model = WeightSet(Folder(folder), self._file, opener)
        for shard in () if model.index else model.shards.values():
            if shard.manifest and shard.manifest.index:
                raise PtwmError(f"{shard.source.name}: it is one shard of several; give their folder")
        return [model]

    def _convert(
        self, folder: Path, repo: Path | None, models: list[WeightSet], watch: Watch, outcome: Outcome
    ) -> None:
        recipe, shards = self._recipe, [shard for model in models for shard in model.shards.values()]
        if foreign := next((shard for shard in shards if shard.format not in ("safetensors", "ptwm_hf")), None):
            outcome.skipped.append(f"{foreign.source.name}: a {foreign.format} file {_COPY_INSTEAD}")
            return
        label = f"{'Compressing' if recipe else 'Decompressing'} {outcome.name!r}"
        with progress(label, sum(shard.plain_size for shard in shards)) as bar:
            is_due = any(map(self._is_due, shards))
            if is_due and (why := self._sharing.obstacle(folder, models, repo, is_to_free=bool(recipe))):
                outcome.skipped.append(why)
            elif repo and has_links(folder, models):
                for model in models:
                    outcome.is_changed |= cache.convert(repo, folder, model, recipe, bar.update)
            elif is_due:
                in_place.convert(folder, models, self._target(folder, models), bar.update, watch)
                outcome.is_changed = True

    def _is_due(self, shard: Shard) -> bool:
        if self._recipe and self._location.base_model:
            return not (shard.manifest and shard.manifest.base)
        return in_place.needs_converting(shard, self._recipe)

    def _target(self, folder: Path, models: list[WeightSet]) -> Target:
        if not (self._recipe and self._location.base_model):
            return Target(self._recipe)
        if any(repos.is_downloaded(path) for model in models for path in model.paths):
            raise PtwmError(f"{folder}: it was downloaded, so it cannot be stored as a difference in place")
        base = bases.ChosenBase(self._location.base_model, self._location.opener, folder)
        base.require_any(names.family(model.entry) for model in models)
        if rotated := bases.checkpoint_folders(base.files):
            raise PtwmError(f"{folder}: its only copy cannot depend on {rotated[0]}, which Trainer may delete")
        return Target(self._recipe, base)


def _path_of(name: str) -> Path:
    """A Hub id stands for its folder in the cache."""
    path = Path(name).expanduser()
    if not path.exists() and names.is_weights(name):
        staging.recover(path.parent)  # a run that was killed may have moved it aside
    if not path.exists() and repos.is_repo_id(name):
        path = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file, folder or cached model", name)
    return path


def _sharing_files(models: list[WeightSet]) -> list[list[str]]:
    """The models' entries, grouped so that two indexes of the same shards change together."""
    groups: list[list[WeightSet]] = []
    for model in models:
        joined = [group for group in groups if any(other.files & model.files for other in group)]
        groups = [group for group in groups if group not in joined] + [[m for group in joined for m in group] + [model]]
    return [[model.entry for model in group] for group in groups]


@contextlib.contextmanager
def _reported(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (PtwmError, OSError, MemoryError) as error:
        outcome.failures.append(describe(error))
