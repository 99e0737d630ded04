"""Runs `--in-place`: converts every model under a path where it is, one checkpoint at a time.

`checkpoint.in_place` plans each folder, and converts ordinary files. `hub.cache` converts the links of a cache.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants

from ptwm_hf import progress
from ptwm_hf.api import packed_state
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.checkpoint import discovery, disk, in_place, names, origins, rotation, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.discovery import Model
from ptwm_hf.checkpoint.in_place import Planner, PlanStep
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.staging import Watch
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.errors import PtwmError, UnsupportedFormatError, describe
from ptwm_hf.hub import bases, cache, repos


@dataclass
class Outcome:
    """What became of one model."""

    name: str
    size_before: int
    size_after: int = 0
    is_changed: bool = False
    has_compressed_plain_files: bool = False  # so there is something for `decompress --in-place` to undo
    skipped: list[str] = field(default_factory=list)  # the reason for each set of weights that cannot be converted
    failures: list[str] = field(default_factory=list)
    unnamed: list[Path] = field(default_factory=list)  # saved compressed, so converted only if given as SRC
    notes: list[str] = field(default_factory=list)


class Conversion:
    """One run of `--in-place`. Iterating over it does the work. With no recipe, it restores plain files."""

    def __init__(self, location: Location, recipe: Recipe | None) -> None:
        if recipe and recipe.lossy:
            raise ValueError("--in-place refuses lossy modes: it would destroy the original. Give a DST instead")
        if location.revision:
            raise ValueError("--in-place takes no --revision; give the revision's folder in the cache")
        self._location, self._recipe = location, recipe
        self._file: str | None = None  # if the user has named one file
        self._base = location.base_model if recipe else None  # in an undo, it says where a base has moved
        path = _path_of(location.name)
        if path.is_dir():
            self._models = [model for model in discovery.models_in(path) if model.folders]
        else:
            repo = discovery.repo_around(path)
            if repo and not disk.is_within(path.parent, repo / "snapshots"):
                raise PtwmError(f"{path}: a cache names it by its hash; give the model's folder instead")
            self._models, self._file = [Model(location.name, [path.parent], repo)], path.name
        if not self._models:
            raise UnsupportedFormatError(f"{location.name}: {_why_no_models(path)}")
        self._repos = [model.repo for model in self._models if model.repo]
        if self._base and self._repos:
            raise ValueError("a model in a cache cannot be stored as a difference")
        opener = bases.opener(threads=location.threads)
        self._planner = Planner(path, self._models, recipe, opener, to_differences=bool(self._base))
        self._caches = cache.Caches(self._repos, self._planner.dependents, opener)

    def __iter__(self) -> Iterator[Outcome]:
        for model in self._models:
            outcome = Outcome(model.name, disk.bytes_on_disk(self._files(model)))
            with _reporting_errors(outcome), self._lock_repo(model.repo, outcome) as repo:
                for folder in model.folders:
                    with _reporting_errors(outcome), rotation.keeping_time(folder):
                        self._convert_folder(folder, repo, outcome)
            outcome.size_after = disk.bytes_on_disk(self._files(model))
            yield outcome

    def size(self) -> int:
        """Return the bytes that the models take now, with a cache's shared store, where their files may stay."""
        stores = {repo.parent / "blobs" for repo in self._repos}
        shared = [path for store in stores for path in store.glob("*/*")]
        return disk.bytes_on_disk([*shared, *(path for model in self._models for path in self._files(model))])

    def _lock_repo(self, repo: Path | None, outcome: Outcome) -> contextlib.AbstractContextManager[cache.Repo | None]:
        """Lock a cached repo for the block. For a model outside a cache, do nothing."""
        if not repo:
            return contextlib.nullcontext()
        return self._caches.locked(repo, self._planner.knows_users_of_blobs(repo), outcome.notes)

    def _files(self, model: Model) -> list[Path]:
        """Return the model's files, and in a cache, the paths of their other forms."""
        if self._file and not names.is_index(self._file):
            paths = [folder / self._file for folder in model.folders]
        else:
            paths = [path for folder in model.folders for path in folder.glob("*") if os.path.isfile(path)]
        blobs = [disk.link_chain(path)[1] for path in paths if model.repo and path.is_symlink()]
        return [*paths, *(form for blob in blobs for form in cache.forms_of(blob))]

    def _convert_folder(self, folder: Path, repo: cache.Repo | None, outcome: Outcome) -> None:
        """Plan the conversion of one folder, and run its steps."""
        staging.tidy(folder)
        if self._base and disk.is_same(folder, os.path.expanduser(self._base)):
            outcome.skipped.append(f"{folder}: it is the base model")
            return
        if not self._recipe and not self._file and packed_state.is_packed(state := folder / packed_state.OPTIMIZER):
            outcome.notes.append(f"{state} still needs ptwm_hf; torch.save(torch.load(path), path) makes it plain")
        with Watch(folder).checking():
            plan = self._planner.plan(folder, repo.path if repo else None)
        outcome.skipped += plan.skipped
        outcome.failures += plan.failures
        outcome.unnamed += plan.unnamed
        if not self._recipe:
            outcome.notes += [f"{path} stays compressed, as it was published" for path in plan.published]
        for step in plan.steps:
            with _reporting_errors(outcome):
                self._run_step(step, folder, repo, outcome)
                if repo:
                    repo.remove_replaced_blobs()
        if repo:
            origins.drop_stale_records(folder)

    def _run_step(self, step: PlanStep, folder: Path, repo: cache.Repo | None, outcome: Outcome) -> None:
        """Convert the weights of one step. Their files are open only during this call: an open file keeps its space."""
        opener = self._location.opener.fresh() if self._recipe else self._location.opener
        sets = [WeightSet(Folder(folder), entry, opener) for entry in step.entries]
        shards = [shard for weights in sets for shard in weights.shards.values()]
        if sets and not any(in_place.needs_converting(shard, self._recipe, bool(self._base)) for shard in shards):
            return  # another run has just done it
        if changed := next((source for source in step.sources if not source.is_current()), None):
            raise PtwmError(f"{changed.name}: it was changed or removed meanwhile; try again")
        label = f"{'Compressing' if self._recipe else 'Decompressing'} {outcome.name!r}"
        with progress.of_bytes(label, sum(shard.plain_size for shard in shards)) as advance:
            are_links = in_place.has_links(folder, sets) if sets else (folder / names.CONFIG).is_symlink()
            if repo and are_links:
                is_changed = repo.convert(folder, sets, self._recipe, step.with_config, advance)
            else:
                base = self._open_base(folder, sets) if self._base and sets else None
                safeguard = Safeguard(opener, self._planner.dependents, bases=base.sets if base else (), originals=sets)
                replaced = [folder / name for weights in sets for name in weights.files]
                if why := safeguard.obstacle(replaced, base.chain_length if base else 0):
                    outcome.skipped.append(why)
                    return
                is_changed = in_place.convert(folder, Target(self._recipe, base), safeguard, step.with_config, advance)
                if base:
                    outcome.notes += base.risks_from_trainer()
        if is_changed:
            outcome.is_changed = True
            if self._recipe and any(shard.format == "safetensors" for shard in shards):
                outcome.has_compressed_plain_files = True

    def _open_base(self, folder: Path, sets: list[WeightSet]) -> bases.ChosenBase:
        """Open the base model for the weights `sets`, unless their only copy could not safely depend on it."""
        assert self._base
        if any(origins.is_downloaded(path) for weights in sets for path in weights.paths):
            raise PtwmError(f"{folder}: it was downloaded, so it cannot be stored as a difference in place")
        base = bases.ChosenBase(self._base, self._location.opener, folder)
        base.require_any(names.family(weights.entry) for weights in sets)
        if rotated := rotation.checkpoints_around(base.files):
            raise PtwmError(f"{folder}: its only copy cannot depend on {rotated[0]}, which Trainer may delete")
        return base


def _path_of(name: str) -> Path:
    """Return the path that the user means. A Hub id stands for its folder in the cache."""
    path = Path(name).expanduser()
    if not path.exists() and names.is_weights(name):
        staging.recover(path.parent)  # a run that was killed may have moved it aside
    if not path.exists() and repos.is_repo_id(name):
        path = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file, folder or cached model", name)
    return path


def _why_no_models(folder: Path) -> str:
    links = sorted(path for path in folder.iterdir() if path.is_symlink() and path.is_dir())
    if links:
        return f"it has no weights of its own, and links to folders are not followed; give {links[0]} as SRC"
    return "it has no weights; expected *.safetensors"


@contextlib.contextmanager
def _reporting_errors(outcome: Outcome) -> Iterator[None]:
    """Record an error of the block as a failure of this model, and go on with the others."""
    try:
        yield
    except (PtwmError, OSError, MemoryError) as error:
        outcome.failures.append(describe(error))
