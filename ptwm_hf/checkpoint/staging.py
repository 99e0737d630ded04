"""Saves files so that a failure, a kill, another saver or a reader meets one whole checkpoint. See commit.py.

Keeps a reader from getting some files of one save and some of the next.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ptwm_hf.checkpoint import commit, disk, locks, names, rotation
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder
from ptwm_hf.checkpoint.weight_sets import Index
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, is_shortage, skipping_unreadable


class Change(NamedTuple):
    """What a save is about to do in `folder`."""

    folder: Path
    staged: dict[Path, Path]  # for each path that gets a new file, where that file is now
    going: list[Path]  # the files that are replaced or removed


class Checks(Protocol):
    """A `Safeguard`. Either method raises to stop the save."""

    def read_back(self, change: Change) -> list[Path]:
        """Runs before any lock is taken, since it takes long. Returns more folders to lock."""

    def confirm(self, change: Change) -> None:
        """Runs under the locks, just before the files move."""


@contextlib.contextmanager
def replacing(path: Path, checks: Checks | None = None) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block completes. It takes no lock."""
    draft = path.with_name(f"{STAGING_PREFIX}{secrets.token_hex(8)}.tmp")
    try:
        yield draft
        disk.flush(draft)
        if checks:
            change = Change(path.parent, {path: draft}, [path] if os.path.lexists(path) else [])
            checks.read_back(change)
            checks.confirm(change)
        disk.replace(draft, path)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(destination: Path, checks: Checks | None = None, by_name: bool = False) -> Iterator[Path]:
    """An empty folder, whose files move into `destination` if the block completes.

    Older weights that could win over them on load are removed. With `by_name`, only files of the same names go, and
    `destination` is never listed, so that the cost does not grow with its size: `tidy` it first.
    """
    created = _missing([destination])
    area = destination / f"{STAGING_PREFIX}{secrets.token_hex(8)}"
    try:
        with contextlib.ExitStack() as stack:
            destination.mkdir(parents=True, exist_ok=True)
            if not by_name:
                tidy(destination)
            with locks.folder_lock(destination):  # or another saver could take the area for dead before it is locked
                (area / commit.NEW).mkdir(parents=True)
                stack.enter_context(locks.holding(area / commit.LOCK))
            yield area / commit.NEW
            files = Folder(area / commit.NEW).names()
            created += _missing((destination / name).parent for name in files)
            _commit(area, files, checks, by_name)
    except OSError as error:
        if error.errno and (error.filename is None or STAGING_PREFIX in str(error.filename)):
            error.filename = str(destination)
        raise
    finally:
        if not commit.is_committed(area):
            commit.discard(area)
        for folder in sorted(created, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if nothing came of it


def displaced(destination: Path, files: Iterable[str]) -> list[Path]:
    """The files that saving `files` would replace or remove, once any earlier save there is finished."""
    by_folder: dict[Path, list[str]] = {}
    for path in (destination / name for name in files):
        by_folder.setdefault(path.parent, []).append(path.name)
    for folder in by_folder:
        recover(folder)
    paths = (folder / name for folder, new in by_folder.items() for name in (*new, *_superseded(folder, new)))
    return list(filter(os.path.lexists, paths))


def is_pending(folder: Path) -> bool:
    """Whether a save is moving its files into `folder`, or was killed while it did."""
    return bool(_pending(folder))


def recover(folder: Path) -> None:
    """Wait for a save that is moving its files into `folder`, or finish it if it was killed."""
    for area in _pending(folder):
        with _turns(part.parent for part in commit.parts_of(area)):
            if commit.is_committed(area):
                commit.finish(area, abandoned=True)
                commit.discard(area)


def tidy(folder: Path) -> None:
    """Finish or remove whatever killed saves have left in `folder`."""
    if _leftovers(folder):
        with _alone([folder], unsettled=[folder]) as now:
            _sweep(folder, now)


def _commit(area: Path, files: list[str], checks: Checks | None, by_name: bool) -> None:
    destination = area.parent
    staged_files = commit.spread(area, files)
    own = [part.parent for part in commit.parts_of(area)]

    def change() -> Change:
        going = filter(os.path.lexists, staged_files) if by_name else displaced(destination, files)
        return Change(destination, staged_files, list(going))

    own_places = set(map(disk.identity, own))
    bases = [base for base in (checks.read_back(change()) if checks else ()) if disk.identity(base) not in own_places]
    with contextlib.ExitStack() as stack:
        for base in bases:
            stack.enter_context(rotation.keeping_time(base))
        stack.enter_context(_alone(own, bases, unsettled=bases if by_name else [*own, *bases]))
        if not (area / commit.LOCK).exists():
            raise PtwmError(f"{destination}: another save took this one for abandoned, and removed its files")
        final = change()
        if checks:
            checks.confirm(final)
        if len(files) == 1 and set(final.going) <= set(staged_files):  # one rename needs no journal
            ((place, new),) = staged_files.items()
            disk.replace(new, place)
            disk.flush(place.parent)
            return
        try:
            commit.begin(area, (lambda folder, new: []) if by_name else _superseded)
            commit.finish(area)
        except BaseException as error:
            if commit.is_committed(area):
                error.add_note(f"The save to {destination} was under way; a load completes it, or takes it back.")
                commit.finish(area, abandoned=True)
            raise


def _superseded(folder: Path, new: list[str]) -> list[str]:
    """Older weights that could win over `new` on load, and the shards that only their index lists."""
    if not folder.is_dir() or not any(map(names.is_safetensors, new)):
        return []
    existing = {entry.name for entry in os.scandir(folder) if not entry.is_dir()}
    old = set(names.superseded(existing, new))
    shards: dict[bool, set[str]] = {True: set(), False: set()}
    for name in filter(names.is_index, existing):
        with skipping_unreadable():
            shards[name in old or name in new].update(Index(FileSource(folder / name)).shards)
    orphans = set(filter(names.is_safetensors, shards[True] - shards[False]))
    return sorted(old | (orphans & existing).difference(new))


@contextlib.contextmanager
def _alone(folders: list[Path], bases: Sequence[Path] = (), *, unsettled: list[Path]) -> Iterator[float]:
    """As `_turns`, with no earlier save left half done in the folders `unsettled`."""
    while True:
        with _turns(folders, bases) as now:
            pending = list(filter(is_pending, unsettled))
            if not pending:
                yield now
                return
        for folder in pending:
            recover(folder)


@contextlib.contextmanager
def _turns(folders: Iterable[Path], bases: Sequence[Path] = ()) -> Iterator[float]:
    """Keeps other savers out of `folders` and `bases`, and yields the file system's time in the former.

    Everyone takes them in one order, so that no two wait for each other.
    """
    written = {disk.identity(folder): folder.resolve() for folder in folders}
    everything = {disk.identity(base): base.resolve() for base in bases} | written
    with contextlib.ExitStack() as stack:
        times = []
        for place, folder in sorted(everything.items(), key=lambda pair: pair[1]):
            try:
                times.append((place in written, stack.enter_context(locks.folder_lock(folder))))
            except OSError as error:
                if place in written or is_shortage(error):  # a base may well be read-only
                    raise
        yield max(time for is_written, time in times if is_written)


def _leftovers(folder: Path) -> list[Path]:
    """Everything in `folder` that belongs to a save, live or dead."""
    with skipping_unreadable():
        return sorted(folder / name for name in os.listdir(folder) if name.startswith(STAGING_PREFIX))
    return []


def _areas(folder: Path) -> list[Path]:
    found = (path for path in _leftovers(folder) if path.name != locks.LOCKS)
    return [path for path in found if os.path.isdir(path) and not path.is_symlink()]


def _pending(folder: Path) -> list[Path]:
    areas = []
    for part in _areas(folder):
        with skipping_unreadable():  # a part that is being made or removed
            if commit.is_committed(area := commit.area_of(part)):
                areas.append(area.parent.resolve() / area.name)
    return areas


def _sweep(folder: Path, now: float) -> None:
    """Remove what killed saves wrote but did not commit."""
    for area in _areas(folder):
        with skipping_unreadable():
            if commit.area_of(area) == area and not locks.is_held(area / commit.LOCK, now):
                (area / commit.LOCK).unlink(missing_ok=True)  # first, so that a saver that was only stalled can tell
                commit.discard(area)
    for lock in _leftovers(folder):  # earlier releases kept their turns here
        with skipping_unreadable():
            if lock.suffix == ".lock" and not locks.is_held(lock, now):
                lock.unlink()


def _missing(folders: Iterable[Path]) -> list[Path]:
    return [path for folder in set(folders) for path in (folder, *folder.parents) if not os.path.lexists(path)]


def recover_for_reading(folder: Path) -> None:
    """Wait for a save that is moving its files into `folder`, or finish it if it was killed."""
    try:
        recover(folder)
        for above in folder.absolute().parents[:2] if commit.is_half_saved(folder) else ():
            recover(above)  # release 0.1 kept no part in a pipeline's subfolders
    except OSError as error:
        if is_shortage(error):
            raise
        if commit.is_half_saved(folder):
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
            recover_for_reading(folder)
            self._stamps[folder] = self._stamp(folder)
            if is_pending(folder):  # it began meanwhile, so the stamps may be of a mix
                recover_for_reading(folder)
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
