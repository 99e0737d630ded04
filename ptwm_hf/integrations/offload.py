"""Weights that stay in their checkpoint's files, and are read from there long after the load."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from ptwm_hf.checkpoint.weight_sets import Opener
from ptwm_hf.errors import PtwmError

FILE = "safetensors_file"


class BoundPath(str):
    """A path that carries the way to open it: where its base model is, and which token and cache reach that.

    Accelerate keeps a path for each offloaded weight, and hands it to `safe_open` at each use. So every model
    holds its own way, and it survives copies and pickles if `opener` does.
    """

    opener: Callable[[], Opener]
    _stamp: tuple[int, int]

    @classmethod
    def of(cls, path: str, opener: Callable[[], Opener]) -> Self:
        bound = cls(path)
        bound.opener, bound._stamp = opener, _stamp(path)
        return bound

    def refuse_if_replaced(self) -> None:
        if _stamp(self) != self._stamp:
            raise PtwmError(f"{self}: a save has replaced it since the model was loaded; load the model again")


def entries(model: torch.nn.Module) -> Iterator[dict[str, Any]]:
    """Accelerate's record of each weight that it reads from a checkpoint: its `FILE`, and its "weight_name" there."""
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    maps = (getattr(hook, "weights_map", None) for held in hooks for hook in getattr(held, "hooks", [held]))
    indexes = {id(index): index for held in maps if (index := getattr(getattr(held, "dataset", None), "index", None))}
    return (entry for index in indexes.values() for entry in index.values() if entry.get(FILE))


def bind(model: torch.nn.Module, opener: Callable[[], Opener]) -> None:
    """Have the model open the files of its offloaded weights with `opener()`."""
    for entry in entries(model):
        entry[FILE] = BoundPath.of(entry[FILE], opener)


def _stamp(path: str) -> tuple[int, int]:
    return (status := os.stat(path)).st_size, status.st_mtime_ns
