"""Defines `Source`, the step between a storage and its layout. It packs values for a device when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.errors import CorruptCheckpointError, located
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import EXACT, Layout, Role
from ptwm_hf.layouts.device import backends, upload
from ptwm_hf.layouts.device.layout import DeviceLayout
from ptwm_hf.layouts.device.self_check import CheckedLayout


@dataclass(frozen=True, eq=False)
class UnparsedBlob:
    """A blob that is not read before its first use: one in a mapped file, or one from a pickle.

    If it `is_mapped`, it can be sent to another process, which then shares the file's pages and verifies them itself.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    parse: Callable[[], Blob]
    where: located
    is_mapped: bool = False

    def layout(self) -> Layout:
        with self.where:
            layout = choice.of_blob(self.parse(), self.where)
            if (layout.dtype, layout.shape) != (self.dtype, self.shape):
                raise CorruptCheckpointError("its blob is of another dtype or shape than was recorded")
        return layout


class Source:
    """Values that count as on `device`, and never change. It holds them in one form at a time.

    Given a layout alone, it uses that as it is. Given a `device` too, it first packs the values for that device. So a
    loader can join a checkpoint's tensors before they cross the bus, and an offloaded weight waits on the CPU in its
    device's layout until the CPU computes with it. Threads that race here only do the same work twice.
    """

    is_pinned = False
    _was_on_device = False
    _arriving_from: torch.device | None = None  # the device that a non-blocking copy is bringing them from

    def __init__(self, held: Layout | UnparsedBlob, device: torch.device | None = None) -> None:
        self.dtype, self.shape = held.dtype, held.shape
        self.held = held  # the values, in their present form
        self.mapped = held if isinstance(held, UnparsedBlob) and held.is_mapped else None
        self._ready = held if isinstance(held, Layout) and not device else None  # the layout to compute with
        self.device = self._ready.device if self._ready else _with_index(device or CPU)

    def layout(self, role: Role = EXACT) -> Layout:
        """Return the layout to compute with. If the values are still to be packed, they are packed for `role`."""
        if layout := self._ready:
            return layout
        layout = self.values()
        if self.device.type != "cpu":
            layout = _send(layout, role, self.device)
        elif isinstance(layout, DeviceLayout):
            layout = choice.for_cpu(layout)
        self.held = self._ready = layout
        return layout

    def values(self) -> Layout:
        """Return the values in whatever layout they have now, which is enough to get their blob or their levels."""
        if isinstance(held := self.held, UnparsedBlob):
            self.held = held = held.layout()
        if device := self._arriving_from:
            # A plain tensor that is read too early is wrong once; here the wrong values would be encoded for good.
            torch.accelerator.synchronize(device)
            self._arriving_from = None
        return held

    @property
    def is_on_host(self) -> bool:
        """Whether the values lie on the CPU, as they do until they are packed for a device."""
        return isinstance(self.held, UnparsedBlob) or self.held.device.type == "cpu"

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph may have the address of its memory."""
        return isinstance(self.held, DeviceLayout) and self.held.is_captured

    def to(self, device: torch.device, role: Role, non_blocking: bool = False) -> "Source":
        """Return these values on `device`. One buffer crosses the bus, unless the device packs them itself."""
        if device.type == self.device.type == "cpu" or _with_index(device) == self.device:
            return self
        if device.type != "cpu":
            # One trip is a move. A second shows that the weight is offloaded, and will make many.
            is_offloaded = self.device.type == "cpu" and (self._was_on_device or self.is_pinned)
            self._was_on_device = True
            values = self._pack_for_offload(role, device) if is_offloaded else self.values()
            return Source(_send(values, role, device, non_blocking))
        if self.is_on_host or not isinstance(self.held, DeviceLayout):
            return Source(self.held, CPU)
        held = self.held.to(CPU, non_blocking)
        returned = Source(held, CPU)
        returned.is_pinned = held.data.is_pinned()
        returned._was_on_device = True
        returned._arriving_from = self.device if non_blocking else None
        return returned

    def pinned(self, role: Role) -> "Source":
        """Return these values in page-locked memory, from which a move need not block."""
        if self.is_pinned:
            return self
        pinned = Source(self.values(), CPU)
        pinned.is_pinned = True
        pinned._pack_for_offload(role, backends.accelerator())
        return pinned

    def _pack_for_offload(self, role: Role, device: torch.device) -> DeviceLayout:
        """Hold the values on the CPU in the layout of `device`, so that each trip there is a plain copy."""
        held = self.held
        # Pinned bytes that are still on their way here are next read by a copy that is queued after theirs.
        if not (isinstance(held, DeviceLayout) and choice.suits(held, role, device) and self.is_pinned):
            held = choice.for_device(self.values(), role, device, on_cpu=True)
        if self.is_pinned and not held.data.is_pinned():
            held = held.with_buffer(held.data.pin_memory())
        self._ready, self.held = None, held
        return held


def _send(values: Layout, role: Role, device: torch.device, non_blocking: bool = False) -> DeviceLayout:
    layout = choice.for_device(values, role, device).to(device, non_blocking)
    if not non_blocking:
        upload.wait(device)
    if isinstance(layout, CheckedLayout):
        backends.warn_if_slow(device.type)
    return layout


def _with_index(device: torch.device) -> torch.device:
    return CPU if device.type == "cpu" else torch.empty(0, device=device).device
