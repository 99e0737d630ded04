"""Keeps a reader from getting some files of one save and some of the next."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ptwm_hf.checkpoint import commit, names, staging
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, is_shortage, skipping_unreadable


def settle(folder: Path) -> None:
    """Wait for a save that is moving its files into `folder`, or finish it if it was killed."""
    try:
        staging.recover(folder)
        for above in folder.absolute().parents[:2] if commit.is_blocked(folder) else ():
            staging.recover(above)  # release 0.1 kept no part in a pipeline's subfolders
    except OSError as error:
        if is_shortage(error):
            raise
        if commit.is_blocked(folder):
            raise CorruptCheckpointError(
                f"{folder}: a save there has not finished, and this process cannot complete it ({error.strerror})"
            ) from error


class Watch:
    """Notes the weight files in some folders, to tell later whether a save has replaced them.

    Of a folder that has weights of the given `family`, only those count.
    """

    def __init__(self, *folders: Path, family: str | None = None) -> None:
        self._family = family
        self._stamps: dict[Path, dict[str, tuple[int, int]]] = {}
        for folder in filter(os.path.isdir, folders):
            settle(folder)
            self._stamps[folder] = self._stamp(folder)
            if staging.is_pending(folder):  # it began meanwhile, so the stamps may be of a mix
                settle(folder)
                self._stamps[folder] = self._stamp(folder)

    @classmethod
    def of_files(cls, folder: Path, files: list[str]) -> "Watch":
        return cls(*{folder, *((folder / name).parent for name in files if names.is_weights(name))})

    def check(self) -> None:
        for folder, before in self._stamps.items():
            if not os.path.isdir(folder):
                raise PtwmError(f"{folder}: it was moved or deleted while its weights were read")
            if self._stamp(folder) != before:
                raise PtwmError(f"{folder}: its weights changed while they were read: a save is running; try again")

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Check when the block ends, and also if it fails, since a save would be the reason."""
        try:
            yield
        except Exception:
            with contextlib.suppress(OSError):  # then nothing is known of a save, and the first error stands
                self.check()
            raise
        self.check()

    def _stamp(self, folder: Path) -> dict[str, tuple[int, int]]:
        stamps = {}
        with skipping_unreadable():
            weights = list(filter(names.is_weights, os.listdir(folder)))
            for name in [name for name in weights if names.family(name) == self._family] or weights:
                with skipping_unreadable():
                    status = os.stat(folder / name)
                    stamps[name] = status.st_size, status.st_mtime_ns
        return stamps
