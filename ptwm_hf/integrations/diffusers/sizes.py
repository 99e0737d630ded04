"""Handlers that count compressed bytes, where diffusers counts plain ones."""

from collections.abc import Callable
from typing import Any

import torch

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.integrations.diffusers import MODELING, SIZES
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD

# A little above what trained weights compress to, on a device too, so that a plan holds.
_SHARE_KEPT = {torch.bfloat16: 0.72, torch.float16: 0.9, torch.float32: 0.87}


@patch(MODELING, "ModelMixin.get_memory_footprint", SIZES)
def memory_footprint(original: Callable[..., int], model: torch.nn.Module, *args: Any, **kwargs: Any) -> int:
    size, weights = original(model, *args, **kwargs), list(filter(is_compressed, model.parameters()))
    if not weights:
        return size
    from ptwm_hf import nn

    return size - sum(weight.nbytes for weight in weights) + nn.held_bytes(weights)


@patch(MODELING, "_determine_device_map", SIZES)
def plan(
    original: Callable[..., object],
    model: torch.nn.Module,
    device_map: object,
    max_memory: dict[int | str, int | str] | None,
    *args: Any,
    **kwargs: Any,
) -> object:
    """diffusers sizes weights by their dtype alone, so each device's budget grows by what is saved."""
    load = LOAD.get()
    config = load.config if load and load.keeps_compressed else None
    if config and isinstance(device_map, str) and not config.modules_to_not_convert:
        from accelerate.utils import get_max_memory

        tensors = model.state_dict().values()
        saved = sum(t.nbytes * (1 - _SHARE_KEPT.get(t.dtype, 1)) for t in model.parameters() if t.dim() > 1)
        growth = 1 / (1 - saved / max(sum(tensor.nbytes for tensor in tensors), 1))
        max_memory = {device: int(size * growth) for device, size in get_max_memory(max_memory).items()}
    return original(model, device_map, max_memory, *args, **kwargs)
