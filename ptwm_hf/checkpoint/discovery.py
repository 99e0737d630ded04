"""Finds the sets of weights among a folder's files, and chooses between rivals as transformers does.

Finds the models in a folder of many, or in a Hugging Face cache.
"""

import os
import posixpath
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ptwm_hf.checkpoint import guard, names
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder, Tree, is_bookkeeping, is_cached_repo
from ptwm_hf.checkpoint.weight_sets import Index, Opener, WeightSet
from ptwm_hf.container import bounded_json
from ptwm_hf.container.marks import is_marked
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


_PIPELINES = ("model_index.json", "modules.json")  # of diffusers and sentence-transformers
_NOT_MODELS = re.compile(r"(datasets|spaces|kernels)--.+")


@dataclass(frozen=True)
class Model:
    """What a user calls one model: a folder of weights, a pipeline with its parts, or a cached repo's revisions."""

    name: str
    folders: list[Path]  # each holds weight files itself
    repo: Path | None = None  # its folder in a cache


def models_in(path: Path) -> list[Model]:
    """No link is followed below `path`, so nothing outside it is found."""
    if repo := repo_around(path):
        return [_cached(repo, path.resolve())]
    return list(_models(path, path))


def repo_around(path: Path) -> Path | None:
    """The cached repo that `path` is, or lies in."""
    place = path.resolve() if path.is_dir() else path.parent.resolve()
    return next(filter(is_cached_repo, (place, *place.parents)), None)


def is_pipeline(folder: Path) -> bool:
    return any(os.path.isfile(folder / file) for file in _PIPELINES)


def weight_files(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if names.is_weights(name) and not (folder / name).is_dir())


def holds_compressed(folder: Path) -> bool:
    return any(is_marked(folder / name) for name in weight_files(folder))


def open_folder(folder: Path, opener: Opener, without: Container[str] = ()) -> Found:
    """The sets of safetensors that begin in `folder` itself."""
    files = [name for name in weight_files(folder) if names.is_safetensors(name) and name not in without]
    return open_all(Folder(folder), files, opener) if files else Found([], {})


def other_weights(folder: Path) -> list[str]:
    """The weights in `folder` that are not there as safetensors."""
    return sorted(
        name for name in names.chosen_entries(weight_files(folder)).values() if not names.is_safetensors(name)
    )


def _models(folder: Path, root: Path) -> Iterator[Model]:
    name = folder.relative_to(root).as_posix() if folder != root else str(root)
    if is_cached_repo(folder):
        if (model := _cached(folder.resolve(), folder.resolve())).folders:
            yield model
    elif is_pipeline(folder):
        if folders := list(_folders(folder)):
            yield Model(name, folders)
    elif not (_NOT_MODELS.fullmatch(folder.name) and os.path.isdir(folder / "snapshots")):
        if _has_weights(folder):
            yield Model(name, [folder])
        for below in _subfolders(folder):
            yield from _models(below, root)


def _cached(repo: Path, within: Path) -> Model:
    folders = [folder for folder in _folders(repo / "snapshots") if folder.is_relative_to(within)]
    return Model(repo.name.removeprefix("models--").replace("--", "/"), folders, repo)


def _folders(folder: Path) -> Iterator[Path]:
    if _has_weights(folder):
        yield folder
    for below in _subfolders(folder):
        yield from _folders(below)


def _has_weights(folder: Path) -> bool:
    """Whether it has weights, or the area of a killed save, which may have moved them aside."""
    return any(
        names.is_weights(entry.name) or (entry.name.startswith(STAGING_PREFIX) and entry.is_dir())
        for entry in _entries(folder)
    )


def _subfolders(folder: Path) -> list[Path]:
    found = (Path(entry.path) for entry in _entries(folder) if entry.is_dir(follow_symlinks=False))
    return sorted(
        path for path in found if not is_bookkeeping(path) and not path.name.startswith((STAGING_PREFIX, names.ANCHORS))
    )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    return list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else []
