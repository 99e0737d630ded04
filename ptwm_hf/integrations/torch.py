"""Lets `torch.load` read kept weights, and refuses them in TorchScript. It imports `tensor` only when it meets one."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from ptwm_hf.api import is_kept

# The functions that our pickles name. Each checks what it is given, so it is safe with weights_only=True.
_REBUILDERS = (
    "ptwm_hf.tensor.pickling.rebuild",
    "ptwm_hf.api.packed_state.restore",
    "ptwm_hf.runtime.compressed_tensor._rebuild",
    "ptwm_hf.runtime.storage.restore",
)


def _import_and_call(name: str, *arguments: object) -> object:
    return pkgutil.resolve_name(name)(*arguments)


torch.serialization.add_safe_globals([(functools.partial(_import_and_call, name), name) for name in _REBUILDERS])


def create_script_module(
    original: Callable[..., object], nn_module: torch.nn.Module, *args: Any, **kwargs: Any
) -> object:
    """Refuse to script a module with kept weights: `torch.jit.save` copies their memory, and would write zeros."""
    for module in nn_module.modules():
        attributes = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        if any(map(is_kept, attributes)):
            from ptwm_hf.tensor.storage import needs_plain

            raise needs_plain("TorchScript")
    return original(nn_module, *args, **kwargs)
