"""Handlers that carry `PtwmConfig` and `compress=` from a pipeline to each of its components."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.api.kept import SETTINGS
from ptwm_hf.api.settings import Settings
from ptwm_hf.integrations import opening
from ptwm_hf.integrations.diffusers import PIPELINE, PIPELINES, REGISTRY, saving
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import COMPRESS

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    from ptwm_hf.api.settings import Compress


def _is_asked(pipeline: DiffusionPipeline, /, *args: object, **kwargs: object) -> bool:
    return bool(kwargs.get("compress"))


@patch(PIPELINE, "DiffusionPipeline.from_pretrained", REGISTRY)
def from_pretrained(
    original: Callable[..., DiffusionPipeline], cls: type, /, *args: Any, **kwargs: Any
) -> DiffusionPipeline:
    if config := opening.as_config(kwargs.get("quantization_config")):
        REGISTRY.require()
        from ptwm_hf.integrations.diffusers.registry import EveryComponent

        kwargs["quantization_config"] = EveryComponent(config)
    return original(cls, *args, **kwargs)


@patch(
    PIPELINE, "DiffusionPipeline.save_pretrained", PIPELINES, uses=("save_directory", "push_to_hub"), asked_by=_is_asked
)
def save_pretrained(
    original: Callable[..., None], pipeline: DiffusionPipeline, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    call, models = inspect.signature(original).bind(pipeline, *args, **kwargs), _models(pipeline)
    given, destination = call.arguments, Path(call.arguments["save_directory"])
    settings = [Settings.of(model, compress) for model in models]
    is_ours = compress is not None or any(hasattr(model, SETTINGS) for model in models)
    if not saving.uses_safetensors(given, compress) or not is_ours:
        return original(pipeline, *args, **kwargs)
    push = saving.begin_push(pipeline, settings, kwargs, destination) if given.get("push_to_hub") else None
    given["push_to_hub"], token = False, COMPRESS.set(compress)
    try:
        original(*call.args, **call.kwargs)
    finally:
        COMPRESS.reset(token)
    if push:
        saving.upload(push, destination, is_pipeline=True)
    return None


@patch(PIPELINE, "DiffusionPipeline.push_to_hub", PIPELINES, uses=("repo_id",), asked_by=_is_asked)
def push_to_hub(
    original: Callable[..., object], pipeline: DiffusionPipeline, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    return saving.push_parts(original, pipeline, _models(pipeline), compress, args, kwargs)


def _models(pipeline: DiffusionPipeline) -> list[object]:
    """With those inside a component, such as a compiled model or several ControlNets."""
    components = [held for held in vars(pipeline).values() if isinstance(held, torch.nn.Module)]
    return [model for part in components for model in part.modules() if hasattr(type(model), "save_pretrained")]
