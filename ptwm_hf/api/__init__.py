"""The public functions on tensors, files, checkpoints and models. They work with no patch applied."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from ptwm_hf.tensor.subclass import CompressedTensor


def is_kept(tensor: object) -> "TypeGuard[CompressedTensor]":
    """Tell whether `tensor` is a kept weight, as `tensor.view.is_kept` does.

    This one imports nothing, so code that may never meet such a weight neither loads torch nor registers its kernels.
    """
    module = sys.modules.get("ptwm_hf.tensor.subclass")  # there can be no such tensor before that is imported
    return isinstance(tensor, getattr(module, "CompressedTensor", ()))
