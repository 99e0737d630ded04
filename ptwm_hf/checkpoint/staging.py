"""Saves files so that a failure, a kill, another saver or a reader meets one whole checkpoint.

Savers use `staged` for a folder's files, and `replacing` for one file. Readers use `Watch`. Both finish any save that
was killed. `commit` describes the staging area and its journal, and `locks` how savers keep apart.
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
        """Read the new files, before any lock is taken, since that takes long. Return more folders to lock."""

    def confirm(self, change: Change) -> None:
        """Make the last check, under the locks, just before the files move."""


@contextlib.contextmanager
def replacing(path: Path, checks: Checks | None = None) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block completes. No lock is taken."""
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
    """Yield an empty folder, whose files move into `destination` if the block completes.

    Older weights that could win over them on load are removed. With `by_name`, only files of the same names go, and
    `destination` is never listed, so that the cost does not grow with its size: `tidy` it first.
    """
    created = _missing_folders([destination])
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
            created += _missing_folders((destination / name).parent for name in files)
            _check_and_commit(area, files, checks, by_name)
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
    """List the files that saving `files` would replace or remove, once any earlier save there is finished."""
    new_by_folder: dict[Path, list[str]] = {}
    for name in files:
        path = destination / name
        new_by_folder.setdefault(path.parent, []).append(path.name)
    for folder in new_by_folder:
        recover(folder)
    paths = (folder / name for folder, new in new_by_folder.items() for name in (*new, *_superseded(folder, new)))
    return list(filter(os.path.lexists, paths))


def is_pending(folder: Path) -> bool:
    """Whether a save is moving its files into `folder`, or was killed while it did."""
    return bool(_committed_areas(folder))


def recover(folder: Path) -> None:
    """Wait for a save that is moving its files into `folder`, or finish it if it was killed."""
    for area in _committed_areas(folder):
        with _locking([part.parent for part in commit.parts_of(area)]):
            if commit.is_committed(area):
                commit.finish(area, is_resumed=True)
                commit.discard(area)


def recover_for_reading(folder: Path) -> None:
    """`recover` for a reader, who may be unable to write there. That is an error only if the folder is half saved."""
    try:
        recover(folder)
        if commit.is_half_saved(folder):  # the first release kept no part in a pipeline's subfolders
            for above in folder.absolute().parents[:2]:
                recover(above)
    except OSError as error:
        if is_shortage(error):
            raise
        if commit.is_half_saved(folder):
            raise CorruptCheckpointError(
                f"{folder}: a save there has not finished, and this process cannot complete it ({error.strerror})"
            ) from error


def tidy(folder: Path) -> None:
    """Finish or remove whatever killed saves have left in `folder`."""
    if _staging_entries(folder):
        with _locking_recovered([folder], recovered=[folder]) as now:
            _remove_uncommitted(folder, now)


class Watch:
    """Notes the weight files in some folders, so that a reader can tell later whether a save has replaced any.

    Of a folder that has weights of the given `family`, only those count.
    """

    def __init__(self, *folders: Path, family: str | None = None) -> None:
        self._family = family
        self._versions: dict[Path, dict[str, tuple[int, int]]] = {}
        for folder in filter(os.path.isdir, folders):
            recover_for_reading(folder)
            self._versions[folder] = self._read_versions(folder)
            if is_pending(folder):  # it began meanwhile, so what was noted may be a mix
                recover_for_reading(folder)
                self._versions[folder] = self._read_versions(folder)

    @classmethod
    def of_files(cls, folder: Path, files: list[str]) -> "Watch":
        """Watch `folder`, and each subfolder that holds weights among `files`."""
        return cls(*{folder, *((folder / name).parent for name in files if names.is_weights(name))})

    def check(self) -> None:
        """Raise if the weight files are no longer those that were noted."""
        for folder, before in self._versions.items():
            if not os.path.isdir(folder):
                raise PtwmError(f"{folder}: it was moved or deleted while its weights were read")
            if self._read_versions(folder) != before:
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

    def _read_versions(self, folder: Path) -> dict[str, tuple[int, int]]:
        """Return each weight file's size and time."""
        versions = {}
        with skipping_unreadable():
            weights = list(filter(names.is_weights, os.listdir(folder)))
            of_family = [name for name in weights if names.family(name) == self._family]
            for name in of_family or weights:
                with skipping_unreadable():
                    status = os.stat(folder / name)
                    versions[name] = status.st_size, status.st_mtime_ns
        return versions


