"""Finds the sets of weights among a folder's files, and chooses between rivals as transformers does."""

import os
import posixpath
from pathlib import Path
from typing import NamedTuple

from ptwm_hf.checkpoint import guard, names
from ptwm_hf.checkpoint.index import Index
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.container import bounded_json
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, UnsupportedFormatError, skipping_unreadable

_MAIN_FAMILIES = ("model", "diffusion_pytorch_model", "adapter_model")  # what loaders take unless told otherwise


class Found(NamedTuple):
    models: list[WeightSet]
    unreadable: dict[str, PtwmError]  # weight files that the model loads without, and why each does not open


def open_all(tree: Tree, files: list[str], opener: Opener) -> Found:
    """Every set of weights that opens. An index or a pickle that loaders pass over is not among them."""
    weights = list(filter(names.is_weights, files))
    if not weights:
        gguf = any(name.lower().endswith(".gguf") for name in files)
        what = "only GGUF weights, which ptwm_hf does not read" if gguf else "no weights"
        raise UnsupportedFormatError(f"{tree.label}: it has {what}; expected *.safetensors or pytorch_model.bin")
    chosen, found = names.chosen_entries(weights), Found([], {})
    taken: set[str] = set()
    for name in sorted(weights, key=lambda name: not names.is_index(name)):
        is_passed_over = chosen.get(names.family(name), name) != name
        if name in taken or (is_passed_over and not names.is_safetensors(name)):
            continue
        if is_passed_over and names.is_index(name) and not _is_ours(tree, name):
            continue
        try:
            found.models.append(model := _open(tree, name, opener))
            taken |= model.files | set(map(names.as_safetensors, model.files))
        except PtwmError as error:
            if _is_needed(tree, name, chosen) or (not is_passed_over and _is_ours(tree, name)):
                raise
            found.unreadable[name] = error
    if not found.models:
        raise next(iter(found.unreadable.values()))
    found.models.sort(key=lambda model: model.entry)
    return found


def _open(tree: Tree, entry: str, opener: Opener) -> WeightSet:
    model = WeightSet(tree, entry, opener)
    for shard in () if model.index else model.shards.values():
        if shard.manifest and shard.manifest.index:
            raise CorruptCheckpointError(
                f"{shard.source.name}: its index {shard.manifest.index} is missing, or does not list it"
            )
    return model


def _is_needed(tree: Tree, entry: str, chosen: dict[str, str]) -> bool:
    """Whether loading the folder takes `entry`: as its model, or if it has none, as a model in a subfolder."""
    if own := named_by_config(tree) or chosen.get("model"):
        return entry == own
    main = [name for family, name in chosen.items() if posixpath.basename(family) in _MAIN_FAMILIES]
    return entry in main or not main


def named_by_config(tree: Tree) -> str | None:
    """The weight file that the config tells transformers to load, if any."""
    with skipping_unreadable():
        if source := tree.find(names.CONFIG):
            text = guard.remove(bounded_json.read(source, "the config"))
            name = bounded_json.parse_object(text, "the config", unique_keys=False).get(guard.KEY)
            return name if isinstance(name, str) else None
    return None


def described_by_config(folder: Path) -> set[str]:
    """The weight files that loaders take with the config in `folder`: every variant, with its shards."""
    found = {*filter(names.is_described, os.listdir(folder)), *filter(None, [named_by_config(Folder(folder))])}
    for name in list(filter(names.is_index, found)):
        with skipping_unreadable():
            found.update(map(posixpath.normpath, Index(FileSource(folder / name)).shards))
    return found


def _is_ours(tree: Tree, name: str) -> bool:
    """Our keys come early, in a header and in an index."""
    with skipping_unreadable():
        if source := tree.find(name):
            return b'"ptwm_hf' in source.read(0, min(source.size, 4096)).tobytes()
    return False
