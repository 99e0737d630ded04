"""Enters "ptwm" in diffusers' mappings, so that a `PipelineQuantizationConfig` can name it.

Its quantizer hooks do not serve for loading: they see a shard only once all of it is decoded, and a model that has a
quantizer gets other dtypes than the plain one.
"""

from typing import Any, NoReturn

from diffusers.quantizers import PipelineQuantizationConfig, auto

from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.errors import BackendUnavailableError
from ptwm_hf.integrations.diffusers import LOADING


class EveryComponent(PipelineQuantizationConfig):
    """`modules_to_not_convert` may name a component, or start with one."""

    def __init__(self, config: PtwmConfig) -> None:
        super().__init__(METHOD_NAME, config.to_dict())

    def _resolve_quant_config(self, is_diffusers: bool = True, module_name: str | None = None) -> PtwmConfig:
        return config_for(PtwmConfig(**self.quant_kwargs), module_name or "")


def config_for(config: PtwmConfig, component: str) -> PtwmConfig:
    if component in (config.modules_to_not_convert or ()):
        return PtwmConfig(**config.to_dict() | {"keep_compressed": False, "fused": False, "mmap": False})
    inside = [name.removeprefix(f"{component}.") for name in config.modules_to_not_convert or ()]
    return PtwmConfig(**config.to_dict() | {"modules_to_not_convert": inside or None})


def _bypassed(config: PtwmConfig, **kwargs: Any) -> NoReturn:
    """diffusers looks for a quantizer only if our `from_pretrained` has not taken the config aside."""
    LOADING.require()
    raise BackendUnavailableError("another library has replaced our from_pretrained; call ptwm_hf.install()")


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD_NAME] = PtwmConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD_NAME] = _bypassed
