"""The index of a sharded checkpoint. Ours records each shard's checksum, which ties a save's files together.

Opens weight files of any format, alone or as the set of shards under an index, with their base models.
"""

import functools
import json
import math
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ptwm_hf import forks, limits
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.tree import Tree
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.container import bounded_json, foreign, header, shard
from ptwm_hf.container.foreign import PickledShard
from ptwm_hf.container.manifest import PARAMETERS, BaseReference
from ptwm_hf.container.shard import BaseLookup, CompressedShard, PlainShard, Shard
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, is_shortage, located

_KEY = "ptwm_hf"
_MIXED = "it is from another save than the index {}; save or download the checkpoint again"


class Index:
    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        with located(self.name):
            self.raw = bounded_json.read(source, "the index")
            source.release()
            header.refuse_lookalike(self.raw[:256])
            self.fields = bounded_json.parse_object(self.raw, "the index", unique_keys=False)
            weight_map, self.metadata = self.fields.get("weight_map"), self.fields.get("metadata") or {}
            if not isinstance(weight_map, dict) or not weight_map or not isinstance(self.metadata, dict):
                raise CorruptCheckpointError("the index has no valid weight_map and metadata")
            self.weight_map: dict[str, str] = weight_map
            self.shards = sorted(map(_shard_name, {f if isinstance(f, str) else None for f in weight_map.values()}))
            ours = self.metadata.get(_KEY, {"shards": {}})
            if not isinstance(ours, dict) or not isinstance(ours.get("shards"), dict):
                raise CorruptCheckpointError("the index's ptwm record is invalid")
            self.checksums, self._original = ours["shards"], ours.get("original")

    def check_shard(self, file: str, shard: Shard) -> None:
        # A shard that was compressed on its own belongs to no save, and may sit under a plain index.
        belongs = shard.checksum if shard.manifest and shard.manifest.index else None
        if self.checksums.get(file) != belongs:
            raise CorruptCheckpointError(f"{shard.source.name}: {_MIXED.format(self.name)}")

    def check(self, shards: Mapping[str, Shard]) -> None:
        """Refuse shards that are not exactly those which the index was written with."""
        for file, opened in shards.items():
            self.check_shard(file, opened)
        if self.checksums and set(self.checksums) != set(self.shards):
            raise CorruptCheckpointError(f"{self.name}: its weight_map leaves out a shard of this checkpoint")
        # Loaders go by what the shards hold, so an index may list more: ours only if the one that it stands for did.
        if self.checksums and any(name not in shards[file].specs for name, file in self.weight_map.items()):
            self.plain({})

    def plain(self, renamed: Mapping[str, str]) -> bytes:
        """The index of the plain checkpoint: the original's very bytes, unless the shards get other names."""
        if any(old != new for old, new in renamed.items()):
            metadata = {key: value for key, value in self.metadata.items() if key in ("total_size", PARAMETERS)}
            return _dump({"metadata": metadata, "weight_map": {n: renamed[f] for n, f in self.weight_map.items()}})
        if not self.checksums:
            return self.raw
        with located(self.name):
            original = bounded_json.unpack(str(self._original), "the original index")
            if bounded_json.parse_object(original, "the original index", unique_keys=False).get("weight_map") != (
                self.weight_map
            ):
                raise CorruptCheckpointError("its weight_map was changed after it was saved")
        return original


def compressed_index(plain: bytes, checksums: Mapping[str, str], parameters: int) -> bytes:
    """The index for the compressed shards of a checkpoint whose index is `plain`."""
    fields = bounded_json.parse_object(plain, "the index", unique_keys=False)
    ours = {"shards": dict(checksums), "original": bounded_json.pack(plain)}
    return _dump(fields | {"metadata": {PARAMETERS: parameters, **(fields.get("metadata") or {}), _KEY: ours}})


def _shard_name(name: str | None) -> str:
    """`name`, if it cannot leave its folder on any system."""
    if not name or re.search(r"^/|^.:|[\\\0\ud800-\udfff]", name) or ".." in name.split("/"):
        raise CorruptCheckpointError(f"the file name {str(name)[:200]!r} leads outside the checkpoint's folder")
    return name


