"""The part of a save or push that is the same for every library.

The library does the saving, into a staging folder, and each shard that it writes there is compressed instead. That is
after it has removed tied weights and split fused experts, so no model needs code here. Then the files move into place.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.api import files, is_kept
from ptwm_hf.checkpoint import conversion, discovery, disk, names, rotation, staging
from ptwm_hf.checkpoint.safeguard import SHALLOW_DEPTH, Dependents, Safeguard, UseKind
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import compressed_index
from ptwm_hf.container.writer import Compression, write_compressed, write_plain_items
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.hub import bases
from ptwm_hf.integrations import offload
from ptwm_hf.integrations.state import COMPRESS, SHARD_WRITER, WILL_BE_PUSHED, temporarily_set
from ptwm_hf.save_settings import SaveSettings, family_of, saves_compressed

if TYPE_CHECKING:
    from huggingface_hub import HfApi

    from ptwm_hf.hub.publishing import Push
    from ptwm_hf.save_settings import Compress


class ModelSave:
    """One call of a model's `save_pretrained`. `stem` is what the library calls its weights, such as "model"."""

    def __init__(
        self,
        original: Callable[..., None],
        model: torch.nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        compress: Compress,
        stem: str,
    ) -> None:
        self._original, self._model = original, model
        self._call = inspect.signature(original).bind(model, *args, **kwargs)
        self.arguments = dict(self._call.arguments)  # by name, as the caller gave them
        self.destination = Path(self.arguments["save_directory"]).expanduser()
        self.family = family_of(stem, self.arguments.get("variant"))
        self.compress = COMPRESS.get() if compress is None else compress
        self.settings = SaveSettings.of(model, self.compress, self.arguments.get("token", kwargs.get("token")))
        self.has_settings = has_settings([model], self.compress)  # the same on every rank

    def can_be_left_to_library(self) -> bool:
        """Tell whether the library's own save does all that is needed, and harms nothing."""
        if self.has_settings or offload.entries_in(self._model, self.destination):
            return False
        return not needs_staging(self.destination)

    def write(self, parameters: int) -> list[str]:
        """Save the model to its destination, and return the files' names. `parameters` is its number of weights."""
        destination, settings = self.destination, self.settings
        base = _choose_base(settings, destination, self.family)
        safeguard = safeguard_of(settings, destination, base)
        # Writing takes long, so check now what is quick to check. `staged` checks everything at the end.
        dataclasses.replace(safeguard, others=None).check(replaced_files(destination, self.family))
        with staging.staged(destination, safeguard) as area:
            has_compressed_weights = self._write_into(area, base, parameters)
            settings.check_size(area.iterdir(), parameters)
            conversion.set_guard(area, destination, destination, has_compressed_weights)
            written = Folder(area).names()
            _set_modes(area, destination, written)
        offload.follow_save(self._model, destination, written, bases.opener_factory(None, settings.access))
        conversion.warn_of_old_adapter(destination, written)
        return written

    def run_without_writing(self) -> None:
        """Run the save on a rank that writes nothing, but has to take part in gathering the weights."""
        with tempfile.TemporaryDirectory() as unused:
            self._run_library(unused)

    def _run_library(self, folder: Path | str) -> None:
        self._call.arguments.update(save_directory=str(folder), push_to_hub=False)
        self._original(*self._call.args, **self._call.kwargs)

    def _write_into(self, area: Path, base: bases.ChosenBase | None, parameters: int) -> bool:
        """Have the library save into `area`. Returns False if it wrote no compressed weights, as ZeRO-3 may not."""
        recipe, engine = self.settings.recipe, bases.opener().engine
        single_file, index_name = names.entries_of(self.family)[:2]
        checksums = {}

        def write_shard(
            tensors: dict[str, torch.Tensor], filename: str | os.PathLike[str], metadata: dict[str, str] | None
        ) -> bool:
            path = Path(filename)
            if path.parent != area or names.family(path.name) != self.family:
                return False
            if recipe:
                listed_in = None if path.name == single_file else index_name
                how = Compression(recipe, engine, base(self.family) if base else None, listed_in, parameters)
                checksums[path.name] = write_compressed(path, files.items_of(tensors), metadata, how, lambda size: None)
            elif any(map(is_kept, tensors.values())):
                write_plain_items(path, files.items_of(tensors), metadata)  # which decodes one weight at a time
            return path.exists()

        with temporarily_set(SHARD_WRITER, write_shard):
            self._run_library(area)
        if recipe and not checksums and any(map(names.is_weights, os.listdir(area))):
            raise PtwmError("the library did not write its shards through safetensors; upgrade ptwm-hf")
        index = area / index_name
        if checksums and index.exists():
            index.write_bytes(compressed_index(index.read_bytes(), checksums, parameters))
        return bool(checksums)


