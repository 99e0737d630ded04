"""Decides what `--in-place` converts in a folder, what it leaves, and why. `info` predicts with the same plans.

Replaces weights in a folder by their other form, where they are.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ptwm_hf import forks
from ptwm_hf.checkpoint import conversion, discovery, disk, guard, names, origins, rotation, staging
from ptwm_hf.checkpoint.conversion import Ranks, Target
from ptwm_hf.checkpoint.discovery import Model
from ptwm_hf.checkpoint.origins import Origin
from ptwm_hf.checkpoint.safeguard import Dependents, Safeguard, UseKind
from ptwm_hf.checkpoint.tree import Folder, is_cached_repo
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.container.writer import Advance
from ptwm_hf.errors import PtwmError, located, skipping_unreadable

_COPY_INSTEAD = "could not be restored byte for byte; `ptwm-hf compress SRC DST` converts a copy"


class PlanStep(NamedTuple):
    """Sets of weights that change together, by their entry files. With none, only the config may change."""

    entries: list[str]
    with_config: bool  # the folder's config describes them, so its guard follows
    sources: list[Source]  # their files as they were when it was planned

    @classmethod
    def of(cls, sets: Sequence[WeightSet], with_config: bool) -> "PlanStep":
        sources = [source for weights in sets for source in weights.sources]
        for source in sources:
            source.release()  # an open file would keep its space
        return cls([weights.entry for weights in sets], with_config, sources)


@dataclass
class Plan:
    steps: list[PlanStep] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why, for weights that are not for this kind of conversion
    failures: list[str] = field(default_factory=list)
    unnamed: list[Path] = field(default_factory=list)  # saved compressed; they would be converted if they were named
    published: list[Path] = field(default_factory=list)  # compressed by their authors, in a cache


class Planner:
    """Plans the conversion of `models`, which are all that `path` holds. With no recipe, it plans the undo."""

    def __init__(
        self, path: Path, models: Sequence[Model], recipe: Recipe | None, opener: Opener, to_differences: bool = False
    ) -> None:
        self._path, self._models, self._recipe, self._opener = path, models, recipe, opener
        self._to_differences, self._file = to_differences, None if path.is_dir() else path.name
        self._repos = {disk.identity(model.repo) for model in models if model.repo}
        caches = _caches_around(path, models)
        self._surveyed = set(map(disk.identity, [path, *caches]))
        # Any repo of a cache may share the files of another.
        repos = sorted(repo for cache in caches for repo in cache.glob("*--*"))
        if self._file and not repos:
            self.dependents = Dependents([path.parent], opener, depth=0)
        else:
            self.dependents = Dependents([path, *repos], opener)
        self._is_one_model = bool(discovery.repo_around(path)) or discovery.is_pipeline(path)
        is_naming = not self._file and (self._is_one_model or bool(discovery.weight_files(path)))
        self._origins_at_start = set(self._all_origins()) if is_naming else set()

    def plan(self, folder: Path, repo: Path | None) -> Plan:
        plan = Plan()
        if self._file and names.as_safetensors(self._file) != self._file:
            return Plan(skipped=[f"{folder / self._file}: it {_COPY_INSTEAD}"])
        if self._recipe and not self._file:
            plan.skipped += [f"{folder / name}: it {_COPY_INSTEAD}" for name in discovery.other_weights(folder)]
        try:
            found = self._open(folder)
        except PtwmError:
            if self._recipe or discovery.holds_compressed(folder):
                raise
            return plan  # whatever state it is in, it is plain
        if self._recipe or discovery.holds_compressed(folder):
            plan.failures += map(str, found.unreadable.values())

        described = discovery.described_by_config(folder)
        with_config: list[WeightSet] = []
        for group in _sharing_files(found.models):
            if not self._is_due(folder, repo, group, len(found.models), plan):
                continue
            if why := self._obstacle(folder, repo, group):
                plan.skipped.append(why)
            elif any(weights.files & described for weights in group):
                with_config += group
            else:
                plan.steps.append(PlanStep.of(group, with_config=False))
        if with_config and (why := self._config_obstacle(folder, repo, with_config)):
            plan.skipped.append(why)
        elif with_config:
            plan.steps.append(PlanStep.of(with_config, with_config=True))
        if not found.unreadable and self._may_mend_guard(folder, repo, found.models, described):
            plan.steps.append(PlanStep.of([], with_config=True))
        return plan

    def knows_users_of_blobs(self, repo: Path) -> bool:
        """False if the repo's `blobs` is a link to a place outside the survey, which other caches may use too."""
        return bool(disk.enclosing((repo / "blobs").resolve()) & self._surveyed)

    def _open(self, folder: Path) -> discovery.Found:
        if self._file:
            weights = WeightSet(Folder(folder), self._file, self._opener.fresh())
            for shard in () if weights.index else weights.shards.values():
                if shard.manifest and shard.manifest.index:
                    raise PtwmError(f"{shard.source.name}: it is one shard of several; give their folder")
            return discovery.Found([weights], {})
        # An index in a folder above may list files here. They are converted with it.
        listed = [name for name in discovery.weight_files(folder) if self._is_listed_above(folder / name)]
        found = discovery.open_folder(folder, self._opener.fresh(), without=set(listed))
        broken = set(map(names.family, found.unreadable))  # what is left of these stays as it is too
        return found._replace(models=[weights for weights in found.models if names.family(weights.entry) not in broken])

    def _is_listed_above(self, path: Path) -> bool:
        indexes = (use.user for use in self.dependents.of(path) if use.kind is UseKind.LISTING)
        return any(names.is_index(index.name) and not disk.is_same(index.parent, path.parent) for index in indexes)

    def _is_due(self, folder: Path, repo: Path | None, group: list[WeightSet], count: int, plan: Plan) -> bool:
        """Whether `group`, one of `count` sets in `folder`, is to change. If that needs a word, `plan` gets it."""
        shards = [shard for weights in group for shard in weights.shards.values()]
        if foreign := next((shard for shard in shards if shard.format not in ("safetensors", "ptwm_hf")), None):
            plan.skipped.append(f"{foreign.source.name}: a {foreign.format} file {_COPY_INSTEAD}")
            return False
        if not any(needs_converting(shard, self._recipe, self._to_differences) for shard in shards):
            return False
        if all(origins.origin_of(shard) is not Origin.SAVED for shard in shards):
            return True
        entry = folder / group[0].entry
        # Without links, a cache has no record of what an earlier release did, so there the user's word counts.
        if repo and (self._recipe or entry.is_symlink() or not all(map(origins.has_in_place_form, shards))):
            plan.published.append(entry)
            return False
        is_lossy = any(shard.manifest and shard.manifest.recipe.lossy for shard in shards)
        if not self._is_named(entry, is_alone=count == len(group), is_lossy=is_lossy):
            plan.unnamed.append(entry)
            return False
        return True

    def _is_named(self, entry: Path, is_alone: bool, is_lossy: bool) -> bool:
        """Whether the user means these weights, which were saved compressed, and not just others near them."""
        if self._file:
            return True
        folder = entry.parent
        if discovery.repo_around(self._path):
            is_near = True
        elif self._is_one_model and not rotation.is_checkpoint(folder) and disk.is_same(folder.parent, self._path):
            is_near = True  # a pipeline's component
        else:
            is_near = disk.is_same(folder, self._path)
        if not is_near or not (is_alone or names.is_loaded_by_default(entry.name)):
            return False
        if self._recipe or is_lossy:  # neither could be taken back, so there must be nothing else to mean
            return self._origins_at_start == {Origin.SAVED}
        return Origin.IN_PLACE not in self._origins_at_start

    def _all_origins(self) -> Iterator[Origin]:
        for folder in (folder for model in self._models for folder in model.folders):
            for name in discovery.weight_files(folder):
                with skipping_unreadable():
                    if names.is_safetensors(name) and not names.is_index(name):
                        yield origins.origin_of(self._opener.fresh().shard(FileSource(folder / name)))

    def _obstacle(self, folder: Path, repo: Path | None, group: list[WeightSet]) -> str | None:
        paths = sorted(folder / name for weights in group for name in weights.files)
        is_linked = bool(repo) and has_links(folder, group)
        if repo and is_linked and self._recipe and not self.knows_users_of_blobs(repo):
            advice = "link the whole repo or cache instead, or give a folder that holds both"
            return f"{repo / 'blobs'}: it leads to a folder that other caches may use too; {advice}"
        for path in paths:
            if not is_linked and path.is_symlink():
                return f"{path}: it is a link; convert the folder or cache that it leads to"
            if self._recipe and not is_linked and path.stat().st_nlink > 1:
                return f"{path}: it has another hard link, so replacing it would free nothing"
            for step in disk.link_chain(path)[1:] if self._recipe and not names.is_index(path.name) else ():
                if user := self._users_outside.get(disk.dir_entry(step)):
                    advice = "; convert the whole cache" if discovery.repo_around(user) else ""
                    return f"{path}: {user} shares it, so it would stay on disk{advice}"
        return Safeguard(self._opener, self.dependents, originals=group).obstacle(paths)

    @forks.cached_property
    def _users_outside(self) -> dict[disk.DirEntry, Path]:
        """For each name, a file outside the cached repos that are converted which would still need it."""
        is_outside = functools.cache(lambda folder: not disk.enclosing(folder) & self._repos)
        # What opens a snapshot's file follows its link when that is turned.
        uses = (use for use in self.dependents if use.opened.parent.name == "blobs" or is_outside(use.opened.parent))
        return {disk.dir_entry(use.needed): use.user for use in uses}

    def _config_obstacle(self, folder: Path, repo: Path | None, sets: list[WeightSet]) -> str | None:
        """Why the config may not change as converting `sets` would change it."""
        config, files = folder / names.CONFIG, {name for weights in sets for name in weights.files}
        if config_after(folder, files, compressed=bool(self._recipe)) is None:
            return None
        is_linked = bool(repo) and (not sets or has_links(folder, sets))
        if config.is_symlink() and not is_linked:
            return f"{config}: it is a link; convert the folder or cache that it leads to"
        if self._recipe and (left := self._plain_variant(folder, set(map(names.family, files)))):
            return f"{config}: {left} shares it and stays as it is, but could no longer be loaded without ptwm_hf"
        return Safeguard(self._opener, self.dependents, originals=sets).obstacle([config])

    def _plain_variant(self, folder: Path, families: set[str]) -> str | None:
        """Weights of another family than `families` that the config describes, and that load without ptwm_hf."""
        for family, entry in sorted(names.chosen_entries(discovery.weight_files(folder)).items()):
            if family not in families and names.is_described(entry):
                if not names.is_safetensors(entry):
                    return entry
                with skipping_unreadable():
                    shards = WeightSet(Folder(folder), entry, self._opener.fresh()).shards.values()
                    if not any(shard.manifest for shard in shards):
                        return entry
        return None

    def _may_mend_guard(self, folder: Path, repo: Path | None, sets: list[WeightSet], described: set[str]) -> bool:
        """Whether to put right a guard that is missing, as when a config came later, or that guards nothing."""
        if self._recipe:
            shards = (shard for weights in sets if weights.files & described for shard in weights.shards.values())
            is_ours = any(origins.origin_of(shard) is Origin.IN_PLACE for shard in shards)
        else:
            config = folder / names.CONFIG
            is_edited = bool(sets) and has_links(folder, sets) and not config.is_symlink()
            is_ours = not repo or names.is_twin(config) or origins.has_records(folder) or is_edited
        with skipping_unreadable():
            return is_ours and os.path.isfile(folder / names.CONFIG) and not self._config_obstacle(folder, repo, [])
        return False


