"""Replaces files so that a kill, Ctrl-C or full disk never leaves a mix of two checkpoints that loads.

New files are written to a staging folder inside the destination, and flushed. Writing a journal there
commits them. Then, by renames and removals alone:

1. each config.json is replaced by one that refuses to load, and the old weight files are removed;
2. the new files move in: shards, then indexes, then configs.

Before the commit the old checkpoint is whole. After it the new one is, and `recover` finishes the
move. The writer holds a lock that dies with it, which tells an abandoned folder from a live one.
"""

import contextlib
import json
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ptwm_hf.checkpoint import guard, names
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder
from ptwm_hf.container.manifest import inside_name
from ptwm_hf.container.writer import flush_to_disk
from ptwm_hf.errors import CorruptCheckpointError, located

_NEW, _BLOCKERS, _JOURNAL, _CLEARED, _LOCK = "new", "blockers", "journal", "cleared", "lock"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block completes."""
    draft = path.with_name(f"{STAGING_PREFIX}{secrets.token_hex(8)}.tmp")
    try:
        yield draft
        flush_to_disk(draft)
        os.replace(draft, path)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """An empty folder, whose files move into `destination` if the block completes."""
    created = not destination.exists()
    destination.mkdir(parents=True, exist_ok=True)
    recover(destination)
    area = destination / f"{STAGING_PREFIX}{secrets.token_hex(8)}"
    try:
        area.mkdir()
        with FileLock(area / _LOCK):
            (area / _NEW).mkdir()
            yield area / _NEW
            try:
                _commit(area)
                _finish(area)
            except BaseException:
                _finish(area)
                raise
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(destination)
        raise
    finally:
        if not _is_committed(area):
            shutil.rmtree(area, ignore_errors=True)
        if created:
            with contextlib.suppress(OSError):
                destination.rmdir()  # only if nothing came of it


def recover(destination: Path) -> None:
    """Finish each abandoned save that was committed, and discard each that was not."""
    for area in sorted(destination.glob(f"{STAGING_PREFIX}*")):
        if area.is_symlink() or not (area / _NEW).is_dir() or (area / _NEW).is_symlink():
            continue
        with contextlib.suppress(Timeout, FileNotFoundError):
            # A live writer that has committed is done within moments.
            with FileLock(area / _LOCK, timeout=30 if _is_committed(area) else 0):
                _finish(area)
            shutil.rmtree(area, ignore_errors=True)


def _is_committed(area: Path) -> bool:
    return (area / _JOURNAL).exists() or (area / _CLEARED).exists()


def _commit(area: Path) -> None:
    new, destination = Folder(area / _NEW).names(), area.parent
    weights = [name for name in new if names.is_safetensors(name)]
    folders = {posixpath.dirname(name) for name in weights}
    existing = [
        posixpath.join(folder, entry.name)
        for folder in folders
        if (destination / folder).is_dir()
        for entry in (destination / folder).iterdir()
        if not entry.is_dir()
    ]
    draft = area / "draft"
    draft.write_text(json.dumps(weights + names.superseded(existing, weights)))
    usual_mode = draft.stat().st_mode
    for name in new:
        if (destination / name).is_dir():
            raise IsADirectoryError(21, "A folder is in the way", str(destination / name))
        _inside(destination, name).parent.mkdir(parents=True, exist_ok=True)
        if name in weights:
            (area / _NEW / name).chmod(usual_mode)  # safetensors makes its files private
        flush_to_disk(area / _NEW / name)
        if posixpath.basename(name) == names.CONFIG and posixpath.dirname(name) in folders:
            (area / _BLOCKERS / name).parent.mkdir(parents=True, exist_ok=True)
            (area / _BLOCKERS / name).write_bytes(guard.add((area / _NEW / name).read_bytes(), guard.INTERRUPTED))
    flush_to_disk(draft)
    os.replace(draft, area / _JOURNAL)
    flush_to_disk(area)


def _finish(area: Path) -> None:
    """Carry out a committed save, from wherever it had got to."""
    destination = area.parent
    if (area / _JOURNAL).exists():
        _move_all(area / _BLOCKERS, destination)
        with located(area / _JOURNAL):
            old = [name for name in map(inside_name, _read_journal(area / _JOURNAL)) if names.is_safetensors(name)]
        for name in sorted(old, key=names.is_index, reverse=True):
            _inside(destination, name).unlink(missing_ok=True)
        os.replace(area / _JOURNAL, area / _CLEARED)
    if (area / _CLEARED).exists():
        _move_all(area / _NEW, destination)
        flush_to_disk(destination)
        (area / _CLEARED).unlink()


def _move_all(source: Path, destination: Path) -> None:
    files = Folder(source).names() if source.is_dir() else []
    for name in sorted(files, key=lambda name: (posixpath.basename(name) == names.CONFIG, names.is_index(name))):
        os.replace(_inside(source.parent, f"{source.name}/{name}"), _inside(destination, name))


def _read_journal(path: Path) -> list[object]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(journal := json.loads(path.read_bytes()), list):
            return journal
    raise CorruptCheckpointError("it is not the journal of a save; remove its folder")


def _inside(folder: Path, name: str) -> Path:
    """A staging folder may have come with a download, so no link is followed out of the destination."""
    if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
        raise CorruptCheckpointError(f"{folder}: {name!r} leads outside it, through a link")
    return folder / name
