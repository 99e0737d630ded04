"""Weights that Accelerate leaves in their checkpoint's files, and reads from there long after the load."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch

from ptwm_hf.api import files
from ptwm_hf.checkpoint import disk, names
from ptwm_hf.checkpoint.weight_sets import Opener
from ptwm_hf.errors import PtwmError

Entry = dict[str, Any]  # Accelerate's record of one offloaded weight
FILE, NAME = "safetensors_file", "weight_name"  # its keys


class BoundPath(str):
    """A path that knows how to open its file: where its base model is, and which token and cache reach that.

    Accelerate keeps a path for each offloaded weight, and hands it to `safe_open` at each use. So each model holds its
    own options, through copies and pickles. Pickled models name this class and its attributes.
    """

    opener: Callable[[], Opener]
    _stamp: tuple[int, int]

    @classmethod
    def of(cls, path: str, opener: Callable[[], Opener]) -> Self:
        bound = cls(path)
        bound.opener, bound._stamp = opener, _size_and_time(path)
        return bound

    def refuse_if_replaced(self) -> None:
        if _size_and_time(self) != self._stamp:
            raise PtwmError(f"{self}: a save has replaced it since the model was loaded; load the model again")


def entries(model: torch.nn.Module) -> Iterator[Entry]:
    """Yield Accelerate's record of each weight that the model reads from a checkpoint."""
    indexes = {}  # many hooks share one
    for module in model.modules():
        outer_hook = getattr(module, "_hf_hook", None)
        for hook in getattr(outer_hook, "hooks", [outer_hook]):
            dataset = getattr(getattr(hook, "weights_map", None), "dataset", None)
            if index := getattr(dataset, "index", None):
                indexes[id(index)] = index
    for index in indexes.values():
        yield from (entry for entry in index.values() if entry.get(FILE))


def entries_in(model: torch.nn.Module, folder: Path) -> list[Entry]:
    """Return the records of the weights that the model reads from `folder`."""
    return [entry for entry in entries(model) if disk.is_same(Path(entry[FILE]).parent, folder)]


def set_opener(model: torch.nn.Module, opener: Callable[[], Opener]) -> None:
    """Have the model open the files of its offloaded weights with `opener()`."""
    for entry in entries(model):
        entry[FILE] = BoundPath.of(entry[FILE], opener)


def follow_save(model: torch.nn.Module, folder: Path, written: list[str], opener: Callable[[], Opener]) -> None:
    """Point the weights that the model reads from `folder` at the files that a save has just `written` there."""
    stale = entries_in(model, folder)
    if not stale:
        return
    shards = [files.open_shard(folder / name) for name in written if name.endswith(names.SUFFIX)]
    path_of = {name: str(shard.source.path) for shard in shards for name in shard.specs}
    for entry in stale:
        if path := path_of.get(entry.get(NAME, "")):
            entry[FILE] = BoundPath.of(path, opener)


def _size_and_time(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
