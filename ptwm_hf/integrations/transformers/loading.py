"""Handlers for `from_pretrained`: they take our config aside, and check the checkpoint before it is read."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.api import files
from ptwm_hf.checkpoint import guard, names, staging
from ptwm_hf.checkpoint.index import Index
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError, PtwmError
from ptwm_hf.hub import bases
from ptwm_hf.integrations import offload
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD, SETTINGS, Load
from ptwm_hf.integrations.transformers import KEEPING, LOADING, MODELING, PTWM_FILES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.quantizers import HfQuantizer

    Loaded = PreTrainedModel | tuple[PreTrainedModel, dict[str, object]]
    Quantization = tuple[HfQuantizer | None, PreTrainedConfig, object]  # the last is the device map
    Resolved = tuple[list[str] | None, dict[str, Any] | None]

_HUB_ARGUMENTS = ("cache_dir", "token", "local_files_only", "revision", "subfolder")


@patch(MODELING, "PreTrainedModel.from_pretrained", LOADING)
def from_pretrained(
    original: Callable[..., Loaded], cls: type[PreTrainedModel], /, *args: Any, **kwargs: Any
) -> Loaded:
    load = Load(args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs)
    if config := _as_config(kwargs.get("quantization_config")):
        (KEEPING if config.keep_compressed else LOADING).require()
        load.config, kwargs["quantization_config"] = config, None
        if config.keep_compressed and kwargs.get("disable_mmap"):
            kwargs["disable_mmap"] = False  # which would hold whole files; our reader maps nothing anyway
    token = LOAD.set(load)
    try:
        result = original(cls, *args, **kwargs)
        if load.error:
            raise load.error
        _remember(result[0] if isinstance(result, tuple) else result, load)
        return result
    except Exception as error:
        if load.error and not isinstance(error, PtwmError):
            raise load.error from error
        if guard.COMPRESSED in str(error):
            LOADING.require()
        raise
    finally:
        LOAD.reset(token)
        load.shards.clear()


@patch(MODELING, "get_hf_quantizer", LOADING)
def get_hf_quantizer(
    original: Callable[..., Quantization], config: PreTrainedConfig, *args: Any, **kwargs: Any
) -> Quantization:
    """The first call that sees the model's own copy of the config."""
    load = LOAD.get()
    if load is None:
        return original(config, *args, **kwargs)
    _lift_guard(config, load)
    if embedded := _as_config(getattr(config, "quantization_config", None)):
        load.config = load.config or embedded
        _restore_quantization(config, load)
    chosen = original(config, *args, **kwargs)
    if not load.keeps_compressed:
        return chosen
    KEEPING.require()
    if any(load.arguments.get(key) is not None for key in ("tp_plan", "tp_size", "distributed_config")):
        raise ValueError("keep_compressed cannot be combined with tensor parallelism or FSDP")
    if (quantizer := chosen[0]) is None:
        from ptwm_hf.integrations.transformers.quantizer import PtwmQuantizer

        return PtwmQuantizer(load.config, pre_quantized=False), *chosen[1:]
    if not getattr(quantizer.quantization_config, "dequantize", False):
        raise ValueError("keep_compressed cannot be combined with a quantized model, whose kernels need plain memory")
    return chosen


@patch(MODELING, "_get_resolved_checkpoint_files", LOADING, uses=("pretrained_model_name_or_path",))
def resolve_files(original: Callable[..., Resolved], *args: Any, **kwargs: Any) -> Resolved:
    load = LOAD.get()
    if load is None or load.name is None:
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    folder = Path(str(given["pretrained_model_name_or_path"]), load.arguments.get("subfolder") or "")
    family = ".".join(filter(None, ["model", given.get("variant")]))
    try:
        resolved = original(*args, **kwargs)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        if native := _ptwm_archives(given, family):
            PTWM_FILES.require()
            resolved = native, None
        else:
            if load.guarded and folder.is_dir():
                _explain_failure(folder, family, load, error)
            raise
    paths, index = resolved[:2]
    is_used = load.guarded or load.keeps_compressed or any(map(is_marked, paths or ()))
    if is_used and paths and not paths[0].endswith((".bin", ".gguf")):
        LOADING.require()
        _open_checkpoint(paths, index, given.get("transformers_explicit_filename"), family, load)
    return resolved


