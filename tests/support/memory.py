"""Counts the memory of the tensors that operators make."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorPeak(TorchDispatchMode):
    """`bytes` is the most that was alive at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and not leaf.is_meta and leaf.untyped_storage().nbytes() > 4096:
                self._alive[leaf.untyped_storage()] = leaf.untyped_storage().nbytes()
                self.bytes = max(self.bytes, sum(self._alive.values()))
        return result
