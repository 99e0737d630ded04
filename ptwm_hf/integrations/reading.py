"""Opens the files that other libraries ask safetensors for, as the running load or the model would have it."""

import os
from functools import partial
from typing import Any

import torch

from ptwm_hf.api import files
from ptwm_hf.api.files import SafeFile, SafeSlice
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.hub import bases
from ptwm_hf.integrations.offload import BoundPath
from ptwm_hf.integrations.state import LOAD, Load


class LoadSlice(SafeSlice):
    """It holds its load, because a loader reads on other threads."""

    def __init__(self, stored: StoredTensor, file: "LoadFile") -> None:
        super().__init__(stored, file)
        self.load = file.load

    def __getitem__(self, index: Any) -> Any:
        with self.load.noting_errors():
            return super().__getitem__(index)

    def whole(self, device: torch.device) -> torch.Tensor:
        kept = self.load.keep(self.stored, device) if self.load.keep else None
        return super().whole(device) if kept is None else kept


class LoadFile(SafeFile):
    """A file that is opened during a load."""

    def __init__(self, load: Load, shard: Shard, *args: Any, **kwargs: Any) -> None:
        super().__init__(shard, *args, **kwargs)
        self.load = load

    def get_slice(self, name: str) -> LoadSlice:
        return LoadSlice(super().get_slice(name).stored, self)


def open_file(path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> SafeFile | None:
    """None for a plain file, which safetensors reads itself."""
    load = LOAD.get()
    if isinstance(path, BoundPath):
        opener, shard = path.opener, path.opener().lone_shard(FileSource(path))
    elif load and (opened := load.shard_at(path)):
        opener, shard = bases.way_to_open(load.config.base_model if load.config else None, load.arguments), opened
    else:
        opener, shard = bases.opener, files.open_shard(path)
    if shard.format == "safetensors" and not (load and load.keeps_compressed):
        return None
    kind = partial(LoadFile, load) if load else SafeFile
    return kind(shard, *args, opener=opener, **kwargs)


def open_bytes(data: bytes) -> SafeFile | None:
    """During a load, the bytes are one of its files, whose place says where its base model may be."""
    shard, load = files.shard_of_bytes(data), LOAD.get()
    if shard.format == "safetensors":
        return None
    twins = [known for known in load.shards.values() if known.checksum == shard.checksum] if load else []
    return SafeFile(twins[0] if twins and shard.checksum else shard)


def slices_of(load: Load, data: bytes) -> dict[str, LoadSlice] | None:
    """On some mounts a loader reads each of its files whole. It takes slices just as well, which hold nothing."""
    shard = files.shard_of_bytes(data)
    for known in load.shards.values():
        if (known.checksum, known.specs) == (shard.checksum, shard.specs):
            file = LoadFile(load, known)
            return {name: file.get_slice(name) for name in known.specs}
    return None


def views_of(file: SafeFile) -> list[tuple[str, dict[str, object]]]:
    """What `safetensors.deserialize` returns for the plain file."""
    file.check_memory()
    views: list[tuple[str, dict[str, object]]] = []
    for name in file.offset_keys():
        part = file.get_slice(name)
        data = bytearray(part.stored.read_bytes(0, part.stored.size).data)
        views.append((name, {"shape": part.get_shape(), "dtype": part.get_dtype(), "data": data}))
    return views
