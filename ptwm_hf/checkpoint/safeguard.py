"""Finds the files that models need besides their own: through links, as base models, or by naming them.

The one rule for replacing or removing a model's files. Every save and conversion puts its files to it.

1. Nothing goes that the work itself needs: its source, or a base model, under any name.
2. Nothing goes that another model under the given path needs. A base may only change its form.
3. Before old weights go, the new ones are read back as they will stand, through the bases that a later load will find.
4. Those bases are locked while the new files move in, and must not have changed since they were first read.
"""

import enum
import filecmp
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptwm_hf import limits
from ptwm_hf.checkpoint import discovery, disk, names, rotation, staging
from ptwm_hf.checkpoint.disk import DirEntry, Identity, PathLike
from ptwm_hf.checkpoint.staging import Change
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder, Tree, is_bookkeeping
from ptwm_hf.checkpoint.weight_sets import Index, Opener, WeightSet
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.container import writer
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, is_shortage, located, skipping_unreadable

# How deep to look where the user has asked nothing of us, and a folder may hold a whole data set.
SHALLOW_DEPTH = 2


class UseKind(enum.Enum):
    LINK = enum.auto()  # a model's weights or config lead there
    OTHER_LINK = enum.auto()  # any other file, or a folder, leads there
    LISTING = enum.auto()  # an index or a config names it
    BASE = enum.auto()  # a difference needs it


class Use(NamedTuple):
    """The file `user` opens the path `opened`, which is the name `needed`, or leads through it."""

    user: Path
    opened: Path
    needed: Path
    kind: UseKind
    distance: int = 0  # 1 for a difference's own base, 2 for that one's base, and so on


