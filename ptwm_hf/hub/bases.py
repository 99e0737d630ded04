"""Finds base models: the one that a user names, and the one that a file names."""

import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from ptwm_hf import limits
from ptwm_hf.checkpoint import commit, disk, locks, names, origins, rotation, staging
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.container.manifest import BaseReference
from ptwm_hf.container.shard import BaseLookup
from ptwm_hf.container.source import Source
from ptwm_hf.errors import PtwmError, printable, skipping_unreadable

_HOW_TO_MOVE = "if it has moved, say where it is with base_model= (--base-model)"


class HubAccess(dict[str, Any]):
    """The cache and the token that reach a base model. A model holds them, so no pickle or repr shows the token."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        given = cls({key: arguments.get(key) for key in ("cache_dir", "token", "local_files_only")})
        given["cache_dir"] = given["cache_dir"] and os.path.abspath(os.path.expanduser(given["cache_dir"]))
        return cls({key: value for key, value in given.items() if value is not None})

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, ({key: value for key, value in self.items() if key != "token"},)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self.__reduce__()[1][0])


def opener(
    moved_base: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Opener:
    """`arguments` are those of `from_pretrained`, whose cache and token serve the base model too."""
    locate = partial(_locate, HubAccess.of(arguments or {}))
    return Opener(Engine.default(threads), locate, (moved_base and os.fspath(moved_base)) or None)


def opener_factory(
    moved_base: str | os.PathLike[str] | None, arguments: Mapping[str, Any] | None = None
) -> Callable[[], Opener]:
    """`opener` with these arguments, in a form that can be pickled and survives a change of directory."""
    return partial(
        opener, absolute_if_local(moved_base) if moved_base else None, arguments=HubAccess.of(arguments or {})
    )


def absolute_if_local(name: str | os.PathLike[str]) -> str:
    """A local path made absolute, so that it survives a change of directory; a Hub id as it is."""
    path = os.path.expanduser(name)
    if not os.path.exists(path):
        return path
    return os.path.abspath(path) if disk.is_same(path, os.path.abspath(path)) else os.path.realpath(path)


class ChosenBase:
    """The base model of a save. It is called with each family of weights that is written."""

    def __init__(self, name: str, open_with: Opener, destination: Path, access: HubAccess | None = None) -> None:
        self._name, self._destination, self._access = name, destination, access or HubAccess()
        self._opener = open_with.fresh()
        self._found: dict[str, tuple[BaseReference, BaseLookup] | None] = {}
        self.sets: list[WeightSet] = []  # the whole chain, once it is opened
        self.chain_length = 0

    @property
    def files(self) -> list[str]:
        return [path for weights in self.sets for path in weights.paths]

    def __call__(self, family: str) -> tuple[BaseReference, BaseLookup] | None:
        if family not in self._found:
            self._found[family] = self._open(family)
        return self._found[family]

    def require_any(self, families: Iterable[str]) -> None:
        if not any([self(family) for family in families]):  # noqa: C419 (each one is checked before any write)
            raise PtwmError(f"{self._name}: the base model is missing, or has no safetensors weights to match")

    def warn_of_rotation(self) -> None:
        for folder in filter(rotation.is_trainers, rotation.checkpoints_around(self.files)):
            message = f"{self._destination} cannot be read without {folder}, which Trainer deletes if its run goes on"
            warnings.warn(printable(f"{message} with save_total_limit"), stacklevel=2)

    def _open(self, family: str) -> tuple[BaseReference, BaseLookup] | None:
        tree, entry = _find(self._name, family, None, self._access)
        if entry is None and "/" not in family:  # a pipeline's component, saved on its own, with the pipeline as base
            tree, entry = _find(self._name, f"{self._destination.name}/{family}", None, self._access)
        if entry is None:
            return None
        weights = WeightSet(tree, entry, self._opener)
        self.chain_length = max(self.chain_length, 1 + weights.chain_length())
        if self.chain_length > limits.BASE_CHAIN:
            raise PtwmError(f"{self._name}: a chain of base models may be at most {limits.BASE_CHAIN} long")
        self.sets += [weights, *weights.ancestors()]
        if isinstance(tree, Folder):
            return BaseReference(names.family(entry), path=absolute_if_local(self._name)), weights.counterpart
        repo, revision = tree.repo, tree.revision  # type: ignore[attr-defined]
        return BaseReference(names.family(entry), repo, revision), weights.counterpart


def _locate(access: HubAccess, base: BaseReference, source: Source, moved: str | None) -> list[tuple[Tree, str]]:
    from ptwm_hf.hub import repos

    if not moved and base.path and (source.path is None or origins.is_downloaded(source.path)):
        raise PtwmError(
            f"it was downloaded, so it may not name a local path ({base}) as its base model; "
            "say where the base is with base_model= (--base-model)"
        )
    try:
        if moved:
            found = [_find(moved, base.weights, base.revision if moved == base.repo else None, access)]
        elif base.repo:  # never as a path, even if there is such a folder
            found = [_in_tree(repos.CachedRepo(base.repo, base.revision, access), base.weights)]
        else:
            found = [_in_path(str(base.path), base.weights), *_beside(str(source.path), base)]
    except PtwmError as error:
        advice = f"; {_HOW_TO_MOVE}" if repos.is_absence(error) else ""
        raise PtwmError(f"it needs the base model {base} ({error}){advice}") from error
    if not any(entry for _, entry in found):
        raise PtwmError(f"it needs the base model {base}, which is not at {found[0][0].label}; {_HOW_TO_MOVE}")
    return [(tree, entry) for tree, entry in found if entry]


def _beside(file: str, base: BaseReference) -> Iterator[tuple[Tree, str | None]]:
    """Where the base is if a folder that held both it and `file` has moved: its path's end, from a folder above."""
    steps = re.split(r"[\\/]+", str(base.path))[1:]
    seen = {disk.identity(str(base.path)), disk.identity(file), disk.identity(os.path.dirname(file)), None}
    for above in dict.fromkeys([*Path(file).parents, *Path(os.path.realpath(file)).parents]):
        for start in range(len(steps) + 1):
            if (found := disk.identity(path := above.joinpath(*steps[start:]))) not in seen:
                seen.add(found)
                yield _in_path(str(path), base.weights)


