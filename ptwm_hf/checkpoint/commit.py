"""The commit journal: it moves a new checkpoint into place, so that no failure or kill leaves a mix of two that loads.

`staging` is the only caller that changes anything. It holds the locks, and calls `distribute`, `begin` and `finish`.

Files. A save works in a *staging area*, a hidden folder in its destination. Each subfolder that it writes to gets a
*part*, a hidden folder of the same name, so that no rename crosses a mount. The area is the first part.

    PART/new/        the new files
    PART/old/        the old files, once they are moved aside, and a copy of the old config.json
    PART/blockers/   a config.json that refuses to load ("half saved"), until it is moved in
    PART/journal     JSON: the names of the old files to move aside. It is written as `draft`, and renamed
    AREA/parts       JSON: the subfolders that have a part
    PART/area        JSON: the way from a subfolder's part to the destination
    AREA/lock        locked while the saver lives (see `locks`)

States. The state of a save is the name of its area's journal, so each change of state is one rename.

    state       what `finish` does                          next                 after an OSError
    (none)      nothing: the save is not committed          journal, by `begin`
    journal     moves the blockers in, the old files aside  cleared              undoing
    cleared     moves the new files in                      (none)               undoing, once they are out again
    undoing     moves the old files back                    (none)               undoing

An OSError leaves the state as it is in two cases, which cannot be undone: a resumed save that is already `cleared`, and
a save of the first release. A later load then tries again.

Invariants.

1. Without a journal, the destination holds one whole checkpoint, and the area may be deleted.
2. With one, no weight file is deleted. Each is in its place, in `new` or in `old`.
3. A blocker is the first file to move in, and the real config the last. So stock transformers loads no mix.
4. Indexes leave before shards, and arrive after them. So no index lists a mix, even where there is no config.
5. Every step may be repeated, so `finish` carries on from wherever a killed save had got to.
6. What a program without ptwm_hf has saved since a kill is newer, and stays.
7. An area may have come with a download, so no name in it may lead out of its folder.

These files are a stored format: every later release finishes a save that an earlier one left. The first release had
no parts, so its names may hold slashes. It deleted old files instead of moving them, so its saves cannot be undone.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import NamedTuple

from ptwm_hf.checkpoint import disk, guard, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.errors import CorruptCheckpointError

NEW, LOCK = "new", "lock"
_OLD, _BLOCKERS, _DRAFT, _PARTS, _AREA = "old", "blockers", "draft", "parts", "area"
_STATES = _JOURNAL, _UNDOING, _CLEARED = "journal", "undoing", "cleared"


class _Part(NamedTuple):
    """A part that is being finished."""

    path: Path
    newer: frozenset[str]  # the families of weights that another program has saved in its folder since a kill

    def may_move(self, name: str) -> bool:
        """Whether a file still moves. A newer save keeps its weights, and its config and other files."""
        return not self.newer or (names.is_weights(name) and names.family(name) not in self.newer)


class _Move(NamedTuple):
    staged: Path  # in a part
    place: Path  # in the destination


def is_committed(area: Path) -> bool:
    """Whether `area` has a journal, so that it must be finished and may not be deleted."""
    return any(os.path.exists(area / state) for state in _STATES)


def is_half_saved(folder: Path) -> bool:
    """Whether the config in `folder` is a blocker."""
    config = folder / names.CONFIG
    return os.path.isfile(config) and guard.INTERRUPTED.encode() in config.read_bytes()


def area_of(part: Path) -> Path:
    """Return the area whose journal governs `part`."""
    if not os.path.exists(part / _AREA):
        return part
    return part.joinpath(*_read_names(part / _AREA), part.name)


def parts_of(area: Path) -> list[Path]:
    """Return the area, and then its other parts. A link is not a part, since it could lead anywhere."""
    folders = _read_names(area / _PARTS) if os.path.exists(area / _PARTS) else []
    parts = (area.parent / folder / area.name for folder in folders)
    return [area, *(part for part in parts if part.is_dir() and not part.is_symlink())]


def distribute(area: Path, files: list[str]) -> dict[Path, Path]:
    """Move each of `files` from the area to the part beside its place, and flush it. Return where each is, by place.

    This shows, before anything is committed, that each folder takes a file of that name.
    """
    destination = area.parent
    folders = sorted({os.path.dirname(name) for name in files} - {""})
    (area / _PARTS).write_text(json.dumps(folders))
    for folder in folders:
        part = destination / folder / area.name
        (part / NEW).mkdir(parents=True, exist_ok=True)
        if not part.samefile(area):
            (part / _AREA).write_text(json.dumps([os.path.relpath(destination.resolve(), part.resolve())]))
    staged_by_place = {}
    for name in files:
        place = destination / name
        if place.is_dir():
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way", str(place))
        staged = place.parent / area.name / NEW / place.name
        if place.parent != destination:
            shutil.move(area / NEW / name, staged, lambda source, target: disk.copy(Path(source), Path(target)))
        disk.flush(staged)
        staged_by_place[place] = staged
    return staged_by_place


def begin(area: Path, superseded: Callable[[Path, list[str]], list[str]] | None) -> None:
    """Commit the save, by writing each part's journal. The area's comes last, and is the one that counts.

    `superseded(folder, new)` names the old files that have to go although no new file takes their name.
    """
    for part in reversed(parts_of(area)):
        folder, new = part.parent, _files_in(part / NEW)
        going = [name for name in new if os.path.lexists(folder / name)]
        if superseded:
            going += superseded(folder, new)
        (part / _OLD).mkdir(exist_ok=True)
        has_blocker = _write_blocker(part)
        if has_blocker and names.CONFIG in going:  # it is copied, not moved, so that the folder is never without one
            going.remove(names.CONFIG)
            _back_up(folder / names.CONFIG, part / _OLD / names.CONFIG)
        (part / _DRAFT).write_text(json.dumps(going))
        disk.flush(part / _DRAFT)
        disk.flush(part / (_PARTS if part.samefile(area) else _AREA))
        os.replace(part / _DRAFT, part / _JOURNAL)


def finish(area: Path, is_resumed: bool = False) -> None:
    """Carry out a committed save, from the state that it is in. It `is_resumed` if an earlier call stopped half way.

    On return the destination holds one whole checkpoint: the new one, or the old if the save was being undone.
    After an OSError the old checkpoint is back, unless the save `is_committed` still.
    """
    parts = [_Part(path, _saved_since(path, area) if is_resumed else frozenset()) for path in parts_of(area)]
    if (area / _JOURNAL).exists():
        try:
            _move_old_aside(parts)
            os.replace(area / _JOURNAL, area / _CLEARED)
        except OSError:
            is_from_first_release = not (area / _PARTS).exists()
            if not is_from_first_release:
                os.replace(area / _JOURNAL, area / _UNDOING)
                _undo(area, parts)
            raise
    if (area / _UNDOING).exists():
        _undo(area, parts)
    if (area / _CLEARED).exists():
        arrivals = _moves(parts, NEW)
        try:
            _move_in(arrivals)
        except OSError:
            if not is_resumed:  # after a resumption, `arrivals` lacks the files that moved in earlier
                _move_back_out(arrivals)
                os.replace(area / _CLEARED, area / _UNDOING)
                _undo(area, parts)
            raise
        for part in parts:
            disk.flush(part.path.parent)
        (area / _CLEARED).unlink()


def discard(area: Path) -> None:
    """Delete an area that is not committed, with its parts."""
    with contextlib.suppress(CorruptCheckpointError):  # it was killed while it listed its parts, so it has none
        for part in parts_of(area)[1:]:
            shutil.rmtree(part, ignore_errors=True)
    shutil.rmtree(area, ignore_errors=True)


def _write_blocker(part: Path) -> bool:
    """Write the part's blocker, if it brings a config and weights. Return whether it did."""
    config, blocker = part / NEW / names.CONFIG, part / _BLOCKERS / names.CONFIG
    if not config.is_file() or not any(map(names.is_safetensors, _files_in(part / NEW))):
        return False
    try:
        text = guard.add(config.read_bytes(), guard.INTERRUPTED)
    except CorruptCheckpointError:  # nothing loads such a config anyway
        return False
    disk.create(blocker, disk.mode_of(config)).write_bytes(text)
    disk.flush(blocker)
    return True


