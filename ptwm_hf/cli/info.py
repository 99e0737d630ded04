"""`info`: what a checkpoint holds, from its headers; and for a plain one, what compressing would save.

For a folder of models, or a cache, it gives a row for each model.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptwm_hf.api.checkpoints import Location
from ptwm_hf.checkpoint import discovery, disk
from ptwm_hf.checkpoint.discovery import Model
from ptwm_hf.checkpoint.in_place import Planner
from ptwm_hf.cli import output
from ptwm_hf.cli.compare import estimate_ratio
from ptwm_hf.cli.output import Report
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.header import Spec
from ptwm_hf.container.shard import Shard, real_bits
from ptwm_hf.errors import PtwmError, describe
from ptwm_hf.hub import bases


def report(location: Location) -> Report:
    """Describe the checkpoint at `location`, and each of its models if it is a folder of several."""
    path = Path(location.name).expanduser()
    models = _models_to_list(path)
    if not models:
        shards = location.open("headers").shards
        return _describe(location.name, shards, lambda: estimate_ratio(shards, location.threads))
    inventory = _Inventory(path, models, location.threads)
    rows = [inventory.add(model) for model in models]
    totals = {"total_bytes": sum(row["bytes"] for row in rows), "would_save": sum(row["would_save"] for row in rows)}
    ratio = 1 - totals["would_save"] / max(sum(shard.plain_size for shard in inventory.shards), 1)
    return _describe(location.name, inventory.shards, lambda: ratio) | {"models": rows} | totals


def render(found: Report) -> None:
    """Print the report."""
    if "models" in found:
        _render_models(found)
    else:
        _render_checkpoint(found)


def _describe(source: str, shards: list[Shard], estimate: Callable[[], float]) -> Report:
    """Sum up the headers of `shards`. For plain ones, `estimate()` gives the ratio that compressing would reach."""
    methods = sorted({shard.manifest.recipe.method for shard in shards if shard.manifest})
    plain, stored = sum(shard.plain_size for shard in shards), sum(shard.source.size for shard in shards)
    formats = sorted({shard.format for shard in shards})
    compressed = not set(formats) <= {"safetensors", "pytorch"}
    lossy = next((shard.manifest.recipe for shard in shards if shard.manifest and shard.manifest.recipe.lossy), None)
    calibration = (
        dict(zip(("source", "count"), lossy.calibration, strict=True)) if lossy and lossy.calibration else None
    )
    base_models = sorted({str(shard.manifest.base) for shard in shards if shard.manifest and shard.manifest.base})
    return {
        "source": source,
        "format": ", ".join(formats),
        "compressed": compressed,
        "method": ", ".join(methods) or None,
        "base_model": ", ".join(base_models) or None,
        "lossy": lossy.lossy if lossy else None,
        "lossy_bits": lossy.lossy_bits if lossy else None,
        "bits": real_bits(shards),
        "rounding": lossy.rounding if lossy else None,
        "calibration": calibration,
        "files": len(shards),
        "tensors": sum(len(shard.specs) for shard in shards),
        "parameters": sum(math.prod(spec.file_shape) for shard in shards for spec in shard.specs.values()),
        "plain_bytes": plain,
        "stored_bytes": stored,
        "ratio": stored / plain if plain else None,
        "estimated_ratio": None if compressed else estimate(),
        "by_dtype": _sizes_by(shards, lambda name, spec: str(spec.tag) if spec.is_opaque else spec.element.name),
        "by_layer": _sizes_by(shards, lambda name, spec: _layer_of(name)),
    }


def _render_checkpoint(found: Report) -> None:
    output.line(f"Checkpoint  {found['source']}")
    output.line(
        f"Contents    {found['parameters']:,} parameters, {found['tensors']:,} tensors, {found['files']} weight file(s)"
    )
    if found["compressed"]:
        output.line(f"Format      {found['format']}" + (f", method {found['method']}" if found["method"] else ""))
        if found["lossy"]:
            output.line(f"Lossy       yes: {found['rounding']}; the files take {found['bits']:.2f} bits a parameter")
        else:
            output.line("Lossy       no")
        output.line(f"Base model  {found['base_model'] or 'none'}")
        stored, plain = output.size(found["stored_bytes"]), output.size(found["plain_bytes"])
        output.line(f"Size        {stored}, {_ratio_text(found)} of {plain}")
    else:
        estimate = found["estimated_ratio"]
        output.line(f"Format      {found['format']}, not compressed")
        output.line(f"Size        {output.size(found['stored_bytes'])}")
        output.line(
            f"Estimate    compresses to about {output.size(estimate * found['plain_bytes'])} ({estimate:.2f}), "
            f"saving {1 - estimate:.0%}"
        )
    for heading, groups in (("Dtype", found["by_dtype"]), ("Layer", found["by_layer"])):
        headings = [heading, "Tensors", "Plain"]
        if found["compressed"]:
            headings += ["Stored", "Ratio"]
        rows = []
        for name, group in groups.items():
            rows.append([name, f"{group['tensors']:,}", output.size(group["plain_bytes"])])
            if found["compressed"]:
                rows[-1] += [output.size(group["stored_bytes"]), _ratio_text(group)]
        output.table(headings, rows)


def _ratio_text(group: dict[str, Any]) -> str:
    return "-" if group["ratio"] is None else f"{group['ratio']:.3f}"


def _layer_of(name: str) -> str:
    """Return a name up to its first number, or else its module: "model.layers.3", "model.embed_tokens"."""
    numbered = re.match(r"(.*?\.)?\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _sizes_by(shards: list[Shard], key: Callable[[str, Spec], str]) -> dict[str, dict[str, Any]]:
    """Add up the sizes of the tensors that have the same `key(name, spec)`."""
    groups: dict[str, dict[str, Any]] = {}
    for shard in shards:
        for name, spec in shard.specs.items():
            group = groups.setdefault(key(name, spec), {"tensors": 0, "plain_bytes": 0, "stored_bytes": 0})
            group["tensors"] += 1
            group["plain_bytes"] += spec.size
            group["stored_bytes"] += shard.stored_size(name)
    for group in groups.values():
        group["ratio"] = group["stored_bytes"] / group["plain_bytes"] if group["plain_bytes"] else None
    return {name: groups[name] for name in sorted(groups, key=_with_padded_numbers)}


def _with_padded_numbers(name: str) -> str:
    """Return a sort key under which layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


