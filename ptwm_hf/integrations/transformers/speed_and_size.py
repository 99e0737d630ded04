"""Two patches that nothing depends on: quicker loads, and a true figure for the memory held."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import torch

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.reading import LoadSlice
from ptwm_hf.integrations.transformers import FAST_LOADING, FOOTPRINT, LOADER, MODELING


@patch(LOADER, "spawn_materialize", FAST_LOADING)
def schedule(
    original: Callable[..., object],
    thread_pool: Executor | None,
    tensor: object,
    device: torch.device | str | int | None = None,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Our tensors are read one at a time, each on all threads, and are decoded on the device that they are for."""
    if not isinstance(tensor, LoadSlice):
        return original(thread_pool, tensor, device, *args, **kwargs)
    if device is not None and kwargs.get("sharding_op") is None:
        tensor._device = torch.device(device)
    return original(None, tensor, device, *args, **kwargs)


@patch(MODELING, "PreTrainedModel.get_memory_footprint", FOOTPRINT)
def memory_footprint(original: Callable[..., int], model: torch.nn.Module, *args: Any, **kwargs: Any) -> int:
    size, weights = original(model, *args, **kwargs), list(filter(is_compressed, model.parameters()))
    if not weights:
        return size
    from ptwm_hf import nn

    return size - sum(weight.nbytes for weight in weights) + nn.held_bytes(weights)
