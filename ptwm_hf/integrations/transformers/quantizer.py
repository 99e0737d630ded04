"""The quantizer registered as "ptwm". Importing this module registers it, and its config.

It is attached only while a `keep_compressed` model loads: it encodes each weight as that arrives, and tells
`device_map` planning the compressed sizes. It leaves no mark on the model, because transformers forbids `.half()`
and training on a marked one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.errors import BackendUnavailableError
from ptwm_hf.integrations.patches import KEEPING, LOADING, require
from ptwm_hf.integrations.state import LOAD

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ptwm_hf.integrations.transformers.kept_weights import KeptLoad


class PtwmQuantizer(HfQuantizer):
    """Passes transformers' hooks on to a `KeptLoad`."""

    quantization_config: PtwmConfig
    _kept_load: KeptLoad | None = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", KEEPING, LOADING)

    def preprocess_model(self, model: PreTrainedModel, dtype: torch.dtype | None = None, **kwargs: Any) -> None:
        load = LOAD.get()
        if load is None:
            raise BackendUnavailableError("another library has replaced our from_pretrained; call ptwm_hf.install()")
        self._load_of(model).start(load, dtype)

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        vars(model).pop("hf_quantizer", None)
        self._load_of(model).finish()
        return model

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return self._load_of(model).will_convert(param_name)

    def get_quantize_ops(self) -> KeptLoad | None:
        return self._kept_load

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        if not isinstance(param, torch.nn.Parameter):  # a buffer, and `model` may be just its module
            return param.itemsize
        return self._load_of(model).sizes.element_size(param_name, param)

    def adjust_max_memory(self, max_memory: dict[int | str, int]) -> dict[int | str, int]:
        return self._kept_load.sizes.without_scratch(max_memory) if self._kept_load else max_memory

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def _load_of(self, model: PreTrainedModel) -> KeptLoad:
        """Return the `KeptLoad` of `model`, which is made at the first call."""
        from ptwm_hf.integrations.transformers.kept_weights import KeptLoad  # which plain loads never import

        if self._kept_load is None or self._kept_load.model is not model:
            self._kept_load = KeptLoad(model, self.quantization_config)
        return self._kept_load


register_quantization_config(METHOD_NAME)(PtwmConfig)
register_quantizer(METHOD_NAME)(PtwmQuantizer)
