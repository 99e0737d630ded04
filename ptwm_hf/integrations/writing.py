"""The part of a compressed save that is the same for every library.

The library does the saving, into a staging folder; each shard that it writes there is compressed instead. That is
after it has removed tied weights and split fused experts, so no model needs code here.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf import progress
from ptwm_hf.api import files
from ptwm_hf.api.kept import is_compressed
from ptwm_hf.api.settings import Settings, recipe_of
from ptwm_hf.checkpoint import conversion, discovery, disk, names, origins, rotation, staging
from ptwm_hf.checkpoint.safeguard import SHALLOW_DEPTH, Dependents, Safeguard, UseKind
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import compressed_index
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.writer import Compression, recipe_after, write_compressed, write_plain_items
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.hub import bases
from ptwm_hf.hub.bases import Access
from ptwm_hf.integrations import offload
from ptwm_hf.integrations.state import IS_PUBLISHED, SHARD_WRITER

if TYPE_CHECKING:
    from ptwm_hf.config import PtwmConfig

_HOW_TO_KEEP = (
    "This lossy checkpoint was decoded, so it takes the memory and time of the plain one. To keep it small and fast, "
    "load it with quantization_config=ptwm_hf.PtwmConfig(keep_compressed=True, fused=True)"
)


def remember(model: torch.nn.Module, config: PtwmConfig | None, shards: Iterable[Shard], access: Access) -> None:
    """Note on a loaded model how it saves: as the caller asked, or else as its checkpoint was saved."""
    shards = list(shards)
    base = bases.settle(config.base_model) if config and config.base_model else None
    offload.bind(model, bases.way_to_open(base, access))
    if not config and all(shard.format == "safetensors" for shard in shards):
        return
    earlier = next((shard.manifest.recipe for shard in shards if shard.manifest), None)
    asked = recipe_of(config) if config else Recipe(earlier.method if earlier else "huffman")
    needed = [path for weights in bases.opener(base, arguments=access).ancestors(shards) for path in weights.paths]
    recipe = recipe_after(asked, shards)
    # Compressing one's cache must not change what programs write, or publish.
    if config or not all(origins.was_cached_plain(shard) for shard in shards if shard.format != "safetensors"):
        Settings(recipe, base, needed, access, config and config.modules_to_not_convert).attach(model)
    if config and config.lossy:
        from ptwm_hf.api.models import round_as_loaded

        round_as_loaded(model, config, recipe, earlier)
    if earlier and earlier.lossy and not any(map(is_compressed, model.parameters())):
        progress.advise_once(_HOW_TO_KEEP)
    if recipe.steps:
        heap.trim()  # finding them has read each blob again


def needs_staging(destination: Path, model: torch.nn.Module | None = None) -> bool:
    """Whether even a plain save has to be ours.

    So it is if compressed weights there could win or mix, if `model` reads there, or if a difference below needs it.
    """
    if model is not None and _offloaded_to(model, destination):
        return True
    if conversion.compressed_files(destination) or staging.is_pending(destination):
        return True
    weights = [destination / name for name in discovery.weight_files(destination)] if destination.is_dir() else []
    below = Dependents([destination] if weights else [], bases.opener(), SHALLOW_DEPTH)
    return any(use.kind is UseKind.BASE for path in weights for use in below.of(path))


def save(
    model: torch.nn.Module,
    destination: Path,
    family: str,
    run: Callable[[Path], object],
    settings: Settings,
    parameters: int | None = None,
) -> list[str]:
    """Have `run(folder)` save the model, and move the result to `destination`. Returns the files' names.

    `family` names the weights less their suffix, such as "model.fp16".
    """
    base = _choose_base(settings, destination, family)
    safeguard = safeguard_of(settings, destination, base)
    replace(safeguard, others=None).check(going(destination, family))  # now, since writing takes long
    parameters = sum(weight.numel() for weight in model.parameters()) if parameters is None else parameters
    with staging.staged(destination, safeguard) as area:
        is_compressed_now = _write(area, family, run, settings.recipe, base, parameters)
        settings.check_size(area.iterdir(), parameters)
        conversion.set_guard(area, destination, destination, is_compressed_now)
        written = Folder(area).names()
        _set_modes(area, destination, written)
    _follow_offloaded_weights(model, destination, written, settings.access)
    conversion.warn_of_old_adapter(destination, written)
    return written


def safeguard_of(settings: Settings, destination: Path, base: bases.ChosenBase | None) -> Safeguard:
    opener = bases.opener(arguments=settings.access)
    return Safeguard(opener, destination, base_files=settings.base_files, bases=base.sets if base else ())


def going(destination: Path, family: str) -> list[Path]:
    """The files that a save of the weights `family` will replace or remove, however it is sharded."""
    return staging.displaced(destination, [names.entries_of(family)[0], names.CONFIG])


def _choose_base(settings: Settings, destination: Path, family: str) -> bases.ChosenBase | None:
    if not (name := settings.base_model):
        return None
    if disk.is_same(destination, name):
        raise PtwmError(f"{destination}: saving there would overwrite the base model")
    if not settings.recipe or _is_at_risk([name], destination):
        return None
    if IS_PUBLISHED.get() and os.path.exists(name):
        message = f"Saving whole, not as a difference from {name}: Trainer pushes this, and the base is only local"
        warnings.warn(printable(message), stacklevel=2)
        return None
    base = bases.ChosenBase(name, bases.opener(arguments=settings.access), destination, settings.access)
    base.require_any([family])
    if _is_at_risk([*base.files, *map(os.path.dirname, base.files)], destination):
        return None
    base.warn_of_rotation()
    return base


def _is_at_risk(paths: list[str], destination: Path) -> bool:
    """Whether Trainer would delete or replace the base at `paths` while `destination` needs it."""
    if destination.name.startswith("checkpoint-") and any(disk.is_same(path, destination.parent) for path in paths):
        message = f"Saving whole, not as a difference from {destination.parent}: Trainer writes its final model there"
        warnings.warn(printable(message), stacklevel=2)
        return True
    for folder in rotation.checkpoints_around(paths):
        is_sibling = destination.name.startswith("checkpoint-") and disk.is_same(destination.parent, folder.parent)
        is_in_run = rotation.is_trainers(folder) and disk.is_within(destination, folder.parent)
        if (is_sibling or is_in_run or not folder.exists()) and not disk.is_within(destination, folder):
            message = f"Saving whole, not as a difference from {folder}: Trainer's save_total_limit deletes checkpoints"
            warnings.warn(printable(f"{message}. PtwmCallback(differences=True) keeps a base safe"), stacklevel=2)
            return True
    return False


def _write(
    area: Path,
    family: str,
    run: Callable[[Path], object],
    recipe: Recipe | None,
    base: bases.ChosenBase | None,
    parameters: int,
) -> bool:
    """Returns whether any weights were written compressed. Under ZeRO-3 without gathering, there are none."""
    (single, index_name), checksums, engine = names.entries_of(family)[:2], {}, bases.opener().engine

    def write_shard(
        tensors: dict[str, torch.Tensor], filename: str | os.PathLike[str], metadata: dict[str, str] | None
    ) -> bool:
        path = Path(filename)
        if path.parent != area or names.family(path.name) != family:
            return False
        if recipe:
            listed_in = None if path.name == single else index_name
            how = Compression(recipe, engine, base(family) if base else None, listed_in, parameters)
            checksums[path.name] = write_compressed(path, files.items_of(tensors), metadata, how, lambda size: None)
        elif any(map(is_compressed, tensors.values())):
            write_plain_items(path, files.items_of(tensors), metadata)
        return path.exists()

    token = SHARD_WRITER.set(write_shard)
    try:
        run(area)
    finally:
        SHARD_WRITER.reset(token)
    if recipe and not checksums and any(map(names.is_weights, os.listdir(area))):
        raise PtwmError("the library did not write its shards through safetensors; upgrade ptwm-hf")
    if checksums and (area / index_name).exists():
        (area / index_name).write_bytes(compressed_index((area / index_name).read_bytes(), checksums, parameters))
    return bool(checksums)


def _set_modes(area: Path, destination: Path, written: list[str]) -> None:
    """A file keeps the mode of the one that it replaces. Others get the usual one, where safetensors' are private."""
    usual = disk.mode_of(disk.create(area.parent / "usual"))
    for name in written:
        if (destination / name).is_file():
            disk.set_mode(area / name, disk.mode_of(destination / name) | 0o200)
        elif names.is_safetensors(name):
            disk.set_mode(area / name, usual)


def _offloaded_to(model: torch.nn.Module, folder: Path) -> list[dict[str, Any]]:
    return [entry for entry in offload.entries(model) if disk.is_same(Path(entry[offload.FILE]).parent, folder)]


def _follow_offloaded_weights(model: torch.nn.Module, destination: Path, written: list[str], access: Access) -> None:
    """A model that reads offloaded weights from the folder just replaced must find them in the new shards."""
    if stale := _offloaded_to(model, destination):
        shards = [files.open_shard(destination / name) for name in written if name.endswith(names.SUFFIX)]
        homes = {name: str(shard.source.path) for shard in shards for name in shard.specs}
        opener = bases.way_to_open(None, access)
        for entry in stale:
            if home := homes.get(entry.get("weight_name", "")):
                entry[offload.FILE] = offload.BoundPath.of(home, opener)
