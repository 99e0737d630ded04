"""Finds base models: the one that a user names, and the one that a file names."""

import os
import posixpath
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ptwm_hf import limits
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.container.manifest import BaseReference
from ptwm_hf.container.shard import BaseLookup
from ptwm_hf.container.source import Source
from ptwm_hf.errors import PtwmError

_HUB_OPTIONS = ("cache_dir", "token", "local_files_only")
_HOW_TO_MOVE = "if it has moved, say where it is with base_model= (--base-model)"


def opener(
    moved_base: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    arguments: dict[str, Any] | None = None,
) -> Opener:
    """`arguments` are those of `from_pretrained`, whose cache and token serve the base model too."""
    options = {key: value for key, value in (arguments or {}).items() if key in _HUB_OPTIONS}
    return Opener(Engine.default(threads), partial(_locate, options), (moved_base and os.fspath(moved_base)) or None)


def settle(name: str | os.PathLike[str]) -> str:
    """A local path made absolute, so that it survives a change of directory; a Hub id as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else path


class ChosenBase:
    """The base model of a save. It is called with each family of weights that is written."""

    def __init__(self, name: str, open_with: Opener, destination: Path) -> None:
        self._name, self._destination = name, destination
        self._opener = Opener(open_with.engine, open_with.locate)
        self._found: dict[str, tuple[BaseReference, BaseLookup] | None] = {}

    def __call__(self, family: str) -> tuple[BaseReference, BaseLookup] | None:
        if family not in self._found:
            self._found[family] = self._open(family)
        return self._found[family]

    def require_any(self, families: Iterable[str]) -> None:
        if not any([self(family) for family in families]):  # noqa: C419 (each one is checked before any write)
            raise PtwmError(f"{self._name}: the base model is missing, or has no safetensors weights to match")

    def _open(self, family: str) -> tuple[BaseReference, BaseLookup] | None:
        tree, entry = _find(self._name, family, None, {})
        if entry is None:
            return None
        weights = WeightSet(tree, entry, self._opener)
        chain = [weights, *weights.ancestors()]
        if len(chain) > limits.BASE_CHAIN:
            raise PtwmError(f"{self._name}: a chain of base models may be at most {limits.BASE_CHAIN} long")
        for link in chain:
            refuse_overwrite(link.paths, self._destination, posixpath.dirname(family))
        if isinstance(tree, Folder):
            return BaseReference(names.family(entry), path=settle(self._name)), weights.counterpart
        repo, revision = tree.repo, tree.revision  # type: ignore[attr-defined]
        return BaseReference(names.family(entry), repo, revision), weights.counterpart


def refuse_overwrite(base_files: Iterable[str], destination: Path, subfolder: str) -> None:
    """`destination` is the file to be written, or the folder whose `subfolder` gets the new weights."""
    written = {os.path.realpath(destination), os.path.realpath(destination / subfolder)}
    for path in base_files:
        if written & {os.path.realpath(path), os.path.realpath(os.path.dirname(path))}:
            raise PtwmError(f"{destination}: saving there would overwrite the base model ({path})")


def _locate(options: dict[str, Any], base: BaseReference, source: Source, moved: str | None) -> tuple[Tree, str]:
    from ptwm_hf.hub import repos

    if not moved and base.path and (source.path is None or repos.is_downloaded(source.path)):
        raise PtwmError(
            f"it was downloaded, so it may not name a local path ({base}) as its base model; "
            "say where the base is with base_model= (--base-model)"
        )
    try:
        if moved:
            tree, entry = _find(moved, base.weights, base.revision if moved == base.repo else None, options)
        elif base.repo:  # never as a path, even if there is such a folder
            tree, entry = _in_tree(repos.CachedRepo(base.repo, base.revision, options), base.weights)
        else:
            tree, entry = _in_path(str(base.path), base.weights)
    except PtwmError as error:
        raise PtwmError(f"it needs the base model {base} ({error}); {_HOW_TO_MOVE}") from error
    if entry is None:
        raise PtwmError(f"it needs the base model {base}, which is not at {tree.label}; {_HOW_TO_MOVE}")
    return tree, entry


def _find(name: str, family: str, revision: str | None, options: dict[str, Any]) -> tuple[Tree, str | None]:
    """`name` is a path, or a Hub id with an optional @revision."""
    from ptwm_hf.hub import repos

    repo, _, wanted = name.partition("@")
    if os.path.exists(os.path.expanduser(name)) or not repos.is_repo_id(repo):
        return _in_path(os.path.expanduser(name), family)
    return _in_tree(repos.CachedRepo(repo, wanted or revision, options), family)


def _in_path(path: str, family: str) -> tuple[Tree, str | None]:
    if os.path.isfile(path):
        return Folder(os.path.dirname(path)), os.path.basename(path)
    return _in_tree(Folder(path), family)


def _in_tree(tree: Tree, family: str) -> tuple[Tree, str | None]:
    """The same weights in the base; or those without the variant; or its main model."""
    folder, base = posixpath.split(family)
    for candidate in dict.fromkeys([family, posixpath.join(folder, base.partition(".")[0]), "model"]):
        for entry in filter(names.is_safetensors, names.entries_of(candidate)):
            if tree.find(entry):
                return tree, entry
    return tree, None
