"""Handlers for what every Trainer does to its checkpoints' files itself: resuming, rotating and pushing.

Trainer pushes whole folders, and not through a model, so these handlers hold it to the rules of our pushes. What it
will push is saved whole, and not as a difference from a local base. Before an upload, the folder is checked for such
differences, and gets its card. The upload removes the weight files that it supersedes.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import warnings
from collections.abc import Callable
from concurrent import futures
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

from ptwm_hf.checkpoint import discovery, in_place, names, rotation, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.safeguard import SHALLOW_DEPTH, Dependents, Safeguard, UseKind
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError, printable, skipping_unreadable
from ptwm_hf.hub import bases, publishing
from ptwm_hf.integrations import configs, saving
from ptwm_hf.integrations.state import WILL_BE_PUSHED, temporarily_set

if TYPE_CHECKING:
    from transformers import Trainer

_NOT_PUSHED = ["_*", "checkpoint-*", *DEFAULT_IGNORE_PATTERNS]  # of the run's folder
_PUSHING_TRAINER: ContextVar[Trainer | None] = ContextVar("ptwm_hf_pushing_trainer", default=None)


# Resuming and rotating


def resume(
    original: Callable[..., None],
    trainer: Trainer,
    resume_from_checkpoint: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Finish a killed conversion of the checkpoint, before Trainer looks for its files."""
    _recover(Path(resume_from_checkpoint))
    original(trainer, resume_from_checkpoint, *args, **kwargs)


