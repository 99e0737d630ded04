"""Handlers for `from_pretrained`. They stand in the order in which transformers calls them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ptwm_hf.api import files
from ptwm_hf.checkpoint import commit, guard, names, staging
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import Index, WeightSet
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError, PtwmError
from ptwm_hf.integrations import configs, loading
from ptwm_hf.integrations.patches import KEEPING, LOADING, PTWM_FILES, require
from ptwm_hf.integrations.state import LOAD, Load
from ptwm_hf.save_settings import family_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.quantizers import HfQuantizer

    Loaded: TypeAlias = PreTrainedModel | tuple[PreTrainedModel, dict[str, object]]
    Quantization: TypeAlias = tuple[HfQuantizer | None, PreTrainedConfig, object]  # the last is the device map
    Resolved: TypeAlias = tuple[list[str] | None, dict[str, Any] | None]  # the weight files, and their parsed index

_HUB_ARGUMENTS = ("cache_dir", "token", "local_files_only", "revision", "subfolder")
_PARALLEL_ARGUMENTS = ("tp_plan", "tp_size", "distributed_config")


def from_pretrained(
    original: Callable[..., Loaded], cls: type[PreTrainedModel], /, *args: Any, **kwargs: Any
) -> Loaded:
    """Run the load. A PtwmConfig is taken out of the call, which leaves room for the checkpoint's own quantization."""
    load = Load(args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs)
    if config := loading.as_config(kwargs.get("quantization_config")):
        if config.keep_compressed:
            require("transformers", KEEPING, LOADING)
        else:
            require("transformers", LOADING)
        load.config, kwargs["quantization_config"] = config, None
        if config.keep_compressed and kwargs.get("disable_mmap"):
            kwargs["disable_mmap"] = False  # which would hold whole files; our reader maps nothing anyway

    with loading.running(load, "transformers"):
        try:
            with loading.watch(load, "model").checking():
                configs.check_auto_config(kwargs.get("config"))
                result = original(cls, *args, **kwargs)
        except Exception as error:
            if load.error and error is not load.error and not isinstance(error, PtwmError):
                raise load.error from error
            raise
        if load.error:
            raise load.error
        model = result[0] if isinstance(result, tuple) else result
        loading.finish(model, load)
        if load.config and load.keeps_compressed and not load.read_kept:  # another quantizer has dequantized it
            from ptwm_hf import nn

            nn.keep_weights(model, load.config.fused, load.config.modules_to_not_convert)
        return result


def get_hf_quantizer(
    original: Callable[..., Quantization], config: PreTrainedConfig, *args: Any, **kwargs: Any
) -> Quantization:
    """Take the guard out of the model's config, and choose our quantizer for a `keep_compressed` load.

    This is the first call that sees the model's own copy of the config.
    """
    load = LOAD.get()
    if load is None:
        return original(config, *args, **kwargs)
    _remove_guard(config, load)
    if embedded := loading.as_config(getattr(config, "quantization_config", None)):
        load.config = load.config or embedded
        _restore_quantization_config(config, load)
    quantization = original(config, *args, **kwargs)
    other_quantizer = quantization[0]
    is_parallel = any(load.arguments.get(key) is not None for key in _PARALLEL_ARGUMENTS)
    if other_quantizer is None and not is_parallel:
        load.apply_run_options()
    if not load.keeps_compressed:
        return quantization
    require("transformers", KEEPING, LOADING)
    if is_parallel:
        raise ValueError("keep_compressed cannot be combined with tensor parallelism or FSDP")
    if other_quantizer is None:
        from ptwm_hf.integrations.transformers.quantizer import PtwmQuantizer

        return PtwmQuantizer(load.config, pre_quantized=False), *quantization[1:]
    if not getattr(other_quantizer.quantization_config, "dequantize", False):
        raise ValueError(loading.QUANTIZED_CANNOT_BE_KEPT)
    return quantization


