"""`compress_checkpoint` and `decompress_checkpoint`, for a file, a folder or a Hub id."""

import contextlib
import errno
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from ptwm_hf import progress
from ptwm_hf.checkpoint import conversion, discovery, disk, names, staging
from ptwm_hf.checkpoint.conversion import Ranks, Target
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.staging import Watch
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.writer import needs_calibration
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases, repos
from ptwm_hf.save_settings import recipe_of

if TYPE_CHECKING:
    import torch

    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.quantize.data import Data, Tokenizer

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A checkpoint as the user named it, and how to read it."""

    name: str  # a file, a folder or a Hub id
    revision: str | None = None
    base_model: str | None = None  # to store differences from, or where the checkpoint's own base has moved to
    threads: int | None = None

    @property
    def opener(self) -> Opener:
        return replace(bases.opener(self.base_model, self.threads), allow_pickles=True)

    def open(self, fetch: Literal["all", "weights", "headers"] = "all", without: Path | None = None) -> "Checkpoint":
        """Open and check the checkpoint, less the folder `without`. `fetch` says what is downloaded from the Hub."""
        path, watch = Path(self.name).expanduser(), Watch()
        tree: Tree
        if path.exists() and self.revision:
            raise PtwmError(f"{self.name}: it is a local path, so it has no revision {self.revision!r}")
        if path.exists() and not path.is_dir():
            tree, is_index = Folder(path.parent), names.is_index(path.name)
            if is_index:
                watch = Watch(path.parent, family=names.family(path.name))
            models = [WeightSet(tree, path.name, self.opener)]
            return Checkpoint(tree, [path.name], models, is_single_file=not is_index, unreadable={}, watch=watch)
        if path.exists():
            tree = Folder(path, without)
            watch = Watch.of_files(path, tree.names())
            files = tree.names()  # again, now that any save which was killed there is finished
        elif not repos.is_repo_id(self.name):
            raise FileNotFoundError(errno.ENOENT, "No such file, folder or Hub id", self.name)
        elif fetch == "headers" and (remote := repos.RemoteRepo.of_safetensors(self.name, self.revision)):
            tree, files = remote, remote.names()
        else:
            tree, files = repos.download(self.name, self.revision, weights_only=fetch != "all")
        with watch.checking():
            found = discovery.open_all(tree, files, self.opener)
        return Checkpoint(tree, files, found.models, is_single_file=False, unreadable=found.unreadable, watch=watch)


class Checkpoint(NamedTuple):
    """An opened file, folder or repo."""

    tree: Tree
    files: list[str]  # all of them, not only weights
    models: list[WeightSet]  # several for a pipeline, or for variants
    is_single_file: bool
    unreadable: dict[str, PtwmError]  # weight files that the model loads without
    watch: Watch  # tells if a save has changed the files since

    @property
    def shards(self) -> list[Shard]:
        return [shard for model in self.models for shard in model.shards.values()]


class Calibration(NamedTuple):
    """The options that only the lossy mode "calibrated" has."""

    data: "Data" = None
    tokenizer: "Tokenizer" = None
    excluded: list[str] | None = None
    device: "str | int | torch.device | None" = None


class Converted(NamedTuple):
    """What a conversion has written."""

    folder: Path
    files: list[str]
    size_before: int  # of all files
    size_after: int


def compress_checkpoint(
    src: PathLike,
    dst: PathLike,
    config: "PtwmConfig | None" = None,
    *,
    revision: str | None = None,
    threads: int | None = None,
    data: "Data" = None,
    tokenizer: "Tokenizer" = None,
    device: "str | int | torch.device | None" = None,
) -> None:
    """Compress a file to a file, or a folder or Hub repo to a folder, one tensor at a time.

    `config` gives the method, and any base model or lossy mode. Files that are not weights are copied.
    A checkpoint already at `dst` is replaced once the new one is whole; other files there are kept.
    With `lossy="calibrated"` the model runs from its files, with scratch files beside `dst`; `data`, `tokenizer` and
    `device` are as for `quantize_model`.

    `pytorch_model.bin` is read with `weights_only=True` and stored as safetensors, unless there are safetensors of the
    same name and variant. A damaged weight file is an error, unless the model loads without it. Broken links, pipes and
    unreadable files are left out with a warning, and `.git` and `.cache` folders silently. From the Hub, weights for
    other runtimes, such as ONNX, are not downloaded; offline, the cached files are used.
    """
    recipe = recipe_of(config) if config else Recipe()
    location = Location(os.fspath(src), revision, config.base_model if config else None, threads)
    excluded = config.modules_to_not_convert if config else None
    convert(location, dst, recipe, calibration=Calibration(data, tokenizer, excluded, device))


def decompress_checkpoint(
    src: PathLike,
    dst: PathLike,
    *,
    base_model: PathLike | None = None,
    revision: str | None = None,
    threads: int | None = None,
) -> None:
    """Restore the plain checkpoint: weight files and their index byte for byte, as they were compressed.

    `base_model` says where the base is now, if the checkpoint stores differences from one.
    """
    convert(Location(os.fspath(src), revision, os.fspath(base_model) if base_model else None, threads), dst, None)


def convert(
    location: Location,
    dst: PathLike,
    recipe: Recipe | None,
    ranks: Ranks | None = None,
    calibration: Calibration | None = None,
) -> Converted:
    """Write a copy of a checkpoint that is compressed with `recipe`, or plain if that is None."""
    ranks, destination = ranks or Ranks(), Path(dst).expanduser()
    calibration = calibration or Calibration()
    checkpoint = _open_source(location, destination, recipe)
    if recipe and needs_calibration(recipe, checkpoint.shards):
        return _calibrate(location, checkpoint, destination, recipe, ranks, calibration)
    has_calibration_options = any(
        option is not None for option in (calibration.data, calibration.tokenizer, calibration.device)
    )
    if has_calibration_options and not (recipe and recipe.needs_calibration):
        raise ValueError("calibration data, a tokenizer and a device are only for the lossy mode 'calibrated'")
    if recipe and recipe.needs_calibration:  # the model has that size already, and other files stay as they are
        recipe = Recipe(recipe.method)
    target = _file_to_write(checkpoint, dst) if checkpoint.is_single_file else destination
    base = _open_base(location, checkpoint, target) if recipe else None
    safeguard = _safeguard(location, checkpoint, destination, base)
    return _write(checkpoint, target, Target(recipe, base), safeguard, ranks)


def _file_to_write(checkpoint: Checkpoint, dst: PathLike) -> Path:
    """Return where the copy of a single file goes. `dst` is that file, or its folder."""
    path = Path(dst).expanduser()
    if path.is_dir() or os.fspath(dst).endswith(("/", os.sep)):
        path /= names.as_safetensors(checkpoint.files[0])
    return path


def _write(checkpoint: Checkpoint, destination: Path, target: Target, safeguard: Safeguard, ranks: Ranks) -> Converted:
    """Write the converted files to `destination`, with a progress bar."""
    if ranks.rank == 0:
        for error in checkpoint.unreadable.values():
            warnings.warn(f"Not converted, as the model loads without it: {error}", stacklevel=4)

    source, total = checkpoint.tree, sum(shard.plain_size for shard in checkpoint.shards) // ranks.size
    assert isinstance(source, Folder)
    with progress.of_bytes(
        "Compressing" if target.recipe else "Decompressing", total, hidden=ranks.rank > 0
    ) as advance:
        if checkpoint.is_single_file:
            conversion.convert_file(checkpoint.models[0], destination, target, safeguard, advance, ranks)
            folder, files = destination.parent, [destination.name]
        else:
            folder = destination
            files = conversion.convert_folder(
                source, checkpoint.files, checkpoint.models, destination, target, safeguard, advance, ranks
            )
    return Converted(folder, files, _size_on_disk(checkpoint), disk.bytes_on_disk(folder / name for name in files))


def _size_on_disk(checkpoint: Checkpoint) -> int:
    return disk.bytes_on_disk(filter(os.path.isfile, _source_paths(checkpoint)))


def _source_paths(checkpoint: Checkpoint) -> list[Path]:
    """Return the path of every file that the conversion reads."""
    source = checkpoint.tree
    assert isinstance(source, Folder)
    read = {*checkpoint.files, *(name for model in checkpoint.models for name in model.files)}
    return [source.path / name for name in sorted(read)]


def _calibrate(
    location: Location,
    checkpoint: Checkpoint,
    destination: Path,
    recipe: Recipe,
    ranks: Ranks,
    calibration: Calibration,
) -> Converted:
    """Write a calibrated copy. All that can be refused is refused first, since calibration takes minutes."""
    from ptwm_hf.quantize.checkpoints import calibrated_copy
    from ptwm_hf.quantize.model import Request, work_device

    source = checkpoint.tree
    assert isinstance(source, Folder)
    if checkpoint.is_single_file or ranks.size > 1:
        raise PtwmError(f"{location.name}: calibration runs the model, so it needs its whole folder and one process")
    if location.base_model and not any(shard.manifest and shard.manifest.base for shard in checkpoint.shards):
        raise ValueError("calibrated weights cannot be stored as differences from a base model")
    if destination.is_file() or disk.is_same(source.path, destination):
        raise PtwmError(f"{destination}: it is the source, or not a folder; choose another destination")
    safeguard = _safeguard(location, checkpoint, destination, None)
    safeguard.check(staging.displaced(destination, [*map(names.as_safetensors, checkpoint.files), "model.safetensors"]))
    data, tokenizer, excluded, device = calibration
    request = Request(replace(recipe, already_rounded=True), data, tokenizer, excluded, work_device(device))
    with calibrated_copy(source, checkpoint.files, checkpoint.models, location.name, request, destination) as copy:
        rounded = Location(str(copy), threads=location.threads).open()
        done = _write(rounded, destination, Target(Recipe(recipe.method)), safeguard, ranks)
    return done._replace(size_before=_size_on_disk(checkpoint))


def _open_source(location: Location, destination: Path, recipe: Recipe | None) -> Checkpoint:
    """Open the source, without a destination that lies inside it.

    Weights that are already at such a destination may be replaced only if they look like this conversion's earlier
    result.
    """
    source = Path(location.name).expanduser()
    is_inside = source.is_dir() and destination.is_dir() and disk.is_within(destination, source)
    if not is_inside or disk.is_same(source, destination):
        return location.open()
    if not any(map(names.is_weights, Folder(destination).names())):
        return location.open()
    with contextlib.suppress(PtwmError):
        checkpoint, earlier = location.open(without=destination), replace(location, name=str(destination)).open()
        is_converted = all(bool(shard.manifest) == bool(recipe) for shard in earlier.shards)
        is_other_form = any(bool(shard.manifest) != bool(recipe) for shard in checkpoint.shards)
        if is_converted and is_other_form and _tensor_names(earlier) == _tensor_names(checkpoint):
            return checkpoint
    raise PtwmError(f"{destination}: writing there would overwrite the source's weights; choose another destination")


def _tensor_names(checkpoint: Checkpoint) -> set[tuple[str, str]]:
    return {(names.family(model.entry), name) for model in checkpoint.models for name in model.homes}


def _open_base(location: Location, checkpoint: Checkpoint, destination: Path) -> bases.ChosenBase | None:
    """Open the base model to store differences from, if the user has named one."""
    if not location.base_model:
        return None
    base = bases.ChosenBase(location.base_model, location.opener, destination)
    base.require_any(names.family(model.entry) for model in checkpoint.models)
    base.warn_of_trainer()
    return base


def _safeguard(
    location: Location, checkpoint: Checkpoint, destination: Path, base: bases.ChosenBase | None
) -> Safeguard:
    """Return the check that the conversion replaces neither its source, nor a base, nor another model's file."""
    return Safeguard(
        location.opener,
        others=destination,
        sources=_source_paths(checkpoint),
        base_files=[path for model in checkpoint.models for ancestor in model.ancestors() for path in ancestor.paths],
        bases=base.sets if base else (),
        is_single_file=checkpoint.is_single_file,
        recheck=checkpoint.watch.check,
    )
