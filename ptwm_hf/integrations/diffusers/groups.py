"""Handlers that keep a group of weights compressed on its way to disk and back.

Without them the results are the same, but each step reads plain files, and compresses the uninitialised memory that
diffusers leaves in the weights' place.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.integrations.diffusers import DISK_GROUPS, GROUPS
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD, SHARD_WRITER, Load

if TYPE_CHECKING:
    from diffusers.hooks.group_offloading import ModuleGroup

    from ptwm_hf.container.stored import StoredTensor
    from ptwm_hf.layouts.base import Role


class _Placeholders(TorchFunctionMode):
    """`empty_like` of a kept weight is one kept value, repeated."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is not torch.empty_like or not is_compressed(weight := args[0]):
            return func(*args, **kwargs or {})
        from ptwm_hf.tensor.subclass import compress

        zero = torch.zeros(1, dtype=weight.dtype, device=(kwargs or {}).get("device", weight.device))
        return compress(zero, weight.store.role).expand(weight.shape)


@patch(GROUPS, "ModuleGroup._offload_to_disk", DISK_GROUPS)
def offload(original: Callable[..., None], group: ModuleGroup, *args: Any, **kwargs: Any) -> None:
    if not _kept(group):
        return original(group, *args, **kwargs)
    token = SHARD_WRITER.set(_write)
    try:
        with _Placeholders():
            return original(group, *args, **kwargs)
    finally:
        SHARD_WRITER.reset(token)


@patch(GROUPS, "ModuleGroup._onload_from_disk", DISK_GROUPS)
def onload(original: Callable[..., None], group: ModuleGroup, *args: Any, **kwargs: Any) -> None:
    if not (roles := _kept(group)):
        return original(group, *args, **kwargs)
    from ptwm_hf.api.keeping import KeptReader

    def keep(stored: StoredTensor, device: torch.device) -> torch.Tensor | None:
        return KeptReader([], roles[stored.name])(stored, device) if stored.name in roles else None

    token = LOAD.set(Load(None, {}, keep=keep))
    try:
        return original(group, *args, **kwargs)
    finally:
        LOAD.reset(token)


def _kept(group: ModuleGroup) -> dict[str, Role]:
    """The names of its kept weights in its file, with their roles."""
    tensors = getattr(group, "key_to_tensor", {})
    return {name: tensor.store.role for name, tensor in tensors.items() if is_compressed(tensor)}


def _write(tensors: dict[str, torch.Tensor], path: str | os.PathLike[str], metadata: dict[str, str] | None) -> bool:
    from ptwm_hf.api.files import save_file

    save_file(tensors, path, metadata)
    return True
