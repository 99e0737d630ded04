"""Compresses a repo in the Hugging Face cache, which the client then uses as before.

A snapshot's file is a link to `blobs/HASH`, and the client takes any link that leads somewhere for a finished download.
In this module *blob* is the Hub's word for such a file, and not one tensor's bytes. Its compressed *twin* is
`blobs/HASH.ptwm-METHOD`, and the link is repointed to that, so a hash never names other bytes. A blob and its twins are
the *forms* of one file.

Each shard is compressed on its own, under the index as it was. So one twin serves every revision, and a snapshot loads
whichever of its links are repointed. The config gets its guard before any weight is compressed, and loses it last.

The original is removed under the client's lock, once no revision or repo uses it. Repos that share a file share its
twin by hard links. In a cache without links, the snapshot's files are converted as in any folder, and
`checkpoint.origins` records which in the repo's `.ptwm-in-place` folder.
"""

import contextlib
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy
from huggingface_hub.utils import WeakFileLock

from ptwm_hf.checkpoint import conversion, disk, guard, in_place, locks, names, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.safeguard import Dependents, Safeguard, require_same_file, verify
from ptwm_hf.checkpoint.tree import STAGING_PREFIX
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.recipe import METHODS, Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource
from ptwm_hf.container.writer import Advance
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, skipping_unreadable

_GUARDED = "guarded"  # the form of a config's twin
# Before a blob goes, all of the repo's links are read again. With thousands of tiny files that would take quadratic
# time. So with more than a few links, blobs are removed in batches, whose size grows with the number of links.
_FEW_LINKS, _BATCH_BYTES_PER_LINK = 50, 16 << 10


def forms_of(blob: Path) -> list[Path]:
    """Return the path of the original that `blob` is or stands for, and of each twin that it could have."""
    return [_path_of_form(blob, form) for form in (None, *METHODS, _GUARDED)]


class Caches:
    """The blobs of the caches that one run converts, listed once, and the way to lock one of their repos."""

    def __init__(self, repos: Iterable[Path], dependents: Dependents, opener: Opener) -> None:
        self.dependents, self.opener = dependents, opener
        # Of all repos in these caches. Those that shared a file share its other form too, by a hard link.
        self.blobs_by_name: dict[str, list[Path]] = defaultdict(list)
        self._drafts: dict[disk.Identity | None, list[Path]] = defaultdict(list)
        stores = (store for cache in {repo.parent for repo in repos} for store in cache.glob("models--*/blobs"))
        for identity, store in {disk.identity(store): store for store in stores}.items():
            for path in store.glob("*"):
                if not path.name.startswith(STAGING_PREFIX):
                    self.blobs_by_name[path.name].append(path)
                elif path.suffix == ".tmp":
                    self._drafts[identity].append(path)

    @contextlib.contextmanager
    def locked(self, path: Path, may_remove: bool, notes: list[str]) -> Iterator["Repo"]:
        """Keep other runs away from a repo's blobs, and clear away what a killed or failed one has left.

        Without `may_remove`, no blob goes. `notes` gets a line for each unused blob that stays all the same.
        """
        with locks.folder_lock(path / "blobs") if (path / "blobs").is_dir() else contextlib.nullcontext():
            for draft in self._drafts.pop(disk.identity(path / "blobs"), ()):
                draft.unlink(missing_ok=True)
            repo = Repo(path, self, may_remove, notes)
            try:
                yield repo
            finally:
                repo.remove_unused_forms()


