"""`to`, `half`, `cuda`, `pin_memory` and their like. The result of each is kept too."""

import torch
from torch._ops import OpOverload

from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.payloads import transfer
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.payloads.levels import LevelsPayload
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.view import KeptView, in_memory_order, like


def storage_of(tensor: torch.Tensor, fused: bool, steps: StepBook | None = None) -> Storage:
    """The values of the dense `tensor`, in the order in which they lie; as levels, if `steps` has theirs."""
    values = in_memory_order(tensor.detach())
    levels = steps.find(values.cpu()) if steps and values.dtype in DTYPES else None
    payload = LevelsPayload(levels) if levels else HostPayload.encode(values)
    return Storage(transfer.moved(payload, tensor.device), fused=fused)


def is_autocasting() -> bool:
    """Autocast turns itself off while it casts, so only the depth of its context tells."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


@shortcut(aten._to_copy.default)
def _convert(
    func: OpOverload,
    x: KeptView,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> object:
    """Moves the compressed bytes, and puts off a change of dtype until the values are read."""
    target, device, store = func(like(x), dtype=dtype, memory_format=memory_format), device or x.device, x.store
    if device.type == "meta":
        return target
    is_float = x.is_floating_point() and target.is_floating_point()
    if not (is_float and x.is_whole()) or store.is_lent or layout not in (None, torch.strided):
        return NotImplemented
    payload, casts = store.leaving_for(device)
    casts += (target.dtype,) * (target.dtype != x.dtype)
    if len(casts) > 3 and casts[-4:-2] == casts[-2:] and casts[-1].itemsize != casts[-2].itemsize:
        casts = casts[:-2]  # a second round trip changes nothing, and layerwise casting makes one for each step
    is_reordered = not same_order(x, target)
    # Autocast's copy lasts for one step, so encoding it would only cost time.
    if is_reordered or (target.itemsize < payload.dtype.itemsize and target.dtype != x.dtype and not is_autocasting()):
        encoded = storage_of(func(x.decoded(), dtype=dtype, memory_format=memory_format), store.fused).payload
        if is_reordered or encoded.nbytes < payload.nbytes:
            payload, casts = encoded, ()
    payload = transfer.moved(payload, device, non_blocking)
    payload = transfer.pinned(payload) if pin_memory and device.type == "cpu" else payload
    converted = Storage(payload, casts, store.fused)
    converted.is_part = store.is_part
    return x.over(converted, target.shape, target.stride())


@shortcut(aten._pin_memory.default)
def _pin(func: OpOverload, x: KeptView, device: torch.device | None = None) -> object:
    if not x.is_whole():
        return NotImplemented
    payload, casts = x.store.snapshot()
    return x.over(Storage(transfer.pinned(payload), casts, x.store.fused), x.shape, x.stride())


@shortcut(aten.is_pinned.default)
def _is_pinned(func: OpOverload, x: KeptView, device: torch.device | None = None) -> bool:
    return transfer.is_pinned(x.store.payload)


@shortcut(aten.record_stream.default)
def _record_stream(func: OpOverload, x: KeptView, stream: torch.Stream) -> object:
    """Its schema calls it a write."""
    if x.store.is_lent:
        return NotImplemented
    transfer.record_stream(x.store.payload, stream)
    return None
