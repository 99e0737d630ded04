"""The bases that a run's checkpoints store their differences from.

An anchor is the weights of a checkpoint that was saved whole, under a second name where Trainer's rotation does not
reach. It is never a difference itself, so no chain is longer than one.
"""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from ptwm_hf.checkpoint import discovery, disk, in_place, names
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.safeguard import Dependents, Safeguard
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.codec.recipe import Recipe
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
        self._own: set[str] = set()  # the anchors that this run is known to have used
        if resumed_from:
            for name in _named_in(Dependents([resumed_from], bases.opener())):
                self._current = run / FOLDER / name
                self._own.add(name)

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
        """Remove the anchors that nothing in the run's folder needs, under any name. When in doubt, they stay."""
        folder = self.run / FOLDER
        if not folder.is_dir():
            return
        if is_final:
            self._current = None
        dependents = Dependents([self.run], bases.opener())
        if dependents.unread:
            return
        # A copy of a run may find its bases in the original, and will need its own once that is gone.
        named = _named_in(dependents) | ({self._current.name} if self._current else set())
        for anchor, uses in dependents.of_folders(folder.iterdir()).items():
            is_ours = anchor.name in self._own or not folder.is_symlink()  # or other runs may keep theirs there
            if is_ours and not uses and anchor.name not in named:
                shutil.rmtree(anchor, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()  # only if it is empty

    def _anchor(self, checkpoint: Path) -> Path | None:
        files = _weights(checkpoint)
        if not files or any(name.count("/") > 1 for name in files):  # a save looks no deeper for its base
            return None
        anchor = self.run / FOLDER / f"step-{checkpoint.name.rpartition('-')[2]}-{secrets.token_hex(4)}"
        self._own.add(anchor.name)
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
            opener = bases.opener()
            safeguard = Safeguard(opener, originals=discovery.open_folder(folder, opener).models)
            in_place.convert(folder, Target(self._recipe), safeguard, with_config=False, advance=lambda size: None)


def _weights(folder: Path) -> list[str]:
    return [name for name in Folder(folder).names() if names.is_weights(name) and names.is_safetensors(name)]


def _size(folder: Path) -> int:
    return disk.bytes_on_disk(folder / name for name in _weights(folder))


def _named_in(dependents: Dependents) -> set[str]:
    """The names of the anchors that differences record as their base."""
    return {name for base in dependents.recorded_bases for name in re.findall(rf"{FOLDER}[\\/]([^\\/]+)", base)}