# A folder of models


def _models_to_list(path: Path) -> list[Model]:
    """Return the models under `path`. It is empty for a single model, unless that is all that a cache holds."""
    if not path.is_dir() or discovery.repo_around(path):
        return []
    models = discovery.models_in(path)
    return models if len(models) > 1 or any(model.repo for model in models) else []


class _Inventory:
    """Makes the rows of the models under a path. A file counts once, in the first model that has it."""

    def __init__(self, path: Path, models: list[Model], threads: int | None) -> None:
        self._planner, self._threads = Planner(path, models, Recipe(), bases.opener(threads=threads)), threads
        self._counted: set[disk.Identity | None] = set()
        self.shards: list[Shard] = []  # of the models so far

    def add(self, model: Model) -> Report:
        """Return the model's row, with what `compress --in-place` would save."""
        shards: dict[disk.Identity | None, Shard] = {}
        convertible: set[disk.Identity | None] = set()
        notes: list[str] = []
        for folder in model.folders:
            try:
                plan = self._planner.plan(folder, model.repo)
                notes += [*plan.failures, *plan.skipped]
                convertible |= {source.identity for step in plan.steps for source in step.sources}
                for weights in discovery.open_folder(folder, bases.opener(threads=self._threads)).models:
                    shards |= {shard.source.identity: shard for shard in weights.shards.values()}
            except (PtwmError, OSError) as error:
                notes.append(describe(error))
        recipes = (shard.manifest.recipe for shard in shards.values() if shard.manifest)
        notes += sorted({f"{model.name}: it is lossy ({recipe.rounding})" for recipe in recipes if recipe.lossy})

        new = {key: shard for key, shard in shards.items() if key not in self._counted}
        to_compress = [shard for key, shard in new.items() if key in convertible and shard.format == "safetensors"]
        plain_bytes = sum(shard.plain_size for shard in to_compress)
        files = [path for folder in model.folders for path in folder.glob("*") if path.is_file()]
        new_files = [path for path in files if disk.identity(path) not in self._counted]
        self._counted.update(map(disk.identity, new_files))
        self.shards += new.values()
        return {
            "name": model.name,
            "state": _state_of(list(shards.values())),
            "bytes": disk.bytes_on_disk(new_files),
            "would_save": round((1 - estimate_ratio(to_compress, self._threads)) * plain_bytes),
            "notes": notes,
        }


def _state_of(shards: list[Shard]) -> str:
    """Say in a word or two whether a model's files are compressed."""
    plain = [shard for shard in shards if shard.format == "safetensors"]
    if not shards:
        return "see below"
    if len(plain) == len(shards):
        return "plain"
    return "partly compressed" if plain else "compressed"


def _render_models(found: Report) -> None:
    def cells(name: str, state: str, size: int, saving: int) -> tuple[str, ...]:
        return name, state, output.size(size), f"{output.size(saving)} ({saving / size:.0%})" if saving > 0 else "-"

    lines = [cells(row["name"], row["state"], row["bytes"], row["would_save"]) for row in found["models"]]
    total = cells("Total", f"{len(lines)} model(s)", found["total_bytes"], found["would_save"])
    output.table(("Model", "Weights", "On disk", "Would save"), [*lines, total])
    print()
    for note in (note for row in found["models"] for note in row["notes"]):
        output.line(note)
    if found["would_save"] > 0:
        output.line(f"To free it: {output.command('compress', found['source'], '--in-place')}")