class Repo:
    """A cached repo whose blobs no other run is changing."""

    def __init__(self, path: Path, caches: Caches, may_remove: bool, notes: list[str]) -> None:
        self.path, self._blobs, self._caches = path, path / "blobs", caches
        self._may_remove, self._notes = may_remove, notes
        self._batch_bytes = _BATCH_BYTES_PER_LINK * (len(self._linked_blobs()) - _FEW_LINKS)
        self._compared: set[frozenset[str]] = set()  # pairs of blobs that stand for the same file
        self._replaced: list[Path] = []  # blobs that links no longer lead to
        self._replaced_bytes = 0

    def convert(
        self, folder: Path, sets: Sequence[WeightSet], recipe: Recipe | None, with_config: bool, advance: Advance
    ) -> bool:
        """Convert `sets`, in `folder` of a snapshot, all or none. False if there was nothing to do."""
        shards = {folder / file: shard for weights in sets for file, shard in weights.shards.items()}
        to_convert = {link: shard for link, shard in shards.items() if in_place.needs_converting(shard, recipe)}
        files, config = {name for weights in sets for name in weights.files}, folder / names.CONFIG
        config_text = None
        if with_config and (recipe or names.is_twin(config)):  # a guard that was published stays
            config_text = in_place.config_after(folder, files, compressed=bool(recipe))
        old = {link: self._blob_of(link) for link in to_convert}
        if config_text is not None:
            old[config] = self._blob_of(config)
        safeguard = Safeguard(self._caches.opener, self._caches.dependents, originals=sets)
        safeguard.check(old)
        new = {link: self._converted_weights(old[link], shard, recipe, advance) for link, shard in to_convert.items()}
        if config_text is not None:
            new_config = {config: self._converted_config(old[config], config_text)}
            new = (new_config | new) if recipe else (new | new_config)  # the guard comes first, and goes last
        safeguard.require_unchanged()
        self._repoint_links(new)
        self._replaced += old.values()
        self._replaced_bytes += disk.bytes_on_disk(old.values())
        return bool(new)

    def remove_replaced_blobs(self) -> None:
        """Remove the blobs that links no longer lead to, so that the next model has their room."""
        if self._replaced_bytes >= self._batch_bytes:
            self._remove_unused(self._replaced, set(self._linked_blobs()))
            self._replaced, self._replaced_bytes = [], 0

    def remove_unused_forms(self) -> None:
        """Remove each unused form of a blob that the repo uses. Other blobs are not ours to judge."""
        used = set(self._linked_blobs())
        self._remove_unused([form for name in sorted(used) for form in forms_of(self._blobs / name)], used)

    def _blob_of(self, link: Path) -> Path:
        """Return the blob that a snapshot's link leads to, or raise if it leads elsewhere."""
        steps = disk.link_chain(link)
        if len(steps) < 2 or not disk.is_same(steps[1].parent, self._blobs):
            raise PtwmError(f"{link}: it is not a link to one of the repo's blobs")
        return self._blobs / steps[1].name

    def _converted_weights(self, old: Path, shard: Shard, recipe: Recipe | None, advance: Advance) -> Path:
        """Return the form of the weight file `old` that `recipe` asks for, writing it if need be."""

        def write(draft: Path) -> None:
            conversion.convert_shard(shard, None, draft, Target(recipe, is_in_place=True), advance)

        return self._make_form(old, _path_of_form(old, recipe.method if recipe else None), write)

    def _converted_config(self, old: Path, text: bytes) -> Path:
        """Return the form of the config `old` that has this `text`, writing it if need be."""
        new = _path_of_form(old, _GUARDED if guard.remove(text) != text else None)
        if new == old:
            raise PtwmError(f"{old}: this config was edited since it got its guard; download the model again")
        return self._make_form(old, new, lambda draft: draft.write_bytes(text))

    def _make_form(self, old: Path, new: Path, write: Callable[[Path], object]) -> Path:
        """Make `new` a blob that stands for the same file as `old`. One that is there already is used again."""
        is_config = _path_of_form(old, _GUARDED) in (old, new)
        if not self._reuse(old, new, is_config):
            self._refuse_if_needed(new, is_config)
            with staging.replacing(new) as draft:
                write(disk.create(draft, disk.mode_of(old)))
                self._require_same(old, draft, is_config)
                disk.copy_attributes(draft, old)
            self._caches.blobs_by_name[new.name].append(new)
        self._compared.add(frozenset([old.name, new.name]))
        return new

    def _reuse(self, old: Path, new: Path, is_config: bool) -> bool:
        """Use a blob of the name `new`, here or in another repo, if there is one that stands for the same file."""
        elsewhere = [] if is_config else reversed(self._caches.blobs_by_name[new.name])
        for known in (new, *elsewhere):
            with skipping_unreadable():
                self._require_same(old, known, is_config)
                if known != new:
                    os.link(known.resolve(), new)
                return True
        return False

    def _refuse_if_needed(self, blob: Path, is_config: bool) -> None:
        """Raise if `blob`, whose content is not what its name says, is whole and in use, and so may not be replaced."""
        if not os.path.exists(blob):
            return
        if self._may_remove and blob.name not in self._linked_blobs() and not self._is_needed_elsewhere(blob):
            return
        with contextlib.suppress(CorruptCheckpointError):
            if not is_config:
                verify(self._caches.opener.shard(FileSource(blob)))
            raise PtwmError(f"{blob}: another model uses it, and it differs from this one's file of the same hash")

    def _require_same(self, old: Path, new: Path, is_config: bool) -> None:
        """Raise unless the two blobs hold the same file, apart from compression and the guard."""
        if not is_config:
            require_same_file(*(self._caches.opener.shard(FileSource(path)) for path in (old, new)))
        elif guard.remove(old.read_bytes()) != guard.remove(new.read_bytes()):
            raise PtwmError(f"{old}: it differs from {new.name}")

    def _repoint_links(self, blobs: dict[Path, Path]) -> None:
        """Point each link at its blob, in order, and all or none."""
        repointed: list[tuple[Path, str]] = []
        disk.flush(self._blobs)
        try:
            for link, blob in blobs.items():
                before = os.readlink(link)
                self._replace_link(link, os.path.join(os.path.dirname(before), blob.name))
                repointed.append((link, before))
        except OSError:
            for link, before in reversed(repointed):
                self._replace_link(link, before)
            raise

    def _replace_link(self, link: Path, target: str) -> None:
        """Replace a link. The draft lies among the blobs, since `hf cache` rejects a snapshot with a stray link."""
        draft = self._blobs / f"{STAGING_PREFIX}{secrets.token_hex(8)}.tmp"
        draft.symlink_to(target)
        try:
            os.replace(draft, link)
        finally:
            draft.unlink(missing_ok=True)
        disk.flush(link.parent)

    def _remove_unused(self, blobs: Iterable[Path], used: set[str]) -> None:
        """Remove each of `blobs` that no link uses, and whose replacement has been verified."""
        for blob in dict.fromkeys(blobs):
            if blob.name in used or not os.path.exists(blob) or self._is_needed_elsewhere(blob):
                continue
            if not self._may_remove:
                self._notes.append(f"{blob} stays, since other caches may use its folder; remove it if none does")
                continue
            if not self._has_verified_replacement(blob, used):
                self._notes.append(f"{blob} stays, since the file that stands in for it is damaged or differs")
                continue
            lock = self.path.parent / ".locks" / self.path.name / f"{_path_of_form(blob, None).name}.lock"
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):  # the client holds it while it links a new revision to the blob
                if os.path.getsize(blob) < self._batch_bytes or blob.name not in self._linked_blobs():
                    self._remove(blob)

    def _has_verified_replacement(self, blob: Path, used: set[str]) -> bool:
        """Tell whether a form of `blob` that is in use has been read back, and stands for the same file."""
        for other in (form for form in forms_of(blob) if form.name in used):
            with skipping_unreadable():
                if frozenset([blob.name, other.name]) not in self._compared:
                    self._require_same(blob, other, is_config=_path_of_form(blob, _GUARDED) in (blob, other))
                return True
        return False

    def _is_needed_elsewhere(self, blob: Path) -> bool:
        """Tell whether any surveyed file needs `blob` now. Another run may have changed its links since."""
        dependents, own = self._caches.dependents, disk.dir_entry(blob)
        for form in (blob, *forms_of(blob)):
            for use in reversed(dependents.of(form)):  # repos are converted in order, so the last is the likeliest
                if own in map(disk.dir_entry, disk.link_chain(use.opened)):
                    return True
        return False

    def _linked_blobs(self) -> list[str]:
        """Return the name of the blob that each link in the repo's snapshots leads to."""
        found = os.walk(self.path / "snapshots", onerror=_raise)
        paths = (os.path.join(folder, name) for folder, _, files in found for name in files)
        return [os.path.basename(os.readlink(path)) for path in paths if os.path.islink(path)]

    def _remove(self, blob: Path) -> None:
        """Delete a blob, or have the client delete it if it lies in the store that all repos share."""
        if not blob.is_symlink():
            FileSource.let_go(blob)
            blob.unlink(missing_ok=True)
        elif "cache_dir" in DeleteCacheStrategy.__dataclass_fields__:  # it leads to the store that all repos share
            none: frozenset[Path] = frozenset()
            DeleteCacheStrategy(0, frozenset([blob]), none, none, none, cache_dir=self.path.parent).execute()


def _path_of_form(blob: Path, form: str | None) -> Path:
    """Return the path of a blob's twin of that `form`, or with None, of its original."""
    original = blob.name.partition(names.TWIN)[0]
    return blob.with_name(f"{original}{names.TWIN}{form}" if form else original)


def _raise(error: OSError) -> None:
    raise error