def load_best_model(original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Finish a killed conversion of the best checkpoint. Otherwise Trainer would warn, and keep the last model."""
    if best := trainer.state.best_model_checkpoint:
        _recover(Path(best))
    original(trainer, *args, **kwargs)


def sort_checkpoints(original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    """List the checkpoints that Trainer may delete, oldest first: by their true times, and without any base model."""
    for folder in filter(rotation.is_disturbed, map(Path, original(*args, **kwargs))):
        with skipping_unreadable():
            staging.tidy(folder)
        rotation.restore_time(folder)
    ordered = original(*args, **kwargs)
    if len(ordered) < 2:
        return ordered
    # Rotation spares the newest. The last clean-up, which names the best checkpoint, spares only that one.
    state = getattr(args[0], "state", None) if args else None  # in early releases this is a method of Trainer
    best = state.best_model_checkpoint if state else kwargs.get("best_model_checkpoint")
    at_risk = ordered if best else ordered[:-1]
    run = Path(ordered[-1]).parent
    uses = Dependents([run], bases.opener(), SHALLOW_DEPTH).of_folders(map(Path, at_risk))
    spared = set()
    for name in at_risk:
        if differences := [use.user for use in uses[Path(name)] if use.kind is UseKind.BASE]:
            message = f"Keeping {name} beyond save_total_limit: {differences[0]} stores its difference from it"
            warnings.warn(printable(message), stacklevel=1)
            spared.add(name)
    return [name for name in ordered if name not in spared]


def remove_weights(
    original: Callable[..., None], is_main_process: bool, output_dir: str, *args: Any, **kwargs: Any
) -> None:
    """Remove the guard along with the weights, which Trainer deletes under ZeRO-3 without gathering."""
    original(is_main_process, output_dir, *args, **kwargs)
    if is_main_process:
        safeguard = Safeguard(bases.opener())
        in_place.convert(Path(output_dir), Target(None), safeguard, with_config=True, advance=lambda size: None)


def _recover(checkpoint: Path) -> None:
    staging.recover_for_reading(checkpoint)
    rotation.restore_time(checkpoint)


# Pushing


def save_checkpoint(original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Tell the save whether Trainer will push this checkpoint."""
    with temporarily_set(WILL_BE_PUSHED, bool(trainer.args.push_to_hub and trainer.args.hub_strategy != "end")):
        original(trainer, *args, **kwargs)


def push_checkpoint(original: Callable[..., None], trainer: Trainer, checkpoint_folder: str) -> None:
    """Prepare the run's folder, into which Trainer copies the checkpoint's weights, and which it then uploads."""
    if not trainer.is_world_process_zero() or trainer.args.hub_strategy == "end":
        return
    if trainer.push_in_progress and not trainer.push_in_progress.is_done() and not trainer.args.hub_always_push:
        return
    try:
        _prepare_run_folder(trainer, Path(checkpoint_folder))
    except PtwmError as error:  # no reason to stop training
        warnings.warn(printable(f"{checkpoint_folder} is saved, but not pushed: {error}"), stacklevel=2)
        return
    with temporarily_set(_PUSHING_TRAINER, trainer):
        original(trainer, checkpoint_folder)


def push_to_hub(original: Callable[..., object], trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    """Tell the save and the upload inside this call that they belong to a push."""
    with temporarily_set(WILL_BE_PUSHED, True), temporarily_set(_PUSHING_TRAINER, trainer):
        return original(trainer, *args, **kwargs)


def before_last_upload(original: Callable[..., None], trainer: Trainer) -> None:
    """Check the run's folder, and add our section to its card.

    `push_to_hub` calls this method between writing the card, which subclasses do in their own ways, and the upload.
    """
    original(trainer)
    if _PUSHING_TRAINER.get():
        run = Path(trainer.args.output_dir)
        shards = _compressed_shards(run, _pushed_files(run))
        publishing.refuse_local_bases(shards)
        _update_card(trainer, shards, run)


def upload_folder(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Have an upload of Trainer's delete the weights that it supersedes, if either they or the new are compressed."""
    trainer = _PUSHING_TRAINER.get()
    if not trainer:
        return original(*args, **kwargs)
    folder, path_in_repo = Path(kwargs["folder_path"]), kwargs.get("path_in_repo") or ""
    weights = [name for name in discovery.weight_files(folder) if names.is_safetensors(name)]
    uploads_compressed = any(is_marked(folder / name) for name in weights)
    replaces_compressed = False  # those would lose their guard, and could be loaded instead of the plain weights
    if weights and not uploads_compressed:
        config = posixpath.join(path_in_repo, names.CONFIG)
        remote = _try_to_read(kwargs["repo_id"], config, kwargs.get("revision"), kwargs.get("token"))
        replaces_compressed = configs.has_guard(remote)
    if replaces_compressed and not path_in_repo:
        _update_card(trainer, _compressed_shards(folder, _pushed_files(folder)), folder, was_compressed=True)
    if uploads_compressed or replaces_compressed:
        kwargs["delete_patterns"] = names.patterns_of(map(names.family, weights))
    kwargs["ignore_patterns"] = [*(kwargs.get("ignore_patterns") or []), f"*{STAGING_PREFIX}*"]
    return original(*args, **kwargs)


def _prepare_run_folder(trainer: Trainer, checkpoint: Path) -> None:
    """Check what will be pushed, write its card, and remove the files that the checkpoint's copies replace."""
    run = Path(trainer.args.output_dir)
    staging.tidy(run)
    copied = [name for name in discovery.weight_files(checkpoint) if _is_copied(name)]
    replaced = staging.displaced(run, copied)
    staying = _compressed_shards(run, [name for name in _pushed_files(run) if run / name not in replaced])
    publishing.refuse_local_bases(_compressed_shards(checkpoint, Folder(checkpoint).names()))
    publishing.refuse_local_bases(staying)
    if not staying and not discovery.holds_compressed(checkpoint) and not saving.needs_staging(run):
        return
    # Trainer would write into the old files, under whatever maps them or links to them, and leave older shards there.
    old_config, new_config = run / names.CONFIG, checkpoint / names.CONFIG
    if old_config.is_file() and new_config.is_file() and old_config.read_bytes() != new_config.read_bytes():
        replaced.append(old_config)
    Safeguard(bases.opener(), run).check(replaced)
    if trainer.push_in_progress:  # with hub_always_push, an upload may still be reading them
        futures.wait(trainer.push_in_progress.jobs)
    _update_card(trainer, staying | _compressed_shards(checkpoint, copied), checkpoint)
    for path in replaced:
        path.unlink()


def _is_copied(name: str) -> bool:
    """Tell whether Trainer copies this weight file of a checkpoint to the run's folder."""
    return name == "adapter_model.safetensors" or (names.is_safetensors(name) and names.family(name) == "model")


def _compressed_shards(folder: Path, files: list[str]) -> dict[str, Shard]:
    return publishing.compressed_shards(Folder(folder), files)


def _pushed_files(run: Path) -> list[str]:
    return list(filter_repo_objects(Folder(run).names(), ignore_patterns=_NOT_PUSHED))


def _update_card(trainer: Trainer, shards: dict[str, Shard], model_folder: Path, was_compressed: bool = False) -> None:
    """Have the card in the run's folder describe `shards`, which are all the compressed files that will be pushed."""
    path, repo = Path(trainer.args.output_dir, publishing.CARD), trainer.hub_model_id
    if path.exists():
        data = path.read_bytes()
    elif shards or was_compressed:  # the upload replaces the repo's card, so that is where this one starts from
        data = _try_to_read(repo, publishing.CARD, trainer.args.hub_revision, trainer.args.hub_token)
    else:
        return
    old = publishing.decode_card(data)
    if shards or publishing.has_card_section(old):
        new = publishing.updated_card(old, repo, shards, [], publishing.auto_class(model_folder))
        with staging.replacing(path) as draft:
            draft.write_bytes(new.encode())


def _try_to_read(repo: str, name: str, revision: str | None, token: str | bool | None) -> bytes:
    """Read a file of the repo. It is empty if the Hub fails, since that does not stop training without us either."""
    with contextlib.suppress(Exception):
        return configs.read_from_repo(repo, name, revision, token) or b""
    return b""
