"""Opens and checks a checkpoint's files before a library's loader reads them."""

import os
from pathlib import Path

from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.staging import Watch
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError
from ptwm_hf.hub import bases
from ptwm_hf.integrations.state import Load


def as_config(value: object) -> PtwmConfig | None:
    """A fresh config, which also checks attributes that were set after it was made."""
    if isinstance(value, PtwmConfig):
        return PtwmConfig(**value.to_dict())
    return PtwmConfig(**value) if isinstance(value, dict) and value.get("quant_method") == METHOD_NAME else None


def opener_of(load: Load) -> Opener:
    return bases.way_to_open(load.config.base_model if load.config else None, load.arguments)()


def folder_of(load: Load) -> Path:
    """Where the checkpoint is, if it is local."""
    return Path(str(load.name), load.arguments.get("subfolder") or "")


def watch(load: Load, stem: str) -> Watch:
    """To wrap a load in, with `checking`. `stem` is what the library calls its weights, such as "model"."""
    family = ".".join(filter(None, [stem, load.arguments.get("variant")]))
    return Watch(*[folder_of(load)] * isinstance(load.name, str | os.PathLike), family=family)


def open_checkpoint(load: Load, paths: list[str], index: Path | None = None) -> None:
    """Give `load` the shards that `index` lists, or else the files at `paths`."""
    opener = opener_of(load)
    if index:
        opened = list(WeightSet(Folder(index.parent), index.name, opener).shards.values())
    else:
        opened = [opener.lone_shard(FileSource(path)) for path in paths if names.is_weights(path)]
    for shard in opened:
        if not index and shard.manifest and shard.manifest.index:
            raise CorruptCheckpointError(f"{shard.source.name}: it is one shard of several, not a whole checkpoint")
        if load.guarded:
            shard.refuse_unlisted_blobs()
        load.shards[str(shard.source.path)] = shard
