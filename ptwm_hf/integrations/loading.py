"""The part of a load that is the same for every library.

The library does the loading. Before it reads, we open and check the checkpoint's files. It then gets them from the
patched safetensors. Afterwards, we note on the model how it saves.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf import progress
from ptwm_hf.api import files, is_kept
from ptwm_hf.api.files import SafeFile, SafeSlice
from ptwm_hf.checkpoint import guard, names, origins
from ptwm_hf.checkpoint.staging import Watch
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.container.writer import is_partly_calibrated, recipe_after
from ptwm_hf.errors import CorruptCheckpointError
from ptwm_hf.hub import bases
from ptwm_hf.integrations import offload, patches
from ptwm_hf.integrations.state import LOAD, Load, temporarily_set
from ptwm_hf.save_settings import SaveSettings, family_of, recipe_of

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

QUANTIZED_CANNOT_BE_KEPT = "keep_compressed cannot be combined with a quantized model, whose kernels need plain memory"
_HOW_TO_KEEP = (
    "This lossy checkpoint was decoded, so it takes the memory and time of the plain one. To keep it small and fast, "
    "load it with quantization_config=ptwm_hf.PtwmConfig(keep_compressed=True, fused=True)"
)


# Before the library reads


def as_config(value: object) -> PtwmConfig | None:
    """Return a `quantization_config` as a new PtwmConfig, or None if it is another method's.

    Making a new one also checks the attributes that were set after the old one was made.
    """
    from ptwm_hf.config import METHOD_NAME, PtwmConfig  # which imports transformers

    if isinstance(value, PtwmConfig):
        return PtwmConfig(**value.to_dict())
    if isinstance(value, dict) and value.get("quant_method") == METHOD_NAME:
        return PtwmConfig(**value)
    return None


@contextlib.contextmanager
def running(load: Load, library: str) -> Iterator[None]:
    """Make `load` the running load for the time of the block, and then close its files."""
    try:
        with temporarily_set(LOAD, load):
            yield
    except Exception as error:
        if guard.OPENING in str(error):  # the library has met the guard, so one of our patches does not fit
            patches.require(library, patches.LOADING)
        raise
    finally:
        load.shards.clear()


def folder_of(load: Load) -> Path:
    """Return the folder of a local checkpoint."""
    return Path(str(load.name), load.arguments.get("subfolder") or "")


def watch(load: Load, stem: str) -> Watch:
    """Start to watch a local checkpoint for saves. `stem` is what the library calls its weights, such as "model"."""
    folders = [folder_of(load)] if isinstance(load.name, str | os.PathLike) else []
    return Watch(*folders, family=family_of(stem, load.arguments.get("variant")))


def opener_factory(load: Load) -> Callable[[], Opener]:
    """Return what opens files with the load's base model, token and cache."""
    return bases.opener_factory(load.config.base_model if load.config else None, load.arguments)


def open_checkpoint(load: Load, paths: list[str], index: Path | None) -> None:
    """Open and check the shards that `index` lists, or else the files at `paths`, and add them to `load.shards`."""
    opener = opener_factory(load)()
    if index:
        shards = list(WeightSet(Folder(index.parent), index.name, opener).shards.values())
    else:
        shards = [opener.lone_shard(FileSource(path)) for path in paths if names.is_weights(path)]
    for shard in shards:
        if not index and shard.manifest and shard.manifest.index:
            raise CorruptCheckpointError(f"{shard.source.name}: it is one shard of several, not a whole checkpoint")
        if load.is_guarded:
            shard.refuse_unlisted_blobs()
        load.shards[str(shard.source.path)] = shard


# What the patched safetensors gives to the library


class LoadFile(SafeFile):
    """A file that is opened during a load."""

    def __init__(self, load: Load, shard: Shard, *args: Any, **kwargs: Any) -> None:
        super().__init__(shard, *args, **kwargs)
        self.load = load

    def get_slice(self, name: str) -> LoadSlice:
        return LoadSlice(super().get_slice(name).stored, self)


