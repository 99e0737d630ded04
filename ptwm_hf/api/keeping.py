"""Reads a file's tensors without decoding them whole: as kept weights, or a window at a time to a device."""

import os
import shlex
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch

from ptwm_hf import forks, nn
from ptwm_hf.codec.levels import Band, Levels
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.container.header import Spec
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.stored import CodedTensor, StoredTensor
from ptwm_hf.container.writer import recipe_after
from ptwm_hf.errors import printable
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import EXACT, Decoder, Layout, Role
from ptwm_hf.layouts.device import upload
from ptwm_hf.layouts.device.layout import decode_to
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.source import Source, UnparsedBlob
from ptwm_hf.tensor.view import is_kept

AroundRead = Callable[[], AbstractContextManager[None]]  # wraps each read, so that a load can record its error

# The share of kept bytes that may be unmapped without a warning. A file holds its smallest matrices plain.
_WARN_ABOVE = 0.01
_IS_PLAIN, _IS_LOSSY = "is not compressed by ptwm-hf", "is lossy"


class FileLayout(Layout):
    """A tensor that is still in its file. Each read verifies what it reads.

    No model is left with one after its load, since it keeps the file open.
    """

    def __init__(self, stored: StoredTensor, around_read: AroundRead = nullcontext) -> None:
        with stored.located:
            super().__init__(dtype_of(stored.spec.element), stored.spec.shape, CPU)
        self._stored, self._around_read = stored, around_read

    @property
    def nbytes(self) -> int:
        return self._stored.size

    def levels(self) -> Levels | None:
        with self._around_read():
            levels = self._stored.levels()
        if levels is None:
            return None

        def band(number: int) -> Band:
            with self._around_read():
                return levels.band(number)

        return levels._replace(band=band)

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        def decode(out: torch.Tensor) -> None:
            with self._around_read():
                self._stored.read_into(start, stop, out)

        return decode


def decode_to_device(stored: StoredTensor, device: torch.device) -> torch.Tensor:
    """Return the plain tensor on `device`. All cores decode one part of it while the bus carries another."""
    if not stored.size or stored.spec.is_opaque or not upload.has_pinned_memory(device):
        return stored.tensor().to(device)
    layout = FileLayout(stored)
    tensor = decode_to(layout, 0, layout.numel, device).view(layout.shape)
    upload.wait(tensor.device)
    return tensor


def can_be_kept(spec: Spec) -> bool:
    """Tell whether a file's tensor is a floating-point matrix, or a stack of them."""
    return len(spec.shape) >= 2 and spec.size > 0 and not spec.is_opaque and dtype_of(spec.element).is_floating_point


class KeptReader:
    """Reads the tensors of `shards` as kept ones: their blobs as they are, in private memory or mapped.

    With `around_read`, a tensor for a device stays in its file until its storage is first asked for its layout.
    """

    def __init__(
        self, shards: Iterable[Shard], role: Role = EXACT, mmap: bool = False, around_read: AroundRead | None = None
    ) -> None:
        self._shards = list(shards)
        self._role, self._mmap, self._around_read = role, mmap, around_read
        self._files_to_map = {shard.source.name for shard in self._shards if mmap and not _why_not_mappable(shard)}

    def read(self, stored: StoredTensor, device: torch.device) -> torch.Tensor | None:
        """Return the tensor kept, or None if the caller has to decode it."""
        if device.type == "meta" or not can_be_kept(stored.spec):
            return None
        if device.type == "cpu":
            blob = self._blob_as_source(stored) if isinstance(stored, CodedTensor) else None
            return nn.adopt(blob, self._role) if blob else None
        source = Source(FileLayout(stored, self._around_read or nullcontext), device)
        if not self._around_read:
            source.layout(self._role)
        return nn.adopt(source, self._role)

    @forks.cached_property
    def steps(self) -> StepBook | None:
        """The files' scales, for calibrated weights that a library decodes, to transpose or reorder them."""
        return recipe_after(Recipe(), self._shards).steps

    def finish_reading(self, tensors: Iterable[torch.Tensor], checkpoint: str | os.PathLike[str] | None) -> None:
        """Give the load's free memory back to the system, and warn if `tensors` were to be mapped but are not."""
        heap.trim()
        if not self._mmap:
            return
        on_cpu = [tensor for tensor in tensors if is_kept(tensor) and tensor.is_cpu]
        parts = {part for tensor in on_cpu for part in parts_of(tensor.store.source)}
        private = sum(part.nbytes for part in parts if not part.is_mapped)
        if private > _WARN_ABOVE * sum(part.nbytes for part in parts):
            name = self._name_to_convert(checkpoint)
            message = f"{name}: {private:,} bytes of weights cannot be mapped, and are kept in private memory."
            warnings.warn(printable(f"{message} {self._advice_on_mapping(name)}"), stacklevel=2)

    def _blob_as_source(self, stored: CodedTensor) -> Source | None:
        """Return the tensor's blob, unless it is too slow to decode at each use."""
        if stored.located.file in self._files_to_map:
            dtype, shape, parse = dtype_of(stored.spec.element), stored.spec.shape, stored.mapped().parse
            return Source(UnparsedBlob(dtype, shape, stored.stored_size, parse, stored.located, is_mapped=True))
        blob = stored.load_blob()
        if not choice.is_quick(blob):
            return None
        with stored.located:
            return Source(choice.of_blob(blob, stored.located))

    def _name_to_convert(self, checkpoint: str | os.PathLike[str] | None) -> str:
        """Return the checkpoint's name for a `ptwm-hf compress` command."""
        folder_of_shards = os.path.dirname(self._shards[0].source.name) if self._shards else None
        name = os.fspath(checkpoint or folder_of_shards or ".")
        if os.path.isdir(name) and os.path.isfile(os.path.join(os.path.dirname(name), "model_index.json")):
            return os.path.dirname(name)  # a pipeline is converted whole
        return name

    def _advice_on_mapping(self, name: str) -> str:
        """Say why the weights are not mapped, and what to do about it."""
        reason = next(filter(None, map(_why_not_mappable, self._shards)), None)
        if reason == _IS_LOSSY:
            return "Lossy weights are unpacked as they load."
        if self._shards and not reason:
            return "They were converted to another dtype or layout as they loaded."
        source = ["--", name] if name.startswith("-") else [name]
        command = shlex.join(["ptwm-hf", "compress", *source, "DST"])
        return f"The checkpoint {reason or _IS_PLAIN}. Convert it with: {command}"


def read_kept(shard: Shard, device: torch.device, mmap: bool) -> dict[str, torch.Tensor]:
    """Return all tensors of a file, with its floating-point matrices kept."""
    reader, tensors = KeptReader([shard], mmap=mmap), {}
    for name in shard.specs:
        stored = shard.open(name)
        tensor = reader.read(stored, device)
        if tensor is None:
            tensor = stored.tensor()
            if nn.is_matrix(tensor):
                tensor = nn.kept_if_smaller(tensor)
            tensor = tensor.to(device)
        tensors[name] = tensor
    reader.finish_reading(tensors.values(), shard.source.name)
    return tensors


def _why_not_mappable(shard: Shard) -> str | None:
    """Say why a model cannot run straight from this file. None if it can."""
    if not shard.manifest or not shard.source.path:
        return _IS_PLAIN
    if shard.manifest.recipe.lossy:
        return _IS_LOSSY
    if shard.manifest.base:
        return "stores differences from a base model"
    return None if shard.manifest.recipe.method == "huffman" else f"uses method {shard.manifest.recipe.method!r}"
