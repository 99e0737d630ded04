"""Holds what a forward pass saves for its backward pass in scratch space, so that a deep model needs no more memory."""

import weakref
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf.codec.tensors import extent
from ptwm_hf.quantize.scratch import Scratch, ScratchTensor

Saved = Callable[[], torch.Tensor]  # gives the tensor back
_SMALLEST = 4096  # bytes; a smaller tensor stays where it is


class Activations:
    """Those of one batch. A tensor that several operators save is written once."""

    def __init__(self, scratch: Scratch) -> None:
        scratch.clear()
        self._scratch = scratch
        self._written: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, ScratchTensor]]
        self._written = weakref.WeakKeyDictionary()

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """The context in which autograd saves its tensors here."""
        return torch.autograd.graph.saved_tensors_hooks(self.save, lambda saved: saved())

    def save(self, tensor: torch.Tensor) -> Saved:
        """Keep the values that `tensor` has now, with its strides."""
        with _disable_current_modes():
            version, tensor = tensor._version, tensor.detach()
            if not is_ordinary(tensor):  # such as a weight
                return lambda: tensor
            if tensor.nbytes < _SMALLEST:
                copy = tensor.clone()
                return lambda: copy
            size, stride, device = tensor.shape, tensor.stride(), tensor.device
            span = extent(size, stride)
            written = self._written.setdefault(tensor.untyped_storage(), {})
            key = tensor.storage_offset(), span, tensor.dtype, version
            if key not in written:
                written[key] = self._scratch.put(tensor.as_strided((span,), (1,)))
        stored = written[key]

        def load() -> torch.Tensor:
            with _disable_current_modes():
                return stored.read(device).as_strided(size, stride)

        return load


def is_ordinary(tensor: object) -> bool:
    """Whether it is a dense tensor whose memory holds its values."""
    if not isinstance(tensor, torch.Tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or is_lazy)
