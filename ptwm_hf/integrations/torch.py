"""Lets `torch.load` read kept weights, and keeps them from TorchScript. Neither imports the tensor before it is met."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.integrations.mechanism import Feature, patch

# Each checks what it is given, so it is safe with weights_only=True.
_REBUILDERS = (
    "ptwm_hf.tensor.pickling.rebuild",
    "ptwm_hf.api.packed_state.restore",
    "ptwm_hf.runtime.compressed_tensor._rebuild",
    "ptwm_hf.runtime.storage.restore",
)
SCRIPT_GUARD = Feature("refusing kept weights in TorchScript")


def _call(name: str, *arguments: object) -> object:
    return pkgutil.resolve_name(name)(*arguments)


torch.serialization.add_safe_globals([(functools.partial(_call, name), name) for name in _REBUILDERS])


@patch("torch.jit._recursive", "create_script_module", SCRIPT_GUARD)
def create_script_module(
    original: Callable[..., object], nn_module: torch.nn.Module, *args: Any, **kwargs: Any
) -> object:
    """`torch.jit.save` copies memory without asking the tensor, and would write zeros."""
    for module in nn_module.modules():
        if any(map(is_compressed, (*module._parameters.values(), *module._buffers.values(), *vars(module).values()))):
            from ptwm_hf.tensor.storage import needs_plain

            raise needs_plain("TorchScript")
    return original(nn_module, *args, **kwargs)
