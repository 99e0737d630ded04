"""Weight files: what they all offer, and the plain and the compressed safetensors file."""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from ptwm_hf import forks
from ptwm_hf.codec.blob import MAGIC
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import BaseWeight
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container import header, manifest
from ptwm_hf.container.header import Header, Spec
from ptwm_hf.container.manifest import Manifest
from ptwm_hf.container.source import Source
from ptwm_hf.container.stored import CodedTensor, PlainTensor, StoredTensor
from ptwm_hf.errors import CorruptCheckpointError

# The base model's tensor for a name, or None.
BaseLookup = Callable[[str], StoredTensor | None]

_REMEMBERED_FILES, _REMEMBERED_BYTES = 16, 8 << 20  # of headers; parsed, they take several times that
_remembered: dict[bytes, "Parsed"] = {}  # the last used comes last


class Parsed(NamedTuple):
    header: Header
    manifest: Manifest | None
    specs: dict[str, Spec]


class Shard:
    """A weight file. `specs` and `metadata` describe it as if it were plain."""

    format = "safetensors"
    manifest: Manifest | None = None
    checksum: str | None = None  # of a compressed file's header, and so of all of it
    metadata: dict[str, str] | None = None
    specs: dict[str, Spec]

    def __init__(self, source: Source, engine: Engine) -> None:
        self.source, self.engine = source, engine

    def open(self, name: str) -> StoredTensor:
        raise NotImplementedError

    def stored_size(self, name: str) -> int:
        """The bytes that a tensor takes in the file; its share of them where the format does not say."""
        return self.specs[name].size * self.source.size // max(self.plain_size, 1)

    def refuse_unlisted_blobs(self) -> None:
        """In a checkpoint known to be compressed, blobs in a plain file mean that a tool dropped its metadata."""
        for name, spec in self.specs.items() if self.format == "safetensors" else ():
            is_candidate = spec.tag == "U8" and len(spec.shape) == 1 and spec.size > len(MAGIC)
            if is_candidate and self.open(name).read_bytes(0, len(MAGIC)).tobytes() == MAGIC:
                raise CorruptCheckpointError(
                    f"{self.source.name}: tensor {name!r} is compressed, but the file's ptwm metadata is gone"
                )

    @forks.cached_property
    def plain_size(self) -> int:
        return sum(spec.size for spec in self.specs.values())


class PlainShard(Shard):
    def __init__(self, source: Source, engine: Engine, parsed: Parsed) -> None:
        super().__init__(source, engine)
        self.header, self.specs = parsed.header, parsed.specs
        self.metadata = None if self.header.metadata is None else dict(self.header.metadata)

    def open(self, name: str) -> StoredTensor:
        return self._plain(name, None)

    def stored_size(self, name: str) -> int:
        return self.header.entries[name].stop - self.header.entries[name].start

    def span(self, name: str) -> tuple[int, int]:
        entry = self.header.entries[name]
        return self.header.data_start + entry.start, self.header.data_start + entry.stop

    def _plain(self, name: str, checksums: str | None) -> PlainTensor:
        return PlainTensor(self.source, name, self.specs[name], self.engine, self.span(name)[0], checksums)


class CompressedShard(PlainShard):
    """`find_base` is called when a tensor first needs the base model."""

    format = "ptwm_hf"
    manifest: Manifest

    def __init__(self, source: Source, engine: Engine, parsed: Parsed, find_base: Callable[[], BaseLookup]) -> None:
        super().__init__(source, engine, parsed)
        assert parsed.manifest and self.metadata
        self.manifest, self.checksum = parsed.manifest, self.metadata[manifest.CHECKSUM]
        hidden = (*manifest.RESERVED, manifest.PARAMETERS if self.manifest.added_parameters else None)
        self.metadata = {key: value for key, value in self.metadata.items() if key not in hidden} or None
        self._find_base = functools.cache(find_base)

    def open(self, name: str) -> StoredTensor:
        checksum = self.manifest.checksums[name]
        if name not in self.manifest.blobs:
            return self._plain(name, checksum)
        base = functools.partial(self._base_tensor, name)
        return CodedTensor(self.source, name, self.specs[name], self.engine, self.span(name), checksum, base)

    def _base_tensor(self, name: str) -> BaseWeight:
        if self.manifest.base is None:
            raise CorruptCheckpointError("it is stored as a difference, but the file names no base model")
        tensor = self._find_base()(name)
        if tensor is None or tensor.spec[:2] != self.specs[name][:2]:
            raise CorruptCheckpointError(
                f"it needs the base model {self.manifest.base}, and the one found has no such tensor; "
                "pass the original as base_model= (--base-model)"
            )
        tensor.description = f"the base model {self.manifest.base} (read from {tensor.description})"
        return tensor


def parse(source: Source) -> Parsed:
    raw = header.read_raw(source)
    parsed = _parse_again(raw)
    expected = parsed.header.data_start + parsed.header.data_size
    if source.size != expected:
        cause = "truncated; download or copy it again" if source.size < expected else "longer than its header says"
        raise CorruptCheckpointError(f"the file has {source.size:,} bytes instead of {expected:,}: it is {cause}")
    return parsed


def _parse(raw: bytes) -> Parsed:
    plain = header.parse(raw)
    specs = {name: entry.spec for name, entry in plain.entries.items()}
    if not manifest.is_ours(plain.metadata):
        return Parsed(plain, None, specs)
    ours = manifest.parse(plain, raw)
    return Parsed(plain, ours, specs | ours.blobs)


def _parse_again(raw: bytes) -> Parsed:
    """Disk offload opens a file again for every tensor. The key is the content, so nothing goes stale."""
    parsed = _remembered.pop(raw, None) or _parse(raw)
    _remembered[raw] = parsed
    held = 0
    for number, older in enumerate(reversed(list(_remembered))):  # a copy, for other threads change it too
        held += len(older)
        if number >= _REMEMBERED_FILES or (number >= 2 and held > _REMEMBERED_BYTES):  # a file and its base stay
            _remembered.pop(older, None)
    return parsed


_SLACK = 0.02  # bits a parameter, by which the same levels may grow when they are saved under other names
_SHARD_BYTES = 1024  # that each further shard may add


def fits_in_bits(bits: float, sizes: Collection[int], parameters: int) -> bool:
    """Whether weight files of these sizes have that many bits a parameter, or fewer."""
    return sum(sizes) <= (bits + _SLACK) * parameters / 8 + _SHARD_BYTES * (len(sizes) - 1)


def real_bits(shards: Iterable[Shard]) -> float | None:
    """The bits a parameter that the lossy ones among these files take, if there are any."""
    lossy = lossy_recipes(shards)
    return 8 * sum(shard.source.size for shard in lossy) / max(count_parameters(lossy), 1) if lossy else None


def lossy_recipes(shards: Iterable[Shard]) -> dict[Shard, Recipe]:
    return {shard: shard.manifest.recipe for shard in shards if shard.manifest and shard.manifest.recipe.lossy}


def count_parameters(shards: Iterable[Shard]) -> int:
    """A file that holds more than its model's parameters says how many those are."""
    total = 0
    for shard in shards:
        stated = (shard.metadata or {}).get(manifest.PARAMETERS, "")
        elements = sum(math.prod(spec.shape) for spec in shard.specs.values())
        total += min(int(stated), elements) if stated.isdecimal() and len(stated) < 20 else elements
    return total
