"""`info` on a folder of models, or a cache: one row for each, with what compressing it in place would save."""

from pathlib import Path

from ptwm_hf.checkpoint import inventory, places
from ptwm_hf.checkpoint.inventory import Model
from ptwm_hf.cli import output, sampling
from ptwm_hf.cli.output import Report
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError, describe
from ptwm_hf.hub import bases


def models_to_list(name: str) -> list[Model]:
    """None for one model, unless it is all that a cache holds."""
    path = Path(name).expanduser()
    models = inventory.models_in(path) if path.is_dir() and not inventory.repo_around(path) else []
    return models if len(models) > 1 or any(model.repo for model in models) else []


def row(model: Model, threads: int | None) -> tuple[Report, list[Shard]]:
    """Also its shards. A file counts once, however many revisions share it."""
    shards: dict[object, Shard] = {}
    notes: list[str] = []
    for folder in model.folders:
        try:
            found = inventory.open_folder(folder, bases.opener(threads=threads))
            opened = (shard for weights in found.models for shard in weights.shards.values())
            shards |= {places.identity(shard.source.name): shard for shard in opened}
            notes += map(str, found.unreadable.values())
            notes += [f"{folder / name}: it is not compressed in place" for name in inventory.other_weights(folder)]
        except (PtwmError, OSError) as error:
            notes.append(describe(error))
    plain = [shard for shard in shards.values() if shard.format == "safetensors"]
    saving = round((1 - sampling.estimate(plain, threads)) * sum(shard.plain_size for shard in plain))
    files = [path for folder in model.folders for path in folder.glob("*") if path.is_file()]
    state = "see below"
    if shards:
        state = "compressed" if not plain else "plain" if len(plain) == len(shards) else "partly compressed"
    fields = {"name": model.name, "state": state, "bytes": places.bytes_on_disk(files), "would_save": saving}
    return fields | {"notes": notes}, list(shards.values())


def render(found: Report) -> None:
    def cells(name: str, state: str, size: int, saving: int) -> tuple[str, ...]:
        return name, state, output.size(size), f"{output.size(saving)} ({saving / size:.0%})" if saving > 0 else "-"

    rows = [cells(row["name"], row["state"], row["bytes"], row["would_save"]) for row in found["models"]]
    total = cells("Total", f"{len(rows)} model(s)", found["total_bytes"], found["would_save"])
    output.table(("Model", "Weights", "On disk", "Would save"), [*rows, total])
    print()
    for note in (note for row in found["models"] for note in row["notes"]):
        output.line(note)
    if found["would_save"] > 0:
        output.line(f"To free it: {output.command('compress', found['source'], '--in-place')}")