def _back_up(config: Path, backup: Path) -> None:
    if config.is_symlink():
        backup.symlink_to(os.readlink(config))
    else:
        disk.copy(config, backup)
        disk.flush(backup)


def _move_old_aside(parts: list[_Part]) -> None:
    """Move the blockers in, and then the files that the journals name to `old`."""
    going = [
        (part.path, name, _inside(part.path.parent, name))
        for part in parts
        for name in sorted(_read_names(part.path / _JOURNAL), key=names.is_index, reverse=True)
        if part.may_move(name)
    ]
    for part in parts:
        disk.flush(part.path)
    _move_in(_moves(parts, _BLOCKERS))
    new_weights = {move.place for move in _moves(parts, NEW) if names.is_weights(move.place.name)}
    old_weights = {place for _, _, place in going if names.is_weights(place.name)}
    for part_path, name, place in going:
        if not os.path.lexists(place) or place.is_dir():
            continue
        aside = _inside(part_path, f"{_OLD}/{name}")
        aside.parent.mkdir(parents=True, exist_ok=True)
        # A lone weight file cannot be mixed with another, so it stays in place until the new one takes its name.
        is_lone = new_weights == old_weights == {place}
        if not (is_lone and _hard_link(place, aside)):
            disk.replace(place, aside)


