"""`info` on a folder of models, or a cache: one row for each, with what compressing it in place would save."""

from pathlib import Path

from ptwm_hf.checkpoint import discovery
from ptwm_hf.checkpoint.discovery import Model
from ptwm_hf.checkpoint.disk import Identity, bytes_on_disk, identity
from ptwm_hf.checkpoint.in_place import Planner
from ptwm_hf.cli import output, sampling
from ptwm_hf.cli.output import Report
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError, describe
from ptwm_hf.hub import bases


def models_to_list(name: str) -> list[Model]:
    """None for one model, unless it is all that a cache holds."""
    path = Path(name).expanduser()
    models = discovery.models_in(path) if path.is_dir() and not discovery.repo_around(path) else []
    return models if len(models) > 1 or any(model.repo for model in models) else []


def rows(name: str, models: list[Model], threads: int | None) -> tuple[list[Report], list[Shard]]:
    """Also all their shards. A file counts once, in the first model that has it."""
    planner = Planner(Path(name).expanduser(), models, Recipe(), bases.opener(threads=threads))
    counted = set[Identity | None]()
    found = [_row(model, planner, counted, threads) for model in models]
    return [row for row, _ in found], [shard for _, shards in found for shard in shards]


def _row(
    model: Model, planner: Planner, counted: set[Identity | None], threads: int | None
) -> tuple[Report, list[Shard]]:
    shards: dict[Identity | None, Shard] = {}
    fit: set[Identity | None] = set()
    notes: list[str] = []
    for folder in model.folders:
        try:
            plan = planner.plan(folder, model.repo)
            notes += [*plan.failures, *plan.skipped]
            fit |= {source.identity for step in plan.steps for source in step.sources}
            for weights in discovery.open_folder(folder, bases.opener(threads=threads)).models:
                shards |= {shard.source.identity: shard for shard in weights.shards.values()}
        except (PtwmError, OSError) as error:
            notes.append(describe(error))
    new = {key: shard for key, shard in shards.items() if key not in counted}
    due = [shard for key, shard in new.items() if key in fit and shard.format == "safetensors"]
    saving = round((1 - sampling.estimate(due, threads)) * sum(shard.plain_size for shard in due))
    files = [
        path
        for folder in model.folders
        for path in folder.glob("*")
        if path.is_file() and identity(path) not in counted
    ]
    counted.update(map(identity, files))
    forms = {"plain" if shard.format == "safetensors" else "compressed" for shard in shards.values()}
    state = "partly compressed" if len(forms) > 1 else min(forms, default="see below")
    recipes = (shard.manifest.recipe for shard in shards.values() if shard.manifest)
    notes += sorted({f"{model.name}: it is lossy ({recipe.rounding})" for recipe in recipes if recipe.lossy})
    fields = {"name": model.name, "state": state, "bytes": bytes_on_disk(files), "would_save": saving, "notes": notes}
    return fields, list(new.values())


def render(found: Report) -> None:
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
