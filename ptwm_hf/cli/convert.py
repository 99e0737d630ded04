"""`compress` and `decompress`."""

import os
import time
from pathlib import Path

from ptwm_hf.api import checkpoints
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.ranks import launched_team
from ptwm_hf.checkpoint.tree import STAGING_PREFIX
from ptwm_hf.cli import output
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import publishing, repos


def run(location: Location, dst: str, recipe: Recipe | None, force: bool, quiet: bool, repo: str | None) -> None:
    if repo:
        if not repos.is_repo_id(repo):
            raise PtwmError(f"{repo}: --push-to-hub needs a repo id such as my-name/my-model")
        publishing.refuse_local_base(location.base_model)
    started = time.perf_counter()
    with launched_team() as team, output.plain_warnings():
        if not force:
            team.together(lambda: _refuse_existing(Path(location.name).expanduser(), Path(dst).expanduser()))
        done = checkpoints.run(location, dst, recipe, team)
    if team.rank:
        return
    if not quiet:
        output.line(
            f"Wrote {dst}: {output.size(done.size_before)} -> {output.size(done.size_after)} "
            f"({done.size_after / done.size_before:.3f}) in {time.perf_counter() - started:.1f} s"
            + (f", lossy ({recipe.rounding})" if recipe and recipe.lossy else "")
        )
    if repo:
        with repos.errors_of(repo, f"{dst} is written, but pushing it failed"):
            commit = publishing.Push(repo).upload(done.folder, done.files)
        if not quiet:
            output.line(f"Pushed {commit.commit_url}")


def _refuse_existing(source: Path, destination: Path) -> None:
    if source.is_file() and destination.is_dir() and not names.is_index(source.name):
        destination /= names.as_safetensors(source.name)
    if destination.is_dir():
        is_taken = any(not name.startswith(STAGING_PREFIX) for name in os.listdir(destination))
    else:
        is_taken = os.path.lexists(destination)
    if is_taken:
        raise PtwmError(f"{destination}: it already exists; pass --force to replace the checkpoint there")
