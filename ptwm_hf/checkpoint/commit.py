"""Moves a new checkpoint into place, so that no failure or kill leaves a mix of two that loads.

A save has a staging area in its destination, and a part, which is the same, in each subfolder that it writes to.
So every rename stays in one folder, on one mount. The name of the area's journal is the state of the save:

- none: the files are being written to `new`. The old checkpoint is untouched.
- `journal`: each config.json becomes one that refuses to load, and what the new files displace moves to `old`.
- `cleared`: the new files move in: shards, indexes, then configs.
- `undoing`: the file system refused one of those steps, and all of them are taken back.

Every step may be repeated, so `finish` carries on from wherever a killed save had got to.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePath

from ptwm_hf.checkpoint import disk, guard, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.errors import CorruptCheckpointError

NEW, LOCK = "new", "lock"
_OLD, _BLOCKERS, _PARTS, _AREA = "old", "blockers", "parts", "area"
_JOURNAL, _UNDOING, _CLEARED = "journal", "undoing", "cleared"


def is_committed(area: Path) -> bool:
    return any(os.path.exists(area / state) for state in (_JOURNAL, _UNDOING, _CLEARED))


def is_half_saved(folder: Path) -> bool:
    return os.path.isfile(folder / names.CONFIG) and guard.INTERRUPTED.encode() in (folder / names.CONFIG).read_bytes()


def area_of(part: Path) -> Path:
    """The area whose journal governs `part`."""
    return part.joinpath(*_read_list(part / _AREA), part.name) if os.path.exists(part / _AREA) else part


def parts_of(area: Path) -> list[Path]:
    """The area, and its parts. An area may have come with a download, which cannot plant a part elsewhere."""
    folders = _read_list(area / _PARTS) if os.path.exists(area / _PARTS) else []
    parts = (area.parent / folder / area.name for folder in folders)
    return [area, *(part for part in parts if part.is_dir() and not part.is_symlink())]


def spread(area: Path, files: list[str]) -> dict[Path, Path]:
    """Move each file to a part beside its place, which shows that the folder there takes a file of that name.

    Returns where each file is now, by its place.
    """
    folders = sorted({os.path.dirname(name) for name in files} - {""})
    (area / _PARTS).write_text(json.dumps(folders))
    for part in (area.parent / folder / area.name for folder in folders):
        (part / NEW).mkdir(parents=True, exist_ok=True)
        if not part.samefile(area):
            (part / _AREA).write_text(json.dumps([os.path.relpath(area.parent.resolve(), part.resolve())]))
    moved = {}
    for name in files:
        place = area.parent / name
        if place.is_dir():
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way", str(place))
        staged = place.parent / area.name / NEW / place.name
        if place.parent != area.parent:
            shutil.move(area / NEW / name, staged, lambda source, target: disk.copy(Path(source), Path(target)))
        disk.flush(staged)
        moved[place] = staged
    return moved


def begin(area: Path, displaced_by: Callable[[Path, list[str]], list[str]]) -> None:
    """Commit. `displaced_by(folder, new)` names the files that have to go besides those that are replaced."""
    for part in reversed(parts_of(area)):
        folder, new = part.parent, _files(part / NEW)
        gone = [name for name in new if os.path.lexists(folder / name)] + displaced_by(folder, new)
        (part / _OLD).mkdir(exist_ok=True)
        if blocker := _blocker(part):
            disk.create(part / _BLOCKERS / names.CONFIG, disk.mode_of(part / NEW / names.CONFIG)).write_bytes(blocker)
            disk.flush(part / _BLOCKERS / names.CONFIG)
            if names.CONFIG in gone:  # copied, so that the folder is never without one
                gone.remove(names.CONFIG)
                _back_up(folder / names.CONFIG, part / _OLD / names.CONFIG)
        (part / "draft").write_text(json.dumps(gone))
        disk.flush(part / "draft")
        os.replace(part / "draft", part / _JOURNAL)


def finish(area: Path, abandoned: bool = False) -> None:
    """Carry out a committed save. After an OSError the old checkpoint is back, unless the save `is_committed` still."""
    parts = [part for part in parts_of(area) if not (abandoned and _is_overtaken(part, area))]
    if (area / _JOURNAL).exists():
        try:
            _clear(parts)
            os.replace(area / _JOURNAL, area / _CLEARED)
        except OSError:
            os.replace(area / _JOURNAL, area / _UNDOING)
            finish(area, abandoned)
            raise
    if (area / _UNDOING).exists():
        _undo(parts)
        (area / _UNDOING).unlink()
    if (area / _CLEARED).exists():
        moves = _moves(parts, NEW)
        try:
            _move_out(parts, NEW)
        except OSError:
            if not abandoned:  # or some may have moved in before the kill
                _take_back(area, moves)
            raise
        for part in parts:
            disk.flush(part.parent)
        (area / _CLEARED).unlink()


def discard(area: Path) -> None:
    with contextlib.suppress(CorruptCheckpointError):  # it was killed while it listed its parts, so it has none
        for part in parts_of(area)[1:]:
            shutil.rmtree(part, ignore_errors=True)
    shutil.rmtree(area, ignore_errors=True)


def _blocker(part: Path) -> bytes | None:
    if (part / NEW / names.CONFIG).is_file() and any(map(names.is_safetensors, _files(part / NEW))):
        with contextlib.suppress(CorruptCheckpointError):  # which nothing loads anyway
            return guard.add((part / NEW / names.CONFIG).read_bytes(), guard.INTERRUPTED)
    return None


def _back_up(config: Path, backup: Path) -> None:
    if config.is_symlink():
        backup.symlink_to(os.readlink(config))
    else:
        disk.copy(config, backup)
        disk.flush(backup)


def _clear(parts: list[Path]) -> None:
    gone = [
        (part, name, _inside(part.parent, name))
        for part in parts
        for name in sorted(_read_list(part / _JOURNAL), key=names.is_index, reverse=True)
    ]
    for part in parts:
        disk.flush(part)
    _move_out(parts, _BLOCKERS)
    arriving = [place for _, place in _moves(parts, NEW)]
    weights = {path for path in (*arriving, *(path for _, _, path in gone)) if names.is_weights(path.name)}
    for part, name, path in gone:
        if os.path.lexists(path) and not path.is_dir():
            aside = _inside(part, f"{_OLD}/{name}")
            aside.parent.mkdir(parents=True, exist_ok=True)
            # A lone weight file cannot be mixed with another, so it stays until the new one takes its name.
            if not (weights == {path} and path in arriving and _link(path, aside)):
                disk.replace(path, aside)


def _link(path: Path, second_name: Path) -> bool:
    """False if `path` is a link itself, or the mount has no hard links."""
    if not path.is_symlink():
        with contextlib.suppress(OSError):
            os.link(path, second_name)
    return not path.is_symlink() and disk.is_same(path, second_name)


def _take_back(area: Path, moves: list[tuple[Path, Path]]) -> None:
    for source, target in reversed(moves):
        if not source.exists():
            disk.replace(target, source)
    os.replace(area / _CLEARED, area / _UNDOING)
    finish(area)


def _undo(parts: list[Path]) -> None:
    blocked = [part for part in parts if not (part / _BLOCKERS / names.CONFIG).exists()]
    for part in set(parts).difference(blocked):
        _inside(part, f"{_OLD}/{names.CONFIG}").unlink(missing_ok=True)  # the config never left its place
    for aside, place in _moves(parts, _OLD):
        if aside.is_symlink() or not disk.is_same(aside, place):  # or it never left its place
            disk.replace(aside, place)
    for part in blocked:
        if is_half_saved(part.parent) and (part / _BLOCKERS).exists():
            (part.parent / names.CONFIG).unlink()  # there was none


def _move_out(parts: list[Path], kind: str) -> None:
    for source, target in _moves(parts, kind):
        disk.replace(source, target)


def _moves(parts: list[Path], kind: str) -> list[tuple[Path, Path]]:
    moves = [
        (_inside(part, f"{kind}/{name}"), _inside(part.parent, name)) for part in parts for name in _files(part / kind)
    ]
    return sorted(moves, key=lambda move: (move[1].name == names.CONFIG, names.is_index(move[1].name)))


def _is_overtaken(part: Path, area: Path) -> bool:
    """Whether a program without ptwm_hf has saved a model there since the kill. Older weights must not replace it."""
    config, folder = part / NEW / names.CONFIG, part.parent
    if not config.is_file() or is_half_saved(folder):
        return False
    state = next(area / state for state in (_JOURNAL, _UNDOING, _CLEARED) if (area / state).exists())
    entries = (folder / entry for entry in names.entries_of("model"))
    is_newer = any(entry.exists() and entry.stat().st_mtime_ns > state.stat().st_mtime_ns for entry in entries)
    return is_newer and guard.INTERRUPTED.encode() in guard.add(config.read_bytes(), guard.INTERRUPTED)


def _files(folder: Path) -> list[str]:
    return Folder(folder).names() if folder.is_dir() else []


def _read_list(path: Path) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):
        listed = json.loads(path.read_bytes())
        if isinstance(listed, list) and all(isinstance(name, str) and "\0" not in name for name in listed):
            return listed
    raise CorruptCheckpointError(f"{path}: it is not the journal of a save; remove its folder")


def _inside(folder: Path, name: str) -> Path:
    """An area may have come with a download, so no link is followed out of its folder."""
    if ".." in PurePath(name).parts or not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
        raise CorruptCheckpointError(f"{folder}: {name!r} leads outside it")
    return folder / name
