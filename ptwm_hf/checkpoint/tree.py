"""The files of a checkpoint, wherever they are."""

import os
from collections.abc import Iterator
from pathlib import Path

from ptwm_hf.container.source import FileSource, Source

STAGING_PREFIX = ".ptwm-staging-"
_BOOKKEEPING = (".git", ".cache")


class Tree:
    """Files by relative name. `label` says in messages where they are."""

    label: str

    def names(self) -> list[str]:
        raise NotImplementedError

    def find(self, name: str) -> Source | None:
        raise NotImplementedError


class Folder(Tree):
    """A local folder, less the folder `without` if that lies inside it."""

    def __init__(self, path: str | os.PathLike[str], without: Path | None = None) -> None:
        self.path, self.label = Path(path), os.fspath(path)
        self._without = {os.path.realpath(without)} if without else set()

    def names(self) -> list[str]:
        return sorted(self._walk(self.path, "", self._without | {os.path.realpath(self.path)}))

    def find(self, name: str) -> Source | None:
        return FileSource(self.path / name) if os.path.exists(self.path / name) else None

    def _walk(self, folder: Path, prefix: str, ancestors: set[str]) -> Iterator[str]:
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield prefix + entry.name
            elif entry.name not in _BOOKKEEPING and not entry.name.startswith(STAGING_PREFIX):
                real = os.path.realpath(entry.path)
                if real not in ancestors:  # a link may lead back up
                    yield from self._walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})
