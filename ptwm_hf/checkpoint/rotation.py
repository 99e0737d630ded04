"""Trainer's `checkpoint-N` folders. It deletes the oldest of them, and tells their age by each folder's own time."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptwm_hf.checkpoint.tree import STAGING_PREFIX

_STATE = "trainer_state.json"  # the last file that Trainer writes in a checkpoint


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is named as those which Trainer rotates."""
    return bool(re.fullmatch(r"checkpoint-\d+", folder.name))


def is_trainers(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_STATE, "training_args.bin"))


def checkpoints_around(paths: Iterable[str]) -> list[Path]:
    """The checkpoint folders on the way to `paths`, through links or not."""
    forms = {Path(form) for path in paths if os.path.isabs(path) for form in (path, os.path.realpath(path))}
    return sorted(filter(is_checkpoint, {folder for form in forms for folder in (form, *form.parents)}))


@contextlib.contextmanager
def keeping_time(folder: Path) -> Iterator[None]:
    """Give `folder` its time back when the block ends.

    A checkpoint's time is also noted in a file beside it, which `restore_time` finds after a kill.
    """
    folder = folder.resolve()
    # Another process may have changed the time, and may put it back and remove its note at any moment.
    seen = [folder.stat().st_mtime_ns, _noted_time(folder), folder.stat().st_mtime_ns]
    time = min(value for value in seen if value is not None)
    if is_checkpoint(folder) and _noted_time(folder) is None:
        with contextlib.suppress(OSError):  # where we cannot write, Trainer cannot delete either
            _note_of(folder).write_text(f"{time}\n")
    try:
        yield
    finally:
        _set_time(folder, time)


def is_disturbed(folder: Path) -> bool:
    """Whether a process, killed or still running, has changed a checkpoint's time."""
    return _noted_time(folder.resolve()) is not None


def restore_time(folder: Path) -> None:
    """Give a checkpoint the time that it had before it was disturbed."""
    if (time := _noted_time(folder := folder.resolve())) is not None:
        _set_time(folder, time)


def _set_time(folder: Path, time: int) -> None:
    with contextlib.suppress(OSError):  # only its owner may set it
        if (status := folder.stat()).st_mtime_ns != time:
            os.utime(folder, ns=(status.st_atime_ns, time))
    with contextlib.suppress(OSError):
        if is_checkpoint(folder) and not any(name.startswith(STAGING_PREFIX) for name in os.listdir(folder)):
            _note_of(folder).unlink(missing_ok=True)  # nothing is left whose removal would change the time again


def _noted_time(folder: Path) -> int | None:
    """None if there is no whole note, or if Trainer has written the checkpoint again since."""
    with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
        note, state = _note_of(folder), folder / _STATE
        if is_checkpoint(folder) and not (state.exists() and state.stat().st_mtime_ns > note.stat().st_mtime_ns):
            return int(note.read_text())
    return None


def _note_of(folder: Path) -> Path:
    return folder.parent / f"{STAGING_PREFIX}{folder.name}.time"
