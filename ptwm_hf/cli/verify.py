"""`verify`: every checksum of a checkpoint, and optionally every bit against another."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptwm_hf import progress
from ptwm_hf.api import packed_state
from ptwm_hf.api.checkpoints import Checkpoint, Location
from ptwm_hf.checkpoint import names
from ptwm_hf.cli import output
from ptwm_hf.cli.output import Report
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import CorruptCheckpointError, PtwmError


class _Key(NamedTuple):
    """What pairs a tensor with its counterpart in the other checkpoint."""

    family: str
    name: str


def report(location: Location, against: Location | None) -> Report:
    """Verify every tensor, compare it with `against` if that is given, and list the problems."""
    found: Report = {"source": location.name, "against": against.name if against else None}
    try:
        checkpoint = location.open("weights")
    except CorruptCheckpointError as error:
        return found | {"tensors": 0, "without_checksums": 0, "ok": False, "problems": [_problem(location.name, error)]}
    problems = [_problem(name, error) for name, error in checkpoint.unreadable.items()]
    other = against.open("weights") if against else None
    # Two checkpoints of one model each are compared whatever their files are called.
    by_family = other is not None and max(len(checkpoint.models), len(other.models)) > 1
    counterparts = dict(_tensors(other, by_family)) if other else {}
    tensors = list(_tensors(checkpoint, by_family))

    with progress.of_bytes("Verifying", sum(shard.plain_size for shard in checkpoint.shards)) as advance:
        for key, shard in tensors:
            counterpart = counterparts.pop(key, None)
            try:
                shard.open(key.name).verify()
                if other:
                    _require_equal(shard, counterpart, key.name, other.tree.label)
            except PtwmError as error:
                problems.append(_problem(shard.source.name, error, key.name))
            advance(shard.specs[key.name].size)
    for path in _optimizer_states(checkpoint):
        try:
            packed_state.verify(path)
        except PtwmError as error:
            problems.append(_problem(str(path), error))
    for key, shard in counterparts.items():
        message = f"{location.name}: it lacks tensor {key.name!r} of {shard.source.name}"
        problems.append(_problem(location.name, message, key.name))
    manifests = [shard.manifest for shard in checkpoint.shards if shard.manifest]
    return found | {
        "tensors": len(tensors),
        "without_checksums": sum(shard.manifest is None for _, shard in tensors),
        "lossy": any(manifest.recipe.lossy for manifest in manifests),
        "base_models": sorted({str(manifest.base) for manifest in manifests if manifest.base}),
        "ok": not problems,
        "problems": problems,
    }


def render(found: Report) -> None:
    """Print the problems, and the verdict."""
    for problem in found["problems"]:
        output.line(problem["error"])
    if not found["ok"]:
        output.line(f"FAILED: {len(found['problems'])} problem(s) in {found['source']}")
        if found["against"] and found.get("lossy"):
            command = output.command("quality", found["source"], "--against", found["against"])
            output.line(f"To judge the loss, run: {command}")
    elif found["against"]:
        output.line(f"OK: all {found['tensors']:,} tensors equal those of {found['against']}, bit for bit")
    elif found["without_checksums"]:
        output.line(
            f"Readable, but {found['without_checksums']:,} of {found['tensors']:,} tensors have no ptwm_hf "
            "checksum; compare them with --against"
        )
    else:
        output.line(f"OK: the checksums of all {found['tensors']:,} tensors hold")
    for base in found.get("base_models", ()):
        output.line(f"It is a difference, and cannot be read without the base model {base}")


def _problem(file: str, error: Exception | str, tensor: str | None = None) -> Report:
    return {"file": file, "tensor": tensor, "error": str(error)}


def _optimizer_states(checkpoint: Checkpoint) -> Iterator[Path]:
    paths = (Path(checkpoint.tree.label, name) for name in checkpoint.files)
    return (path for path in paths if path.name == packed_state.OPTIMIZER and packed_state.is_packed(path))


def _tensors(checkpoint: Checkpoint, by_family: bool) -> Iterator[tuple[_Key, Shard]]:
    """Yield the key and the file of each tensor. With `by_family`, keys also tell the models apart."""
    for model in checkpoint.models:
        family = posixpath.normpath(names.family(model.entry)) if by_family else ""
        yield from ((_Key(family, name), shard) for shard in model.shards.values() for name in shard.specs)


def _require_equal(shard: Shard, counterpart: Shard | None, name: str, label: str) -> None:
    """Raise unless the tensor `name` has the same bits in its counterpart's file, of the checkpoint `label`."""
    tensor = shard.open(name)
    if counterpart is None:
        problem = f"it is not in {label}"
    elif counterpart.specs[name] != tensor.spec:
        problem = f"it has another dtype or shape in {counterpart.source.name}"
    else:
        other, spans = counterpart.open(name), windows(0, tensor.size, 4 * WINDOW)
        if all(np.array_equal(tensor.read_bytes(*span), other.read_bytes(*span)) for span in spans):
            return
        is_lossy = shard.manifest and shard.manifest.recipe.lossy
        problem = f"it differs from {counterpart.source.name}" + (", as the checkpoint is lossy" if is_lossy else "")
    with tensor.located:
        raise CorruptCheckpointError(problem)
