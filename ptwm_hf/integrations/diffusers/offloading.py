"""Handlers for where weights are placed: `device_map`, and groups of weights that are offloaded to disk.

Without them the results are the same. But a plan counts plain bytes, and each step reads plain files and compresses the
uninitialised memory that diffusers leaves in the weights' place.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from ptwm_hf.api import files, is_kept
from ptwm_hf.integrations.state import LOAD, SHARD_WRITER, Load, temporarily_set

if TYPE_CHECKING:
    from diffusers.hooks.group_offloading import ModuleGroup

    from ptwm_hf.container.stored import StoredTensor
    from ptwm_hf.layouts.base import Role

# A little above what trained weights compress to, on a device too, so that a plan holds.
_KEPT_SHARE = {torch.bfloat16: 0.72, torch.float16: 0.9, torch.float32: 0.87}


def determine_device_map(
    original: Callable[..., object],
    model: torch.nn.Module,
    device_map: object,
    max_memory: dict[int | str, int | str] | None,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Raise each device's budget by what compression saves, since diffusers sizes weights by their dtype alone."""
    load = LOAD.get()
    config = load.config if load and load.keeps_compressed else None
    if config and isinstance(device_map, str) and not config.modules_to_not_convert:
        from accelerate.utils import get_max_memory

        matrices = [weight for weight in model.parameters() if weight.dim() > 1]
        saved = sum(weight.nbytes * (1 - _KEPT_SHARE.get(weight.dtype, 1)) for weight in matrices)
        plain = sum(tensor.nbytes for tensor in model.state_dict().values())
        growth = 1 / (1 - saved / max(plain, 1))
        max_memory = {device: int(size * growth) for device, size in get_max_memory(max_memory).items()}
    return original(model, device_map, max_memory, *args, **kwargs)


def offload_group(original: Callable[..., None], group: ModuleGroup, *args: Any, **kwargs: Any) -> None:
    """Write a group that has kept weights to a compressed file."""
    if not _kept_roles(group):
        return original(group, *args, **kwargs)
    with temporarily_set(SHARD_WRITER, _write_compressed), _CheapPlaceholders():
        return original(group, *args, **kwargs)


def onload_group(original: Callable[..., None], group: ModuleGroup, *args: Any, **kwargs: Any) -> None:
    """Read a group's kept weights back as kept ones."""
    roles = _kept_roles(group)
    if not roles:
        return original(group, *args, **kwargs)
    from ptwm_hf.api.keeping import KeptReader

    def read_kept(stored: StoredTensor, device: torch.device) -> torch.Tensor | None:
        return KeptReader([], roles[stored.name]).read(stored, device) if stored.name in roles else None

    with temporarily_set(LOAD, Load(None, {}, read_kept=read_kept)):
        return original(group, *args, **kwargs)


class _CheapPlaceholders(TorchFunctionMode):
    """Makes `empty_like` of a kept weight one kept value, repeated."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is not torch.empty_like or not is_kept(weight := args[0]):
            return func(*args, **kwargs)
        from ptwm_hf.tensor.subclass import compress

        zero = torch.zeros(1, dtype=weight.dtype, device=kwargs.get("device", weight.device))
        return compress(zero, weight.store.role).expand(weight.shape)


def _kept_roles(group: ModuleGroup) -> dict[str, Role]:
    """Return the role of each kept weight of the group, by its name in the group's file."""
    tensors = getattr(group, "key_to_tensor", {})
    return {name: tensor.store.role for name, tensor in tensors.items() if is_kept(tensor)}


def _write_compressed(
    tensors: dict[str, torch.Tensor], path: str | os.PathLike[str], metadata: dict[str, str] | None
) -> bool:
    files.save_file(tensors, path, metadata)
    return True
