"""Handlers for a model's `from_pretrained`: they take our config aside, and check and read the checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ptwm_hf.api import files
from ptwm_hf.checkpoint import guard, names
from ptwm_hf.container.marks import is_marked
from ptwm_hf.hub.bases import Access
from ptwm_hf.integrations import defaults, opening, writing
from ptwm_hf.integrations.diffusers import LOADING, MODELING
from ptwm_hf.integrations.mechanism import Feature, patch
from ptwm_hf.integrations.state import LOAD, Load

if TYPE_CHECKING:
    from diffusers import ModelMixin

    Loaded: TypeAlias = ModelMixin | tuple[ModelMixin, dict[str, object]]

WEIGHTS = "diffusion_pytorch_model"
Tensors = dict[str, torch.Tensor]


class _PathInLoad(str):
    """It holds its load, because diffusers may read shards on other threads."""

    load: Load


@patch(MODELING, "ModelMixin.from_pretrained", LOADING)
def from_pretrained(original: Callable[..., Loaded], cls: type[ModelMixin], /, *args: Any, **kwargs: Any) -> Loaded:
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    with running(name, kwargs, LOADING) as load, opening.watch(load, WEIGHTS).checking():
        if load.keeps_compressed and kwargs.get("offload_state_dict") is None:
            kwargs["offload_state_dict"] = False  # which would read every weight back plain
        result = original(cls, *args, **kwargs)
        finish(result[0] if isinstance(result, tuple) else result, load)
        return result


@patch(MODELING, "_get_checkpoint_shard_files", LOADING)
def find_shards(
    original: Callable[..., tuple[list[str], object]],
    pretrained_model_name_or_path: str | os.PathLike[str],
    index_filename: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> tuple[object, ...]:
    found = original(pretrained_model_name_or_path, index_filename, *args, **kwargs)
    if not (load := LOAD.get()):
        return found
    _open(load, found[0], Path(index_filename))
    paths = [_PathInLoad(path) for path in found[0]]
    for path in paths:
        path.load = load
    return paths, *found[1:]


@patch("diffusers.models.model_loading_utils", "load_state_dict", LOADING, everywhere=True)
def load_state_dict(
    original: Callable[..., Tensors], checkpoint_file: str | os.PathLike[str] | Tensors, *args: Any, **kwargs: Any
) -> Tensors:
    """diffusers reads a whole file at once, and replaces any error with one that names no cause."""
    if isinstance(checkpoint_file, dict):
        return original(checkpoint_file, *args, **kwargs)
    load = checkpoint_file.load if isinstance(checkpoint_file, _PathInLoad) else LOAD.get()
    if load and not isinstance(checkpoint_file, _PathInLoad):
        _open(load, [os.fspath(checkpoint_file)], None)
    shard = load.shard_at(checkpoint_file) if load else None
    if load and load.keeps_compressed:
        from ptwm_hf.integrations.diffusers import kept_weights

        if shard:
            return kept_weights.read(shard, load)
        return kept_weights.compressed(original(checkpoint_file, *args, **kwargs))
    if not shard and is_marked(checkpoint_file):
        shard = files.open_shard(checkpoint_file)
    if shard and shard.format != "safetensors":
        return files.SafeFile(shard, "pt", kwargs.get("map_location")).get_tensors()
    return original(checkpoint_file, *args, **kwargs)


@contextlib.contextmanager
def running(name: object, arguments: dict[str, Any], feature: Feature) -> Iterator[Load]:
    """A load, whose config is taken out of `arguments`."""
    load = Load(name if isinstance(name, str | os.PathLike) else None, arguments)
    if config := opening.as_config(arguments.get("quantization_config")):
        feature.require()
        load.config, arguments["quantization_config"] = config, None
    elif arguments.get("quantization_config") is None and not _is_tensor_parallel(arguments):
        defaults.apply(load)
    if load.keeps_compressed and _is_tensor_parallel(arguments):
        raise ValueError("keep_compressed cannot be combined with tensor parallelism")
    token = LOAD.set(load)
    try:
        yield load
    except ValueError as error:
        if guard.OPENING in str(error):
            LOADING.require()
        raise
    finally:
        LOAD.reset(token)
        load.shards.clear()


def finish(model: torch.nn.Module, load: Load) -> None:
    if load.config and load.keeps_compressed:
        from ptwm_hf.integrations.diffusers import kept_weights

        kept_weights.finish(model, load.config, load)
    writing.remember(model, None if load.is_default else load.config, load.shards.values(), Access.of(load.arguments))


def _open(load: Load, paths: list[str], index: Path | None) -> None:
    if load.keeps_compressed and load.is_quantized:
        if not load.is_default:
            raise ValueError(
                "keep_compressed cannot be combined with a quantized model, whose kernels need plain memory"
            )
        load.config = None
    is_readable = all(names.is_safetensors(os.fspath(path)) and os.path.isfile(path) for path in paths)
    if is_readable and (load.guarded or load.keeps_compressed or any(map(is_marked, paths))):
        opening.open_checkpoint(load, paths, index)


def _is_tensor_parallel(arguments: dict[str, Any]) -> bool:
    config = arguments.get("parallel_config")
    return getattr(getattr(config, "tensor_parallel_config", config), "tp_degree", 1) > 1
