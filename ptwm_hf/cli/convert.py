"""`compress` and `decompress`."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ptwm_hf.api import checkpoints
from ptwm_hf.api.checkpoints import Calibration, Location
from ptwm_hf.api.in_place import Conversion, Outcome
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.conversion import launched_ranks
from ptwm_hf.checkpoint.tree import STAGING_PREFIX
from ptwm_hf.cli import output
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.hub import publishing, repos


def run(
    location: Location,
    dst: str,
    recipe: Recipe | None,
    force: bool,
    quiet: bool,
    repo: str | None = None,
    private: bool = False,
    calibration: Calibration | None = None,
) -> None:
    if recipe and recipe.needs_calibration:
        from ptwm_hf.cli import quality

        quality.prepare(location.threads)
    if repo:
        if not repos.is_repo_id(repo):
            raise PtwmError(f"{repo}: --push-to-hub needs a repo id such as my-name/my-model")
        publishing.refuse_local_base(location.base_model)
    started = time.perf_counter()
    with launched_ranks() as team, output.plain_warnings():
        if not force:
            team.together(lambda: _refuse_existing(Path(location.name).expanduser(), Path(dst).expanduser()))
        done = checkpoints.run(location, dst, recipe, team, calibration)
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
            commit = publishing.Push(repo, private=private or None).upload(done.folder, done.files)
        if not quiet:
            output.line(f"Pushed {commit.commit_url}")


def run_in_place(location: Location, recipe: Recipe | None, quiet: bool) -> bool:
    """False if a model failed, or if none was fit for it."""
    conversion, outcomes = Conversion(location, recipe), []
    before = conversion.size()
    for outcome in conversion:
        outcomes.append(outcome)
        if outcome.is_changed and not quiet:
            output.line(f"{outcome.name}: {output.size(outcome.size_before)} -> {output.size(outcome.size_after)}")
        for remark in _remarks(outcome, is_undo=not recipe):
            print(printable(remark), file=sys.stderr)
    changed = sum(outcome.is_changed for outcome in outcomes)
    left = sum(bool(outcome.failures or outcome.skipped) for outcome in outcomes)
    is_done = changed > 0 or left < len(outcomes)
    if not quiet:
        after, unnamed = conversion.size(), sum(bool(outcome.unnamed) for outcome in outcomes)
        change = output.size(abs(before - after))
        effect = f"Freed {change}" if before >= after else f"Took {change} more"
        parts = [f"{changed} of {len(outcomes)} model(s) {'compressed' if recipe else 'decompressed'}"]
        if left:
            parts.append(f"{left} with weights left as they were")
        if unnamed:
            parts.append(f"{unnamed} saved compressed, and left so")
        if not (changed or left or unnamed) and before == after:
            parts.append("nothing was left to do")
        output.line(f"{effect}: {output.size(before)} -> {output.size(after)}, {'; '.join(parts)}.")
        if recipe and is_done:
            output.line(
                "To read them, programs now need `import ptwm_hf`, or to be started by `ptwm-hf run -- COMMAND`."
            )
            output.line(f"To undo this: {output.command('decompress', location.name, '--in-place')}")
    return is_done and not any(outcome.failures for outcome in outcomes)


def _remarks(outcome: Outcome, is_undo: bool) -> Iterator[str]:
    for why in (*outcome.failures, *outcome.skipped):
        yield f"{outcome.name}: left as it was: {why}"
    for path in outcome.unnamed:
        if is_undo:
            advice = f"to expand it: {output.command('decompress', str(path), '--in-place')}"
        else:
            advice = f"to convert it, give {path} as SRC"
        yield f"{outcome.name}: left, since it was saved compressed; {advice}"
    yield from outcome.notes


def _refuse_existing(source: Path, destination: Path) -> None:
    if source.is_file() and destination.is_dir() and not names.is_index(source.name):
        destination /= names.as_safetensors(source.name)
    if destination.is_dir():
        is_taken = any(not name.startswith(STAGING_PREFIX) for name in os.listdir(destination))
    else:
        is_taken = os.path.lexists(destination)
    if is_taken:
        raise PtwmError(f"{destination}: it already exists; pass --force to replace the checkpoint there")
