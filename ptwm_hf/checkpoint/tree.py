"""The files of a checkpoint, wherever they are."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptwm_hf.checkpoint.disk import Identity, identity
from ptwm_hf.container.source import FileSource, Source

STAGING_PREFIX = ".ptwm-staging-"
RECORDS = ".ptwm-in-place"  # in a cached repo; see origins.py
_BOOKKEEPING = (".git", ".cache", RECORDS)


class Tree:
    """Files by relative name. `label` says in messages where they are."""

    label: str

    def names(self) -> list[str]:
        raise NotImplementedError

    def find(self, name: str) -> Source | None:
        raise NotImplementedError

    def first(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is there."""
        return next(filter(self.find, names), None)


class Folder(Tree):
    """A local folder, less the folder `without` if that lies inside it."""

    def __init__(self, path: str | os.PathLike[str], without: Path | None = None) -> None:
        self.path, self.label = Path(path), os.fspath(path)
        self._without = without

    def names(self) -> list[str]:
        return sorted(self._walk(self.path, "", {identity(path) for path in (self.path, self._without) if path}))

    def find(self, name: str) -> Source | None:
        return FileSource(self.path / name) if os.path.exists(self.path / name) else None

    def _walk(self, folder: Path, prefix: str, ancestors: set[Identity | None]) -> Iterator[str]:
        try:
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(STAGING_PREFIX)]
        except PermissionError:
            if not prefix:
                raise
            yield prefix[:-1]  # such as lost+found; as a file that cannot be read, it is reported and left out
            return
        for entry in entries:
            if not os.path.isdir(entry.path):
                yield prefix + entry.name
            elif not is_bookkeeping(Path(entry.path)) and (own := identity(entry.path)) not in ancestors:
                yield from self._walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {own})


def is_cached_repo(folder: Path) -> bool:
    """Whether `folder` is one model's in a Hugging Face cache."""
    return os.path.basename(os.path.abspath(folder)).startswith("models--") and (folder / "snapshots").is_dir()


def is_bookkeeping(folder: Path) -> bool:
    """A cache's blobs are the files that its snapshots link to, so they would count twice."""
    if folder.name == "blobs":
        return is_cached_repo(folder.parent) or (folder / ".huggingface-shared-blobs").exists()
    return folder.name in _BOOKKEEPING
