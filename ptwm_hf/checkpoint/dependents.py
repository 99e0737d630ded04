"""Finds the files that models need besides their own: through links, as base models, or by naming them."""

import enum
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ptwm_hf.checkpoint import discovery, names, places, watch
from ptwm_hf.checkpoint.index import Index
from ptwm_hf.checkpoint.places import Identity, Slot
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder, is_bookkeeping
from ptwm_hf.checkpoint.weight_sets import Opener
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, is_shortage, skipping_unreadable

# How deep to look where the user has asked nothing of us, and a folder may hold a whole data set.
GLANCE = 2


class Kind(enum.Enum):
    LINK = enum.auto()  # a model's weights or config lead there
    OTHER_LINK = enum.auto()  # any other file, or a folder, leads there
    LISTING = enum.auto()  # an index or a config names it
    BASE = enum.auto()  # a difference needs it


class Use(NamedTuple):
    """The file `user` opens the path `opened`, which is the name `needed`, or leads through it."""

    user: Path
    opened: Path
    needed: Path
    kind: Kind
    distance: int = 0  # 1 for a difference's own base, 2 for that one's base, and so on


class Dependents:
    """A survey of some folders, down to `depth` levels below them. It follows links to folders, and reads headers."""

    def __init__(self, roots: Iterable[Path], opener: Opener, depth: int | None = None) -> None:
        self.unread: list[Path] = []  # what could not be looked into, and so may need anything
        self.recorded_bases: set[str] = set()  # the paths that differences record, whether or not anything is there
        self._uses: dict[Slot, list[Use]] = defaultdict(list)
        seen: set[Identity | None] = {None}
        level = list(roots)
        while level:
            below = []
            for folder in level:
                if (own := places.identity(folder)) not in seen:
                    seen.add(own)
                    below += self._survey(folder, opener.fresh())
            level = below if depth is None or depth > 0 else []
            depth = depth and depth - 1

    def __iter__(self) -> Iterator[Use]:
        return (use for uses in self._uses.values() for use in uses)

    def of(self, path: Path) -> list[Use]:
        """The uses of the name `path`."""
        return self._uses.get(places.slot(path), [])

    def of_folders(self, folders: Iterable[Path]) -> dict[Path, list[Use]]:
        """For each folder, the uses from outside it of anything in it."""
        surroundings, uses = functools.cache(places.surroundings), defaultdict(list)
        for use in self:
            around = {*surroundings(use.needed.parent), places.identity(use.needed)}
            for place in around - surroundings(use.user.parent):
                uses[place].append(use)
        return {folder: uses[places.identity(folder)] for folder in folders}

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
                self._note(path, [path], Kind.LINK if is_models else Kind.OTHER_LINK)
            if is_folder:
                leads_up = entry.is_symlink() and places.is_within(folder, path)
                subfolders += [] if leads_up or is_bookkeeping(path) else [path]
            elif entry.name == names.CONFIG:
                if named := discovery.named_by_config(Folder(folder)):
                    self._note(path, [folder / named], Kind.LISTING)
            elif names.is_index(entry.name):
                with skipping_unreadable():
                    self._note(path, [folder / shard for shard in Index(FileSource(path)).shards], Kind.LISTING)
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
                            self._note(file, map(Path, weights.paths), Kind.BASE, distance)
            except (CorruptCheckpointError, FileNotFoundError):
                pass  # such as a save that was cut off, which no base would make readable
            except (PtwmError, OSError) as error:
                if is_shortage(error):
                    raise
                if type(error) is not PtwmError:  # which only says that its base is gone
                    self.unread.append(file)

    def _note(self, user: Path, paths: Iterable[Path], kind: Kind, distance: int = 0) -> None:
        for opened in paths:
            with skipping_unreadable():
                for step in places.route(opened):
                    if step != user:
                        self._uses[places.slot(step)].append(Use(user, opened, step, kind, distance))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What is in `folder`, once any save that is under way there has moved its files into place."""
    entries = list(os.scandir(folder))
    if any(entry.name.startswith(STAGING_PREFIX) for entry in entries):
        with skipping_unreadable():
            watch.settle(folder)
        entries = list(os.scandir(folder))
    return sorted((entry for entry in entries if not entry.name.startswith(STAGING_PREFIX)), key=lambda e: e.name)
