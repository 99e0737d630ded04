"""The quantizer registered as "ptwm". Importing this module registers it, and its config.

It is attached only while a `keep_compressed` model loads, so that `device_map` planning learns the
compressed sizes, and the loader does not run ahead of the encoder.
It leaves no mark on the model, because transformers forbids `.half()` and training on a marked one.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ptwm_hf.config import METHOD_NAME, PtwmConfig
from ptwm_hf.errors import BackendUnavailableError
from ptwm_hf.integrations.state import LOAD
from ptwm_hf.integrations.transformers import KEEPING

# A little above what trained weights compress to, so that a plan holds.
_BYTES_PER_WEIGHT = {"torch.bfloat16": 1.37, "torch.float16": 1.75, "torch.float32": 3.38}


class PtwmQuantizer(HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        KEEPING.require()
        if LOAD.get() is None:
            raise BackendUnavailableError("another library has replaced our from_pretrained; call ptwm_hf.install()")

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        pass

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        vars(model).pop("hf_quantizer", None)
        return model

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        from ptwm_hf.integrations.transformers.kept_weights import is_kept

        plain = param.element_size()
        return (
            _BYTES_PER_WEIGHT.get(str(param.dtype), plain)
            if is_kept(model, param_name, param, self.quantization_config)
            else plain
        )

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


register_quantization_config(METHOD_NAME)(PtwmConfig)
register_quantizer(METHOD_NAME)(PtwmQuantizer)
