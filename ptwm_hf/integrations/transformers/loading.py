"""Handlers for `from_pretrained`: they take our config aside, and check the checkpoint before it is read."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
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
from ptwm_hf.hub.bases import Access
from ptwm_hf.integrations import defaults, opening, writing
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD, Load
from ptwm_hf.integrations.transformers import KEEPING, LOADING, MODELING, PTWM_FILES, auto

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.quantizers import HfQuantizer

    Loaded: TypeAlias = PreTrainedModel | tuple[PreTrainedModel, dict[str, object]]
    Quantization: TypeAlias = tuple[HfQuantizer | None, PreTrainedConfig, object]  # the last is the device map
    Resolved: TypeAlias = tuple[list[str] | None, dict[str, Any] | None]

_HUB_ARGUMENTS = ("cache_dir", "token", "local_files_only", "revision", "subfolder")


@patch(MODELING, "PreTrainedModel.from_pretrained", LOADING)
def from_pretrained(
    original: Callable[..., Loaded], cls: type[PreTrainedModel], /, *args: Any, **kwargs: Any
) -> Loaded:
    load = Load(args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs)
    if config := opening.as_config(kwargs.get("quantization_config")):
        (KEEPING if config.keep_compressed else LOADING).require()
        load.config, kwargs["quantization_config"] = config, None
        if config.keep_compressed and kwargs.get("disable_mmap"):
            kwargs["disable_mmap"] = False  # which would hold whole files; our reader maps nothing anyway
    token = LOAD.set(load)
    try:
        with opening.watch(load, "model").checking():
            auto.check_config(kwargs.get("config"))
            result = original(cls, *args, **kwargs)
        if load.error:
            raise load.error
        model = result[0] if isinstance(result, tuple) else result
        writing.remember(
            model, None if load.is_default else load.config, load.shards.values(), Access.of(load.arguments)
        )
        if load.config and load.keeps_compressed and not load.keep:  # another quantizer has dequantized it
            from ptwm_hf import nn

            nn.keep_weights(model, load.config.fused, load.config.modules_to_not_convert)
        return result
    except Exception as error:
        if load.error and error is not load.error and not isinstance(error, PtwmError):
            raise load.error from error
        if guard.OPENING in str(error):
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
    if embedded := opening.as_config(getattr(config, "quantization_config", None)):
        load.config = load.config or embedded
        _restore_quantization(config, load)
    chosen = original(config, *args, **kwargs)
    is_parallel = any(load.arguments.get(key) is not None for key in ("tp_plan", "tp_size", "distributed_config"))
    if chosen[0] is None and not is_parallel:
        defaults.apply(load)
    if not load.keeps_compressed:
        return chosen
    KEEPING.require()
    if is_parallel:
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
        explicit = given.get("transformers_explicit_filename")
        opening.open_checkpoint(load, paths, None if index is None else _index_of(paths, index, explicit, family))
    return resolved


@patch(MODELING, "load_state_dict", PTWM_FILES)
def load_state_dict(
    original: Callable[..., dict[str, torch.Tensor]], checkpoint_file: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> dict[str, torch.Tensor]:
    """transformers would take a `.ptwm` file for a pickle."""
    if os.fspath(checkpoint_file).endswith(".ptwm"):
        return files.load_file(checkpoint_file)
    return original(checkpoint_file, *args, **kwargs)


def _lift_guard(config: PreTrainedConfig, load: Load) -> None:
    if not (sentence := guard.remove_from_fields(vars(config))):
        return
    LOADING.require()
    if sentence == guard.INTERRUPTED:
        staging.recover_for_reading(folder := opening.folder_of(load))
        if not (folder / names.CONFIG).is_file() or commit.is_half_saved(folder):
            raise CorruptCheckpointError(f"{folder}: its save was interrupted and cannot be completed; save it again")
    load.guarded = sentence != guard.INTERRUPTED


def _restore_quantization(config: PreTrainedConfig, load: Load) -> None:
    """`pipeline` writes the caller's config over the checkpoint's own, which its weights cannot do without."""
    del config.quantization_config
    if load.name is not None:
        options = {key: load.arguments[key] for key in _HUB_ARGUMENTS if key in load.arguments}
        own = config.get_config_dict(load.name, **options)[0].get("quantization_config")
        if own and not opening.as_config(own):
            config.quantization_config = own


def _index_of(paths: list[str], index: dict[str, Any], explicit: str | None, family: str) -> Path:
    """Where the index is that transformers has read."""
    folder = Path(paths[0][: -len(min(index["weight_map"].values()))])
    entries = [explicit] if explicit else filter(names.is_index, names.entries_of(family))
    return folder / next((entry for entry in entries if (folder / entry).exists()), "model.safetensors.index.json")


def _explain_failure(folder: Path, family: str, load: Load, error: Exception) -> None:
    for entry in filter(names.is_safetensors, names.entries_of(family)):
        if (folder / entry).exists():
            WeightSet(Folder(folder), entry, opening.opener_of(load))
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
