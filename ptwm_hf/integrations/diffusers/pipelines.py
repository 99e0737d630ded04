"""Handlers that carry `PtwmConfig` and `compress=` from a pipeline to each of its components."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.api.kept import saves_compressed
from ptwm_hf.api.settings import Settings
from ptwm_hf.errors import located
from ptwm_hf.hub import bases
from ptwm_hf.integrations import opening, writing
from ptwm_hf.integrations.diffusers import PIPELINE, PIPELINES, REGISTRY, saving
from ptwm_hf.integrations.diffusers.loading import WEIGHTS
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import COMPRESS

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    from ptwm_hf.api.settings import Compress


def is_asked(pipeline: DiffusionPipeline, /, *args: object, **kwargs: object) -> bool:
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
    PIPELINE, "DiffusionPipeline.save_pretrained", PIPELINES, uses=("save_directory", "push_to_hub"), asked_by=is_asked
)
def save_pretrained(
    original: Callable[..., None], pipeline: DiffusionPipeline, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    call, models = inspect.signature(original).bind(pipeline, *args, **kwargs), _models(pipeline)
    given, destination = call.arguments, Path(call.arguments["save_directory"])
    is_ours = compress is not None or any(saves_compressed(model) for model in models)
    with saving_components(pipeline, destination, compress, given):
        if not (is_ours and given.get("push_to_hub") and saving.uses_safetensors(given, compress)):
            return original(pipeline, *args, **kwargs)
        push = saving.begin_push(pipeline, [Settings.of(model, compress) for model in models], kwargs, destination)
        given["push_to_hub"] = False
        original(*call.args, **call.kwargs)
    saving.upload(push, destination, is_pipeline=True)
    return None


@patch(PIPELINE, "DiffusionPipeline.push_to_hub", PIPELINES, uses=("repo_id",), asked_by=is_asked)
def push_to_hub(
    original: Callable[..., object], pipeline: DiffusionPipeline, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    return saving.push_parts(original, pipeline, _models(pipeline), compress, args, kwargs)


@contextlib.contextmanager
def saving_components(pipeline: object, destination: Path, compress: Compress, given: dict[str, Any]) -> Iterator[None]:
    """They are saved one after another, so what would refuse a later one is checked before the first."""
    saving.uses_safetensors(given, compress)
    families = [".".join(filter(None, [stem, given.get("variant")])) for stem in (WEIGHTS, "model")]
    safeguards, going = [], []
    for name, held in vars(pipeline).items():
        model = getattr(held, "_orig_mod", held) if isinstance(held, torch.nn.Module) else None
        if not hasattr(model, "config") or (compress is None and not saves_compressed(model)):
            continue
        settings, place, base = Settings.of(model, compress), destination / name, None
        if settings.recipe and settings.base_model:
            opener = bases.opener(arguments=settings.access)
            base = bases.ChosenBase(settings.base_model, opener, place, settings.access)
            with located(place):
                base.require_any(families)
        safeguards.append(writing.safeguard_of(settings, destination, base))
        going += [path for family in families for path in writing.going(place, family)]
    for safeguard in safeguards:
        safeguard.check(going)
    token = COMPRESS.set(compress)
    try:
        yield
    finally:
        COMPRESS.reset(token)


def _models(pipeline: DiffusionPipeline) -> list[object]:
    """With those inside a component, such as a compiled model or several ControlNets."""
    components = [held for held in vars(pipeline).values() if isinstance(held, torch.nn.Module)]
    return [model for part in components for model in part.modules() if hasattr(type(model), "save_pretrained")]
