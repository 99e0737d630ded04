"""Handlers that hold Trainer's pushes to the rules of ours. It uploads whole folders, and not through a model.

What it will push is saved whole rather than as a difference from a local base. Before an upload, the folder is checked
for such differences, and gets its card. The upload removes the weight files that it supersedes.
"""

import contextlib
import posixpath
import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import transformers.trainer
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from transformers.trainer import Trainer

from ptwm_hf.checkpoint import discovery, guard, names, staging
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.tree import STAGING_PREFIX, Folder
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.hub import bases, card, publishing
from ptwm_hf.hub.publishing import CARD
from ptwm_hf.integrations import writing
from ptwm_hf.integrations.configs import config_of
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import IS_PUBLISHED
from ptwm_hf.integrations.transformers import TRAINER, TRAINER_PUSHES

T = TypeVar("T")
_NOT_PUSHED = ["_*", "checkpoint-*", *DEFAULT_IGNORE_PATTERNS]  # of the run's folder
_PUSHER: ContextVar[Trainer | None] = ContextVar("ptwm_hf_pusher", default=None)  # the Trainer that is pushing
# Early releases of transformers 5 import the function by name.
_HAS_FUNCTION = hasattr(transformers.trainer, "upload_folder")
_UPLOAD = (TRAINER, "upload_folder") if _HAS_FUNCTION else ("huggingface_hub.hf_api", "HfApi.upload_folder")


@patch(TRAINER, "Trainer._save_checkpoint", TRAINER_PUSHES)
def save_checkpoint(original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    with _setting(IS_PUBLISHED, bool(trainer.args.push_to_hub and trainer.args.hub_strategy != "end")):
        original(trainer, *args, **kwargs)


@patch(TRAINER, "Trainer._push_from_checkpoint", TRAINER_PUSHES)
def push_checkpoint(original: Callable[..., None], trainer: Trainer, checkpoint_folder: str) -> None:
    """Trainer copies the checkpoint's weights into the run's folder, and uploads that."""
    if not trainer.is_world_process_zero() or trainer.args.hub_strategy == "end":
        return
    if trainer.push_in_progress and not trainer.push_in_progress.is_done() and not trainer.args.hub_always_push:
        return
    try:
        _prepare_for_checkpoint(trainer, Path(checkpoint_folder))
    except PtwmError as error:  # no reason to stop training
        warnings.warn(printable(f"{checkpoint_folder} is saved, but not pushed: {error}"), stacklevel=2)
        return
    with _setting(_PUSHER, trainer):
        original(trainer, checkpoint_folder)


@patch(TRAINER, "Trainer.push_to_hub", TRAINER_PUSHES)
def push_to_hub(original: Callable[..., object], trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    with _setting(IS_PUBLISHED, True), _setting(_PUSHER, trainer):
        return original(trainer, *args, **kwargs)


@patch(TRAINER, "Trainer._finish_current_push", TRAINER_PUSHES)
def before_last_upload(original: Callable[..., None], trainer: Trainer) -> None:
    """`push_to_hub` calls it between writing the card, which subclasses do in their own ways, and the upload."""
    original(trainer)
    if _PUSHER.get():
        run = Path(trainer.args.output_dir)
        shards = _shards(run, _pushed_files(run))
        publishing.refuse_local_bases(shards)
        _update_card(trainer, shards, run)


@patch(*_UPLOAD, TRAINER_PUSHES, uses=("folder_path", "ignore_patterns", "delete_patterns"))
def upload_folder(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    if not (trainer := _PUSHER.get()):
        return original(*args, **kwargs)
    folder, ignored = Path(kwargs["folder_path"]), kwargs.get("ignore_patterns") or []
    weights = [name for name in discovery.weight_files(folder) if names.is_safetensors(name)]
    is_ours = any(is_marked(folder / name) for name in weights)
    if weights and not is_ours:  # compressed ones in the repo would lose their guard, and could win over these
        config = posixpath.join(kwargs.get("path_in_repo") or "", names.CONFIG)
        remote = _from_repo(kwargs["repo_id"], kwargs.get("revision"), kwargs.get("token"), config)
        is_ours = guard.OPENING.encode() in remote
        if is_ours and not kwargs.get("path_in_repo"):
            _update_card(trainer, _shards(folder, _pushed_files(folder)), folder, was_compressed=True)
    if is_ours:
        kwargs["delete_patterns"] = names.patterns_of(map(names.family, weights))
    return original(*args, **kwargs | {"ignore_patterns": [*ignored, f"*{STAGING_PREFIX}*"]})


def _prepare_for_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    run = Path(trainer.args.output_dir)
    staging.tidy(run)
    copied = [name for name in discovery.weight_files(checkpoint) if _is_copied(name)]
    going = staging.displaced(run, copied)
    staying = _shards(run, [name for name in _pushed_files(run) if run / name not in going])
    publishing.refuse_local_bases(_shards(checkpoint, Folder(checkpoint).names()))
    publishing.refuse_local_bases(staying)
    if not staying and not discovery.holds_compressed(checkpoint) and not writing.needs_staging(run):
        return
    # Trainer would write into the old files, under whatever maps them or links to them, and leave older shards there.
    config = run / names.CONFIG
    if (checkpoint / names.CONFIG).is_file() and config.is_file():
        going += [] if config.read_bytes() == (checkpoint / names.CONFIG).read_bytes() else [config]
    Safeguard(bases.opener(), run).check(going)
    if trainer.push_in_progress:  # with hub_always_push, an upload may still be reading them
        futures.wait(trainer.push_in_progress.jobs)
    _update_card(trainer, staying | _shards(checkpoint, copied), checkpoint)
    for path in going:
        path.unlink()


def _is_copied(name: str) -> bool:
    """Whether Trainer copies this weight file of a checkpoint to the run's folder. It leaves those of other names."""
    return name == "adapter_model.safetensors" or (names.is_safetensors(name) and names.family(name) == "model")


def _shards(folder: Path, files: list[str]) -> dict[str, Shard]:
    return publishing.compressed_shards(Folder(folder), files)


def _pushed_files(run: Path) -> list[str]:
    return list(filter_repo_objects(Folder(run).names(), ignore_patterns=_NOT_PUSHED))


def _update_card(trainer: Trainer, shards: dict[str, Shard], model_folder: Path, was_compressed: bool = False) -> None:
    """Have the card in the run's folder describe `shards`, all the compressed files that will be pushed."""
    path, repo = Path(trainer.args.output_dir, CARD), trainer.hub_model_id
    if path.exists():
        text = path.read_bytes()
    elif shards or was_compressed:  # the upload replaces the repo's card, so that is where this one starts from
        text = _from_repo(repo, trainer.args.hub_revision, trainer.args.hub_token, CARD)
    else:
        return
    old = text.decode("utf-8-sig", "replace")
    if shards or card.has_section(old):
        with staging.replacing(path) as draft:
            draft.write_bytes(card.updated(old, repo, shards, [], publishing.auto_class(model_folder)).encode())


def _from_repo(repo: str, revision: str | None, token: str | bool | None, name: str) -> bytes:
    """A file of the repo. Empty if the Hub fails, since that does not stop training without us either."""
    with contextlib.suppress(Exception):
        return config_of(repo, revision, token, name) or b""
    return b""


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