def resolve_files(original: Callable[..., Resolved], *args: Any, **kwargs: Any) -> Resolved:
    """Find the weight files, `.ptwm` files included, and open and check those that we will read."""
    load = LOAD.get()
    if load is None or load.name is None:
        return original(*args, **kwargs)
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    name, family = str(arguments["pretrained_model_name_or_path"]), family_of("model", arguments.get("variant"))
    try:
        resolved = original(*args, **kwargs)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:  # as a bad index gives
        ptwm_files = _find_ptwm_files(name, family, arguments.get("download_kwargs") or {})
        if not ptwm_files:
            folder = Path(name, load.arguments.get("subfolder") or "")
            if load.is_guarded and folder.is_dir():
                _raise_clearer_error(folder, family, load, error)
            raise
        require("transformers", PTWM_FILES, LOADING)
        resolved = ptwm_files, None
    paths, index = resolved[:2]
    if not paths or paths[0].endswith((".bin", ".gguf")):
        return resolved
    if load.is_guarded or load.keeps_compressed or any(map(is_marked, paths)):
        require("transformers", LOADING)
        explicit_name = arguments.get("transformers_explicit_filename")
        index_path = None if index is None else _index_path(paths, index, explicit_name, family)
        loading.open_checkpoint(load, paths, index_path)
    return resolved


def load_state_dict(
    original: Callable[..., dict[str, torch.Tensor]], checkpoint_file: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> dict[str, torch.Tensor]:
    """Read a `.ptwm` file, which transformers would take for a pickle."""
    if os.fspath(checkpoint_file).endswith(".ptwm"):
        return files.load_file(checkpoint_file)
    return original(checkpoint_file, *args, **kwargs)


def spawn_materialize(
    original: Callable[..., object],
    thread_pool: Executor | None,
    tensor: object,
    device: torch.device | str | int | None = None,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Read our tensors one at a time, straight to their device. Each uses all cores, so a pool would only compete."""
    if not isinstance(tensor, loading.LoadSlice):
        return original(thread_pool, tensor, device, *args, **kwargs)
    if device is not None and kwargs.get("sharding_op") is None:
        tensor.target_device = torch.device(device)
    return original(None, tensor, device, *args, **kwargs)


def _remove_guard(config: PreTrainedConfig, load: Load) -> None:
    """Take the guard out of a model's config, and record it in the load. If a save was killed, finish that."""
    sentence = guard.remove_from_fields(vars(config))
    if not sentence:
        return
    require("transformers", LOADING)
    if sentence == guard.INTERRUPTED:
        folder = loading.folder_of(load)
        staging.recover_for_reading(folder)
        if not (folder / names.CONFIG).is_file() or commit.is_half_saved(folder):
            raise configs.interrupted_save(folder)
    load.is_guarded = sentence != guard.INTERRUPTED


def _restore_quantization_config(config: PreTrainedConfig, load: Load) -> None:
    """Put back the checkpoint's own quantization config, which `pipeline` has overwritten with the caller's."""
    del config.quantization_config
    if load.name is not None:
        options = {key: load.arguments[key] for key in _HUB_ARGUMENTS if key in load.arguments}
        fields, _ = config.get_config_dict(load.name, **options)
        own = fields.get("quantization_config")
        if own and not loading.as_config(own):
            config.quantization_config = own


def _index_path(paths: list[str], index: dict[str, Any], explicit_name: str | None, family: str) -> Path:
    """Find the index that transformers has read. `paths` are those of its shards, in the order of their names."""
    first_shard = min(index["weight_map"].values())  # it may lie in a subfolder
    folder = Path(paths[0][: -len(first_shard)])
    candidates = [explicit_name] if explicit_name else filter(names.is_index, names.entries_of(family))
    return folder / next((name for name in candidates if (folder / name).exists()), "model.safetensors.index.json")


def _raise_clearer_error(folder: Path, family: str, load: Load, error: Exception) -> None:
    """Raise what is wrong with a compressed checkpoint whose files transformers failed to find, if we can tell."""
    for entry in filter(names.is_safetensors, names.entries_of(family)):
        if (folder / entry).exists():
            WeightSet(Folder(folder), entry, loading.opener_factory(load)())  # opening checks it
            return
    if family == "model":
        raise CorruptCheckpointError(f"{folder}: its weights are missing; download or save it again") from error


def _find_ptwm_files(checkpoint: str, family: str, download_options: dict[str, Any]) -> list[str]:
    """Return the paths of a checkpoint's `.ptwm` files, which are downloaded if need be."""
    from transformers.utils import cached_file

    def fetch(name: str) -> str | None:
        try:
            return cached_file(checkpoint, name, **download_options)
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
