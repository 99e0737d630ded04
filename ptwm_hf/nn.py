"""Compressed weights as parameters of a torch module."""

import torch

from ptwm_hf.tensor import (
    lookups,  # noqa: F401 (they register their shortcuts)
    products,  # noqa: F401 (they register their shortcuts)
)
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.payloads.transfer import moved
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.subclass import CompressedTensor


def adopt(payload: Payload, fused: bool) -> CompressedTensor:
    return CompressedTensor.over(Storage(payload, fused=fused))


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.decoded() if isinstance(tensor, CompressedTensor) else tensor


def own_payload(tensor: torch.Tensor) -> Payload | None:
    """The payload that holds exactly `tensor`, if there is one."""
    is_own = isinstance(tensor, CompressedTensor) and tensor.is_whole() and not tensor.store.casts
    return tensor.store.payload if is_own else None  # type: ignore[attr-defined]


def compressed(tensor: torch.Tensor, fused: bool) -> torch.Tensor:
    """`tensor` in compressed form, or in plain form if that is no larger."""
    if own_payload(tensor):
        return tensor
    tensor = plain(tensor)
    payload = HostPayload.encode(tensor)
    return adopt(moved(payload, tensor.device), fused) if payload.nbytes < tensor.nbytes else tensor


def decompress_model(model: torch.nn.Module) -> torch.nn.Module:
    """Make every compressed weight of `model` an ordinary one, in place, and return the model.

    Tied weights stay tied. Parameters are new objects, so create optimizers afterwards.
    """
    slots: dict[int, list[tuple[dict[str, torch.Tensor], str]]] = {}
    for module in model.modules():
        # Accelerate keeps the weights that it offloads to the CPU in a dictionary of its own.
        offloaded = getattr(getattr(getattr(module, "_hf_hook", None), "weights_map", None), "dataset", None)
        for table in (module._parameters, module._buffers, getattr(offloaded, "state_dict", None) or {}):
            for name, tensor in table.items():
                if isinstance(tensor, CompressedTensor):
                    slots.setdefault(id(tensor), []).append((table, name))  # type: ignore[arg-type]
    for places in slots.values():  # one at a time, so that each blob is freed before the next is decoded
        old = places[0][0][places[0][1]]
        new = plain(old)
        if isinstance(old, torch.nn.Parameter):
            new = torch.nn.Parameter(new, old.requires_grad)
            new.grad = old.grad
        for table, name in places:
            table[name] = new
    return model
