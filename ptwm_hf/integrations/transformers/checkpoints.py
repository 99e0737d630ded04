"""Handlers for Trainer's own looks into a checkpoint's folder, and its own deletions there."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer import Trainer

from ptwm_hf.checkpoint import in_place, rotation, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.safeguard import SHALLOW_DEPTH, Dependents, Safeguard, UseKind
from ptwm_hf.errors import printable, skipping_unreadable
from ptwm_hf.hub import bases
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.transformers import GUARDING, RESUMING, ROTATING, TRAINER

# Early releases of transformers 5 have it as a method.
_HAS_METHOD = hasattr(Trainer, "_sorted_checkpoints")
_SORT = (TRAINER, "Trainer._sorted_checkpoints") if _HAS_METHOD else ("transformers.trainer_utils", "sort_checkpoints")


@patch(TRAINER, "Trainer._load_from_checkpoint", RESUMING)
def resume(
    original: Callable[..., None],
    trainer: Trainer,
    resume_from_checkpoint: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    _settle(Path(resume_from_checkpoint))
    original(trainer, resume_from_checkpoint, *args, **kwargs)


@patch(TRAINER, "Trainer._load_best_model", RESUMING)
def load_best_model(original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """If its weights were moved aside, Trainer would only warn, and keep the last model instead."""
    if best := trainer.state.best_model_checkpoint:
        _settle(Path(best))
    original(trainer, *args, **kwargs)


@patch(*_SORT, ROTATING, everywhere=not _HAS_METHOD)
def sort_checkpoints(original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    """The checkpoints that Trainer may delete, oldest first: by their true times, and without those that are bases."""
    for folder in filter(rotation.is_disturbed, map(Path, original(*args, **kwargs))):
        with skipping_unreadable():
            staging.tidy(folder)
        rotation.restore_time(folder)
    ordered = original(*args, **kwargs)
    if len(ordered) < 2:
        return ordered
    # Rotation spares the newest. The last clean-up, which names the best checkpoint, spares only that one.
    at_risk = ordered if kwargs.get("best_model_checkpoint") else ordered[:-1]
    uses = Dependents([Path(ordered[-1]).parent], bases.opener(), SHALLOW_DEPTH).of_folders(map(Path, at_risk))
    kept = set()
    for name in at_risk:
        if user := next((use.user for use in uses[Path(name)] if use.kind is UseKind.BASE), None):
            message = f"Keeping {name} beyond save_total_limit: {user} stores its difference from it"
            warnings.warn(printable(message), stacklevel=1)
            kept.add(name)
    return [name for name in ordered if name not in kept]


@patch("transformers.trainer_pt_utils", "remove_dummy_checkpoint", GUARDING, everywhere=True)
def remove_weights(
    original: Callable[..., None], is_main_process: bool, output_dir: str, *args: Any, **kwargs: Any
) -> None:
    """Under ZeRO-3 without gathering, Trainer deletes the weights beside the config. Their guard goes with them."""
    original(is_main_process, output_dir, *args, **kwargs)
    if is_main_process:
        in_place.convert(Path(output_dir), Target(None), Safeguard(bases.opener()), True, lambda size: None)


def _settle(checkpoint: Path) -> None:
    staging.recover_for_reading(checkpoint)
    rotation.restore_time(checkpoint)
