"""Loads a model straight into kept weights.

diffusers is given kept tensors, and casts, renames and places them as it does plain ones; so the model's values are the
plain model's. A tensor whose blob cannot be kept as it is stays in its file until the end, and is encoded only then.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch.overrides import TorchFunctionMode

from ptwm_hf import nn
from ptwm_hf.api.keeping import FileLayout, KeptReader, can_be_kept
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container.shard import Shard
from ptwm_hf.integrations.state import Load
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.subclass import compress
from ptwm_hf.tensor.view import is_kept

_COPYING = {torch.cat, torch.concat, torch.stack, torch.clone, torch.Tensor.clone, torch.Tensor.contiguous}


class CompressCopies(TorchFunctionMode):
    """Compresses copies of kept matrices as they are made. A single file's conversion copies most of them."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func not in _COPYING or not args or type(result) is not torch.Tensor or not nn.is_matrix(result):
            return result
        sources = args[0] if isinstance(args[0], list | tuple) else [args[0]]
        return compress(result) if any(map(is_kept, sources)) and not result.requires_grad else result


def read(shard: Shard, load: Load) -> dict[str, torch.Tensor]:
    """Return a file's tensors, with its floating-point matrices kept."""
    assert load.config
    role = Role(load.config.fused)
    reader = KeptReader([shard], role, load.config.mmap)
    dtype = load.arguments.get("dtype") or load.arguments.get("torch_dtype")
    is_lossy = shard.manifest and shard.manifest.recipe.lossy
    tensors = {}
    for name, spec in shard.specs.items():
        stored = shard.open(name)
        if not can_be_kept(spec):
            tensors[name] = stored.tensor()
            continue
        # The blobs of a wider dtype, all held at once, would be larger than the plain model.
        is_narrowed = isinstance(dtype, torch.dtype) and dtype.itemsize < spec.element.size and not is_lossy
        kept = None if is_narrowed else reader.read(stored, CPU)
        tensors[name] = nn.adopt(Source(FileLayout(stored)), role) if kept is None else kept
    return tensors


def compress_state_dict(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Compress the matrices of a pickled checkpoint, in place. Otherwise all would be cast before any is compressed."""
    for name, tensor in tensors.items():
        if isinstance(tensor, dict):
            compress_state_dict(tensor)
        elif type(tensor) is torch.Tensor and tensor.layout == torch.strided and nn.is_matrix(tensor):
            tensors[name] = compress(tensor)
    return tensors


def keep_chosen_weights(model: torch.nn.Module, config: PtwmConfig, load: Load) -> None:
    """Leave exactly those weights kept that `compress_model` would, and none in a file that is not mapped."""
    slots, excluded = nn.slots(model), config.modules_to_not_convert
    parameters = {slot.name for slot in slots if slot.module is not None}
    to_decode = {slot.tensor for slot in slots if slot.name not in parameters or nn.is_named(slot.name, excluded)}
    for tensor in dict.fromkeys(slot.tensor for slot in slots):
        if not is_kept(tensor) or tensor in to_decode:
            continue
        if nn.is_matrix(tensor):
            _give_own_layout(tensor, config)
        if not nn.is_matrix(tensor) or not _saves_memory(tensor):
            to_decode.add(tensor)
    nn.make_plain(slot for slot in slots if slot.tensor in to_decode)
    nn.keep_weights(model, config.fused, excluded)
    KeptReader(load.shards.values(), mmap=config.mmap).finish_reading((slot.tensor for slot in slots), load.name)


def _give_own_layout(weight: torch.Tensor, config: PtwmConfig) -> None:
    """Encode a kept weight anew if it is a part of a larger tensor, is still in its file, or has been cast."""
    role = Role(config.fused)
    if weight.is_contiguous():
        weight.data = nn.kept_if_smaller(weight.detach(), role)  # of a file's fused matrix, only its own part
    assert is_kept(weight)
    source = weight.store.source
    is_in_file = any(isinstance(part, FileLayout) for part in parts_of(source))
    # Only a product in the dtype that is held can be fused. Mapped weights and levels would grow, though.
    cast_prevents_fusing = weight.store.casts and config.fused and not config.mmap and source.values().levels() is None
    if is_in_file or cast_prevents_fusing:
        weight.data = compress(weight.decoded(), role)


def _saves_memory(weight: torch.Tensor) -> bool:
    """Tell whether a kept weight is smaller than its plain form. One that shares its storage counts as smaller."""
    assert is_kept(weight)
    if not weight.is_whole():
        return True
    return any(part.nbytes < math.prod(part.shape) * weight.itemsize for part in parts_of(weight.store.source))