def _find(name: str, family: str, revision: str | None, access: HubAccess) -> tuple[Tree, str | None]:
    """`name` is a path, or a Hub id with an optional @revision."""
    from ptwm_hf.hub import repos

    repo, _, wanted = name.partition("@")
    if os.path.exists(os.path.expanduser(name)) or not repos.is_repo_id(repo):
        return _in_path(os.path.expanduser(name), family)
    return _in_tree(repos.CachedRepo(repo, wanted or revision, access), family)


def _in_path(path: str, family: str) -> tuple[Tree, str | None]:
    """The weights at `path`, which is a file or a folder, once any save that is under way there has finished."""
    folder = Path(path, posixpath.dirname(family)) if os.path.isdir(path) else Path(path).parent
    with skipping_unreadable():
        if locks.has_folder_lock(folder) or commit.is_half_saved(
            folder
        ):  # these need no listing of a folder that may be large
            staging.recover_for_reading(folder)
    if os.path.isfile(path):
        return Folder(os.path.dirname(path)), os.path.basename(path)
    return _in_tree(Folder(path), family)


def _in_tree(tree: Tree, family: str) -> tuple[Tree, str | None]:
    """The same weights in the base; or those without the variant; or its main model."""
    folder, base = posixpath.split(family)
    families = dict.fromkeys([family, posixpath.join(folder, base.partition(".")[0]), "model"])
    return tree, tree.first(
        [entry for name in families for entry in names.entries_of(name) if names.is_safetensors(entry)]
    )