class Dependents:
    """A survey of some folders, down to `depth` levels below them. It follows links to folders, and reads headers."""

    def __init__(self, roots: Iterable[Path], opener: Opener, depth: int | None = None) -> None:
        self.unread: list[Path] = []  # what could not be looked into, and so may need anything
        self.recorded_bases: set[str] = set()  # the paths that differences record, whether or not anything is there
        self._uses: dict[DirEntry, list[Use]] = defaultdict(list)
        seen: set[Identity | None] = {None}
        level = list(roots)
        while level:
            below = []
            for folder in level:
                if (own := disk.identity(folder)) not in seen:
                    seen.add(own)
                    below += self._survey(folder, opener.fresh())
            level = below if depth is None or depth > 0 else []
            depth = depth and depth - 1

    def __iter__(self) -> Iterator[Use]:
        return (use for uses in self._uses.values() for use in uses)

    def of(self, path: Path) -> list[Use]:
        """The uses of the name `path`."""
        return self._uses.get(disk.dir_entry(path), [])

    def of_folders(self, folders: Iterable[Path]) -> dict[Path, list[Use]]:
        """For each folder, the uses from outside it of anything in it."""
        surroundings, uses = functools.cache(disk.enclosing), defaultdict(list)
        for use in self:
            around = {*surroundings(use.needed.parent), disk.identity(use.needed)}
            for place in around - surroundings(use.user.parent):
                uses[place].append(use)
        return {folder: uses[disk.identity(folder)] for folder in folders}

    def _survey(self, folder: Path, opener: Opener) -> list[Path]:
        """Note the uses by the files in `folder`, and return its subfolders."""
        try:
            entries = _entries(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            if is_shortage(error):
                raise
            self.unread.append(folder)
            return []
        has_weights, subfolders = any(names.is_weights(entry.name) for entry in entries), []
        for entry in entries:
            path, is_folder = Path(entry.path), os.path.isdir(entry)
            is_models = not is_folder and (names.is_weights(entry.name) or (has_weights and entry.name == names.CONFIG))
            if entry.is_symlink():
                self._note(path, [path], UseKind.LINK if is_models else UseKind.OTHER_LINK)
            if is_folder:
                leads_up = entry.is_symlink() and disk.is_within(folder, path)
                subfolders += [] if leads_up or is_bookkeeping(path) else [path]
            elif entry.name == names.CONFIG:
                if named := discovery.named_by_config(Folder(folder)):
                    self._note(path, [folder / named], UseKind.LISTING)
            elif names.is_index(entry.name):
                with skipping_unreadable():
                    self._note(path, [folder / shard for shard in Index(FileSource(path)).shards], UseKind.LISTING)
        self._note_bases([Path(entry.path) for entry in entries if entry.name.endswith(names.SUFFIX)], opener)
        return subfolders

    def _note_bases(self, files: list[Path], opener: Opener) -> None:
        noted = set()  # the shards of one model share their base
        for file in filter(os.path.isfile, files):
            try:
                if not os.access(file, os.R_OK):
                    self.unread.append(file)
                elif is_marked(file) and (shard := opener.shard(FileSource(file))).manifest:
                    base = shard.manifest.base
                    if base and base.path and (base, names.family(file.name)) not in noted:
                        noted.add((base, names.family(file.name)))
                        self.recorded_bases.add(base.path)
                        for distance, weights in opener.lineage([shard], local_only=True):
                            self._note(file, map(Path, weights.paths), UseKind.BASE, distance)
            except (CorruptCheckpointError, FileNotFoundError):
                pass  # such as a save that was cut off, which no base would make readable
            except (PtwmError, OSError) as error:
                if is_shortage(error):
                    raise
                if type(error) is not PtwmError:  # which only says that its base is gone
                    self.unread.append(file)

    def _note(self, user: Path, paths: Iterable[Path], kind: UseKind, distance: int = 0) -> None:
        for opened in paths:
            with skipping_unreadable():
                for step in disk.link_chain(opened):
                    if step != user:
                        self._uses[disk.dir_entry(step)].append(Use(user, opened, step, kind, distance))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What is in `folder`, once any save that is under way there has moved its files into place."""
    entries = list(os.scandir(folder))
    if any(entry.name.startswith(STAGING_PREFIX) for entry in entries):
        with skipping_unreadable():
            staging.recover_for_reading(folder)
        entries = list(os.scandir(folder))
    return sorted((entry for entry in entries if not entry.name.startswith(STAGING_PREFIX)), key=lambda e: e.name)


@dataclass
class Safeguard:
    """The rule, with what one save or conversion tells it. `staging` calls `read_back`, then `confirm`."""

    opener: Opener
    others: Dependents | Path | None = None  # the other models; of a folder, a survey is made when one is needed
    sources: Sequence[PathLike] = ()
    base_files: Sequence[PathLike] = ()  # of the source's own bases
    bases: Sequence[WeightSet] = ()  # that the new differences are taken from
    originals: Sequence[WeightSet] = ()  # in place: the same weights, in the form that goes
    entries: Sequence[str] | None = None  # of the new weights, if their names do not tell
    is_single_file: bool = False  # the user named one file, which may be a shard of the index beside it
    recheck: Callable[[], None] | None = None  # raises if anything else that the work has read is out of date
    _found_bases: list[WeightSet] = field(default_factory=list, init=False)

    def obstacle(self, going: Iterable[Path], chain: int = 0) -> str | None:
        """Why the names `going` may not be replaced or removed, if anything speaks against it.

        `chain` is the number of base models that the new weights will have behind them.
        """
        slots = {disk.dir_entry(path): path for path in going if os.path.lexists(path)}
        if not slots:
            return None
        base_files = [*self.base_files, *(path for base in (*self.bases, *self._found_bases) for path in base.paths)]
        base_configs = {Path(path).with_name(names.CONFIG) for path in base_files}
        for what, needed in (("the source", self.sources), ("the base model", [*base_files, *base_configs])):
            for step in (step for path in needed for step in disk.link_chain(path)):
                if path := slots.get(disk.dir_entry(step)):
                    return f"{path}: writing it would overwrite {what}"
        at_stake = [path for path in slots.values() if names.is_weights(path.name) or path.name == names.CONFIG]
        if self.others is None or not at_stake:
            return None
        others = Dependents([self.others], self.opener) if isinstance(self.others, Path) else self.others
        for path in at_stake:
            for use in others.of(path):
                if disk.dir_entry(use.user) not in slots and (harm := self._harm(use, chain)):
                    return f"{path}: {harm}"
        return None

    def check(self, going: Iterable[Path], chain: int = 0) -> None:
        """Raise if there is an `obstacle`."""
        if obstacle := self.obstacle(going, chain):
            raise PtwmError(obstacle if self.originals else f"{obstacle}; choose another destination")

    def read_back(self, change: Change) -> list[Path]:
        """Read the new weights as they will stand. Returns the folders of their bases, which are to be locked."""
        self.require_unchanged()
        new, originals = self._open_new(change), {weights.entry: weights for weights in self.originals}
        self._found_bases = [base for weights in new for base in weights.ancestors()]
        # Trainer deletes an older checkpoint once it has a new one.
        is_at_stake = rotation.is_checkpoint(change.folder) or any(names.is_weights(path.name) for path in change.going)
        for weights in new:
            if weights.entry in originals:
                _compare_sets(originals[weights.entry], weights)
            elif is_at_stake or change.folder / weights.entry in change.going:
                for shard in weights.shards.values():
                    verify(shard)
        folders = {step.parent for base in self._found_bases for path in base.paths for step in disk.link_chain(path)}
        # What a cache holds only ever changes its form.
        return [folder for folder in folders if not discovery.repo_around(folder)]

    def confirm(self, change: Change) -> None:
        """The last check, which runs with the destination and the bases locked."""
        self.require_unchanged()
        self.check(path for path in change.going if not _is_same_config(path, change.staged))

    def require_unchanged(self) -> None:
        """Raise if the originals or a base are no longer the files that were read."""
        watched = {"it": self.originals, "this base model": [*self.bases, *self._found_bases]}
        for what, sets in watched.items():
            for source in (source for weights in sets for source in weights.sources):
                if not source.is_current():
                    raise PtwmError(f"{source.name}: {what} was changed or removed meanwhile; try again")
        if self.recheck:
            self.recheck()

    def _harm(self, use: Use, chain: int) -> str | None:
        is_same_weights = bool(self.originals)
        if use.kind is UseKind.BASE and not is_same_weights:
            return f"it is the base model of {use.user}, which could not be read without it"
        if use.kind is not UseKind.OTHER_LINK and use.opened != use.needed:
            return f"a link in another model leads to it ({use.opened})"
        if use.kind is UseKind.BASE and use.distance + chain > limits.BASE_CHAIN:
            return f"it is a base model of {use.user}, whose chain may be at most {limits.BASE_CHAIN} long"
        if use.kind is UseKind.LISTING:
            is_beside = disk.is_same(use.user.parent, use.needed.parent)
            # A config has its say in the guard, and an index beside it still finds the same weights.
            if not (is_beside and (is_same_weights or self.is_single_file or use.user.name == names.CONFIG)):
                return f"it is part of another model ({use.user})"
        return None

    def _open_new(self, change: Change) -> list[WeightSet]:
        tree, opener, entries = _Afterwards(change), self.opener.fresh(), self.entries
        if self.originals:
            return [WeightSet(tree, weights.entry, opener) for weights in self.originals]
        if not any(map(is_marked, change.staged.values())):
            return []  # plain files have no checksums to verify, and no base
        if entries is None:
            written = [path.relative_to(change.folder).as_posix() for path in change.staged]
            entries = list(filter(names.is_safetensors, names.chosen_entries(written).values()))
        return [WeightSet(tree, entry, opener) for entry in entries]


class _Afterwards(Tree):
    """The staged files, each under the path that it will have."""

    def __init__(self, change: Change) -> None:
        self.label, self._change = str(change.folder), change

    def find(self, name: str) -> Source | None:
        place = self._change.folder / name
        if place not in self._change.staged:
            return None
        source = FileSource(self._change.staged[place])
        source.name = f"the new {place}"
        if not place.is_symlink():  # or it would seem to lie where the link, which is about to go, leads
            source.path = os.path.abspath(place)
        return source


def require_same_file(old: Shard, new: Shard) -> None:
    """Raise unless both stand for the same plain file, byte for byte."""
    with located(old.source.name):
        header = writer.original_header(old)
        is_same_header = not header or header == writer.original_header(new)
        if not is_same_header or (old.specs, old.metadata or None) != (new.specs, new.metadata or None):
            raise PtwmError("the converted file has another header, so the original stays")
    for name in old.specs:
        first, second = old.open(name), new.open(name)
        for span in windows(0, first.size, 4 * WINDOW):
            if not np.array_equal(first.read_bytes(*span), second.read_bytes(*span)):
                with first.located:
                    raise PtwmError("it differs in the converted file, so the original stays")


def verify(shard: Shard) -> None:
    """Raise unless every checksum holds and every tensor decodes."""
    for name in shard.specs:
        shard.open(name).verify()


def _compare_sets(old: WeightSet, new: WeightSet) -> None:
    if old.index and new.index and old.index.plain({}) != new.index.plain({}):
        raise PtwmError(f"{old.index.name}: it could not be restored byte for byte")
    for file, shard in old.shards.items():
        require_same_file(shard, new.shards[file])


def _is_same_config(path: Path, staged: Mapping[Path, Path]) -> bool:
    """A config that is written again as it was changes nothing for those who share it."""
    is_config = path.name == names.CONFIG and path in staged and path.is_file()
    return is_config and filecmp.cmp(path, staged[path], shallow=False)
