"""The index of a sharded checkpoint. Ours records each shard's checksum, which ties a save's files together."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ptwm_hf.container import bounded_json, header
from ptwm_hf.container.manifest import PARAMETERS
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import Source
from ptwm_hf.errors import CorruptCheckpointError, located

_KEY = "ptwm_hf"
_MIXED = "it is from another save than the index {}; save or download the checkpoint again"


class Index:
    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        with located(self.name):
            self.raw = bounded_json.read(source, "the index")
            source.release()
            header.explain(self.raw[:256])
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
        for file, shard in shards.items():
            self.check_shard(file, shard)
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


def compressed(plain: bytes, checksums: Mapping[str, str], parameters: int) -> bytes:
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
