"""Lossless and lossy weight compression, on disk and in memory, for Transformers, diffusers and torch.

Importing this package installs the loading hook. It imports neither torch nor transformers: each
library is patched when it is imported, and each name below is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ptwm_hf.errors import BackendUnavailableError, CorruptCheckpointError, PtwmError, UnsupportedFormatError
from ptwm_hf.integrations.patches import install, uninstall

if TYPE_CHECKING:
    from ptwm_hf import utils
    from ptwm_hf.api.checkpoints import compress_checkpoint, decompress_checkpoint
    from ptwm_hf.api.files import load_file, safe_open, save_file
    from ptwm_hf.api.models import compress_model, decompress_model, memory_footprint
    from ptwm_hf.api.tensors import decode, encode
    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.integrations.transformers.callback import PtwmCallback
    from ptwm_hf.quantize.comparison import compare_models
    from ptwm_hf.quantize.model import quantize_model
    from ptwm_hf.quantize.size import quantize_tensor

__version__ = "0.3.0"
__all__ = [
    "BackendUnavailableError",
    "CorruptCheckpointError",
    "PtwmCallback",
    "PtwmConfig",
    "PtwmError",
    "UnsupportedFormatError",
    "compare_models",
    "compress_checkpoint",
    "compress_model",
    "decode",
    "decompress_checkpoint",
    "decompress_model",
    "encode",
    "install",
    "load_file",
    "memory_footprint",
    "quantize_model",
    "quantize_tensor",
    "safe_open",
    "save_file",
    "uninstall",
    "utils",
]
_HOMES = {
    "PtwmCallback": "integrations.transformers.callback",
    "PtwmConfig": "config",
    "compress_checkpoint": "api.checkpoints",
    "decompress_checkpoint": "api.checkpoints",
    "load_file": "api.files",
    "safe_open": "api.files",
    "save_file": "api.files",
    "decode": "api.tensors",
    "encode": "api.tensors",
    "compress_model": "api.models",
    "decompress_model": "api.models",
    "memory_footprint": "api.models",
    "compare_models": "quantize.comparison",
    "quantize_model": "quantize.model",
    "quantize_tensor": "quantize.size",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "utils":
            return importlib.import_module(f"{__name__}.utils")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


install()
