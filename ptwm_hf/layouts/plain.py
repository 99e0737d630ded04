"""Values as they are: a tensor that is about to be packed, or one that no layout of a device would shrink."""

from typing import Self

import torch

from ptwm_hf.layouts.base import Decoder, Layout, Role, Table
from ptwm_hf.layouts.device.layout import DeviceLayout, decode_to


class PlainLayout(DeviceLayout):
    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """Wrap `tensor`. The layout shares its memory, if that is contiguous."""
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        return cls(flat.view(torch.uint8), tensor.dtype, tuple(tensor.shape))

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self:
        return cls(decode_to(values, 0, values.numel, device).view(torch.uint8), values.dtype, values.shape)

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        def decode(out: torch.Tensor) -> None:
            out.view(-1)[: stop - start].view(torch.uint8).copy_(self._bytes(start, stop))

        return decode

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        rows = self._bytes(table.start, table.stop).view(table.rows, -1)
        return rows.index_select(0, indices).view(self.dtype)

    def _bytes(self, start: int, stop: int) -> torch.Tensor:
        self.check_range(start, stop)
        self.note_use()
        return self.data[start * self.dtype.itemsize : stop * self.dtype.itemsize]