def _caches_around(path: Path, models: Sequence[Model]) -> set[Path]:
    """Each cache that holds one of `models`, or their blobs."""
    repos = [model.repo for model in models if model.repo]
    repos += [step.parent.resolve() for repo in repos for step in disk.link_chain(repo / "blobs")]
    repos += [path.absolute(), *path.absolute().parents]  # as the user spelled it, since a repo may be a link
    return {repo.parent for repo in repos if is_cached_repo(repo)}


def _sharing_files(sets: list[WeightSet]) -> list[list[WeightSet]]:
    """The sets, grouped so that two indexes of the same shards change together."""
    groups: dict[str, list[WeightSet]] = {}  # by each of its files
    for weights in sets:
        joined = {id(groups[name]): groups[name] for name in weights.files if name in groups}
        group = [*(member for other in joined.values() for member in other), weights]
        groups.update({name: group for member in group for name in member.files})
    return list({id(group): group for group in groups.values()}.values())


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
        origins.record_plain(Path(shard.source.name))
    with staging.staged(folder, replace(safeguard, recheck=recheck), by_name=True) as area:
        checksums = conversion.write_shards(sets, area, replace(target, is_in_place=True), advance, Ranks())
        conversion.write_indexes(sets, area, checksums if target.recipe else None)
        if config is not None:
            disk.create(area / names.CONFIG, disk.mode_of(folder / names.CONFIG)).write_bytes(config)
        for name in Folder(area).names():
            disk.flush(area / name)
            disk.copy_attributes(area / name, folder / name)
    return True


def config_after(folder: Path, converted: set[str], compressed: bool) -> bytes | None:
    """The folder's config once the files `converted` are `compressed` or plain. None if it stays as it is."""
    if not (folder / names.CONFIG).is_file():
        return None
    staying = discovery.described_by_config(folder) - converted
    is_needed = (compressed and bool(converted)) or any(is_marked(folder / name) for name in staying)
    if not converted:
        # On its own, a guard is only added for compressed weights, or taken from a folder that has none at all.
        may_change = is_needed if compressed else not is_needed and not discovery.holds_compressed(folder)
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
