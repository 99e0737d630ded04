"""Moves payloads between devices. What crosses the bus is one buffer, in the layout that devices decode."""

import functools
import weakref

import numpy as np
import torch

from ptwm_hf.backends import choice
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.device import Buffered, DevicePayload, laid_out

_sent: weakref.WeakSet[Payload] = weakref.WeakSet()


class ParkedPayload(Payload):
    """Values on the CPU that are expected on a device again: an offloaded weight.

    It holds one form at a time, the devices' or the CPU's, and changes it when the other is called for.
    """

    def __init__(self, held: Payload, is_pinned: bool = False, arriving_from: torch.device | None = None) -> None:
        super().__init__(held.dtype, held.shape, CPU)
        self._held, self.is_pinned, self._arriving_from = held, is_pinned, arriving_from

    def for_device(self) -> Buffered:
        held = self._held if isinstance(self._held, Buffered) else laid_out(self._held)
        if self.is_pinned and not held.data.is_pinned():
            held = held.over(held.data.pin_memory())
        self._held = held
        return held

    def _arrived(self) -> Payload:
        """A plain tensor that is read too early is wrong once; here the wrong values would be encoded for good."""
        if self._arriving_from:
            torch.accelerator.synchronize(self._arriving_from)
            self._arriving_from = None
        return self._held

    def _for_cpu(self) -> Payload:
        held = self._arrived()
        if isinstance(held, Buffered):
            self._held = held = forms.of_blob(Blob(MemoryPages(held.blob(), Engine.default(), verified=True)))
        return held

    @property
    def nbytes(self) -> int:
        return self._held.nbytes

    def blob(self) -> np.ndarray:
        return self._arrived().blob()

    def levels(self) -> Levels | None:
        return self._arrived().levels()

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        self._for_cpu().read_into(start, stop, out)

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        return self._for_cpu().gather(table, indices)

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        return self._for_cpu().product(matrix, x, bias)

    def ordered_product(
        self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int
    ) -> torch.Tensor | None:
        return self._for_cpu().ordered_product(matrix, x, bias, order)

    def routed_product(self, first: Matrix, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor | None:
        return self._for_cpu().routed_product(first, x, ends)


class WaitingPayload(Payload):
    """Values that count as on a device, but stay in `source` on the CPU until they are used or `arrived` is called.

    A loader may first join them to others, as it does experts, and the whole then crosses the bus once.
    """

    def __init__(self, source: Payload, device: torch.device) -> None:
        super().__init__(source.dtype, source.shape, torch.empty(0, device=device).device)  # with its index
        self.source = source

    @functools.cached_property
    def arrived(self) -> Payload:
        return moved(self.source, self.device)

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def blob(self) -> np.ndarray:
        return self.source.blob()

    def levels(self) -> Levels | None:
        return self.source.levels()

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        self.arrived.read_into(start, stop, out)

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        return self.arrived.gather(table, indices)


def arrived(payload: Payload) -> Payload:
    return payload.arrived if isinstance(payload, WaitingPayload) else payload


def moved(payload: Payload, device: torch.device, non_blocking: bool = False) -> Payload:
    if device == payload.device or device.type == payload.device.type == "cpu":  # which may be called "cpu:0"
        return payload
    if isinstance(payload, WaitingPayload):
        return moved(payload.source, device, non_blocking)
    if device.type == "cpu":
        assert isinstance(payload, Buffered)
        data = payload.data.to(CPU, non_blocking=non_blocking)
        return ParkedPayload(payload.over(data), data.is_pinned(), payload.device if non_blocking else None)
    result = sent(payload, device, non_blocking=non_blocking)
    if isinstance(result, DevicePayload):
        choice.warn_if_slow(device.type)
    return result


def sent(payload: Payload, device: torch.device, backend: str | None = None, non_blocking: bool = False) -> Buffered:
    """The values in the devices' form, on `device`, even if that is the CPU."""
    source = _for_device(payload)
    # MPS would go on reading a buffer that is freed when this returns.
    return source.over(source.data.to(device, non_blocking=non_blocking and device.type != "mps"), backend)


def parked(payload: Payload, target: torch.device) -> Payload:
    """What to hold in place of a payload that is about to be copied to `target`.

    One trip is a move, and changes nothing. A second shows that the weight is offloaded, and will make many.
    """
    if payload.device.type != "cpu" or target.type == "cpu" or isinstance(payload, ParkedPayload):
        return payload
    if payload in _sent:
        return ParkedPayload(payload)
    _sent.add(payload)
    return payload


def pinned(payload: Payload) -> Payload:
    """The values of a payload on the CPU, in page-locked memory, from which a move need not block."""
    if is_pinned(payload):
        return payload
    source = _for_device(payload)
    return ParkedPayload(source.over(source.data.pin_memory()), is_pinned=True)


def is_pinned(payload: Payload) -> bool:
    return isinstance(payload, ParkedPayload) and payload.is_pinned


def is_captured(payload: Payload) -> bool:
    """Whether a CUDA graph may have the address of the payload's memory."""
    return isinstance(payload, Buffered) and payload.is_captured


def record_stream(payload: Payload, stream: torch.Stream) -> None:
    """Keeps the payload's memory from being reused before the work now queued on `stream` is done."""
    if isinstance(payload, Buffered):
        payload.data.record_stream(stream)


def _for_device(payload: Payload) -> Buffered:
    if isinstance(payload, ParkedPayload):
        return payload.for_device()
    return payload if isinstance(payload, Buffered) else laid_out(payload)
