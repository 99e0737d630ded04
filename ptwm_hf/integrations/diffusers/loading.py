"""Handlers for a model's `from_pretrained` and `from_single_file`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ptwm_hf.api import files
from ptwm_hf.checkpoint import names
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.integrations import loading
from ptwm_hf.integrations.patches import LOADING, require
from ptwm_hf.integrations.state import LOAD, Load

if TYPE_CHECKING:
    from diffusers import ModelMixin

    Loaded: TypeAlias = ModelMixin | tuple[ModelMixin, dict[str, object]]

STEM = "diffusion_pytorch_model"  # what diffusers calls a model's weights
Tensors = dict[str, torch.Tensor]


class _ShardPath(str):
    """The path of an opened shard. It holds its load, because diffusers may read on threads that do not see `LOAD`."""

    load: Load


def from_pretrained(original: Callable[..., Loaded], cls: type[ModelMixin], /, *args: Any, **kwargs: Any) -> Loaded:
    """Run the load of a model from a folder or repo."""
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    with new_load(name, kwargs) as load, loading.watch(load, STEM).checking():
        if load.keeps_compressed and kwargs.get("offload_state_dict") is None:
            kwargs["offload_state_dict"] = False  # which would read every weight back plain
        result = original(cls, *args, **kwargs)
        finish(result[0] if isinstance(result, tuple) else result, load)
        return result


def model_from_single_file(original: Callable[..., ModelMixin], cls: type, /, *args: Any, **kwargs: Any) -> ModelMixin:
    """Run the load of a model from one file, or from its tensors."""
    source = args[0] if args else kwargs.get("pretrained_model_link_or_path_or_dict")
    if isinstance(source, dict) and LOAD.get():  # a part of a pipeline's file, whose load is running
        return original(cls, *args, **kwargs)
    with new_load(source, kwargs) as load:
        with keeping_copies(load):
            model = original(cls, *args, **kwargs)
        finish(model, load)
        return model


def find_shards(
    original: Callable[..., tuple[list[str], object]],
    pretrained_model_name_or_path: str | os.PathLike[str],
    index_filename: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> tuple[object, ...]:
    """Check the shards against their index, before any is read."""
    found = original(pretrained_model_name_or_path, index_filename, *args, **kwargs)
    load = LOAD.get()
    if not load:
        return found
    _open_if_ours(load, found[0], Path(index_filename))
    shard_paths = [_ShardPath(path) for path in found[0]]
    for path in shard_paths:
        path.load = load
    return shard_paths, *found[1:]


def load_state_dict(
    original: Callable[..., Tensors], checkpoint_file: str | os.PathLike[str] | Tensors, *args: Any, **kwargs: Any
) -> Tensors:
    """Read a weight file, as kept tensors if the load asks for that.

    Even to decode, this does not go through diffusers, which would replace any error with one that names no cause.
    """
    if isinstance(checkpoint_file, dict):
        return original(checkpoint_file, *args, **kwargs)
    load: Load | None
    if isinstance(checkpoint_file, _ShardPath):
        load = checkpoint_file.load
    elif load := LOAD.get():
        _open_if_ours(load, [os.fspath(checkpoint_file)], None)
    shard = load.shard_at(checkpoint_file) if load else None
    if load and load.keeps_compressed:
        from ptwm_hf.integrations.diffusers import kept_weights

        if shard:
            return _as_state_dict(kept_weights.read(shard, load), shard)
        return kept_weights.compress_state_dict(original(checkpoint_file, *args, **kwargs))
    if not shard and is_marked(checkpoint_file):
        shard = files.open_shard(checkpoint_file)
    if shard and shard.format != "safetensors":
        return _as_state_dict(files.SafeFile(shard, "pt", kwargs.get("map_location")).get_tensors(), shard)
    return original(checkpoint_file, *args, **kwargs)


def _as_state_dict(tensors: Tensors, shard: Shard) -> Tensors:
    """Return `tensors` as diffusers does. From 0.44 on, that is a dictionary which holds the file's metadata too."""
    from diffusers.utils import state_dict_utils

    with_metadata = getattr(state_dict_utils, "_TorchStateDict", None)
    return with_metadata(tensors, metadata=dict(shard.metadata or {})) if with_metadata else tensors


@contextlib.contextmanager
def new_load(source: object, arguments: dict[str, Any]) -> Iterator[Load]:
    """Run the block as a load of `source`. A PtwmConfig is taken out of the call's `arguments`."""
    load = Load(source if isinstance(source, str | os.PathLike) else None, arguments)
    if config := loading.as_config(arguments.get("quantization_config")):
        require("diffusers", LOADING)
        load.config, arguments["quantization_config"] = config, None
    elif arguments.get("quantization_config") is None and not _is_tensor_parallel(arguments):
        load.apply_run_options()
    if load.keeps_compressed and _is_tensor_parallel(arguments):
        raise ValueError("keep_compressed cannot be combined with tensor parallelism")
    with loading.running(load, "diffusers"):
        yield load


def keeping_copies(load: Load) -> contextlib.AbstractContextManager[object]:
    """Return a context in which copies of kept weights are compressed too. Converting a single file makes many."""
    if not load.keeps_compressed:
        return contextlib.nullcontext()
    from ptwm_hf.integrations.diffusers.kept_weights import CompressCopies

    return CompressCopies()


def finish(model: torch.nn.Module, load: Load) -> None:
    """Complete the load of a model that diffusers has built."""
    if load.config and load.keeps_compressed:
        from ptwm_hf.integrations.diffusers import kept_weights

        kept_weights.keep_chosen_weights(model, load.config, load)
    loading.finish(model, load)


def _open_if_ours(load: Load, paths: list[str], index: Path | None) -> None:
    """Open and check the files, if they are compressed or are to be kept so."""
    if load.keeps_compressed and load.is_quantized:
        if not load.is_config_from_run:
            raise ValueError(loading.QUANTIZED_CANNOT_BE_KEPT)
        load.config = None
    are_safetensors = all(names.is_safetensors(os.fspath(path)) and os.path.isfile(path) for path in paths)
    if are_safetensors and (load.is_guarded or load.keeps_compressed or any(map(is_marked, paths))):
        loading.open_checkpoint(load, paths, index)


def _is_tensor_parallel(arguments: dict[str, Any]) -> bool:
    config = arguments.get("parallel_config")
    config = getattr(config, "tensor_parallel_config", config)
    return getattr(config, "tp_degree", 1) > 1
