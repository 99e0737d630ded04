"""Loads a model straight into kept weights, and tells `device_map` planning how large they will be.

A tensor whose blob can be kept as it is comes from the file that way. transformers then renames and fuses tensors.
What is plain after that is encoded here, one weight at a time.
"""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ptwm_hf import nn
from ptwm_hf.api.keeping import KeptReader
from ptwm_hf.container.shard import Shard
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.device import backends
from ptwm_hf.layouts.device.kernel_layout import REFERENCE_SCRATCH, REFERENCE_WINDOW
from ptwm_hf.save_settings import in_own_names
from ptwm_hf.tensor.view import is_kept

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.container.stored import StoredTensor
    from ptwm_hf.integrations.state import Load

MaxMemory = dict[int | str, int]  # `max_memory`: bytes for each device, "cpu" and "disk"

_MAX_GROWTH_FROM_CAST = 1.1

# All of these are bits a weight.
# On a device, a little above what trained weights take. A float32 may have been upcast from either of the others.
_DEVICE_BITS = {"bfloat16": [11.4], "float16": [14.4], "float32": [11.4, 19.4, 27.4]}
_FUSED_DEVICE_BITS = 12.15  # bfloat16 for fused products
# What a weight takes in memory beyond what it takes in its file.
_DEVICE_OVERHEAD, _LEVELS_OVERHEAD, _RANS_OVERHEAD = 0.7, 1.5, 0.3
_MIN_DENSE_BITS = 10.0  # in a file. Pruned weights take fewer there, and are held plain on a device


