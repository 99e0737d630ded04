"""Finds the models in a folder of many, or in a Hugging Face cache."""

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from ptwm_hf.checkpoint import discovery, names
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder, is_bookkeeping, is_cached_repo
from ptwm_hf.checkpoint.weight_sets import Opener
from ptwm_hf.container.marks import is_marked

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


def open_folder(folder: Path, opener: Opener, without: Container[str] = ()) -> discovery.Found:
    """The sets of safetensors that begin in `folder` itself."""
    files = [name for name in weight_files(folder) if names.is_safetensors(name) and name not in without]
    return discovery.open_all(Folder(folder), files, opener) if files else discovery.Found([], {})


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
