"""Lets `torch.save` store an optimizer's state with its tensors compressed.

`torch.load` gives ordinary tensors back, even with `weights_only`.
"""

import contextlib
import copy
import os
import pickle
import tempfile
import zipfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import SupportsIndex, TypeGuard

import torch

from ptwm_hf.api.tensors import decode, encode
from ptwm_hf.checkpoint import commit, locks
from ptwm_hf.checkpoint.tree import STAGING_PREFIX
from ptwm_hf.dtypes import BY_NAME
from ptwm_hf.errors import CorruptCheckpointError, located

OPTIMIZER = "optimizer.pt"  # as Trainer names it
_IS_VERIFYING = ContextVar("ptwm_hf_is_verifying", default=False)
_MIN_BYTES = 4096  # less would not pay for a blob's entry
IN_MEMORY = 1 << 30  # torch.save holds every blob until its end, so those past this many bytes wait on disk


def restore(blob: torch.Tensor, place: torch.Tensor | None = None) -> torch.Tensor:
    """Decode a tensor as it is unpickled. Saved files name this function, so it stays where it is.

    `place` is empty, and was on the tensor's device, so `torch.load` has put it where the tensor belongs. A tensor
    from the CPU needs none: its blob tells that.
    """
    place = blob if place is None else place
    if not isinstance(blob, torch.Tensor) or not isinstance(place, torch.Tensor):
        raise TypeError("a blob and its place are tensors")
    if blob.is_meta:
        return blob
    return decode(blob.cpu()).to("meta" if _IS_VERIFYING.get() else place.device)


def is_packed(path: Path) -> bool:
    """Tell whether `path` is a file of `torch.save` that has compressed tensors."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickles = (entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl"))
        return any(__name__.encode() in archive.read(entry) for entry in pickles)
    return False


def verify(path: Path) -> None:
    """Decode every tensor, and keep none."""
    token = _IS_VERIFYING.set(True)
    try:
        with located(path):
            torch.load(path, "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, TypeError) as error:
        raise CorruptCheckpointError(f"{path}: torch.load refuses it ({type(error).__name__})") from error
    finally:
        _IS_VERIFYING.reset(token)


class Packer:
    """Makes stand-ins for tensors, which are encoded one at a time as they are pickled."""

    def __init__(self, method: str, spill_folder: Path) -> None:
        self._method, self._spill_folder = method, spill_folder
        self._blob_bytes = 0  # so far

    def pack(self, state: object) -> object:
        """Return a copy of nested dictionaries, lists and tuples, with stand-ins for its tensors."""
        if isinstance(state, dict):
            packed = copy.copy(state)
            packed.update({key: self.pack(value) for key, value in state.items()})
            return packed
        if type(state) is list or type(state) is tuple:
            return type(state)(map(self.pack, state))
        return _StandIn(state, self) if _is_worth_packing(state) else state

    def blob(self, tensor: torch.Tensor) -> torch.Tensor:
        """Encode a tensor, into memory or, once there are many blobs, into a mapped file."""
        blob = encode(tensor, self._method)
        self._blob_bytes += len(blob)
        if self._blob_bytes <= IN_MEMORY:
            return blob.clone() if blob.untyped_storage().nbytes() > len(blob) else blob
        path = self._spill_folder / str(self._blob_bytes)
        path.write_bytes(blob.numpy().data)
        return torch.from_file(os.fspath(path), shared=False, size=len(blob), dtype=torch.uint8)


@contextlib.contextmanager
def packing(method: str, folder: Path) -> Iterator[Packer]:
    """Yield a packer, whose results must be pickled inside the block. `folder` is on a disk with room for them."""
    with (
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder, ignore_cleanup_errors=True) as spill,
        locks.holding(Path(spill, commit.LOCK)),  # or another process would take it for a killed save's, and remove it
    ):
        yield Packer(method, Path(spill))


class _StandIn:
    """Takes a tensor's place in a state, and pickles as a call of `restore` on its blob if that is smaller."""

    def __init__(self, tensor: torch.Tensor, packer: Packer) -> None:
        self._tensor, self._packer = tensor, packer

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        blob = self._packer.blob(self._tensor)
        if len(blob) >= self._tensor.nbytes:
            return self._tensor.__reduce_ex__(protocol)
        if self._tensor.is_cpu:
            return restore, (blob,)
        return restore, (blob, self._tensor.new_empty(0))


def _is_worth_packing(value: object) -> TypeGuard[torch.Tensor]:
    """Tell whether `value` is a large, ordinary tensor. A blob has no strides, subclass or attributes."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_meta or value.is_nested:
        return False
    is_ordinary = value.is_contiguous() and not value.requires_grad and not vars(value)
    return is_ordinary and value.nbytes >= _MIN_BYTES and str(value.dtype).removeprefix("torch.") in BY_NAME
