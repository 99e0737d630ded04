"""The bases that a run's checkpoints store their differences from.

An anchor is the weights of a checkpoint that was saved whole, under a second name where Trainer's rotation does not
reach. It is never a difference itself, so no chain is longer than one.
"""

import os
import re
import secrets
import shutil
from pathlib import Path

from ptwm_hf.checkpoint import disk, in_place, inventory, names, places
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.watch import Watch
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases

FOLDER = names.ANCHORS
_MOST_KEPT = 4  # checkpoints that count towards an anchor's worth: a looser bound would put off a new anchor too long
_LONGEST_PAUSE = 8  # saves


class Anchors:
    def __init__(self, run: Path, recipe: Recipe, kept: int | None, resumed_from: Path | None) -> None:
        """`kept` is how many checkpoints the run keeps."""
        # Past this share of the anchor's size, it and that many differences take more than as many whole ones.
        self._pays = 1 - 1 / min(max(kept or _MOST_KEPT, 2), _MOST_KEPT)
        self.run, self._recipe = run, recipe
        self._current: Path | None = None
        self._has_paid, self._pause, self._saves_to_skip = True, 1, 0
        for name in _needed_by(resumed_from) or () if resumed_from else ():
            self._current = run / FOLDER / name

    def current(self) -> Path | None:
        """The base for the next checkpoint."""
        return self._current if self._current and self._current.is_dir() and _weights(self._current) else None

    @property
    def is_in_vain(self) -> bool:
        """Whether even the difference from a fresh anchor was too large."""
        return self._pause > 1

    def note(self, checkpoint: Path) -> None:
        """Judge the checkpoint that was just saved against `current`."""
        if anchor := self.current():
            if _size(checkpoint) <= self._pays * _size(anchor):
                self._has_paid, self._pause = True, 1
                return
            self._make_whole(checkpoint)
            if not self._has_paid:  # even a fresh anchor was of no use, so try less often
                self._saves_to_skip, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        self._current, self._has_paid = None, False
        if self._saves_to_skip:
            self._saves_to_skip -= 1
        else:
            self._current = self._anchor(checkpoint)

    def remove_unused(self, is_final: bool = False) -> None:
        if not (self.run / FOLDER).is_dir():
            return
        if is_final:
            self._current = None
        needed = {self._current.name} if self._current else set()
        for path in self.run.iterdir():  # a user may have renamed a checkpoint to keep it
            if (own := _needed_by(path) if path.name != FOLDER else set()) is None:
                return
            needed |= own
        for anchor in (self.run / FOLDER).iterdir():
            if anchor.name not in needed:
                shutil.rmtree(anchor, ignore_errors=True)
        if not os.listdir(self.run / FOLDER):
            (self.run / FOLDER).rmdir()

    def _anchor(self, checkpoint: Path) -> Path | None:
        files = _weights(checkpoint)
        if not files or any(name.count("/") > 1 for name in files):  # a save looks no deeper for its base
            return None
        anchor = self.run / FOLDER / f"step-{checkpoint.name.rpartition('-')[2]}-{secrets.token_hex(4)}"
        for name in files:
            (anchor / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(checkpoint / name, anchor / name)
            except OSError:  # the mount has no hard links
                disk.copy(checkpoint / name, anchor / name)
            disk.flush(anchor / name)
        for folder in {self.run, anchor.parent, *((anchor / name).parent for name in files)}:
            disk.flush(folder)
        return anchor

    def _make_whole(self, checkpoint: Path) -> None:
        for folder in {(checkpoint / name).parent for name in _weights(checkpoint)}:
            watch, models = Watch(folder), inventory.open_folder(folder, bases.opener()).models
            in_place.convert(folder, models, Target(self._recipe), lambda size: None, watch)


def _weights(folder: Path) -> list[str]:
    return [name for name in Folder(folder).names() if names.is_weights(name) and names.is_safetensors(name)]


def _size(folder: Path) -> int:
    return places.bytes_on_disk(folder / name for name in _weights(folder))


def _needed_by(path: Path) -> set[str] | None:
    """The names of the anchors that a file or folder needs. None if the file system does not let us tell."""
    needed = set()
    try:
        for file in [path / name for name in _weights(path)] if path.is_dir() else [path]:
            if names.is_safetensors(file.name) and not names.is_index(file.name) and (base := _base_of(file)):
                needed |= set(re.findall(rf"{FOLDER}[\\/]([^\\/]+)", base))
    except OSError:
        return None
    return needed


def _base_of(file: Path) -> str | None:
    try:
        record = bases.opener().shard(FileSource(file)).manifest
    except (PtwmError, FileNotFoundError):  # a save that was cut off, which no anchor would make readable
        return None
    return record.base.path if record and record.base else None
