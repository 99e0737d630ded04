"""The public functions on tensors, files, checkpoints and models. They work with no patch applied."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from ptwm_hf.tensor.subclass import CompressedTensor


def is_compressed(tensor: object) -> "TypeGuard[CompressedTensor]":
    """Tell whether `tensor` is a kept weight, without importing torch or registering the kept tensor's kernels."""
    module = sys.modules.get("ptwm_hf.tensor.subclass")  # there can be no such tensor before that is imported
    return isinstance(tensor, getattr(module, "CompressedTensor", ()))