def _check_and_commit(area: Path, files: list[str], checks: Checks | None, by_name: bool) -> None:
    destination = area.parent
    staged_files = commit.distribute(area, files)
    written_folders = [part.parent for part in commit.parts_of(area)]

    def current_change() -> Change:
        going = filter(os.path.lexists, staged_files) if by_name else displaced(destination, files)
        return Change(destination, staged_files, list(going))

    base_folders = checks.read_back(current_change()) if checks else []
    written_identities = set(map(disk.identity, written_folders))
    base_folders = [folder for folder in base_folders if disk.identity(folder) not in written_identities]
    recovered = base_folders if by_name else [*written_folders, *base_folders]
    with contextlib.ExitStack() as stack:
        for folder in base_folders:  # locking a folder changes its time
            stack.enter_context(rotation.keeping_time(folder))
        stack.enter_context(_locking_recovered(written_folders, base_folders, recovered=recovered))
        if not (area / commit.LOCK).exists():
            raise PtwmError(f"{destination}: another save took this one for abandoned, and removed its files")
        change = current_change()
        if checks:
            checks.confirm(change)
        _commit(area, change, by_name)


def _commit(area: Path, change: Change, by_name: bool) -> None:
    if len(change.staged) == 1 and set(change.going) <= set(change.staged):  # one rename needs no journal
        [(place, new)] = change.staged.items()
        disk.replace(new, place)
        disk.flush(place.parent)
        return
    try:
        commit.begin(area, None if by_name else _superseded)
        commit.finish(area)
    except BaseException as error:
        if commit.is_committed(area):
            error.add_note(f"The save to {change.folder} was under way; a load completes it, or takes it back.")
            commit.finish(area, is_resumed=True)
        raise


def _superseded(folder: Path, new: list[str]) -> list[str]:
    """List the older weights that could win over `new` on load, and the shards that only their index lists."""
    if not folder.is_dir() or not any(map(names.is_safetensors, new)):
        return []
    existing = {entry.name for entry in os.scandir(folder) if not entry.is_dir()}
    old = set(names.superseded(existing, new))
    listed_by_going: set[str] = set()
    listed_by_staying: set[str] = set()
    for name in filter(names.is_index, existing):
        listed = listed_by_going if name in old or name in new else listed_by_staying
        with skipping_unreadable():
            listed.update(Index(FileSource(folder / name)).shards)
    orphans = set(filter(names.is_safetensors, listed_by_going - listed_by_staying)) & existing
    return sorted(old | orphans.difference(new))


@contextlib.contextmanager
def _locking_recovered(folders: list[Path], bases: Sequence[Path] = (), *, recovered: list[Path]) -> Iterator[float]:
    """As `_locking`, once no earlier save is left half done in the folders `recovered`."""
    while True:
        with _locking(folders, bases) as now:
            pending = list(filter(is_pending, recovered))
            if not pending:
                yield now
                return
        for folder in pending:  # outside our locks, since that save may need other ones
            recover(folder)


@contextlib.contextmanager
def _locking(folders: list[Path], bases: Sequence[Path] = ()) -> Iterator[float]:
    """Lock `folders`, and those `bases` that can be written to. Yield the file system's time in `folders`.

    Everyone locks folders in the order of their real paths, so that no two savers wait for each other.
    """
    required = {disk.identity(folder): folder.resolve() for folder in folders}
    wanted = {disk.identity(base): base.resolve() for base in bases} | required
    times = []
    with contextlib.ExitStack() as stack:
        for identity, folder in sorted(wanted.items(), key=lambda pair: pair[1]):
            try:
                now = stack.enter_context(locks.folder_lock(folder))
            except OSError as error:
                if identity in required or is_shortage(error):
                    raise
                continue  # a base may well be read-only
            if identity in required:
                times.append(now)
        yield max(times)


def _staging_entries(folder: Path) -> list[Path]:
    """List everything in `folder` that belongs to a save, live or dead."""
    with skipping_unreadable():
        return sorted(folder / name for name in os.listdir(folder) if name.startswith(STAGING_PREFIX))
    return []


def _parts_in(folder: Path) -> list[Path]:
    """List the staging areas in `folder`, and the parts there of areas above it."""
    found = (path for path in _staging_entries(folder) if path.name != locks.LOCKS)
    return [path for path in found if os.path.isdir(path) and not path.is_symlink()]


def _committed_areas(folder: Path) -> list[Path]:
    areas = []
    for part in _parts_in(folder):
        with skipping_unreadable():  # a part that is being made or removed
            area = commit.area_of(part)
            if commit.is_committed(area):
                areas.append(area.parent.resolve() / area.name)
    return areas


def _remove_uncommitted(folder: Path, now: float) -> None:
    """Remove what killed saves wrote but did not commit. The caller has locked `folder`, and recovered it."""
    for part in _parts_in(folder):
        with skipping_unreadable():
            is_area = commit.area_of(part) == part
            if is_area and not locks.is_held(part / commit.LOCK, now):
                (part / commit.LOCK).unlink(missing_ok=True)  # first, so that a saver that was only stalled can tell
                commit.discard(part)
    for path in _staging_entries(folder):  # an earlier release kept a folder's lock files here
        with skipping_unreadable():
            if path.suffix == ".lock" and not locks.is_held(path, now):
                path.unlink()


def _missing_folders(folders: Iterable[Path]) -> list[Path]:
    """List those of `folders`, and of the folders above them, that do not exist."""
    return [path for folder in set(folders) for path in (folder, *folder.parents) if not os.path.lexists(path)]
