"""Tells how a file came to be compressed, so that the undo takes back only what `--in-place` did.

In a folder, the file itself tells. A cache holds what its authors published, whatever that looks like, so there it
takes a record of ours: a blob's twin, or where the cache has no links, an empty file in the repo's `RECORDS` folder.
"""

import contextlib
import enum
import hashlib
import os
from pathlib import Path

from ptwm_hf.checkpoint import disk, names
from ptwm_hf.checkpoint.discovery import repo_around
from ptwm_hf.checkpoint.tree import RECORDS
from ptwm_hf.container import writer
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard

_WAS_PLAIN = ".was-plain"  # ends the name of a record


class Origin(enum.Enum):
    PLAIN = enum.auto()
    IN_PLACE = enum.auto()
    SAVED = enum.auto()  # saved, converted to a copy, or published compressed


def origin_of(shard: Shard) -> Origin:
    if shard.format == "safetensors":
        return Origin.PLAIN
    path = Path(shard.source.name)
    if repo_around(path):
        is_in_place = was_cached_plain(shard)
    else:
        is_in_place = has_in_place_form(shard) and not _is_as_downloaded(path)
    return Origin.IN_PLACE if is_in_place else Origin.SAVED


def has_in_place_form(shard: Shard) -> bool:
    """Whether `shard` stands for a plain file, exactly, and was not written as a copy of it."""
    record_plain = shard.manifest
    return bool(
        record_plain
        and record_plain.original_header
        and not record_plain.recipe.lossy
        and not writer.is_copy(record_plain)
    )


def was_cached_plain(shard: Shard) -> bool:
    """Whether a compressed file in a cache was compressed there, and not by whoever published it."""
    path = Path(shard.source.name)
    if names.is_twin(path):
        return True
    record_plain = _record_of(Path(os.path.realpath(path)))
    return bool(record_plain and record_plain.exists() and has_in_place_form(shard))


def record_plain(path: Path) -> None:
    """Note that the plain file `path` is about to be compressed, if it lies in a cache."""
    if note := _record_of(path):
        disk.copy_attributes(disk.create(note), path)
        disk.flush(note.parent)


def has_records(folder: Path) -> bool:
    return bool((records := _records_of(folder)) and records.is_dir())


def drop_stale_records(folder: Path) -> None:
    """Remove the records of those files in a snapshot's `folder` that are not compressed."""
    if not ((records := _records_of(folder)) and records.is_dir()):
        return
    for note in records.glob(f"*{_WAS_PLAIN}"):
        if not is_marked(folder / note.stem):
            note.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.removedirs(records)  # as far as they are empty


def is_downloaded(path: str) -> bool:
    """Whether a file lies in the Hub cache, or in a folder that `hf download --local-dir` filled."""
    for form in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
        for folder in form.parents:
            if folder.name in ("snapshots", "blobs") and folder.parent.name.startswith("models--"):
                return True
        if _download_note(form):
            return True
    return False


def _is_as_downloaded(path: Path) -> bool:
    """Whether `hf download --local-dir` brought these very bytes. Its note holds their hash."""
    if not (note := _download_note(Path(os.path.realpath(path)))):
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() in note.read_bytes()


def _download_note(path: Path) -> Path | None:
    notes = (folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata" for folder in path.parents)
    return next(filter(os.path.exists, notes), None)


def _record_of(file: Path) -> Path | None:
    records = _records_of(file.parent)
    return records / f"{file.name}{_WAS_PLAIN}" if records else None


def _records_of(folder: Path) -> Path | None:
    """Where the records of a snapshot's `folder` are kept. None for any other folder."""
    place, repo = folder.resolve(), repo_around(folder)
    if repo and place.is_relative_to(repo / "snapshots"):
        return repo / RECORDS / place.relative_to(repo / "snapshots")
    return None
