"""Loads a model straight into compressed weights.

diffusers is given kept tensors, and casts, renames and places them as it does plain ones; so the model's values are the
plain model's. What cannot be adopted from the file stays there until it has its place, and is encoded only then.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch.overrides import TorchFunctionMode

from ptwm_hf import nn
from ptwm_hf.api.in_file import FileLayout
from ptwm_hf.api.keeping import KeptReader
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container.shard import Shard
from ptwm_hf.integrations.state import Load
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.subclass import compress
from ptwm_hf.tensor.view import is_kept

_COPYING = {torch.cat, torch.concat, torch.stack, torch.clone, torch.Tensor.clone, torch.Tensor.contiguous}


class KeptCopies(TorchFunctionMode):
    """Compresses copies of kept matrices as they are made. A single file's conversion copies most of them."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if func not in _COPYING or not args or type(result) is not torch.Tensor or not nn.is_matrix(result):
            return result
        sources = args[0] if isinstance(args[0], list | tuple) else args[:1]
        return compress(result) if any(map(is_kept, sources)) and not result.requires_grad else result


def read(shard: Shard, load: Load) -> dict[str, torch.Tensor]:
    assert load.config
    role = Role(load.config.fused)
    reader, tensors = KeptReader([shard], role, load.config.mmap), {}
    asked = load.arguments.get("dtype") or load.arguments.get("torch_dtype")
    is_lossy = shard.manifest and shard.manifest.recipe.lossy
    for name, spec in shard.specs.items():
        stored = shard.open(name)
        if spec.is_opaque or len(spec.shape) < 2 or not spec.size or not dtype_of(spec.element).is_floating_point:
            tensors[name] = stored.tensor()
            continue
        # The blobs of a wider dtype, all held at once, would be larger than the plain model.
        is_narrowed = isinstance(asked, torch.dtype) and asked.itemsize < spec.element.size and not is_lossy
        kept = None if is_narrowed else reader(stored, CPU)
        tensors[name] = nn.adopt(Source(FileLayout(stored)), role) if kept is None else kept
    return tensors


def compressed(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A pickle's tensors, which would otherwise all be cast before any is compressed."""
    for name, tensor in tensors.items():
        if isinstance(tensor, dict):
            compressed(tensor)
        elif type(tensor) is torch.Tensor and tensor.layout == torch.strided and nn.is_matrix(tensor):
            tensors[name] = compress(tensor)
    return tensors


def finish(model: torch.nn.Module, config: PtwmConfig, load: Load) -> None:
    """Leave exactly those weights kept that `compress_model` would, and none in a file that is not mapped."""
    places, excluded = nn.slots(model), config.modules_to_not_convert
    parameters = {slot.name for slot in places if slot.module is not None}
    spared = {slot.tensor for slot in places if slot.name not in parameters or nn.is_named(slot.name, excluded)}
    for tensor in dict.fromkeys(slot.tensor for slot in places):
        if is_kept(tensor) and (tensor in spared or not nn.is_matrix(tensor) or not _make_own(tensor, config)):
            spared.add(tensor)
    nn.release_weights(slot for slot in places if slot.tensor in spared)
    nn.keep_weights(model, config.fused, excluded)
    KeptReader(load.shards.values(), mmap=config.mmap).finish((slot.tensor for slot in places), load.name)


def _make_own(weight: torch.Tensor, config: PtwmConfig) -> bool:
    """Give a kept weight a layout of its own. False if that would be no smaller than the plain weight."""
    role = Role(config.fused)
    if weight.is_contiguous():
        weight.data = nn.compressed(weight.detach(), role)  # of a file's fused matrix, only its own part
    assert is_kept(weight)
    is_in_file = any(isinstance(part, FileLayout) for part in parts_of(weight.store.source))
    # Only a product in the dtype that is held can be fused.
    is_cast = weight.store.casts and config.fused and not config.mmap and weight.store.source.values().levels() is None
    if is_in_file or is_cast:
        weight.data = compress(weight.decoded(), role)
    return not weight.is_whole() or any(
        part.nbytes < math.prod(part.shape) * weight.itemsize for part in parts_of(weight.store.source)
    )
