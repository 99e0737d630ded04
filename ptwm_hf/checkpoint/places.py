"""Whether two paths are one place. The file system decides: strings miss links, bind mounts and letter case."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptwm_hf.errors import PtwmError

PathLike = str | os.PathLike[str]
Identity = tuple[int, int]
_MOST_LINKS = 40


def identity(path: PathLike, follow: bool = True) -> Identity | None:
    """None if nothing is there."""
    try:
        status = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_same(first: PathLike, second: PathLike) -> bool:
    return identity(first) is not None and identity(first) == identity(second)


def is_within(path: PathLike, folder: PathLike) -> bool:
    """Whether `path`, which need not exist, is `folder` or lies below it."""
    forms = Path(os.path.abspath(path)), Path(os.path.realpath(path))
    return any(is_same(place, folder) for form in forms for place in (form, *form.parents))


def refuse_overwrite(precious: Iterable[PathLike], outputs: Iterable[Path], what: str) -> None:
    """A rename replaces a name in a folder, not the file that it leads to. So a link to `precious` may go."""
    protected = {_entry(link) for path in precious for link in _links(os.fspath(path))}
    for output in outputs:
        if os.path.lexists(output) and _entry(os.fspath(output)) in protected:
            raise PtwmError(f"{output}: writing it would overwrite {what}; choose another destination")


def bytes_on_disk(paths: Iterable[PathLike]) -> int:
    """Each file counts once, however many links lead to it."""
    return sum({found: os.path.getsize(path) for path in paths if (found := identity(path))}.values())


def _entry(path: str) -> tuple[Identity | None, Identity | None]:
    return identity(os.path.dirname(path) or "."), identity(path, follow=False)


def _links(path: str) -> Iterator[str]:
    """`path`, and each step from there to the file."""
    for _ in range(_MOST_LINKS):
        yield path
        if not os.path.islink(path):
            return
        path = os.path.join(os.path.dirname(path), os.readlink(path))
