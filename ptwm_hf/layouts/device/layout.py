"""A layout for devices: one buffer of bytes, so that one copy moves it."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import torch

from ptwm_hf.layouts.base import Layout, Role, Table
from ptwm_hf.layouts.device import backends, upload

ALIGNMENT = 16  # bytes. Triton compiles another kernel for an address that is no multiple of it
Section = tuple[torch.dtype, tuple[int, ...]]


class DeviceLayout(Layout):
    """No method reads a value on the host, but those that make a file's blob. A copy may lie on the CPU."""

    role: Role | None = None  # that it was packed for

    def __init__(self, data: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape, data.device)
        self.set_buffer(data)

    def set_buffer(self, data: torch.Tensor) -> None:
        """Take `data` as the buffer. Subclasses find their sections in it."""
        self.data, self.device = data, data.device
        self.backend = backends.fastest(data.device.type)
        self.is_captured = False  # a CUDA graph may have the buffer's address

    def with_buffer(self, data: torch.Tensor) -> Self:
        """Return this layout over `data`, which is a copy of its buffer."""
        moved = copy.copy(self)
        moved.set_buffer(data)
        return moved

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        if device == self.device:
            return self
        if self.data.is_cpu and upload.has_pinned_memory(device) and not self.data.is_pinned():
            return self.with_buffer(upload.copy_to(self.data, device))
        # MPS would go on reading a buffer that is freed when this returns.
        return self.with_buffer(self.data.to(device, non_blocking=non_blocking and device.type != "mps"))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def decode(self, start: int, stop: int, out: torch.Tensor | None = None) -> torch.Tensor:
        """Decode as `Layout.decode` does. Here `out` may have any address, and be on any device."""
        if out is None or (out.device == self.device and not out.data_ptr() % ALIGNMENT):
            return super().decode(start, stop, out)
        if stop > start:
            out.view(-1)[: stop - start].view(torch.uint8).copy_(super().decode(start, stop).view(torch.uint8))
        return out

    def decode_used_experts(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        self.decode(experts.start, experts.stop, out)

    def note_use(self) -> None:
        """Record whether a CUDA graph is being captured. Call it before the buffer is read."""
        if backends.is_capturing(self.device):
            self.is_captured = True


def decode_to(values: Layout, start: int, stop: int, device: torch.device) -> torch.Tensor:
    """Decode those elements of any layout onto `device`. The copy there may still be queued."""
    if values.device == device or values.device.type != "cpu":
        return values.decode(start, stop).to(device)
    out = torch.empty(stop - start, dtype=values.dtype, device=device)
    upload.upload(lambda low, high, staged: values.decode(start + low, start + high, staged), out)
    return out


def join_sections(sections: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor:
    """Join sections, each of which is given in pieces, into one buffer that `split_sections` takes apart."""
    pieces = []
    for section in sections:
        pieces += [piece.contiguous().view(-1).view(torch.uint8) for piece in section if piece.numel()]
        pieces.append(section[0].new_zeros(-sum(piece.nbytes for piece in section) % ALIGNMENT, dtype=torch.uint8))
    return torch.cat(pieces)


def split_sections(data: torch.Tensor, sections: Sequence[Section]) -> list[torch.Tensor]:
    """Return a view of each section of a buffer. Each starts at a multiple of ALIGNMENT."""
    views, start = [], 0
    for dtype, shape in sections:
        size = math.prod(shape) * dtype.itemsize
        views.append(data[start : start + size].view(dtype).view(shape))
        start += size + -size % ALIGNMENT
    return views
