"""Recognises a kept weight without importing torch, or the tensor's operators."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from ptwm_hf.tensor.subclass import CompressedTensor

SETTINGS = "_ptwm_hf"  # the attribute, a plain dictionary, that makes a model save compressed


def is_compressed(tensor: object) -> "TypeGuard[CompressedTensor]":
    # There can be no such tensor until its module is imported, so this never has to import it.
    return isinstance(tensor, getattr(sys.modules.get("ptwm_hf.tensor.subclass"), "CompressedTensor", ()))
