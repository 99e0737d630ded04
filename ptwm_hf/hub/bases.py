"""Finds base models: the one that a user names for a save, and the one that a file names when it is read.

Every file is read through an `Opener` from here, which knows how to find the file's base.
"""

import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import takewhile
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
        """Take them from the arguments of `from_pretrained`."""
        keys = ("cache_dir", "token", "local_files_only")
        access = cls({key: arguments[key] for key in keys if arguments.get(key) is not None})
        if access.get("cache_dir"):
            access["cache_dir"] = os.path.abspath(os.path.expanduser(access["cache_dir"]))
        return access

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (self._without_token(),)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self._without_token())

    def _without_token(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if key != "token"}


def opener(
    moved_base: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Opener:
    """Return what opens weight files and finds their base models. Pickles name this function.

    `arguments` are those of `from_pretrained`, whose cache and token serve the base model too.
    """
    locate = partial(_locate, HubAccess.of(arguments or {}))
    return Opener(Engine.default(threads), locate, os.fspath(moved_base) if moved_base else None)


def opener_factory(
    moved_base: str | os.PathLike[str] | None, arguments: Mapping[str, Any] | None = None
) -> Callable[[], Opener]:
    """Return `opener` with these arguments, in a form that can be pickled and survives a change of directory."""
    base = absolute_if_local(moved_base) if moved_base else None
    return partial(opener, base, arguments=HubAccess.of(arguments or {}))


def absolute_if_local(name: str | os.PathLike[str]) -> str:
    """Make a local path absolute, so that it survives a change of directory. A Hub id stays as it is."""
    path = os.path.expanduser(name)
    if not os.path.exists(path):
        return path
    if disk.is_same(path, os.path.abspath(path)):
        return os.path.abspath(path)
    return os.path.realpath(path)  # it has ".." after a link


class ChosenBase:
    """The base model that a save takes its differences from.

    It is called with each family of weights that is written, and gives what the file records of its base, and the way
    to look up that base's tensors.
    """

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
        """Open the base of every family, so that errors come before any write, and raise if none has one."""
        found = [self(family) for family in families]
        if not any(found):
            raise PtwmError(f"{self._name}: the base model is missing, or has no safetensors weights to match")

    def risks_from_trainer(self) -> list[str]:
        """Say how the base would get in the way of Trainer, if its run went on."""
        risks = [
            f"{self._destination} cannot be read without {folder}, which Trainer deletes if its run goes on with "
            "save_total_limit"
            for folder in rotation.checkpoints_around(self.files)
            if rotation.is_trainers(folder)
        ]
        run = self._destination.parent
        if rotation.is_checkpoint(self._destination) and any(
            disk.is_same(Path(file).parent, run) for file in self.files
        ):
            risks.append(
                f"{self._destination} needs the model in {run}, so Trainer cannot save a new final model there"
            )
        return risks

    def warn_of_trainer(self) -> None:
        for risk in self.risks_from_trainer():
            warnings.warn(printable(risk), stacklevel=2)

    def _open(self, family: str) -> tuple[BaseReference, BaseLookup] | None:
        """Open the base's weights for `family`. Return what a file records of them, and their lookup; or None."""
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
            return BaseReference(names.family(entry), path=_path_to_record(self._name)), weights.counterpart
        repo, revision = tree.repo, tree.revision  # type: ignore[attr-defined]
        return BaseReference(names.family(entry), repo, revision), weights.counterpart


def _path_to_record(base: str) -> str:
    """Return the absolute path of a local base. A link such as "latest" is followed, since it may change later."""
    chain = disk.link_chain(absolute_if_local(base))
    if not chain[0].is_dir():  # a cache's link leads to a blob, whose name no longer says what it is
        chain = [chain[0], *takewhile(lambda path: path.suffix == chain[0].suffix, chain[1:])]
    return absolute_if_local(chain[-1])


def _locate(access: HubAccess, base: BaseReference, source: Source, moved: str | None) -> list[tuple[Tree, str]]:
    """Return each place where the `base` of the file `source` may be, as a tree and the entry file in it."""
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
            found = [_find_in_tree(repos.CachedRepo(base.repo, base.revision, access), base.weights)]
        else:
            found = [_find_at_path(str(base.path), base.weights), *_find_after_a_move(str(source.path), base)]
    except PtwmError as error:
        advice = f"; {_HOW_TO_MOVE}" if repos.is_missing_on_hub(error) else ""
        raise PtwmError(f"it needs the base model {base} ({error}){advice}") from error
    places = [(tree, entry) for tree, entry in found if entry]
    if not places:
        where = "which is not there" if found[0][0].label == str(base) else f"which is not at {found[0][0].label}"
        raise PtwmError(f"it needs the base model {base}, {where}; {_HOW_TO_MOVE}")
    if not moved and base.path and source.path:
        _warn_if_outside_its_run(Path(source.path).parent, [Path(tree.label) for tree, _ in places])
    return places


def _warn_if_outside_its_run(checkpoint: Path, places: list[Path]) -> None:
    """Warn of a checkpoint that was copied out of its run. It loads only for as long as the run keeps its anchor."""
    runs = [place.parent.parent for place in places if place.parent.name == names.ANCHORS]
    if len(runs) == len(places) and not any(disk.is_within(checkpoint, run) for run in runs):
        message = (
            f"{checkpoint} is a difference from {places[0]}, and is lost when that run deletes its anchor or is "
            "deleted itself; `ptwm-hf compress SRC DST` writes it whole"
        )
        warnings.warn(printable(message), stacklevel=1)


def _find_after_a_move(file: str, base: BaseReference) -> Iterator[tuple[Tree, str | None]]:
    """Yield where the base may be if a folder that held both it and `file` has moved.

    Those places are the last parts of its recorded path, taken from each folder above `file`.
    """
    parts = re.split(r"[\\/]+", str(base.path))[1:]
    seen = {disk.identity(str(base.path)), disk.identity(file), disk.identity(os.path.dirname(file)), None}
    for above in dict.fromkeys([*Path(file).parents, *Path(os.path.realpath(file)).parents]):
        for start in range(len(parts) + 1):
            path = above.joinpath(*parts[start:])
            if (identity := disk.identity(path)) not in seen:
                seen.add(identity)
                yield _find_at_path(str(path), base.weights)


def _find(name: str, family: str, revision: str | None, access: HubAccess) -> tuple[Tree, str | None]:
    """Find the weights `family` at a path, or at a Hub id with an optional @revision."""
    from ptwm_hf.hub import repos

    repo, _, wanted = name.partition("@")
    if os.path.exists(os.path.expanduser(name)) or not repos.is_repo_id(repo):
        return _find_at_path(os.path.expanduser(name), family)
    return _find_in_tree(repos.CachedRepo(repo, wanted or revision, access), family)


def _find_at_path(path: str, family: str) -> tuple[Tree, str | None]:
    """Find the weights at a file or folder, once any save that is under way there has finished."""
    folder = Path(path, posixpath.dirname(family)) if os.path.isdir(path) else Path(path).parent
    with skipping_unreadable():
        # These two need no listing of a folder that may be large.
        if locks.has_folder_lock(folder) or commit.is_half_saved(folder):
            staging.recover_for_reading(folder)
    if os.path.isfile(path):
        return Folder(os.path.dirname(path)), os.path.basename(path)
    return _find_in_tree(Folder(path), family)


def _find_in_tree(tree: Tree, family: str) -> tuple[Tree, str | None]:
    """Find the weights `family`; or else those without the variant; or else the main model."""
    folder, base = posixpath.split(family)
    families = dict.fromkeys([family, posixpath.join(folder, base.partition(".")[0]), "model"])
    return tree, tree.first(
        [entry for name in families for entry in names.entries_of(name) if names.is_safetensors(entry)]
    )
