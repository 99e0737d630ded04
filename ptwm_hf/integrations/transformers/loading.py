"""Handlers for `from_pretrained`: they take our config aside, and check the checkpoint before it is read."""

import dataclasses
import inspect
import os
from pathlib import Path
from typing import Any

from ptwm_hf.api import files
from ptwm_hf.checkpoint import guard, names, staging
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError, PtwmError
from ptwm_hf.hub import bases
from ptwm_hf.integrations import patches
from ptwm_hf.integrations.safetensors_hooks import is_marked
from ptwm_hf.integrations.state import LOAD, MOVED_BASES, SETTINGS, Load

_HUB_ARGUMENTS = ("cache_dir", "token", "local_files_only", "revision", "subfolder")


def from_pretrained(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    load = Load(args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs)
    if config := _as_config(kwargs.get("quantization_config")):
        patches.require()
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
            patches.require()
        raise
    finally:
        LOAD.reset(token)
        load.shards.clear()


def get_hf_quantizer(original: Any, config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
    """The first call that sees the model's own copy of the config."""
    load = LOAD.get()
    if load is None:
        return original(config, quantization_config, *args, **kwargs)
    _lift_guard(config, load)
    if embedded := _as_config(getattr(config, "quantization_config", None)):
        load.config = load.config or embedded
        _restore_quantization(config, load)
    quantizer, config, device_map = original(config, quantization_config, *args, **kwargs)
    if load.keeps_compressed:
        if any(load.arguments.get(key) is not None for key in ("tp_plan", "tp_size", "distributed_config")):
            raise ValueError("keep_compressed cannot be combined with tensor parallelism or FSDP")
        if quantizer is None:
            from ptwm_hf.integrations.transformers.quantizer import PtwmQuantizer

            quantizer = PtwmQuantizer(load.config, pre_quantized=False)
        elif not getattr(quantizer.quantization_config, "dequantize", False):
            raise ValueError(
                "keep_compressed cannot be combined with a quantized model, whose kernels need plain memory"
            )
    return quantizer, config, device_map


def resolve_files(original: Any, *args: Any, **kwargs: Any) -> Any:
    load = LOAD.get()
    if load is None or load.name is None:
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    folder = Path(str(given["pretrained_model_name_or_path"]), load.arguments.get("subfolder") or "")
    family = ".".join(filter(None, ["model", given.get("variant")]))
    try:
        paths, index = original(*args, **kwargs)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        if native := _ptwm_archives(given, family):
            paths, index = native, None
        else:
            if load.guarded and folder.is_dir():
                _explain_failure(folder, family, load, error)
            raise
    is_used = load.guarded or load.keeps_compressed or any(map(is_marked, paths or ()))
    if is_used and paths and not paths[0].endswith((".bin", ".gguf")):
        patches.require()
        _open_checkpoint(paths, index, given.get("transformers_explicit_filename"), family, load)
    return paths, index


def load_state_dict(original: Any, checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers would take a `.ptwm` file for a pickle."""
    if os.fspath(checkpoint_file).endswith(".ptwm"):
        return files.load_file(checkpoint_file)
    return original(checkpoint_file, *args, **kwargs)


def _as_config(value: Any) -> PtwmConfig | None:
    """A fresh config, which also checks attributes that were set after it was made."""
    if isinstance(value, PtwmConfig):
        return PtwmConfig(**value.to_dict())
    return PtwmConfig(**value) if isinstance(value, dict) and value.get("quant_method") == METHOD_NAME else None


def _lift_guard(config: Any, load: Load) -> None:
    sentence = getattr(config, guard.KEY, None)
    if not guard.is_guard(sentence):
        return
    patches.require()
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


def _restore_quantization(config: Any, load: Load) -> None:
    """`pipeline` writes the caller's config over the checkpoint's own, which its weights cannot do without."""
    del config.quantization_config
    if load.name is not None:
        options = {key: load.arguments[key] for key in _HUB_ARGUMENTS if key in load.arguments}
        own = config.get_config_dict(load.name, **options)[0].get("quantization_config")
        if own and not _as_config(own):
            config.quantization_config = own


def _opener(load: Load) -> Any:
    return bases.opener(load.config and load.config.base_model, arguments=load.arguments)


def _open_checkpoint(paths: list[str], index: Any, explicit: str | None, family: str, load: Load) -> None:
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
        path = str(shard.source.path)
        load.shards[path] = shard
        MOVED_BASES.pop(path, None)
        if shard.manifest and shard.manifest.base and load.config and load.config.base_model:
            MOVED_BASES[path] = bases.settle(load.config.base_model)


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

    from ptwm_hf.checkpoint.index import Index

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


def _remember(model: Any, load: Load) -> None:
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