def has_settings(models: Iterable[torch.nn.Module], compress: Compress) -> bool:
    """Tell whether the caller, or one of the models, says how to save. Otherwise the save is plain, as without us."""
    return compress is not None or any(map(saves_compressed, models))


def needs_staging(destination: Path) -> bool:
    """Tell whether even a plain save into `destination` has to go through us.

    It has to if compressed weights there could be loaded in its place or with it, or if the weights there are the base
    of a model nearby.
    """
    if conversion.compressed_files(destination) or staging.is_pending(destination):
        return True
    weights = discovery.weight_files(destination) if destination.is_dir() else []
    if not weights:
        return False
    root = _whole_model_folder(destination)
    depth = SHALLOW_DEPTH if root == destination else SHALLOW_DEPTH + 1  # a pipeline's weights lie one level down
    nearby = Dependents([root], bases.opener(), depth)
    return any(use.kind is UseKind.BASE for name in weights for use in nearby.of(destination / name))


def safeguard_of(settings: SaveSettings, destination: Path, base: bases.ChosenBase | None) -> Safeguard:
    """Return the check that a save destroys neither a base model nor another model at `destination`."""
    opener = bases.opener(arguments=settings.access)
    others = _whole_model_folder(destination)
    return Safeguard(opener, others, base_files=settings.base_files, bases=base.sets if base else ())


def replaced_files(destination: Path, family: str) -> list[Path]:
    """Return the files that a save of the weights `family` will replace or remove, however it is sharded."""
    return staging.displaced(destination, [names.entries_of(family)[0], names.CONFIG])


def begin_push(
    pushed: object, settings: Iterable[SaveSettings], options: dict[str, Any], api: HfApi | None = None
) -> Push:
    """Create the repo for a model or pipeline, unless one of its `settings` has a base that nobody else could load."""
    from ptwm_hf.hub.publishing import Push, refuse_local_base

    for of_model in settings:
        if of_model.recipe:
            refuse_local_base(of_model.base_model)
    class_name = type(pushed).__name__
    message = options.get("commit_message") or f"Upload {'model' if 'Model' in class_name else class_name}"
    options = options | {"commit_message": message}
    return Push(api=api, **options)


def _whole_model_folder(destination: Path) -> Path:
    """Return the pipeline's folder if `destination` is that of one of its components, and otherwise `destination`."""
    parent = Path(os.path.abspath(destination)).parent
    return parent if discovery.is_pipeline(parent) else destination


def _choose_base(settings: SaveSettings, destination: Path, family: str) -> bases.ChosenBase | None:
    """Open the base model that the settings name. None to save whole, with a warning if a difference is unsafe."""
    name = settings.base_model
    if not name:
        return None
    if disk.is_same(destination, name):
        raise PtwmError(f"{destination}: saving there would overwrite the base model")
    if not settings.recipe:
        return None
    risk = _risk_from_trainer([name], destination)
    if not risk and WILL_BE_PUSHED.get() and os.path.exists(name):
        risk = f"{name}: Trainer pushes this, and the base is only local"
    if not risk:
        base = bases.ChosenBase(name, bases.opener(arguments=settings.access), destination, settings.access)
        base.require_any([family])
        risk = _risk_from_trainer([*base.files, *map(os.path.dirname, base.files)], destination)
        if not risk:
            base.warn_of_trainer()
            return base
    warnings.warn(printable(f"Saving whole, not as a difference from {risk}"), stacklevel=2)
    return None


def _risk_from_trainer(base_paths: list[str], destination: Path) -> str | None:
    """Name the base that Trainer would delete or replace while `destination` needs it, and say why."""
    is_checkpoint = destination.name.startswith("checkpoint-")
    if is_checkpoint and any(disk.is_same(path, destination.parent) for path in base_paths):
        return f"{destination.parent}: Trainer writes its final model there"
    for checkpoint in rotation.checkpoints_around(base_paths):
        run = checkpoint.parent
        is_sibling = is_checkpoint and disk.is_same(destination.parent, run)
        is_in_run = rotation.is_trainers(checkpoint) and disk.is_within(destination, run)
        if (is_sibling or is_in_run or not checkpoint.exists()) and not disk.is_within(destination, checkpoint):
            return (
                f"{checkpoint}: Trainer's save_total_limit deletes checkpoints. "
                "PtwmCallback(differences=True) keeps a base safe"
            )
    return None


def _set_modes(area: Path, destination: Path, written: list[str]) -> None:
    """Give each file the mode of the one that it replaces. New weights get the usual mode; safetensors' is private."""
    usual = disk.mode_of(disk.create(area.parent / "usual"))
    for name in written:
        if (destination / name).is_file():
            disk.set_mode(area / name, disk.mode_of(destination / name) | stat.S_IWUSR)
        elif names.is_safetensors(name):
            disk.set_mode(area / name, usual)
