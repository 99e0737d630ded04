"""Compresses a repo in the Hugging Face cache, which the client then uses as before.

A snapshot's file is a link to `blobs/HASH`, and the client takes any link that leads somewhere for a finished download.
The compressed form is a twin, `blobs/HASH.ptwm-METHOD`, and the link is turned to it: a hash never names other bytes.

Each shard is compressed on its own, under the index as it was. So one twin serves every revision, and a snapshot loads
whichever of its links are turned. The config gets its guard before any weight is compressed, and loses it last.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy
from huggingface_hub.utils import WeakFileLock

from ptwm_hf.checkpoint import conversion, disk, guard, in_place, locks, names, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.tree import STAGING_PREFIX
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource
from ptwm_hf.container.writer import Advance
from ptwm_hf.errors import PtwmError


@contextlib.contextmanager
def opened(repo: Path) -> Iterator[None]:
    """Keeps other runs out of `repo`, and clears away what a killed or failed one has left."""
    if not (repo / "blobs").is_dir():
        yield
        return
    with locks.turn(repo / "blobs"):
        for draft in (repo / "blobs").glob(f"{STAGING_PREFIX}*.tmp"):
            draft.unlink()
        try:
            yield
        finally:
            _collect(repo)


def convert(repo: Path, folder: Path, model: WeightSet, recipe: Recipe | None, advance: Advance) -> bool:
    """Convert `model`, in `folder` of a snapshot. False if there was nothing to do."""
    due = {
        file: shard
        for file, shard in model.shards.items()
        if in_place.needs_converting(shard, recipe) and (names.is_twin(folder / file) or not shard.manifest)
    }
    blobs = {
        folder / file: _other_form(repo, folder / file, shard, model, recipe, advance) for file, shard in due.items()
    }
    config = folder / names.CONFIG
    # The config may have been downloaded after the weights were compressed.
    if (due and recipe) or names.is_twin(config) or any(names.is_twin(folder / file) for file in model.shards):
        text = in_place.config_after(folder, set(due) and model.files, compressed=bool(recipe))
        if text is not None:
            guarded = {config: _other_config(repo, config, text)}
            blobs = guarded | blobs if recipe else blobs | guarded
    _turn_links(repo, blobs)
    _collect(repo)
    return bool(blobs)


def _blob_of(repo: Path, link: Path) -> Path:
    blob = link.parent.resolve() / os.readlink(link) if link.is_symlink() else link
    if not link.is_symlink() or not blob.parent.samefile(repo / "blobs"):
        raise PtwmError(f"{link}: it is not a link to one of the repo's blobs")
    return repo / "blobs" / blob.name


def _named(blob: Path, form: str | None) -> Path:
    original = blob.name.partition(names.TWIN)[0]
    return blob.with_name(f"{original}{names.TWIN}{form}" if form else original)


def _other_form(
    repo: Path, link: Path, shard: Shard, model: WeightSet, recipe: Recipe | None, advance: Advance
) -> Path:
    """The blob that `link` is to lead to, verified. One that this repo or another has already is used again."""
    old = _blob_of(repo, link)
    new = _named(old, recipe.method if recipe else None)
    for known in (new, *repo.parent.glob(f"models--*/blobs/{new.name}")):
        with contextlib.suppress(PtwmError, OSError):
            in_place.compare(shard, model.opener.shard(FileSource(known)))
            if known != new:
                os.link(known.resolve(), new)
            advance(shard.plain_size)
            return new
    with staging.replacing(new) as draft:
        conversion.convert_shard(shard, None, disk.create(draft, disk.mode_of(old)), Target(recipe), advance)
        in_place.compare(shard, model.opener.shard(FileSource(draft)))
        disk.inherit(draft, old)
    return new


def _other_config(repo: Path, link: Path, text: bytes) -> Path:
    old = _blob_of(repo, link)
    with staging.replacing(new := _named(old, "guarded" if guard.remove(text) != text else None)) as draft:
        disk.create(draft, disk.mode_of(old)).write_bytes(text)
        disk.inherit(draft, old)
    return new


def _turn_links(repo: Path, blobs: dict[Path, Path]) -> None:
    """In order, and all or none."""
    turned: list[tuple[Path, str]] = []
    disk.flush(repo / "blobs")
    try:
        for link, blob in blobs.items():
            before = os.readlink(link)
            _point(repo, link, os.path.join(os.path.dirname(before), blob.name))
            turned.append((link, before))
    except OSError:
        for link, before in reversed(turned):
            _point(repo, link, before)
        raise


def _point(repo: Path, link: Path, target: str) -> None:
    """The draft is made outside the snapshots, where a stray link would make `hf cache` call the repo corrupt."""
    (draft := repo / "blobs" / f"{STAGING_PREFIX}{secrets.token_hex(8)}.tmp").symlink_to(target)
    try:
        os.replace(draft, link)
    finally:
        draft.unlink(missing_ok=True)
    disk.flush(link.parent)


def _collect(repo: Path) -> None:
    """Of each blob and its twins, remove those that no snapshot uses. Blobs without a twin are not ours to judge."""
    twins = sorted((repo / "blobs").glob(f"*{names.TWIN}*"))
    twins = [twin for twin in twins if not twin.name.startswith(STAGING_PREFIX)]
    used = _used(repo)
    for original in {_named(twin, None) for twin in twins if twin.name in used}:
        if os.path.lexists(original) and original.name not in used:
            lock = repo.parent / ".locks" / repo.name / f"{original.name}.lock"
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):  # the client holds it while it links a new revision to the blob
                if original.name not in _used(repo):
                    _remove(original)
    for twin in twins:
        if twin.name not in used:
            _remove(twin)


def _used(repo: Path) -> set[str]:
    paths = (
        os.path.join(folder, name) for folder, _, files in os.walk(repo / "snapshots", onerror=_raise) for name in files
    )
    return {os.path.basename(os.readlink(path)) for path in paths if os.path.islink(path)}


def _raise(error: OSError) -> None:
    raise error


def _remove(blob: Path) -> None:
    if not blob.is_symlink():
        FileSource.let_go(blob)
        blob.unlink(missing_ok=True)
    elif "cache_dir" in DeleteCacheStrategy.__dataclass_fields__:  # it leads to the store that all repos share
        none: frozenset[Path] = frozenset()
        DeleteCacheStrategy(0, frozenset([blob]), none, none, none, cache_dir=blob.parents[2]).execute()
