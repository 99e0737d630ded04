"""Handlers that pass `PtwmConfig` and `compress=` from a pipeline to each of its models.

Importing this module also enters "ptwm" in diffusers' mappings, so that a `PipelineQuantizationConfig` can name it.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from diffusers.quantizers import PipelineQuantizationConfig, auto

from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.errors import BackendUnavailableError, located
from ptwm_hf.hub import bases
from ptwm_hf.integrations.diffusers import loading, saving
from ptwm_hf.integrations.loading import as_config
from ptwm_hf.integrations.patches import LOADING, PIPELINES, require
from ptwm_hf.integrations.saving import has_settings, needs_staging, replaced_files, safeguard_of
from ptwm_hf.integrations.state import COMPRESS, temporarily_set
from ptwm_hf.save_settings import SaveSettings, family_of

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModularPipeline

    from ptwm_hf.save_settings import Compress


# Loading


def from_pretrained(
    original: Callable[..., DiffusionPipeline], cls: type, /, *args: Any, **kwargs: Any
) -> DiffusionPipeline:
    """Turn a PtwmConfig into the form in which diffusers hands it to every component."""
    if config := as_config(kwargs.get("quantization_config")):
        require("diffusers", PIPELINES, LOADING)
        kwargs["quantization_config"] = _ConfigForEveryComponent(config)
    return original(cls, *args, **kwargs)


def from_single_file(
    original: Callable[..., DiffusionPipeline], cls: type, /, *args: Any, **kwargs: Any
) -> DiffusionPipeline:
    """Run one load for all the components that come from the file."""
    source = args[0] if args else kwargs.get("pretrained_model_link_or_path")
    with loading.new_load(source, kwargs) as load:
        with loading.keeping_copies(load):
            pipeline = original(cls, *args, **kwargs)
        if not load.config and not load.shards:
            return pipeline
        for name, component in pipeline.components.items():
            if not isinstance(component, torch.nn.Module) or name in kwargs:  # the caller's own stay as they are
                continue
            own_load = dataclasses.replace(load, config=_config_for(load.config, name) if load.config else None)
            if load.keeps_compressed and not own_load.keeps_compressed:
                from ptwm_hf.api.models import decompress_model

                decompress_model(component)
            loading.finish(component, own_load)
        return pipeline


def load_components(original: Callable[..., None], pipeline: ModularPipeline, /, *args: Any, **kwargs: Any) -> None:
    """Give a PtwmConfig to a modular pipeline's models alone. A tokenizer that got it could not be saved."""
    config = kwargs.get("quantization_config")
    if isinstance(config, PtwmConfig):
        kwargs["quantization_config"] = {
            name: _config_for(config, name)
            for name in pipeline.pretrained_component_names
            if _may_be_model(pipeline.get_component_spec(name).type_hint)
        }
    return original(pipeline, *args, **kwargs)


class _ConfigForEveryComponent(PipelineQuantizationConfig):
    """Gives each component of a pipeline its share of one PtwmConfig."""

    def __init__(self, config: PtwmConfig) -> None:
        super().__init__(METHOD_NAME, config.to_dict())

    def _resolve_quant_config(self, is_diffusers: bool = True, module_name: str | None = None) -> PtwmConfig:
        return _config_for(PtwmConfig(**self.quant_kwargs), module_name or "")


def _config_for(config: PtwmConfig, component: str) -> PtwmConfig:
    """Return a pipeline's config for one component. `modules_to_not_convert` may name one, or start with its name."""
    excluded = config.modules_to_not_convert or []
    changes: dict[str, Any]
    if component in excluded:
        changes = {"keep_compressed": False, "fused": False, "mmap": False}
    else:
        changes = {"modules_to_not_convert": [name.removeprefix(f"{component}.") for name in excluded] or None}
    return PtwmConfig(**(config.to_dict() | changes))


def _may_be_model(kind: type | None) -> bool:
    return kind is None or issubclass(kind, torch.nn.Module) or kind.__name__.startswith("AutoModel")


def _refuse_as_quantizer(config: PtwmConfig, **kwargs: Any) -> NoReturn:
    """Explain why diffusers asks for our quantizer. It does so only if our `from_pretrained` has not run."""
    require("diffusers", LOADING)
    raise BackendUnavailableError("another library has replaced our from_pretrained; call ptwm_hf.install()")


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD_NAME] = PtwmConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD_NAME] = _refuse_as_quantizer


# Saving


def save_pretrained(
    original: Callable[..., None], pipeline: DiffusionPipeline, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    """Save each component as `compress` says, or else as its own settings do."""
    call = inspect.signature(original).bind(pipeline, *args, **kwargs)
    arguments, destination = call.arguments, Path(call.arguments["save_directory"])
    _check_components(pipeline, destination, compress, arguments)
    models = _models_of(pipeline)
    push = None
    if has_settings(models, compress) and arguments.get("push_to_hub") and saving.uses_safetensors(arguments):
        push = saving.begin_push(pipeline, [SaveSettings.of(model, compress) for model in models], kwargs, destination)
        arguments["push_to_hub"] = False
    with temporarily_set(COMPRESS, compress):
        if not push:
            return original(pipeline, *args, **kwargs)
        original(*call.args, **call.kwargs)
    saving.upload(push, destination, is_pipeline=True)
    return None


def save_modular(
    original: Callable[..., None],
    pipeline: ModularPipeline,
    save_directory: str,
    *args: Any,
    compress: Compress = None,
    **kwargs: Any,
) -> None:
    """Save a modular pipeline's components as `compress` says. Its push goes through `saving.upload_plain`."""
    _check_components(pipeline, Path(save_directory), compress, kwargs)
    with temporarily_set(COMPRESS, compress):
        return original(pipeline, save_directory, *args, **kwargs)


def push_to_hub(
    original: Callable[..., object], pipeline: DiffusionPipeline, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    """Save the pipeline to a temporary folder as `save_pretrained` would, and push that."""
    return saving.save_and_push(original, pipeline, _models_of(pipeline), compress, args, kwargs)


def _check_components(
    pipeline: DiffusionPipeline | ModularPipeline, destination: Path, compress: Compress, arguments: dict[str, Any]
) -> None:
    """Raise if the save of any component would be refused. They are saved one after another, so this comes first."""
    saving.check_format(arguments, compress)
    families = [family_of(stem, arguments.get("variant")) for stem in (loading.STEM, "model")]
    safeguards, replaced = [], []
    for name, component in vars(pipeline).items():
        if not isinstance(component, torch.nn.Module):
            continue
        model = getattr(component, "_orig_mod", component)  # inside a compiled one
        if not hasattr(model, "config"):
            continue
        folder = destination / name
        if not has_settings([model], compress) and not (saving.uses_safetensors(arguments) and needs_staging(folder)):
            continue
        settings = SaveSettings.of(model, compress)
        base = None
        if settings.recipe and settings.base_model:
            opener = bases.opener(arguments=settings.access)
            base = bases.ChosenBase(settings.base_model, opener, folder, settings.access)
            with located(folder):
                base.require_any(families)
        safeguards.append(safeguard_of(settings, destination, base))
        replaced += [path for family in families for path in replaced_files(folder, family)]
    for safeguard in safeguards:
        safeguard.check(replaced)


def _models_of(pipeline: DiffusionPipeline) -> list[torch.nn.Module]:
    """Return the pipeline's models, with those inside a component, such as a compiled model or several ControlNets."""
    components = [value for value in vars(pipeline).values() if isinstance(value, torch.nn.Module)]
    return [model for part in components for model in part.modules() if hasattr(type(model), "save_pretrained")]
