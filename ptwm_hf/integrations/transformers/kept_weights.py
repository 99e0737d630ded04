"""Loads a model straight into compressed weights. Slices give the file's blobs, and the rest is encoded here."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf import nn
from ptwm_hf.api.keeping import KeptReader
from ptwm_hf.integrations.transformers.planning import Plan
from ptwm_hf.layouts.base import Role
from ptwm_hf.tensor.view import is_kept

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.container.stored import StoredTensor
    from ptwm_hf.integrations.state import Load


class KeptLoad:
    """One model's load. It is also the quantizer's operation, which sees each weight after renaming and fusing."""

    def __init__(self, model: PreTrainedModel, config: PtwmConfig) -> None:
        self.model, self._config = model, config
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        empty = dict(model.named_parameters(remove_duplicate=False))
        spared = {ties.get(name, name) for name in empty if nn.is_named(name, config.modules_to_not_convert)}
        self.wanted = {name for name in empty if nn.is_matrix(empty[name]) and ties.get(name, name) not in spared}
        self._shapes, self._dtypes = {n: p.shape for n, p in empty.items()}, {n: p.dtype for n, p in empty.items()}
        self._slots = {slot.name: slot for slot in nn.slots(model)}
        self._reader = KeptReader(())
        self._source: str | os.PathLike[str] | None = None
        self.plan = Plan(model, self.wanted)
        self._taken_over: set[str] = set()
        self._late: set[str] = set()  # wanted and in the checkpoint, but left to transformers

    def start(self, load: Load | None, dtype: torch.dtype | None) -> None:
        assert load
        self._source = load.name
        self._reader = KeptReader(load.shards.values(), Role(self._config.fused), self._config.mmap, load.noting_errors)
        load.keep = self._read
        self.plan = Plan(self.model, self.wanted, load.shards.values(), self._config.fused)
        # transformers gives what a quantizer takes over the load's dtype, whatever the parameter's own.
        self._taken_over = {name for name in self.wanted if self._dtypes[name] == dtype}

    def takes_over(self, name: str) -> bool:
        if name in self.wanted and name not in self._taken_over:
            self._late.add(name)
        return name in self._taken_over

    def convert(self, tensors: dict[str, torch.Tensor | list[torch.Tensor]], **kwargs: Any) -> dict[str, torch.Tensor]:
        results = {}
        for name, given in tensors.items():
            tensor = given[0] if isinstance(given, list) else given
            if tensor.shape != self._shapes.get(name):
                self._taken_over.discard(name)  # so transformers checks its shape after all, and reports it
            results[name] = self._kept(name, tensor) if name in self._taken_over else tensor
        return results

    def finish(self) -> None:
        places = nn.slots(self.model)
        for slot in places:
            if slot.module is not None and slot.tensor.shape != self._shapes.get(slot.name, slot.tensor.shape):
                raise RuntimeError(  # transformers 5.0 checks no shape once it has a quantizer
                    f"{slot.name!r} has shape {list(slot.tensor.shape)} in the checkpoint, but "
                    f"{list(self._shapes[slot.name])} in the model"
                )
        wanted = {slot.tensor for slot in places if slot.name in self.wanted}
        nn.release_weights([slot for slot in places if slot.tensor not in wanted])
        if self._late:
            nn.keep_weights(self.model, self._config.fused, only=self._late)
        for slot in places:
            if is_kept(slot.tensor) and not slot.tensor.is_cpu:
                slot.tensor.store.layout()  # nothing more will be joined to it, so it can go to its device
        nn.exclude(self.model, self._config.modules_to_not_convert or ())
        self._reader.finish((slot.tensor for slot in places), self._source)

    def _read(self, stored: StoredTensor, device: torch.device) -> torch.Tensor | None:
        if is_kept(tensor := self._reader(stored, device)):
            tensor.store.is_checkpoint_part = True
        return tensor

    def _kept(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        role = nn.role_of([self._slots[name]], self._config.fused)
        kept = nn.compressed(tensor, role, None if is_kept(tensor) else self._reader.steps)
        if is_kept(kept) and kept.store.casts and not self._config.mmap:
            # In the model's own dtype, products need no conversion and can be fused. Levels would grow, though.
            encoded = nn.compressed(kept.decoded(), role)
            return encoded if nn.held_bytes([encoded]) < 1.1 * nn.held_bytes([kept]) else kept
        return kept