def _hard_link(path: Path, second_name: Path) -> bool:
    """Give a file a second name. Return False if `path` is a symbolic link, or the mount has no hard links."""
    if path.is_symlink():
        return False
    with contextlib.suppress(OSError):
        os.link(path, second_name)
    return disk.is_same(path, second_name)


def _move_in(moves: list[_Move]) -> None:
    for staged, place in moves:
        disk.replace(staged, place)


def _move_back_out(moves: list[_Move]) -> None:
    for staged, place in reversed(moves):
        if not staged.exists():
            disk.replace(place, staged)


def _undo(area: Path, parts: list[_Part]) -> None:
    """Move the old files back, and end the state `undoing`."""
    never_blocked = [part.path for part in parts if (part.path / _BLOCKERS / names.CONFIG).exists()]
    for path in never_blocked:  # its old config never left its place, so the copy is not needed
        _inside(path, f"{_OLD}/{names.CONFIG}").unlink(missing_ok=True)
    for aside, place in _moves(parts, _OLD):
        is_in_place = not aside.is_symlink() and disk.is_same(aside, place)  # a lone weight file
        if not is_in_place:
            disk.replace(aside, place)
    for path in (part.path for part in parts):
        if path not in never_blocked and (path / _BLOCKERS).exists() and is_half_saved(path.parent):
            (path.parent / names.CONFIG).unlink()  # no old config has replaced the blocker, so there was none
    (area / _UNDOING).unlink()


def _moves(parts: list[_Part], subfolder: str) -> list[_Move]:
    """List the files in that subfolder of each part, in the order that they move in: shards, indexes, configs."""
    moves = [
        _Move(_inside(part.path, f"{subfolder}/{name}"), _inside(part.path.parent, name))
        for part in parts
        for name in _files_in(part.path / subfolder)
        if part.may_move(name)
    ]
    return sorted(moves, key=lambda move: (move.place.name == names.CONFIG, names.is_index(move.place.name)))


def _saved_since(part: Path, area: Path) -> frozenset[str]:
    """Return the families of weights that a program without ptwm_hf has saved in the part's folder since the kill.

    Its config has then replaced the blocker, and its weights are newer than the journal.
    """
    config, folder = part / NEW / names.CONFIG, part.parent
    if not config.is_file() or is_half_saved(folder):
        return frozenset()
    journal = next(area / state for state in _STATES if (area / state).exists())
    committed = journal.stat().st_mtime_ns
    families = {names.family(name) for name in os.listdir(folder) if names.is_described(name)}
    newer = {
        family
        for family in families
        for entry in names.entries_of(family)
        if (folder / entry).exists() and (folder / entry).stat().st_mtime_ns > committed
    }
    # A config that is for neither library gets no blocker, so the lack of one says nothing.
    return frozenset(newer) if newer and _can_block(config) else frozenset()


def _can_block(config: Path) -> bool:
    """Whether `config` is of a kind that a guard can make refuse to load."""
    return guard.INTERRUPTED.encode() in guard.add(config.read_bytes(), guard.INTERRUPTED)


def _files_in(folder: Path) -> list[str]:
    return Folder(folder).names() if folder.is_dir() else []


def _read_names(path: Path) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):
        listed = json.loads(path.read_bytes())
        if isinstance(listed, list) and all(isinstance(name, str) and "\0" not in name for name in listed):
            return listed
    raise CorruptCheckpointError(
        f"{path}: this record of an unfinished save is damaged. The folders {NEW} and {_OLD} beside it may hold the "
        "only copy of the weights; move those out, and then remove its folder"
    )


def _inside(folder: Path, name: str) -> Path:
    """Return `folder / name`, unless that leads out of `folder`, by its spelling or through a link."""
    if ".." in PurePath(name).parts or not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
        raise CorruptCheckpointError(f"{folder}: {name!r} leads outside it")
    return folder / name
