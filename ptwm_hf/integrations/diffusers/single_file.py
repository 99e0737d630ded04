"""Handlers for `from_single_file`, of a model and of a pipeline."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.integrations.diffusers import SINGLE_FILES, SINGLE_MODEL, SINGLE_PIPELINE, loading
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD, Load

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModelMixin


@patch(SINGLE_MODEL, "FromOriginalModelMixin.from_single_file", SINGLE_FILES)
def model_from_file(original: Callable[..., ModelMixin], cls: type, /, *args: Any, **kwargs: Any) -> ModelMixin:
    source = args[0] if args else kwargs.get("pretrained_model_link_or_path_or_dict")
    if isinstance(source, dict) and LOAD.get():  # a part of a pipeline's file
        return original(cls, *args, **kwargs)
    with loading.running(source, kwargs, SINGLE_FILES) as load:
        with _converting(load):
            model = original(cls, *args, **kwargs)
        loading.finish(model, load)
        return model


@patch(SINGLE_PIPELINE, "FromSingleFileMixin.from_single_file", SINGLE_FILES)
def pipeline_from_file(
    original: Callable[..., DiffusionPipeline], cls: type, /, *args: Any, **kwargs: Any
) -> DiffusionPipeline:
    with loading.running(
        args[0] if args else kwargs.get("pretrained_model_link_or_path"), kwargs, SINGLE_FILES
    ) as load:
        with _converting(load):
            pipeline = original(cls, *args, **kwargs)
        for name, component in pipeline.components.items() if load.config or load.shards else ():
            if isinstance(component, torch.nn.Module) and name not in kwargs:
                own = _for_component(load, name)
                if load.keeps_compressed and not own.keeps_compressed:
                    from ptwm_hf.api.models import decompress_model

                    decompress_model(component)
                loading.finish(component, own)
        return pipeline


def _converting(load: Load) -> contextlib.AbstractContextManager[object]:
    if not load.keeps_compressed:
        return contextlib.nullcontext()
    from ptwm_hf.integrations.diffusers.kept_weights import KeptCopies

    return KeptCopies()


def _for_component(load: Load, name: str) -> Load:
    from ptwm_hf.integrations.diffusers.registry import config_for

    return dataclasses.replace(load, config=load.config and config_for(load.config, name))
