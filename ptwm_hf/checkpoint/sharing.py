"""Tells which weights have a second name. Replacing those would free nothing, or break what uses that name."""

from collections.abc import Sequence
from pathlib import Path

from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.inventory import Model
from ptwm_hf.checkpoint.places import identity
from ptwm_hf.checkpoint.weight_sets import WeightSet


def has_links(folder: Path, sets: Sequence[WeightSet]) -> bool:
    """Where links are not to be had, the Hub client keeps ordinary files in a snapshot."""
    return all((folder / file).is_symlink() for weights in sets for file in weights.shards)


class Sharing:
    def __init__(self, models: Sequence[Model]) -> None:
        """`models` are all that is to be converted."""
        paths = (path for model in models for folder in model.folders for path in folder.glob("*"))
        self._linked = {identity(path) for path in paths if path.is_symlink()}
        repos = {model.repo for model in models if model.repo}
        others = {repo for cache in {repo.parent for repo in repos} for repo in cache.glob("*--*")} - repos
        # A cache's shared store has one file for all the repos whose blobs lead to it.
        self._users = {
            identity(blob): repo.name for repo in others for blob in repo.glob("blobs/*") if blob.is_symlink()
        }

    def obstacle(self, folder: Path, sets: Sequence[WeightSet], repo: Path | None, is_to_free: bool) -> str | None:
        weights = sorted(folder / name for model in sets for name in model.files)
        if repo and has_links(folder, sets):
            for path in weights if is_to_free else ():
                if user := self._users.get(identity(path)):
                    return f"{path}: {user} shares it, so it would stay on disk; convert the whole cache"
            return None
        for path in (*weights, folder / names.CONFIG):
            if path.is_symlink():
                return f"{path}: it is a link; convert the folder or cache that it leads to"
            if path in weights and identity(path) in self._linked:
                return f"{path}: a link in another model leads to it"
            if path in weights and is_to_free and path.stat().st_nlink > 1:
                return f"{path}: it has another hard link, so replacing it would free nothing"
        return None
