"""File operations that also work on network mounts and on Windows."""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path

from ptwm_hf.container.source import FileSource


def flush(path: Path) -> None:
    """A rename can reach the disk before the data does, unless the data is flushed first."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # only these mean that data is lost; the rest, that the mount cannot flush this
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or (error.errno == errno.EIO and path.is_file()):
            raise


def replace(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except PermissionError:  # Windows moves no file that is open
        FileSource.let_go(source, target)
        os.replace(source, target)


def mode_of(path: str | os.PathLike[str]) -> int:
    return stat.S_IMODE(os.stat(path).st_mode) & 0o777


def set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # some mounts have no modes
        os.chmod(path, mode)


def inherit(path: Path, original: Path) -> None:
    """Give `path` the owner, mode and times of the file that it stands in for, as far as the mount allows."""
    status = original.stat()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with contextlib.suppress(OSError, AttributeError):
        os.chown(path, status.st_uid, status.st_gid)
    set_mode(path, mode_of(original))


def create(path: Path, mode: int | None = None) -> Path:
    """An empty file for its owner to write. With `mode`, it is never more open to others than that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666 if mode is None else mode | 0o600))
    if mode is not None:
        set_mode(path, mode | 0o600)
    return path


def copy(source: Path, target: Path) -> None:
    """With its mode."""
    shutil.copyfile(source, create(target, mode := mode_of(source)))
    set_mode(target, mode)
