"""Handlers that carry `PtwmConfig` and `compress=` from a modular pipeline to its models."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.config import PtwmConfig
from ptwm_hf.integrations.diffusers import MODULAR, MODULAR_PIPELINES, pipelines
from ptwm_hf.integrations.mechanism import patch

if TYPE_CHECKING:
    from diffusers import ModularPipeline

    from ptwm_hf.api.settings import Compress


@patch(MODULAR, "ModularPipeline.load_components", MODULAR_PIPELINES)
def load_components(original: Callable[..., None], pipeline: ModularPipeline, /, *args: Any, **kwargs: Any) -> None:
    """diffusers would hand the config to tokenizers too, which then cannot be saved."""
    if isinstance(config := kwargs.get("quantization_config"), PtwmConfig):
        from ptwm_hf.integrations.diffusers.registry import config_for

        kinds = {name: pipeline.get_component_spec(name).type_hint for name in pipeline.pretrained_component_names}
        models = [name for name, kind in kinds.items() if _is_model(kind)]
        kwargs["quantization_config"] = {name: config_for(config, name) for name in models}
    return original(pipeline, *args, **kwargs)


@patch(MODULAR, "ModularPipeline.save_pretrained", MODULAR_PIPELINES, asked_by=pipelines.is_asked)
def save_pretrained(
    original: Callable[..., None],
    pipeline: ModularPipeline,
    save_directory: str,
    *args: Any,
    compress: Compress = None,
    **kwargs: Any,
) -> None:
    with pipelines.saving_components(pipeline, Path(save_directory), compress, kwargs):
        return original(pipeline, save_directory, *args, **kwargs)


def _is_model(kind: type | None) -> bool:
    return kind is None or issubclass(kind, torch.nn.Module) or kind.__name__.startswith("AutoModel")