def _dump(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()


# locate(base, source, moved): each tree and entry file where the base model that `source` names may be.
# `moved` is where the user says that it is now.
Locate = Callable[[BaseReference, Source, str | None], list[tuple[Tree, str]]]

_ORIGINALS: dict[int, int] = {}  # disk offload opens a file again for every tensor


@dataclass(frozen=True)
class Opener:
    """How files are opened. `chain` holds the files that are waiting on this one as their base."""

    engine: Engine
    locate: Locate
    moved_base: str | None = None
    allow_pickles: bool = False
    chain: tuple[object, ...] = ()
    _bases: dict[object, list["WeightSet"]] = field(default_factory=dict, init=False, compare=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, compare=False)

    def fresh(self) -> "Opener":
        """An opener as a later load will have it: it knows no base yet, and is told of none that has moved."""
        return Opener(self.engine, self.locate)

    def shard(self, source: Source) -> Shard:
        with located(source.name):
            if self.allow_pickles and source.name.endswith((".bin", ".pt", ".pth")):
                return PickledShard(source, self.engine)
            if native := foreign.open_native(source, self.engine):
                return native
            parsed = shard.parse(source)
            if parsed.manifest:
                find_base = functools.partial(self._base_lookup, parsed.manifest.base, source)
                return CompressedShard(source, self.engine, parsed, find_base)
            return foreign.open_safetensors(source, self.engine, parsed) or PlainShard(source, self.engine, parsed)

    def lone_shard(self, source: Source) -> Shard:
        """As `shard`, but checked against the index beside it, for loaders that open shards one by one."""
        opened = self.shard(source)
        if opened.manifest and opened.manifest.index and source.path:
            folder, file = os.path.split(source.path)
            path = os.path.join(folder, opened.manifest.index)
            if os.path.exists(path):
                status = os.stat(path)
                index = _cached_index(path, status.st_ino, status.st_size, status.st_ctime_ns)
                if file in index.shards:
                    index.check_shard(file, opened)
        return opened

    def base(self, reference: BaseReference, source: Source) -> "WeightSet":
        """The base model that the file `source` names. The shards of a checkpoint share it."""
        with self._lock:
            key = reference, os.path.dirname(source.path or source.name)
            if key not in self._bases:
                self._bases[key] = self._candidates(reference, source)
            candidates = self._bases[key]
        return candidates[0] if len(candidates) == 1 else _original(candidates, source, self.engine)

    def lineage(self, shards: Iterable[Shard], local_only: bool = False) -> Iterator[tuple[int, "WeightSet"]]:
        """The base models of these shards, their bases, and so on, each with its distance from the shards.

        Shards that were converted one by one may have different bases. `local_only` stops at a base on the Hub.
        """
        seen = set()
        for opened in shards:
            reference = opened.manifest.base if opened.manifest else None
            if reference and reference not in seen and (reference.path or not local_only):
                seen.add(reference)
                with located(opened.source.name):
                    base = self.base(reference, opened.source)
                    yield 1, base
                    for distance, older in base.opener.lineage(base.shards.values(), local_only):
                        yield distance + 1, older

    def ancestors(self, shards: Iterable[Shard]) -> list["WeightSet"]:
        return [base for _, base in self.lineage(shards)]

    def _candidates(self, reference: BaseReference, source: Source) -> list["WeightSet"]:
        chain = (*self.chain, _identity(source))
        limits.check("the length of the chain of base models", len(chain), limits.BASE_CHAIN)
        found, errors = [], []
        for tree, entry in self.locate(reference, source, self.moved_base):
            try:
                weights = WeightSet(tree, entry, replace(self, moved_base=None, chain=chain))
            except PtwmError as error:
                errors.append(error)
                continue
            if not any(_identity(opened.source) in chain for opened in weights.shards.values()):
                found.append(weights)
            elif self.moved_base:  # the checkpoint itself, named as the base of later saves
                return replace(self, moved_base=None)._candidates(reference, source)
            else:
                errors.append(CorruptCheckpointError(f"its base models form a cycle, through {tree.label}"))
        if not found:
            raise errors[0]
        return found

    def _base_lookup(self, reference: BaseReference | None, source: Source) -> BaseLookup:
        assert reference
        return self.base(reference, source).counterpart


class WeightSet:
    """One model's weights: a single file, or an index with its shards, checked against each other."""

    def __init__(self, tree: Tree, entry: str, opener: Opener) -> None:
        self.entry, self.opener, self.folder = entry, opener, posixpath.dirname(entry)
        self.index = Index(_require(tree, entry)) if names.is_index(entry) else None
        files = self.index.shards if self.index else [posixpath.basename(entry)]
        self.shards = {file: opener.shard(_require(tree, self.name_of(file))) for file in files}
        if self.index:
            self.index.check(self.shards)
        self.homes = {name: opened for opened in self.shards.values() for name in opened.specs}

    def name_of(self, file: str) -> str:
        """A shard's name in the tree."""
        return posixpath.normpath(posixpath.join(self.folder, file))

    @property
    def files(self) -> set[str]:
        return {self.entry, *map(self.name_of, self.shards)}

    @forks.cached_property
    def parameters(self) -> int:
        return sum(math.prod(spec.file_shape) for opened in self.shards.values() for spec in opened.specs.values())

    @property
    def sources(self) -> list[Source]:
        """Its shards, and its index."""
        return [*(opened.source for opened in self.shards.values()), *([self.index.source] if self.index else ())]

    @property
    def paths(self) -> list[str]:
        return [str(source.path) for source in self.sources]

    def counterpart(self, name: str) -> StoredTensor | None:
        """The tensor called `name`, give or take the prefix that a task head puts before its base model."""
        for candidate in (name, name.partition(".")[2], self._by_suffix.get(name)):
            if candidate in self.homes:
                return self.homes[candidate].open(candidate)
        return None

    def ancestors(self) -> list["WeightSet"]:
        return self.opener.ancestors(self.shards.values())

    def chain_length(self) -> int:
        """How many base models lie behind it, along the longest way."""
        return max((distance for distance, _ in self.opener.lineage(self.shards.values())), default=0)

    @forks.cached_property
    def _by_suffix(self) -> dict[str, str]:
        return {name.partition(".")[2]: name for name in sorted(self.homes)}


def _require(tree: Tree, name: str) -> Source:
    try:
        source = tree.find(name)
    except OSError as error:
        if is_shortage(error):
            raise
        raise PtwmError(f"{tree.label}: cannot read {name!r} ({error.strerror or error})") from error
    if source is None:
        raise CorruptCheckpointError(f"{tree.label}: {name!r} is missing; download or save the checkpoint again")
    return source


def _identity(source: Source) -> object:
    return source.identity or source.name


def _original(candidates: list[WeightSet], source: Source, engine: Engine) -> WeightSet:
    """The first candidate that has the tensors which `source` was saved against, going by their hashes."""
    files = [source, *(opened.source for weights in candidates for opened in weights.shards.values())]
    key = hash(tuple((file.path, file.size, file.modified) for file in files))
    if key not in _ORIGINALS:
        parsed = shard.parse(source)
        left = {
            number: CompressedShard(source, engine, parsed, functools.partial(getattr, weights, "counterpart"))
            for number, weights in enumerate(candidates)
        }
        for name in sorted(parsed.specs, key=lambda name: parsed.specs[name].size):
            if len(left) > 1:
                left = {number: trial for number, trial in left.items() if _reads(trial.open(name))} or left
        _ORIGINALS[key] = min(left)
    return candidates[_ORIGINALS[key]]


def _reads(tensor: StoredTensor) -> bool:
    try:
        tensor.read_bytes(0, min(tensor.size, tensor.spec.element.size))
    except PtwmError:
        return False
    return True


@functools.lru_cache(2)
def _cached_index(path: str, *version: int) -> Index:
    return Index(FileSource(path))
