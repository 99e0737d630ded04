"""`info`: what a checkpoint holds, from its headers; and for a plain one, what compressing would save."""

import math
import re
from collections.abc import Callable
from typing import Any

from ptwm_hf.api.checkpoints import Location
from ptwm_hf.cli import inventory, output, sampling
from ptwm_hf.cli.output import Report
from ptwm_hf.container.header import Spec
from ptwm_hf.container.shard import Shard, real_bits


def report(location: Location) -> Report:
    if not (models := inventory.models_to_list(location.name)):
        shards = location.open("headers").shards
        return _describe(location.name, shards, lambda: sampling.estimate(shards, location.threads))
    rows, shards = inventory.rows(location.name, models, location.threads)
    totals = {"total_bytes": sum(row["bytes"] for row in rows), "would_save": sum(row["would_save"] for row in rows)}
    ratio = 1 - totals["would_save"] / max(sum(shard.plain_size for shard in shards), 1)
    return _describe(location.name, shards, lambda: ratio) | {"models": rows} | totals


def _describe(source: str, shards: list[Shard], estimate: Callable[[], float]) -> Report:
    methods = sorted({shard.manifest.recipe.method for shard in shards if shard.manifest})
    plain, stored = sum(shard.plain_size for shard in shards), sum(shard.source.size for shard in shards)
    formats = sorted({shard.format for shard in shards})
    compressed = not set(formats) <= {"safetensors", "pytorch"}
    lossy = next((s.manifest.recipe for s in shards if s.manifest and s.manifest.recipe.lossy), None)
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
        "calibration": dict(zip(("source", "count"), lossy.calibration, strict=True))
        if lossy and lossy.calibration
        else None,
        "files": len(shards),
        "tensors": sum(len(shard.specs) for shard in shards),
        "parameters": sum(math.prod(spec.file_shape) for shard in shards for spec in shard.specs.values()),
        "plain_bytes": plain,
        "stored_bytes": stored,
        "ratio": stored / plain if plain else None,
        "estimated_ratio": None if compressed else estimate(),
        "by_dtype": _groups(shards, lambda name, spec: str(spec.tag) if spec.is_opaque else spec.element.name),
        "by_layer": _groups(shards, lambda name, spec: _layer(name)),
    }


def render(found: Report) -> None:
    if "models" in found:
        inventory.render(found)
        return
    output.line(f"Checkpoint  {found['source']}")
    output.line(
        f"Contents    {found['parameters']:,} parameters, {found['tensors']:,} tensors, {found['files']} weight file(s)"
    )
    if found["compressed"]:
        output.line(f"Format      {found['format']}" + (f", method {found['method']}" if found["method"] else ""))
        lossy = found["lossy"] and f"yes: {found['bits']:.2f} bits a parameter; asked for: {found['rounding']}"
        output.line(f"Lossy       {lossy or 'no'}")
        output.line(f"Base model  {found['base_model'] or 'none'}")
        output.line(
            f"Size        {output.size(found['stored_bytes'])}, {_ratio(found)} of {output.size(found['plain_bytes'])}"
        )
    else:
        estimate = found["estimated_ratio"]
        output.line(f"Format      {found['format']}, not compressed")
        output.line(f"Size        {output.size(found['stored_bytes'])}")
        output.line(
            f"Estimate    compresses to about {output.size(estimate * found['plain_bytes'])} ({estimate:.2f}), "
            f"saving {1 - estimate:.0%}"
        )
    for heading, groups in (("Dtype", found["by_dtype"]), ("Layer", found["by_layer"])):
        rows = [
            (
                name,
                f"{group['tensors']:,}",
                output.size(group["plain_bytes"]),
                output.size(group["stored_bytes"]),
                _ratio(group),
            )
            for name, group in groups.items()
        ]
        shown = 5 if found["compressed"] else 3
        output.table((heading, "Tensors", "Plain", "Stored", "Ratio")[:shown], (row[:shown] for row in rows))


def _ratio(group: dict[str, Any]) -> str:
    return "-" if group["ratio"] is None else f"{group['ratio']:.3f}"


def _layer(name: str) -> str:
    """A name up to its first number, or else its module: "model.layers.3", "model.embed_tokens"."""
    numbered = re.match(r"(.*?\.)?\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _groups(shards: list[Shard], key: Callable[[str, Spec], str]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for shard in shards:
        for name, spec in shard.specs.items():
            group = groups.setdefault(key(name, spec), {"tensors": 0, "plain_bytes": 0, "stored_bytes": 0})
            group["tensors"] += 1
            group["plain_bytes"] += spec.size
            group["stored_bytes"] += shard.stored_size(name)
    for group in groups.values():
        group["ratio"] = group["stored_bytes"] / group["plain_bytes"] if group["plain_bytes"] else None
    return dict(sorted(groups.items(), key=lambda pair: re.sub(r"\d+", lambda digits: digits[0].zfill(12), pair[0])))
