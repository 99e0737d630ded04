"""Saves files so that a failure, a kill, another saver or a reader meets one whole checkpoint. See commit.py."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ptwm_hf.checkpoint import commit, disk, locks, names, places
from ptwm_hf.checkpoint.index import Index
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import PtwmError, skipping_unreadable

# Told of the files that a save is about to replace or remove. It raises to stop the save.
Check = Callable[[list[Path]], None]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block completes."""
    draft = path.with_name(f"{STAGING_PREFIX}{secrets.token_hex(8)}.tmp")
    try:
        yield draft
        disk.flush(draft)
        disk.replace(draft, path)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(destination: Path, check: Check = lambda displaced: None, supersedes: bool = True) -> Iterator[Path]:
    """An empty folder, whose files move into `destination` if the block completes.

    Unless `supersedes` is off, older weights that could win over them on load are removed.
    """
    created = _missing([destination])
    area = destination / f"{STAGING_PREFIX}{secrets.token_hex(8)}"
    try:
        with contextlib.ExitStack() as stack:
            destination.mkdir(parents=True, exist_ok=True)
            with _alone([destination]) as now:
                _sweep(destination, now)
                (area / commit.NEW).mkdir(parents=True)
                stack.enter_context(locks.holding(area / commit.LOCK))
            yield area / commit.NEW
            files = Folder(area / commit.NEW).names()
            created += _missing((destination / name).parent for name in files)
            _commit(area, files, check, supersedes)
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
    """What saving `files` would replace or remove."""
    by_folder: dict[Path, list[str]] = {}
    for path in (destination / name for name in files):
        by_folder.setdefault(path.parent, []).append(path.name)
    return [folder / name for folder, new in by_folder.items() for name in (*new, *_superseded(folder, new))]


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
    if any(folder.glob(f"{STAGING_PREFIX}*")):
        with _alone([folder]) as now:
            _sweep(folder, now)


def _commit(area: Path, files: list[str], check: Check, supersedes: bool) -> None:
    commit.spread(area, files)
    with _alone([part.parent for part in commit.parts_of(area)]):
        if not (area / commit.LOCK).exists():
            raise PtwmError(f"{area.parent}: another save took this one for abandoned, and removed its files")
        check(displaced(area.parent, files))
        try:
            commit.begin(area, _superseded if supersedes else lambda folder, new: [])
            commit.finish(area)
        except BaseException as error:
            if commit.is_committed(area):
                error.add_note(f"The save to {area.parent} was under way; a load completes it, or takes it back.")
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
def _alone(folders: list[Path]) -> Iterator[float]:
    """As `_turns`, with no earlier save left half done."""
    while True:
        for folder in folders:
            recover(folder)
        with _turns(folders) as now:
            if not any(map(is_pending, folders)):
                yield now
                return


@contextlib.contextmanager
def _turns(folders: Iterable[Path]) -> Iterator[float]:
    """Everyone takes them in one order, so that no two wait for each other."""
    distinct = {places.identity(folder): folder.resolve() for folder in folders}
    with contextlib.ExitStack() as stack:
        yield max(stack.enter_context(locks.turn(folder)) for folder in sorted(distinct.values()))


def _areas(folder: Path) -> list[Path]:
    found = folder.glob(f"{STAGING_PREFIX}*")
    return sorted(path for path in found if os.path.isdir(path) and not path.is_symlink())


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


def _missing(folders: Iterable[Path]) -> list[Path]:
    return [path for folder in set(folders) for path in (folder, *folder.parents) if not os.path.lexists(path)]
