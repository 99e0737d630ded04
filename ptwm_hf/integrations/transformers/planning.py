"""What `device_map` planning is told about kept weights: their sizes, and the room that decoding them needs."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch

from ptwm_hf.container.shard import Shard
from ptwm_hf.layouts.device import backends
from ptwm_hf.layouts.device.kernel_layout import REFERENCE_SCRATCH, REFERENCE_WINDOW

Limits = dict[int | str, int]

# Bits a weight in device memory, a little above what trained weights take. A float32 may have been upcast.
_LAYOUT_BITS = {"bfloat16": [11.4], "float16": [14.4], "float32": [11.4, 19.4, 27.4]}
_ROW_BITS = 12.15  # bfloat16 for fused products
_LAYOUT_COST, _LEVELS_COST, _RANS_COST = 0.7, 1.5, 0.3  # bits that a weight takes in memory beyond those in its file
_FEWEST_BITS = 10.0  # that dense weights take in a file. Pruned ones take fewer there, and are held plain on a device


class Size(NamedTuple):
    """Bits a weight, of a tensor in its file's dtype."""

    held: float
    plain: float


class Plan:
    """For the parameters `kept` of an empty model that is to be loaded from `shards`.

    A parameter has one size wherever it is put. Where there is a device, that is its size there, which is the larger.
    """

    def __init__(
        self, model: torch.nn.Module, kept: Collection[str], shards: Iterable[Shard] = (), fused: bool = False
    ) -> None:
        self._model, self._kept = model, kept
        self._has_kernels = backends.fastest(backends.accelerator().type) == backends.TRITON
        self._has_rows = fused and self._has_kernels
        found = {
            name: (_size(shard, name), math.prod(spec.shape))
            for shard in shards
            for name, spec in shard.specs.items()
            if len(spec.shape) > 1 and spec.size and spec.element.name in _LAYOUT_BITS
        }
        self._sizes = {name: size for name, (size, _) in found.items()}
        # For parameters that the file names otherwise, or holds in pieces.
        counts = [count for _, count in found.values()]
        self._mean = Size(*np.average(list(self._sizes.values()), 0, counts).tolist()) if found else None

    def element_size(self, name: str, parameter: torch.Tensor) -> float:
        layouts, plain = _LAYOUT_BITS.get(str(parameter.dtype).removeprefix("torch.")), 8 * parameter.itemsize
        if name not in self._kept or not layouts:
            return parameter.itemsize
        size = self._sizes.get(name, self._mean) or Size(layouts[-1], plain)
        held = size.held  # a wider dtype is a cast of the same bytes
        if plain < size.plain:
            held = plain if size.held >= size.plain else min(size.held, layouts[-1])
        if self._has_rows and parameter.dtype == torch.bfloat16 and held >= _FEWEST_BITS:
            held = max(held, _ROW_BITS)
        return held / 8

    def less_scratch(self, limits: Limits) -> Limits:
        """`limits`, less each device's room for a decoded weight. The CPU decodes large weights in bands."""
        decoded = [
            parameter
            for module_name, module in self._model.named_modules(remove_duplicate=False)
            for name, parameter in module.named_parameters(module_name, recurse=False)
            if name in self._kept and not isinstance(module, torch.nn.Embedding)
        ]
        for_torch = 0 if self._has_kernels else REFERENCE_SCRATCH
        sizes = (each.nbytes + min(each.numel(), REFERENCE_WINDOW) * for_torch for each in decoded)
        scratch = max(sizes, default=0)
        return {
            place: limit if place in ("cpu", "disk") else max(limit - scratch, 0) for place, limit in limits.items()
        }


def _size(shard: Shard, name: str) -> Size:
    spec, manifest = shard.specs[name], shard.manifest
    layouts, plain = _LAYOUT_BITS[spec.element.name], 8 * spec.element.size
    stored, lossy = 8 * shard.stored_size(name) / math.prod(spec.shape), manifest and manifest.recipe.lossy
    if not manifest or manifest.base:  # the size of a plain tensor, or of a difference, says nothing
        held = layouts[-1]
    elif not torch.accelerator.is_available():
        held = stored + (_LEVELS_COST if lossy else _RANS_COST)
    elif lossy:
        held = layouts[-1] if lossy == "rowwise" else stored + _LEVELS_COST  # a device holds rowwise as floats
    elif stored < _FEWEST_BITS:
        held = plain
    else:
        usual = next((bits for bits in layouts if stored < bits + 1), layouts[-1])
        held = usual + 2 * max(stored + _LAYOUT_COST - usual, 0)  # a wide spread costs it twice what it costs a file
    return Size(min(held, plain), plain)
