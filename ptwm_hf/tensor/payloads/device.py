"""Values in a device's memory. No method reads a value on the host, but those that make a file's blob."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from ptwm_hf.backends import checked, choice, packing, torch_backend
from ptwm_hf.backends.device_stream import FLOATS, DeviceStream
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import Band, Levels, even_heights
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import allocate
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload

MAX_BATCH = 8  # vectors in a fused product
_MOST_ROUTED = 4096  # vectors; a grid's second axis is short


class Buffered(Payload):
    """Values in the one tensor of bytes `data`, which may be copied to any device."""

    def __init__(self, data: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape, data.device)
        self.data, self.is_captured = data, False

    @abstractmethod
    def over(self, data: torch.Tensor, backend: str | None = None) -> "Buffered":
        """These values, in a copy of `data`."""

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def blob(self) -> np.ndarray:
        values = allocate((self.numel,), self.dtype)
        for start, stop in windows(0, self.numel, 8 * packing.WINDOW):  # the device may be nearly full
            values[start:stop].view(torch.uint8).copy_(self.read(start, stop).view(torch.uint8))
        return HostPayload.encode(values.view(self.shape)).blob()

    def read_reached(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        self.read_into(experts.start, experts.stop, out)

    def _use(self, start: int, stop: int) -> None:
        """Called before a kernel reads these elements."""
        self.is_captured = self.is_captured or checked.is_capturing(self.device)
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside a tensor of {self.numel}")


class UncodedPayload(Buffered):
    """For dtypes that have no device layout, and values that would be no smaller in it."""

    def over(self, data: torch.Tensor, backend: str | None = None) -> "UncodedPayload":
        return UncodedPayload(data, self.dtype, self.shape)

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        self._use(start, stop)
        if stop > start:
            out.view(-1)[: stop - start].view(torch.uint8).copy_(self._bytes(start, stop))

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        self._use(table.start, table.stop)
        rows = self._bytes(table.start, table.stop).view(table.rows, -1)
        return rows.index_select(0, indices).view(self.dtype)

    def _bytes(self, start: int, stop: int) -> torch.Tensor:
        return self.data[start * self.dtype.itemsize : stop * self.dtype.itemsize]


class DevicePayload(Buffered):
    def __init__(self, stream: DeviceStream, shape: tuple[int, ...], backend: str | None = None) -> None:
        super().__init__(stream.data, stream.layout.dtype, shape)
        self.stream, self.backend = stream, choice.for_device(self.device, backend)

    def over(self, data: torch.Tensor, backend: str | None = None) -> "DevicePayload":
        return DevicePayload(self.stream.over(data), self.shape, backend)

    def blob(self) -> np.ndarray:
        levels = self.levels()
        return encode_levels(levels, Engine.default()) if levels else super().blob()

    def levels(self) -> Levels | None:
        if not self.stream.layout.is_levels:
            return None
        grid = self.stream.grid
        heights = even_heights(grid.rows, grid.band_rows)
        return Levels(self.dtype, self.shape, grid.columns, heights, self._bands, grid.fixed_point)

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        self._use(start, stop)
        if stop > start:
            self.backend.decode(self.stream, start, stop, out)

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        self._use(table.start, table.stop)
        # A lookup in a table of that height fails as the plain weight's would, and without waiting for the host.
        self.data[:1].expand(table.rows).index_select(0, indices)
        out = torch.empty(len(indices), table.width, dtype=self.dtype, device=self.device)
        self.backend.gather(self.stream, table, indices, out)
        return out

    def read_reached(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        if tokens >= experts.rows:
            super().read_reached(experts, ends, out, tokens)
        elif tokens:
            self._use(experts.start, experts.stop)
            stack = out.view(-1)[: experts.rows * experts.width]
            self.backend.gather(self.stream, experts, _expert_of_each(ends, tokens), stack, in_place=True)

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        self._use(matrix.start, matrix.start + matrix.inputs * matrix.outputs)
        return self.backend.product(self.stream, matrix, x, bias) if len(x) <= MAX_BATCH else None

    def routed_product(self, first: Matrix, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor | None:
        # Each vector decodes its expert for itself, which is less work only while experts have few vectors.
        if not 0 < len(x) <= min(max(2 * len(ends), MAX_BATCH), _MOST_ROUTED) or self.backend.name != "triton":
            return None
        self._use(first.start, first.start + len(ends) * first.inputs * first.outputs)
        return self.backend.product(self.stream, first, x, None, _expert_of_each(ends, len(x)))

    def _bands(self) -> Iterator[Band]:
        stream = self.stream.over(self.data.cpu())
        columns, row_factors = stream.grid.columns, stream.parts.row_factors.float()
        for band, (top, bottom) in enumerate(windows(0, stream.grid.rows, stream.grid.band_rows)):
            integers = torch_backend.levels(stream, top * columns, bottom * columns).view(-1, columns)
            steps, *centres = zip(row_factors[:, top:bottom], stream.parts.column_factors[:, band].float(), strict=True)
            yield Band(integers, *steps, *(centres[0] if centres and centres[0][0].any() else ()))


def laid_out(payload: Payload) -> Buffered:
    """The values of a payload on the CPU, still there, in the form that devices hold."""
    with contextlib.suppress(packing.TooManyLiterals):
        if payload.numel and (levels := payload.levels()) and levels.is_even:
            return DevicePayload(packing.pack_levels(levels), payload.shape)
        if payload.numel and payload.dtype in FLOATS:
            stream = packing.pack_floats(payload.read_into, payload.dtype, payload.numel)
            if stream.data.nbytes < payload.numel * payload.dtype.itemsize:
                return DevicePayload(stream, payload.shape)
    return UncodedPayload(payload.read(0, payload.numel).view(torch.uint8), payload.dtype, payload.shape)


def _expert_of_each(ends: torch.Tensor, tokens: int) -> torch.Tensor:
    """Rows past the last end, whose results torch leaves undefined, go to the last expert."""
    rows = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends[:-1].contiguous(), rows, right=True)
