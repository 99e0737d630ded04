"""Serves `to`, `half`, `cuda`, `pin_memory` and their like. The result of each stays compressed too."""

import weakref

import torch
from torch._ops import OpOverload

from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.device import backends
from ptwm_hf.layouts.device.layout import DeviceLayout
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.storage import Casts, Storage, encode_source, have_same_bits
from ptwm_hf.tensor.view import KeptView, in_memory_order, meta_like

# For each source, whether casts that end in its own dtype give its bits back.
_is_exact_round_trip: "weakref.WeakKeyDictionary[Source, dict[Casts, bool]]" = weakref.WeakKeyDictionary()


def storage_of(tensor: torch.Tensor, role: Role, steps: StepBook | None = None) -> Storage:
    """Compress the dense `tensor` in the order in which its values lie. They become levels if `steps` has theirs."""
    values = in_memory_order(tensor.detach())
    levels = steps.find(values.cpu()) if steps and values.dtype in DTYPES else None
    return Storage(encode_source(values, role, levels), role=role)


def is_autocasting() -> bool:
    """Say whether this is inside autocast. It turns itself off while it casts, so only its nesting depth tells."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _have_same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether two tensors of one shape lie alike in memory. The stride of an axis of size 1 is ignored."""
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
    """Serve `to`: move the compressed bytes, and put off a change of dtype until the values are read."""
    target = func(meta_like(x), dtype=dtype, memory_format=memory_format)  # the result's dtype and strides
    device, store = device or x.device, x.store
    if device.type == "meta":
        return target
    is_float = x.is_floating_point() and target.is_floating_point()
    if not (is_float and x.is_whole()) or store.is_lent or layout not in (None, torch.strided):
        return NotImplemented
    source, casts = store.snapshot() if device == x.device else store.snapshot_for_move()
    if target.dtype != x.dtype:
        casts = _without_round_trips(source, (*casts, target.dtype), store.role)
    is_reordered = not _have_same_strides(x, target)
    is_narrowed = target.itemsize < source.dtype.itemsize and target.dtype != x.dtype
    # Autocast's copy lasts for one step, so encoding it would only cost time.
    if is_reordered or (is_narrowed and not is_autocasting()):
        encoded = storage_of(func(x.decoded(), dtype=dtype, memory_format=memory_format), store.role).source
        if is_reordered or encoded.held.nbytes < source.held.nbytes:
            source, casts = encoded, ()
    source = source.to(device, store.role, non_blocking)
    if pin_memory and device.type == "cpu":
        source = source.pinned(store.role)
    converted = Storage(source, casts, store.role)
    converted.is_checkpoint_part = store.is_checkpoint_part
    return x.over(converted, target.shape, target.stride())


def _without_round_trips(source: Source, casts: Casts, role: Role) -> Casts:
    """Return fewer casts with the same result. A round trip that changes no bit leaves none, so fusing goes on."""
    if casts[-1] == source.dtype:
        known = _is_exact_round_trip.setdefault(source, {})
        can_compare = source.device.type != "meta" and not backends.is_capturing(source.device)
        if casts not in known and can_compare:  # even a trip through a wider dtype changes a NaN
            layout = source.layout(role)
            known[casts] = have_same_bits(layout, layout, casts)  # its values, beside the same after the casts
        if known.get(casts):
            return ()
    repeats_last_two = len(casts) >= 4 and casts[-4:-2] == casts[-2:]  # as in float8, float32, float8, float32
    if repeats_last_two and casts[-1].itemsize != casts[-2].itemsize:
        return casts[:-2]  # a second round trip changes nothing, and layerwise casting makes one for each step
    return casts


@shortcut(aten._pin_memory.default)
def _pin(func: OpOverload, x: KeptView, device: torch.device | None = None) -> object:
    if not x.is_whole():
        return NotImplemented
    source, casts = x.store.snapshot()
    return x.over(Storage(source.pinned(x.store.role), casts, x.store.role), x.shape, x.stride())


@shortcut(aten.is_pinned.default)
def _is_pinned(func: OpOverload, x: KeptView, device: torch.device | None = None) -> bool:
    return x.store.source.is_pinned


@shortcut(aten.record_stream.default)
def _record_stream(func: OpOverload, x: KeptView, stream: torch.Stream) -> object:
    """Record the stream on the compressed buffer. The general rule would decode, since the schema calls it a write."""
    if x.store.is_lent:
        return NotImplemented
    if isinstance(layout := x.store.source.held, DeviceLayout):
        layout.data.record_stream(stream)
    return None
