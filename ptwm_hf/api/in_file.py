"""A tensor that is still in its file, as a layout: it is read a window at a time, on its way to a device or a codec."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from ptwm_hf.codec.levels import Band, Levels
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.device import upload
from ptwm_hf.layouts.device.layout import decode_to

Watcher = Callable[[], AbstractContextManager[None]]


class FileLayout(Layout):
    """Each read verifies what it reads. No model is left with one, since it keeps the file open."""

    def __init__(self, stored: StoredTensor, watcher: Watcher = nullcontext) -> None:
        """Each read happens inside a `watcher()`, which so sees its error."""
        with stored.located:
            super().__init__(dtype_of(stored.spec.element), stored.spec.shape, CPU)
        self._stored, self._watcher = stored, watcher

    @property
    def nbytes(self) -> int:
        return self._stored.size

    def levels(self) -> Levels | None:
        with self._watcher():
            found = self._stored.levels()
        if found is None:
            return None

        def band(number: int) -> Band:
            with self._watcher():
                return found.band(number)

        return found._replace(band=band)

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        def decode(out: torch.Tensor) -> None:
            with self._watcher():
                self._stored.read_into(start, stop, out)

        return decode


def read_to(stored: StoredTensor, device: torch.device) -> torch.Tensor:
    """The tensor on `device`. All cores decode one part of it while the bus carries another."""
    if not stored.size or stored.spec.is_opaque or not upload.has_pinned_memory(device):
        return stored.tensor().to(device)
    values = FileLayout(stored)
    tensor = decode_to(values, 0, values.numel, device).view(values.shape)
    upload.wait(tensor.device)
    return tensor
