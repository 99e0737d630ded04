"""Loads a model straight into compressed weights.

diffusers is given kept tensors, and casts, renames and places them as it does plain ones; so the model's values are the
plain model's. What cannot be adopted from the file stays there until it has its place, and is encoded only then.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ptwm_hf import nn
from ptwm_hf.api.keeping import Keeper
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.integrations.state import Load
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.subclass import compress
from ptwm_hf.tensor.view import is_kept

_COPYING = {torch.cat, torch.concat, torch.stack, torch.clone, torch.Tensor.clone, torch.Tensor.contiguous}


class _Unread(Payload):
    """A tensor that is still in its file."""

    def __init__(self, stored: StoredTensor) -> None:
        super().__init__(dtype_of(stored.spec.element), stored.spec.shape, CPU)
        self._stored = stored

    @property
    def nbytes(self) -> int:
        return self._stored.size

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        unit, target = self.dtype.itemsize, out.view(-1).view(torch.uint8)
        for low, high in windows(start * unit, stop * unit, WINDOW):
            target[low - start * unit : high - start * unit] = torch.from_numpy(self._stored.read_bytes(low, high))

    def blob(self) -> np.ndarray:
        return HostPayload.encode(self._stored.tensor()).blob()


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
    keeper, tensors = Keeper([shard], load.config.fused, load.config.mmap), {}
    asked = load.arguments.get("dtype") or load.arguments.get("torch_dtype")
    is_lossy = shard.manifest and shard.manifest.recipe.lossy
    for name, spec in shard.specs.items():
        stored = shard.open(name)
        if spec.is_opaque or len(spec.shape) < 2 or not spec.size or not dtype_of(spec.element).is_floating_point:
            tensors[name] = stored.tensor()
            continue
        # The blobs of a wider dtype, all held at once, would be larger than the plain model.
        is_narrowed = isinstance(asked, torch.dtype) and asked.itemsize < spec.element.size and not is_lossy
        kept = None if is_narrowed else keeper(stored, CPU)
        tensors[name] = nn.adopt(_Unread(stored), load.config.fused) if kept is None else kept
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
        if is_kept(tensor) and (tensor in spared or not nn.is_matrix(tensor) or not _settle(tensor, config)):
            spared.add(tensor)
    nn.release_weights(slot for slot in places if slot.tensor in spared)
    nn.keep_weights(model, config.fused, excluded)
    Keeper(load.shards.values(), config.fused, config.mmap).finish((slot.tensor for slot in places), load.name)


def _settle(weight: torch.Tensor, config: PtwmConfig) -> bool:
    """Give a kept weight a payload of its own. False if that would be no smaller than the plain weight."""
    if weight.is_contiguous():
        weight.data = nn.compressed(weight.detach(), config.fused)  # of a file's fused matrix, only its own part
    assert is_kept(weight)
    store = weight.store
    is_unread = any(isinstance(part, _Unread) for part in store.payload.parts())
    # Only a product in the payload's own dtype can be fused.
    if is_unread or (store.casts and config.fused and not config.mmap and store.payload.levels() is None):
        weight.data = compress(weight.decoded(), config.fused)
    return not weight.is_whole() or any(
        part.nbytes < part.numel * weight.itemsize for part in weight.store.payload.parts()
    )
