"""Whether two paths are one place. The file system decides: strings miss links, bind mounts and letter case."""

import contextlib
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]
Identity = tuple[int, int]
# A name in a folder. It is what a rename replaces and an unlink removes; the file may have other names.
Slot = tuple[Identity | None, str]
_MOST_LINKS = 40


def identity(path: PathLike) -> Identity | None:
    """The device and inode that `path` leads to. None if nothing is there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def slot(path: Path) -> Slot:
    """The slot that `path` names. Spellings that some file systems take for one name count as one."""
    return identity(path.parent), unicodedata.normalize("NFC", path.name).casefold()


def route(path: PathLike) -> list[Path]:
    """`path`, and each name that its links pass through. The last is the file's own. Losing any of them loses it."""
    steps = [Path(path)]
    while os.path.islink(steps[-1]) and len(steps) < _MOST_LINKS:
        steps.append(steps[-1].parent / os.readlink(steps[-1]))
    return steps


def is_same(first: PathLike, second: PathLike) -> bool:
    return identity(first) is not None and identity(first) == identity(second)


def surroundings(path: PathLike) -> set[Identity]:
    """`path`, which need not exist, and every folder that it lies in, as it is spelled and as it really is."""
    forms = Path(os.path.abspath(path)), Path(os.path.realpath(path))
    return set(filter(None, map(identity, {place for form in forms for place in (form, *form.parents)})))


def is_within(path: PathLike, folder: PathLike) -> bool:
    """Whether `path`, which need not exist, is `folder` or lies below it."""
    return identity(folder) in surroundings(path)


def bytes_on_disk(paths: Iterable[PathLike]) -> int:
    """Each file counts once, however many links lead to it."""
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):  # a broken link, or a file that another run has just removed
            status = os.stat(path)
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())
