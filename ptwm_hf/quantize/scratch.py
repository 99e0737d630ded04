"""Scratch space for all that grows with a model's depth: activations, moments, attention caches and results.

It is read and written, never mapped, so the process holds only what it is working on.
"""

import errno
import io
import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.levels import Levels, reopening
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.pages import RemotePages
from ptwm_hf.codec.tensors import CPU, bytes_of, extent
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.device.layout import decode_to


class Scratch:
    """A file in `folder` that has no name, so that not even a kill leaves it behind. Without a folder, host memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._file = tempfile.TemporaryFile(dir=folder) if folder else io.BytesIO()  # noqa: SIM115
        self._end, self._lock = 0, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> "ScratchTensor":
        with self._lock:
            start, self._end = self._end, self._end + math.prod(shape) * dtype.itemsize
        return ScratchTensor(self, start, tuple(shape), dtype)

    def put(self, tensor: torch.Tensor) -> "ScratchTensor":
        stored = self.reserve(tensor.shape, tensor.dtype)
        stored.write(tensor)
        return stored

    def clear(self) -> None:
        """Use the space again from its start. What it held must not be read any more."""
        self._end = 0

    def write(self, offset: int, data: np.ndarray) -> None:
        try:
            with self._lock:
                self._file.seek(offset)
                self._file.write(data.data)
                self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno, f"{error.strerror} (for calibration's scratch files)", str(self.folder)
            ) from None

    def read_into(self, offset: int, out: np.ndarray) -> None:
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(out.data) != len(out):
                raise OSError(errno.EIO, "A scratch file ends early", str(self.folder))


class ScratchTensor(Layout):
    """A contiguous tensor in scratch space. One that is not written to any more can serve as a weight's layout."""

    nbytes = 0

    def __init__(self, scratch: Scratch, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(dtype, shape, CPU)
        self._scratch, self._offset = scratch, offset

    def write(self, values: torch.Tensor, start: int = 0) -> None:
        """Store `values`, from any device, as the elements from `start` on."""
        self.check_range(start, start + values.numel())
        self._scratch.write(self._offset + start * self.dtype.itemsize, bytes_of(values))

    def read(self, device: torch.device = CPU) -> torch.Tensor:
        return decode_to(self, 0, self.numel, device).view(self.shape)

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        offset, size = self._offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
        return lambda out: self._scratch.read_into(offset, memory_at(out.data_ptr(), size))


class ScratchBlob(Layout):
    """A rounded tensor whose blob lies in scratch space."""

    nbytes = 0

    def __init__(self, scratch: Scratch, blob: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape, CPU)
        self._bytes, self.size = scratch.put(torch.from_numpy(blob)), len(blob)

    def blob(self) -> np.ndarray:
        return self._read(0, self.size)

    def levels(self) -> Levels | None:
        return reopening(lambda: self.parsed().levels(Engine.default()))

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        unit = self.dtype.itemsize
        return lambda out: self.parsed().read(start * unit, stop * unit, out.data_ptr(), Engine.default())

    def parsed(self) -> Blob:
        """It is parsed for each use, since a parsed blob holds some of its pages."""
        return Blob(RemotePages(self._read, self.size, Engine.default()))

    def _read(self, start: int, stop: int) -> np.ndarray:
        return bytes_of(self._bytes.decode(start, stop))


Saved = Callable[[], torch.Tensor]  # gives the tensor back
_SMALLEST = 4096  # bytes; a smaller tensor stays where it is


class Activations:
    """Those of one batch. A tensor that several operators save is written once."""

    def __init__(self, scratch: Scratch) -> None:
        scratch.clear()
        self._scratch = scratch
        self._written: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, ScratchTensor]]
        self._written = weakref.WeakKeyDictionary()

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """The context in which autograd saves its tensors here."""
        return torch.autograd.graph.saved_tensors_hooks(self.save, lambda saved: saved())

    def save(self, tensor: torch.Tensor) -> Saved:
        """Keep the values that `tensor` has now, with its strides."""
        with _disable_current_modes():
            version, tensor = tensor._version, tensor.detach()
            if not is_ordinary(tensor):  # such as a weight
                return lambda: tensor
            if tensor.nbytes < _SMALLEST:
                copy = tensor.clone()
                return lambda: copy
            size, stride, device = tensor.shape, tensor.stride(), tensor.device
            span = extent(size, stride)
            written = self._written.setdefault(tensor.untyped_storage(), {})
            key = tensor.storage_offset(), span, tensor.dtype, version
            if key not in written:
                written[key] = self._scratch.put(tensor.as_strided((span,), (1,)))
        stored = written[key]

        def load() -> torch.Tensor:
            with _disable_current_modes():
                return stored.read(device).as_strided(size, stride)

        return load


def is_ordinary(tensor: object) -> bool:
    """Whether it is a dense tensor whose memory holds its values."""
    if not isinstance(tensor, torch.Tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or is_lazy)
