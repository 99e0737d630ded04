"""Opens weight files of any format, alone or as the set of shards under an index, with their base models."""

import functools
import math
import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ptwm_hf import limits
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.index import Index
from ptwm_hf.checkpoint.tree import Tree
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.container import foreign, shard
from ptwm_hf.container.manifest import BaseReference
from ptwm_hf.container.pickled import PickledShard
from ptwm_hf.container.shard import BaseLookup, CompressedShard, PlainShard, Shard
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, UnsupportedFormatError, located

# locate(base, source, moved): the tree and the entry file of the base model that `source` names.
# `moved` is where the user says that it is now.
Locate = Callable[[BaseReference, Source, str | None], tuple[Tree, str]]


@dataclass(frozen=True)
class Opener:
    """How files are opened. `chain` holds the files that are waiting on this one as their base."""

    engine: Engine
    locate: Locate
    moved_base: str | None = None
    allow_pickles: bool = False
    chain: tuple[str, ...] = ()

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
        """The base model that the file `source` names."""
        chain = (*self.chain, _identity(source))
        limits.check("the length of the chain of base models", len(chain), limits.BASE_CHAIN)
        tree, entry = self.locate(reference, source, self.moved_base)
        weights = WeightSet(tree, entry, replace(self, moved_base=None, chain=chain))
        if any(_identity(opened.source) in chain for opened in weights.shards.values()):
            if self.moved_base:  # the checkpoint itself, named as the base of later saves
                return replace(self, moved_base=None).base(reference, source)
            raise CorruptCheckpointError(f"its base models form a cycle, through {tree.label}")
        return weights

    def ancestors(self, shards: Iterable[Shard]) -> list["WeightSet"]:
        """The base model of these shards, that one's base, and so on."""
        for opened in shards:
            if opened.manifest and opened.manifest.base:
                with located(opened.source.name):
                    base = self.base(opened.manifest.base, opened.source)
                    return [base, *base.ancestors()]
        return []

    def _base_lookup(self, reference: BaseReference | None, source: Source) -> BaseLookup:
        assert reference
        return self.base(reference, source).counterpart


class WeightSet:
    """One model's weights: a single file, or an index with its shards, checked against each other."""

    def __init__(self, tree: Tree, entry: str, opener: Opener) -> None:
        self.entry, self.opener, self.folder = entry, opener, posixpath.dirname(entry)
        self.index = Index(_require(tree, entry)) if names.is_index(entry) else None
        files = self.index.shards if self.index else [posixpath.basename(entry)]
        self.shards = {file: opener.shard(_require(tree, posixpath.join(self.folder, file))) for file in files}
        if self.index:
            self.index.check(self.shards)
        self.homes = {name: opened for opened in self.shards.values() for name in opened.specs}

    @property
    def files(self) -> set[str]:
        return {self.entry, *(posixpath.join(self.folder, file) for file in self.shards)}

    @functools.cached_property
    def parameters(self) -> int:
        return sum(math.prod(spec.file_shape) for opened in self.shards.values() for spec in opened.specs.values())

    @property
    def paths(self) -> list[str]:
        return [str(opened.source.path) for opened in self.shards.values()]

    def counterpart(self, name: str) -> StoredTensor | None:
        """The tensor called `name`, give or take the prefix that a task head puts before its base model."""
        for candidate in (name, name.partition(".")[2], self._by_suffix.get(name)):
            if candidate in self.homes:
                return self.homes[candidate].open(candidate)
        return None

    def ancestors(self) -> list["WeightSet"]:
        return self.opener.ancestors(self.shards.values())

    @functools.cached_property
    def _by_suffix(self) -> dict[str, str]:
        return {name.partition(".")[2]: name for name in sorted(self.homes)}


def entries(tree: Tree, files: list[str]) -> list[str]:
    """The entry file of each set of weights among `files`. Other formats count only where safetensors is absent."""
    weights = [name for name in files if names.is_weights(name)]
    folders = {posixpath.dirname(name) for name in weights if names.is_safetensors(name)}
    weights = [name for name in weights if names.is_safetensors(name) or posixpath.dirname(name) not in folders]
    if not weights:
        gguf = any(name.lower().endswith(".gguf") for name in files)
        found = "only GGUF weights, which ptwm_hf does not read" if gguf else "no weights"
        raise UnsupportedFormatError(f"{tree.label}: it has {found}; expected *.safetensors or pytorch_model.bin")
    listed = {
        posixpath.join(posixpath.dirname(name), file)
        for name in weights
        if names.is_index(name)
        for file in Index(_require(tree, name)).shards
    }
    return [name for name in weights if name not in listed]


def open_all(tree: Tree, files: list[str], opener: Opener) -> list[WeightSet]:
    found = [WeightSet(tree, entry, opener) for entry in entries(tree, files)]
    for weights in found:
        for opened in weights.shards.values():
            if not weights.index and opened.manifest and opened.manifest.index:
                raise CorruptCheckpointError(
                    f"{opened.source.name}: its index {opened.manifest.index} is missing, or does not list it"
                )
    return found


def _require(tree: Tree, name: str) -> Source:
    try:
        source = tree.find(name)
    except OSError as error:
        raise PtwmError(f"{tree.label}: cannot read {name!r} ({error.strerror or error})") from error
    if source is None:
        raise CorruptCheckpointError(f"{tree.label}: {name!r} is missing; download or save the checkpoint again")
    return source


def _identity(source: Source) -> str:
    return os.path.realpath(source.path) if source.path else source.name


@functools.lru_cache(2)
def _cached_index(path: str, *version: int) -> Index:
    return Index(FileSource(path))