class KeptLoad:
    """Keeps one model's weights as it loads. transformers calls `convert` on each after renaming and fusing it."""

    def __init__(self, model: PreTrainedModel, config: PtwmConfig) -> None:
        self.model, self._config = model, config
        parameters = dict(model.named_parameters(remove_duplicate=False))  # they have no values yet
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._dtypes = {name: parameter.dtype for name, parameter in parameters.items()}
        self._slots = {slot.name: slot for slot in nn.slots(model)}
        self._excluded = in_own_names(model, config.modules_to_not_convert or ())
        self._to_keep = _names_to_keep(model, parameters, self._excluded)
        self._to_convert: set[str] = set()  # those of them that transformers passes to `convert`
        self._keep_at_end: set[str] = set()  # those that it loads plain
        self._reader = KeptReader(())
        self._checkpoint: str | os.PathLike[str] | None = None
        self.sizes = SizeEstimates(model, self._to_keep)

    def start(self, load: Load, dtype: torch.dtype | None) -> None:
        """Begin to read the load's files as kept tensors."""
        config, shards = self._config, load.shards.values()
        self._checkpoint = load.name
        self._reader = KeptReader(shards, Role(config.fused), config.mmap, load.recording_errors)
        load.read_kept = self._read
        self.sizes = SizeEstimates(self.model, self._to_keep, shards, config.fused)
        # transformers gives what a quantizer takes over the load's dtype, whatever the parameter's own.
        self._to_convert = {name for name in self._to_keep if self._dtypes[name] == dtype}

    def will_convert(self, name: str) -> bool:
        """Tell whether a parameter that the checkpoint has is to go through `convert`."""
        if name in self._to_keep and name not in self._to_convert:
            self._keep_at_end.add(name)
        return name in self._to_convert

    def convert(self, tensors: dict[str, torch.Tensor | list[torch.Tensor]], **kwargs: Any) -> dict[str, torch.Tensor]:
        """Return the tensors, kept."""
        results = {}
        for name, given in tensors.items():
            tensor = given[0] if isinstance(given, list) else given
            if tensor.shape != self._shapes.get(name):
                self._to_convert.discard(name)  # so transformers checks its shape after all, and reports it
            results[name] = self._keep(name, tensor) if name in self._to_convert else tensor
        return results

    def finish(self) -> None:
        """Leave exactly the chosen weights kept, each on its device."""
        slots = nn.slots(self.model)
        for slot in slots:
            if slot.module is not None and slot.tensor.shape != self._shapes.get(slot.name, slot.tensor.shape):
                raise RuntimeError(  # transformers 5.0 checks no shape once it has a quantizer
                    f"{slot.name!r} has shape {list(slot.tensor.shape)} in the checkpoint, but "
                    f"{list(self._shapes[slot.name])} in the model"
                )
        to_keep = {slot.tensor for slot in slots if slot.name in self._to_keep}
        nn.make_plain([slot for slot in slots if slot.tensor not in to_keep])
        if self._keep_at_end:
            nn.keep_weights(self.model, self._config.fused, only=self._keep_at_end)
        for slot in slots:
            if is_kept(slot.tensor) and not slot.tensor.is_cpu:
                slot.tensor.store.layout()  # nothing more will be joined to it, so it can go to its device
        nn.exclude(self.model, self._excluded)
        nn.note_fused(slots, self._config.fused)
        self._reader.finish_reading((slot.tensor for slot in slots), self._checkpoint)

    def _read(self, stored: StoredTensor, device: torch.device) -> torch.Tensor | None:
        """Read a tensor kept, and let transformers join it with others without decoding."""
        tensor = self._reader.read(stored, device)
        if is_kept(tensor):
            tensor.store.is_checkpoint_part = True
        return tensor

    def _keep(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a loaded weight kept, with the role of the parameter `name`."""
        role = nn.role_of([self._slots[name]], self._config.fused)
        kept = nn.kept_if_smaller(tensor, role, None if is_kept(tensor) else self._reader.steps)
        if is_kept(kept) and kept.store.casts and not self._config.mmap:
            # In the model's own dtype, products need no conversion and can be fused. Levels would grow, though.
            encoded = nn.kept_if_smaller(kept.decoded(), role)
            if nn.held_bytes([encoded]) < _MAX_GROWTH_FROM_CAST * nn.held_bytes([kept]):
                return encoded
        return kept


def _names_to_keep(
    model: PreTrainedModel, parameters: dict[str, torch.Tensor], excluded_modules: list[str]
) -> set[str]:
    """Return the names of the matrices that are neither excluded nor tied to one that is."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    excluded = {ties.get(name, name) for name in parameters if nn.is_named(name, excluded_modules)}
    return {
        name for name, weight in parameters.items() if nn.is_matrix(weight) and ties.get(name, name) not in excluded
    }


class _Bits(NamedTuple):
    """The bits that each weight of a tensor takes, kept and plain, in its file's dtype."""

    kept: float
    plain: float


class SizeEstimates:
    """Estimates what the parameters `kept` of an empty model will take, from the headers of its `shards`.

    Planning gives a parameter one size wherever it is put. With a device, that is its size there, which is the larger.
    """

    def __init__(
        self, model: torch.nn.Module, kept: Collection[str], shards: Iterable[Shard] = (), fused: bool = False
    ) -> None:
        self._model, self._kept = model, kept
        self._has_triton = backends.fastest(backends.accelerator().type) == backends.TRITON
        self._is_fused_on_device = fused and self._has_triton
        self._bits: dict[str, _Bits] = {}
        counts: dict[str, int] = {}
        for shard in shards:
            for name, spec in shard.specs.items():
                if len(spec.shape) > 1 and spec.size and spec.element.name in _DEVICE_BITS:
                    self._bits[name], counts[name] = _estimate_bits(shard, name), math.prod(spec.shape)
        self._mean_bits = None  # for parameters that the file names otherwise, or holds in pieces
        if counts:
            means = np.average(list(self._bits.values()), axis=0, weights=list(counts.values()))
            self._mean_bits = _Bits(*means.tolist())

    def element_size(self, name: str, parameter: torch.Tensor) -> float:
        """Return the bytes that each weight of a parameter will take."""
        usual_bits = _DEVICE_BITS.get(str(parameter.dtype).removeprefix("torch."))
        if name not in self._kept or not usual_bits:
            return parameter.itemsize
        plain = 8 * parameter.itemsize
        in_file = self._bits.get(name, self._mean_bits) or _Bits(usual_bits[-1], plain)
        if plain >= in_file.plain:
            bits = in_file.kept  # a wider dtype is a cast of the same bytes
        elif in_file.kept >= in_file.plain:
            bits = plain  # it does not compress
        else:
            bits = min(in_file.kept, usual_bits[-1])
        if self._is_fused_on_device and parameter.dtype == torch.bfloat16 and bits >= _MIN_DENSE_BITS:
            bits = max(bits, _FUSED_DEVICE_BITS)
        return bits / 8

    def without_scratch(self, max_memory: MaxMemory) -> MaxMemory:
        """Return `max_memory`, less each device's room for a decoded weight. The CPU decodes large weights in bands."""
        scratch = 0
        for module_name, module in self._model.named_modules(remove_duplicate=False):
            for name, parameter in module.named_parameters(module_name, recurse=False):
                if name in self._kept and not isinstance(module, torch.nn.Embedding):  # which decodes only some rows
                    scratch = max(scratch, self._bytes_to_decode(parameter))
        return {
            place: limit if place in ("cpu", "disk") else max(limit - scratch, 0) for place, limit in max_memory.items()
        }

    def _bytes_to_decode(self, parameter: torch.Tensor) -> int:
        """Return the memory that decoding this weight takes on a device."""
        if self._has_triton:
            return parameter.nbytes
        return parameter.nbytes + min(parameter.numel(), REFERENCE_WINDOW) * REFERENCE_SCRATCH


def _estimate_bits(shard: Shard, name: str) -> _Bits:
    """Estimate a tensor's bits a weight in memory from its size in the file."""
    spec, manifest = shard.specs[name], shard.manifest
    usual_bits, plain = _DEVICE_BITS[spec.element.name], 8 * spec.element.size
    stored = 8 * shard.stored_size(name) / math.prod(spec.shape)
    lossy = manifest.recipe.lossy if manifest else None
    if not manifest or manifest.base:  # the size of a plain tensor, or of a difference, says nothing
        kept = usual_bits[-1]
    elif not torch.accelerator.is_available():
        kept = stored + (_LEVELS_OVERHEAD if lossy else _RANS_OVERHEAD)
    elif lossy == "rowwise":  # which a device holds as floats
        kept = usual_bits[-1]
    elif lossy:
        kept = stored + _LEVELS_OVERHEAD
    elif stored < _MIN_DENSE_BITS:
        kept = plain
    else:
        usual = next((bits for bits in usual_bits if stored < bits + 1), usual_bits[-1])
        kept = usual + 2 * max(stored + _DEVICE_OVERHEAD - usual, 0)  # a wide spread costs twice what it costs a file
    return _Bits(min(kept, plain), plain)