class LoadSlice(SafeSlice):
    """An unread tensor of a `LoadFile`. It holds its load, because a loader's threads do not see `LOAD`."""

    def __init__(self, stored: StoredTensor, file: LoadFile) -> None:
        super().__init__(stored, file)
        self.load = file.load

    def __getitem__(self, index: Any) -> Any:
        with self.load.recording_errors():
            return super().__getitem__(index)

    def read_whole(self) -> torch.Tensor:
        kept = self.load.read_kept(self.stored, self.target_device) if self.load.read_kept else None
        return super().read_whole() if kept is None else kept


def open_file(path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> SafeFile | None:
    """Open a file with the options of the model or load that asks for it. None leaves a plain file to safetensors."""
    load = LOAD.get()
    if isinstance(path, offload.BoundPath):
        opener, shard = path.opener, path.opener().lone_shard(FileSource(path))
    elif load and (opened := load.shard_at(path)):
        opener, shard = opener_factory(load), opened
    else:
        opener, shard = bases.opener, files.open_shard(path)
    if shard.format == "safetensors" and not (load and load.keeps_compressed):
        return None
    if load:
        return LoadFile(load, shard, *args, opener=opener, **kwargs)
    return SafeFile(shard, *args, opener=opener, **kwargs)


def open_bytes(data: bytes) -> SafeFile | None:
    """Open a file's bytes. None leaves a plain file to safetensors.

    If they are one of the running load's files, that is opened instead, since its path helps to find a base model.
    """
    shard, load = files.shard_of_bytes(data), LOAD.get()
    if shard.format == "safetensors":
        return None
    if load and shard.checksum:
        shard = next((known for known in load.shards.values() if known.checksum == shard.checksum), shard)
    return SafeFile(shard)


def slices_for_bytes(load: Load, data: bytes) -> dict[str, LoadSlice] | None:
    """Return the unread tensors of the load's file that has these bytes, if there is one.

    On some mounts, a loader reads each file whole. It takes slices just as well, and those can be kept compressed.
    """
    shard = files.shard_of_bytes(data)
    for known in load.shards.values():
        if (known.checksum, known.specs) == (shard.checksum, shard.specs):
            file = LoadFile(load, known)
            return {name: file.get_slice(name) for name in known.specs}
    return None


# After the library has loaded


def finish(model: torch.nn.Module, load: Load) -> None:
    """Record on a loaded model how it saves: as the caller asked, or else as its checkpoint was saved.

    Also round it, if the caller's config asks for that.
    """
    config = None if load.is_config_from_run else load.config
    shards, access = list(load.shards.values()), bases.HubAccess.of(load.arguments)
    base = bases.absolute_if_local(config.base_model) if config and config.base_model else None
    offload.set_opener(model, bases.opener_factory(base, access))
    compressed = [shard for shard in shards if shard.format != "safetensors"]
    if not config and not compressed:
        return

    stored = next((shard.manifest.recipe for shard in shards if shard.manifest), None)
    asked = recipe_of(config) if config else Recipe(stored.method if stored else "huffman")
    recipe = recipe_after(asked, shards)
    ancestors = bases.opener(base, arguments=access).ancestors(shards)
    base_files = [path for weights in ancestors for path in weights.paths]
    # Compressing one's cache must not change what programs write, or publish.
    if config or not all(map(origins.was_cached_plain, compressed)):
        excluded = config.modules_to_not_convert if config else None
        SaveSettings(recipe, base, base_files, access, excluded, is_partly_calibrated(shards)).attach(model)

    if config and config.lossy:
        from ptwm_hf.quantize.model import round_as_loaded

        round_as_loaded(model, config, recipe, stored)
    if stored and stored.lossy and not any(map(is_kept, model.parameters())):
        progress.advise_once(_HOW_TO_KEEP)
    if recipe.steps:
        heap.trim()  # collecting the scales has read each blob again


def memory_footprint(original: Callable[..., int], model: torch.nn.Module, *args: Any, **kwargs: Any) -> int:
    """Count kept weights at their compressed size."""
    size = original(model, *args, **kwargs)
    kept = list(filter(is_kept, model.parameters()))
    if not kept:
        return size
    from ptwm_hf import nn

    return size - sum(weight.nbytes for weight in kept) + nn.held_bytes(kept)
