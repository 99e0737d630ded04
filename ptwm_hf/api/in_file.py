"""A tensor that is still in its file, as a layout: it is read a window at a time, on its way to a device or a codec."""

import torch

from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.device import upload
from ptwm_hf.layouts.device.layout import decode_to


class FileLayout(Layout):
    """Each read verifies what it reads. No model is left with one, since it keeps the file open."""

    def __init__(self, stored: StoredTensor) -> None:
        with stored.located:
            super().__init__(dtype_of(stored.spec.element), stored.spec.shape, CPU)
        self._stored = stored

    @property
    def nbytes(self) -> int:
        return self._stored.size

    def levels(self) -> Levels | None:
        return self._stored.levels()

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        return lambda out: self._stored.read_into(start, stop, out)


def read_to(stored: StoredTensor, device: torch.device) -> torch.Tensor:
    """The tensor on `device`. All cores decode one part of it while the bus carries another."""
    if not stored.size or stored.spec.is_opaque or not upload.has_pinned_memory(device):
        return stored.tensor().to(device)
    values = FileLayout(stored)
    tensor = decode_to(values, 0, values.numel, device).view(values.shape)
    upload.wait(tensor.device)
    return tensor