@patch(MODELING, "load_state_dict", PTWM_FILES)
def load_state_dict(
    original: Callable[..., dict[str, torch.Tensor]], checkpoint_file: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> dict[str, torch.Tensor]:
    """transformers would take a `.ptwm` file for a pickle."""
    if os.fspath(checkpoint_file).endswith(".ptwm"):
        return files.load_file(checkpoint_file)
    return original(checkpoint_file, *args, **kwargs)


def _as_config(value: object) -> PtwmConfig | None:
    """A fresh config, which also checks attributes that were set after it was made."""
    if isinstance(value, PtwmConfig):
        return PtwmConfig(**value.to_dict())
    return PtwmConfig(**value) if isinstance(value, dict) and value.get("quant_method") == METHOD_NAME else None


def _lift_guard(config: PreTrainedConfig, load: Load) -> None:
    sentence = getattr(config, guard.KEY, None)
    if not guard.is_guard(sentence):
        return
    LOADING.require()
    if sentence == guard.INTERRUPTED:
        folder = Path(str(load.name), load.arguments.get("subfolder") or "")
        for place in (folder, *folder.absolute().parents[:2]):  # a pipeline's parts are saved from above
            staging.recover(place)
        if not (folder / names.CONFIG).is_file() or guard.INTERRUPTED.encode() in (folder / names.CONFIG).read_bytes():
            raise CorruptCheckpointError(f"{folder}: its save was interrupted and cannot be completed; save it again")
    load.guarded = sentence != guard.INTERRUPTED
    displaced = vars(config).pop(guard.DISPLACED, None)
    delattr(config, guard.KEY)
    if isinstance(displaced, dict) and guard.KEY in displaced:
        setattr(config, guard.KEY, displaced[guard.KEY])


def _restore_quantization(config: PreTrainedConfig, load: Load) -> None:
    """`pipeline` writes the caller's config over the checkpoint's own, which its weights cannot do without."""
    del config.quantization_config
    if load.name is not None:
        options = {key: load.arguments[key] for key in _HUB_ARGUMENTS if key in load.arguments}
        own = config.get_config_dict(load.name, **options)[0].get("quantization_config")
        if own and not _as_config(own):
            config.quantization_config = own


def _opener(load: Load) -> Opener:
    return _way_to_open(load)()


def _way_to_open(load: Load) -> Callable[[], Opener]:
    """It outlives the load in an offloaded model, and can be pickled."""
    base = load.config.base_model if load.config else None
    options = {key: load.arguments[key] for key in _HUB_ARGUMENTS if key in load.arguments}
    return functools.partial(bases.opener, base and bases.settle(base), arguments=options)


def _open_checkpoint(
    paths: list[str], index: dict[str, Any] | None, explicit: str | None, family: str, load: Load
) -> None:
    if index is None:
        opened = [_opener(load).lone_shard(FileSource(path)) for path in paths if names.is_weights(path)]
    else:
        first = min(index["weight_map"].values())
        folder = Folder(paths[0][: -len(first)])
        entries = [explicit] if explicit else filter(names.is_index, names.entries_of(family))
        entry = next((entry for entry in entries if (folder.path / entry).exists()), "model.safetensors.index.json")
        opened = list(WeightSet(folder, entry, _opener(load)).shards.values())
    for shard in opened:
        if index is None and shard.manifest and shard.manifest.index:
            raise CorruptCheckpointError(f"{shard.source.name}: it is one shard of several, not a whole checkpoint")
        if load.guarded:
            shard.refuse_unlisted_blobs()
        load.shards[str(shard.source.path)] = shard


def _explain_failure(folder: Path, family: str, load: Load, error: Exception) -> None:
    for entry in filter(names.is_safetensors, names.entries_of(family)):
        if (folder / entry).exists():
            WeightSet(Folder(folder), entry, _opener(load))
            return
    if family == "model":
        raise CorruptCheckpointError(f"{folder}: its weights are missing; download or save it again") from error


def _ptwm_archives(given: dict[str, Any], family: str) -> list[str]:
    """The `.ptwm` files of a checkpoint that has no weights which transformers knows."""
    from transformers.utils import cached_file

    def fetch(name: str) -> str | None:
        try:
            return cached_file(str(given["pretrained_model_name_or_path"]), name, **given.get("download_kwargs") or {})
        except (OSError, ValueError):
            return None

    if path := fetch(f"{family}.ptwm"):
        return [path]
    if path := fetch(f"{family}.ptwm.index.json"):
        paths = [fetch(shard) for shard in Index(FileSource(path)).shards]
        if not all(paths):
            raise CorruptCheckpointError(f"{path}: a shard that it lists is missing")
        return list(filter(None, paths))
    return []


def _remember(model: PreTrainedModel, load: Load) -> None:
    """Note on the model how it saves: as the caller asked, or else as its checkpoint was saved."""
    earlier = next((shard.manifest.recipe for shard in load.shards.values() if shard.manifest), None)
    config = load.config
    if not config and all(shard.format == "safetensors" for shard in load.shards.values()):
        return
    asked = (
        Recipe(config.method, config.lossy, config.lossy_bits)
        if config
        else Recipe(earlier.method if earlier else "huffman")
    )
    base = config and config.base_model and bases.settle(config.base_model)
    needed = [path for weights in _opener(load).ancestors(load.shards.values()) for path in weights.paths]
    recipe = dataclasses.asdict(asked.after(earlier))
    setattr(model, SETTINGS, {"recipe": recipe, "base_model": base, "base_files": needed})
    offload.bind(model, _way_to_open(load))
