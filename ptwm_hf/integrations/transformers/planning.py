"""What `device_map` planning is told about kept weights: their sizes, and the room that decoding them needs."""

import collections
import math
from collections.abc import Collection, Iterable

import torch

from ptwm_hf.backends import torch_backend
from ptwm_hf.container.shard import Shard

Limits = dict[int | str, int]

# Bits a weight in device memory, a little above what trained weights take. A float32 may have been upcast.
_LAYOUT_BITS = {"bfloat16": [11.4], "float16": [14.4], "float32": [11.4, 19.4, 27.4]}
_LAYOUT_COST, _LEVELS_COST, _RANS_COST = 0.7, 1.5, 0.3  # bits that a weight takes in memory beyond those in its file
_FEWEST_BITS = 10.0  # that dense weights take in a file. Pruned ones take fewer there, and are held plain on a device


class Plan:
    """For the parameters `kept` of an empty model that is to be loaded from `shards`.

    A parameter has one size wherever it is put. Where there is a device, that is its size there, which is the larger.
    """

    def __init__(self, model: torch.nn.Module, kept: Collection[str], shards: Iterable[Shard] = ()) -> None:
        self._model, self._kept = model, kept
        self._bits: dict[tuple[str, str], float] = {}
        counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
        held = _device_bits if torch.accelerator.is_available() else _cpu_bits
        for shard in shards:
            if not shard.manifest or shard.manifest.base:
                continue  # the size of a plain tensor, or of a difference, says nothing
            for name, spec in shard.specs.items():
                if len(spec.shape) > 1 and spec.size and (dtype := spec.element.name) in _LAYOUT_BITS:
                    counts[dtype][name] = count = math.prod(spec.shape)
                    stored = 8 * shard.stored_size(name) / count
                    self._bits[dtype, name] = min(
                        held(dtype, stored, shard.manifest.recipe.lossy), 8 * spec.element.size
                    )
        # For parameters that the file names otherwise, or holds in pieces.
        self._usual = {dtype: bits[-1] for dtype, bits in _LAYOUT_BITS.items()} | {
            dtype: sum(self._bits[dtype, name] * count for name, count in named.items()) / sum(named.values())
            for dtype, named in counts.items()
        }

    def element_size(self, name: str, parameter: torch.Tensor) -> float:
        dtype = str(parameter.dtype).removeprefix("torch.")
        if name not in self._kept or dtype not in _LAYOUT_BITS:
            return parameter.itemsize
        return self._bits.get((dtype, name), self._usual[dtype]) / 8

    def less_scratch(self, limits: Limits) -> Limits:
        """`limits`, less each device's room for a decoded weight. The CPU decodes large weights in bands."""
        decoded = [
            parameter
            for module_name, module in self._model.named_modules(remove_duplicate=False)
            for name, parameter in module.named_parameters(module_name, recurse=False)
            if name in self._kept and not isinstance(module, torch.nn.Embedding)
        ]
        # The second term is the torch back end's, which any device may come to use.
        sizes = (each.nbytes + min(each.numel(), torch_backend.WINDOW) * torch_backend.SCRATCH for each in decoded)
        scratch = max(sizes, default=0)
        return {
            place: limit if place in ("cpu", "disk") else max(limit - scratch, 0) for place, limit in limits.items()
        }


def _cpu_bits(dtype: str, stored: float, lossy: str | None) -> float:
    return stored + (_LEVELS_COST if lossy else _RANS_COST)


def _device_bits(dtype: str, stored: float, lossy: str | None) -> float:
    layouts = _LAYOUT_BITS[dtype]
    if lossy and lossy != "rowwise":  # which a device holds as floats, many of them zero
        return stored + _LEVELS_COST
    if stored < _FEWEST_BITS:
        return math.inf
    usual = next((bits for bits in layouts if stored < bits + 1), layouts[-1])
    return usual + 2 * max(
        stored + _LAYOUT_COST - usual, 0
    )  # a wide spread costs the layout twice what it costs a file
