"""Reads a file's tensors as kept ones: their blobs as they are, in private memory or where they lie."""

import os
import shlex
import warnings
from collections.abc import Iterable
from contextlib import nullcontext

import torch

from ptwm_hf import forks, nn
from ptwm_hf.api.in_file import FileLayout, Watcher
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.codec.tensors import dtype_of
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.stored import CodedTensor, StoredTensor
from ptwm_hf.container.writer import recipe_after
from ptwm_hf.errors import printable
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import EXACT, Role
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.source import Source, UnparsedBlob
from ptwm_hf.tensor.view import is_kept

_NOTABLE_SHARE = 0.01  # of the kept bytes: a file holds its smallest matrices plain, and those are not worth a warning


class KeptReader:
    """Called with each tensor that is read from `shards`. Returns it kept, or None to have it decoded.

    With a `watcher`, a tensor for a device stays in its file until its storage is asked for its layout. The watcher
    sees the errors of those late reads.
    """

    def __init__(
        self, shards: Iterable[Shard], role: Role = EXACT, mmap: bool = False, watcher: Watcher | None = None
    ) -> None:
        self._shards = list(shards)
        obstacles = {shard.source.name: _obstacle(shard) for shard in self._shards}
        self._role, self._mmap, self._watcher = role, mmap, watcher
        self._mappable = {name for name, obstacle in obstacles.items() if mmap and not obstacle}
        self._folder = os.path.dirname(next(iter(obstacles), "")) or "."
        self._obstacle = next(filter(None, obstacles.values()), None)

    def __call__(self, stored: StoredTensor, device: torch.device) -> torch.Tensor | None:
        spec = stored.spec
        if len(spec.shape) < 2 or not spec.size or spec.is_opaque or device.type == "meta":
            return None
        if not (dtype := dtype_of(spec.element)).is_floating_point:
            return None
        if device.type == "cpu":
            source = self._adopted(stored, dtype) if isinstance(stored, CodedTensor) else None
            return nn.adopt(source, self._role) if source else None
        source = Source(FileLayout(stored, self._watcher or nullcontext), device)
        if not self._watcher:
            source.layout(self._role)
        return nn.adopt(source, self._role)

    def _adopted(self, stored: CodedTensor, dtype: torch.dtype) -> Source | None:
        if stored.located.file in self._mappable:
            parse = stored.mapped().parse
            return Source(
                UnparsedBlob(dtype, stored.spec.shape, stored.stored_size, parse, stored.located, is_mapped=True)
            )
        if not choice.is_quick(blob := stored.load_blob()):
            return None
        with stored.located:
            return Source(choice.of_blob(blob, stored.located))

    @forks.cached_property
    def steps(self) -> StepBook | None:
        """For calibrated weights that a library transposes or reorders as it loads them, and so decodes."""
        return recipe_after(Recipe(), self._shards).steps

    def finish(self, tensors: Iterable[torch.Tensor], source: str | os.PathLike[str] | None) -> None:
        """Return the load's free memory, and warn if `tensors` were to be mapped but are not."""
        heap.trim()
        parts = {
            part for tensor in tensors if is_kept(tensor) and tensor.is_cpu for part in parts_of(tensor.store.source)
        }
        private = sum(part.nbytes for part in parts if not part.is_mapped)
        if not self._mmap or private <= _NOTABLE_SHARE * sum(part.nbytes for part in parts):
            return
        name = os.fspath(source or self._folder)
        if os.path.isdir(name) and os.path.isfile(os.path.join(os.path.dirname(name), "model_index.json")):
            name = os.path.dirname(name)  # a pipeline is converted whole
        if self._obstacle == _LOSSY:
            advice = "Lossy weights are unpacked as they load."
        elif self._obstacle or not self._mappable:
            command = shlex.join(["ptwm-hf", "compress", *["--"] * name.startswith("-"), name, "DST"])
            advice = f"The checkpoint {self._obstacle or _PLAIN}. Convert it with: {command}"
        else:
            advice = "They were converted to another dtype or layout as they loaded."
        message = f"{name}: {private:,} bytes of weights cannot be mapped, and are kept in private memory."
        warnings.warn(printable(f"{message} {advice}"), stacklevel=2)


def read_kept(shard: Shard, device: torch.device, mmap: bool) -> dict[str, torch.Tensor]:
    """All tensors of a file, with its floating-point matrices kept."""
    reader, tensors = KeptReader([shard], mmap=mmap), {}
    for name in shard.specs:
        if (tensor := reader(stored := shard.open(name), device)) is None:
            tensor = stored.tensor()
            tensor = (nn.compressed(tensor) if nn.is_matrix(tensor) else tensor).to(device)
        tensors[name] = tensor
    reader.finish(tensors.values(), shard.source.name)
    return tensors


_PLAIN, _LOSSY = "is not compressed by ptwm-hf", "is lossy"


def _obstacle(shard: Shard) -> str | None:
    """Why a model cannot run straight from this file."""
    if not shard.manifest or not shard.source.path:
        return _PLAIN
    if shard.manifest.recipe.lossy:
        return _LOSSY
    if shard.manifest.base:
        return "stores differences from a base model"
    return None if shard.manifest.recipe.method == "huffman" else f"uses method {shard.manifest.recipe.method!r}"
