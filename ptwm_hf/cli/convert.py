"""`compress` and `decompress`."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ptwm_hf.api import checkpoints
from ptwm_hf.api.checkpoints import Calibration, Location
from ptwm_hf.api.in_place import Conversion, Outcome
from ptwm_hf.checkpoint import discovery, names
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
    """Convert a checkpoint to a copy at `dst`, and push that if a `repo` is given."""
    if recipe and recipe.needs_calibration:
        from ptwm_hf.cli import quality

        quality.prepare(location.threads)
    if repo:
        if not repos.is_repo_id(repo):
            raise PtwmError(f"{repo}: --push-to-hub needs a repo id such as my-name/my-model")
        publishing.refuse_local_base(location.base_model)
    started = time.perf_counter()
    with launched_ranks() as ranks, output.plain_warnings():
        if not force:
            ranks.together(lambda: _refuse_existing(Path(location.name).expanduser(), Path(dst).expanduser()))
        done = checkpoints.convert(location, dst, recipe, ranks, calibration)
    if ranks.rank:
        return
    if not quiet:
        output.line(
            f"Wrote {dst}: {output.size(done.size_before)} -> {output.size(done.size_after)} "
            f"({done.size_after / done.size_before:.3f}) in {time.perf_counter() - started:.1f} s"
            + (f", lossy ({recipe.rounding})" if recipe and recipe.lossy else "")
        )
    if repo:
        files = [name for name in done.files if names.ANCHORS not in name.split("/")]  # no copy needs those
        with repos.errors_of(repo, f"{dst} is written, but pushing it failed"):
            commit = publishing.Push(repo, private=private or None).upload(done.folder, files)
        if not quiet:
            output.line(f"Pushed {commit.commit_url}")


def run_in_place(location: Location, recipe: Recipe | None, quiet: bool) -> bool:
    """Convert every model under a path where it is. Returns False if one failed, or if none was fit for it."""
    conversion, outcomes = Conversion(location, recipe), []
    before = conversion.size()
    for outcome in conversion:
        outcomes.append(outcome)
        if outcome.is_changed and not quiet:
            output.line(f"{outcome.name}: {output.size(outcome.size_before)} -> {output.size(outcome.size_after)}")
        for remark in _remarks(outcome, is_undo=not recipe):
            print(printable(remark), file=sys.stderr)
    if not quiet:
        output.line(_summary(outcomes, before, conversion.size(), "compressed" if recipe else "decompressed"))
        # After any other run, that command would expand models which were compressed before it.
        if any(outcome.has_compressed_plain_files for outcome in outcomes):
            output.line(
                "To read them, programs now need `import ptwm_hf`, or to be started by `ptwm-hf run -- COMMAND`."
            )
            output.line(f"To undo this: {output.command('decompress', location.name, '--in-place')}")
    if any(outcome.failures for outcome in outcomes):
        return False
    return any(outcome.is_changed or not outcome.skipped for outcome in outcomes)


def _summary(outcomes: list[Outcome], before: int, after: int, verb: str) -> str:
    """Return the last line of an in-place run: the space that it freed, and what became of the models."""
    changed = sum(outcome.is_changed for outcome in outcomes)
    left = sum(bool(outcome.failures or outcome.skipped) for outcome in outcomes)
    unnamed = sum(bool(outcome.unnamed) for outcome in outcomes)
    parts = [f"{changed} of {len(outcomes)} model(s) {verb}"]
    if left:
        parts.append(f"{left} with weights left as they were")
    if unnamed:
        parts.append(f"{unnamed} saved compressed, and left so")
    if not (changed or left or unnamed) and before == after:
        parts.append("nothing was left to do")
    change = output.size(abs(before - after))
    effect = f"Freed {change}" if before >= after else f"Took {change} more"
    return f"{effect}: {output.size(before)} -> {output.size(after)}, {'; '.join(parts)}."


def _remarks(outcome: Outcome, is_undo: bool) -> Iterator[str]:
    """Yield a line for each part of a model that was left as it was, and for each note."""
    for why in (*outcome.failures, *outcome.skipped):
        yield f"{outcome.name}: left as it was: {why}"
    for path in outcome.unnamed:
        if is_undo:
            advice = f"to expand it: {output.command('decompress', str(path), '--in-place')}"
        else:
            advice = f"to convert it, give {path} as SRC"
        if discovery.repo_around(path):
            cause = "the cache has no record that --in-place compressed it"
        elif (anchors := path.parent.parent / names.ANCHORS).is_dir():
            cause = f"it was saved compressed, and may be a difference that needs {anchors}"
        else:
            cause = "it was saved compressed"
        yield f"{outcome.name}: left, since {cause}; {advice}"
    yield from outcome.notes


def _refuse_existing(source: Path, destination: Path) -> None:
    """Raise if writing `destination` would replace anything."""
    if source.is_file() and not names.is_index(source.name) and destination.is_dir():
        destination /= names.as_safetensors(source.name)
    if destination.is_dir():
        is_taken = any(not name.startswith(STAGING_PREFIX) for name in os.listdir(destination))
    else:
        is_taken = os.path.lexists(destination)
    if is_taken:
        raise PtwmError(f"{destination}: it already exists; pass --force to replace the checkpoint there")
