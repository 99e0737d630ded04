"""Whether two paths are one place. The file system decides: strings miss links, bind mounts and letter case.

File operations that also work on network mounts and on Windows.
"""

import contextlib
import errno
import os
import shutil
import stat
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ptwm_hf.container.source import FileSource

PathLike = str | os.PathLike[str]
Identity = tuple[int, int]
# A name in a folder. It is what a rename replaces and an unlink removes; the file may have other names.
DirEntry = tuple[Identity | None, str]
_MOST_LINKS = 40


def identity(path: PathLike) -> Identity | None:
    """The device and inode that `path` leads to. None if nothing is there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def dir_entry(path: Path) -> DirEntry:
    """The slot that `path` names. Spellings that some file systems take for one name count as one."""
    return identity(path.parent), unicodedata.normalize("NFC", path.name).casefold()


def link_chain(path: PathLike) -> list[Path]:
    """`path`, and each name that its links pass through. The last is the file's own. Losing any of them loses it."""
    steps = [Path(path)]
    while os.path.islink(steps[-1]) and len(steps) < _MOST_LINKS:
        steps.append(steps[-1].parent / os.readlink(steps[-1]))
    return steps


def is_same(first: PathLike, second: PathLike) -> bool:
    return identity(first) is not None and identity(first) == identity(second)


def enclosing(path: PathLike) -> set[Identity]:
    """`path`, which need not exist, and every folder that it lies in, as it is spelled and as it really is."""
    forms = Path(os.path.abspath(path)), Path(os.path.realpath(path))
    return set(filter(None, map(identity, {place for form in forms for place in (form, *form.parents)})))


def is_within(path: PathLike, folder: PathLike) -> bool:
    """Whether `path`, which need not exist, is `folder` or lies below it."""
    return identity(folder) in enclosing(path)


def bytes_on_disk(paths: Iterable[PathLike]) -> int:
    """Each file counts once, however many links lead to it."""
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):  # a broken link, or a file that another run has just removed
            status = os.stat(path)
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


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


def copy_attributes(path: Path, original: Path) -> None:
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
