"""Handlers for a model's `save_pretrained` and `push_to_hub`, which gain a `compress=` argument."""

from __future__ import annotations

import contextlib
import inspect
import os
import posixpath
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.api.kept import is_compressed, saves_compressed
from ptwm_hf.api.settings import Settings
from ptwm_hf.checkpoint import conversion, guard, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.container.marks import is_marked
from ptwm_hf.errors import printable
from ptwm_hf.integrations import writing
from ptwm_hf.integrations.configs import config_of
from ptwm_hf.integrations.diffusers import GUARDING, MODELING, PUSHING, SAVING
from ptwm_hf.integrations.diffusers.loading import WEIGHTS
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import COMPRESS

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModelMixin
    from huggingface_hub import CommitInfo

    from ptwm_hf.api.settings import Compress
    from ptwm_hf.hub.publishing import Push


def _is_asked(model: ModelMixin, /, *args: object, **kwargs: object) -> bool:
    return bool(kwargs.get("compress", COMPRESS.get() or saves_compressed(model)))


@patch(MODELING, "ModelMixin.save_pretrained", SAVING, uses=("save_directory", "push_to_hub"), asked_by=_is_asked)
def save_pretrained(
    original: Callable[..., None], model: ModelMixin, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given, destination = call.arguments, Path(call.arguments["save_directory"]).expanduser()
    compress = COMPRESS.get() if compress is None else compress
    settings = Settings.of(model, compress, kwargs.get("token"))
    is_ours = compress is not None or saves_compressed(model) or writing.needs_staging(destination, model)
    family = ".".join(filter(None, [WEIGHTS, given.get("variant")]))
    if not uses_safetensors(given, compress):
        with _plain_state(model):
            original(model, *args, **kwargs)
        return _warn_if_hidden(destination, family)
    if not is_ours:
        return original(model, *args, **kwargs)
    if settings.recipe:
        SAVING.require()
    is_pushed, given["push_to_hub"] = given.get("push_to_hub"), False

    def run(folder: Path | str) -> None:
        given["save_directory"] = str(folder)
        original(*call.args, **call.kwargs)

    if not given.get("is_main_process", True):
        with tempfile.TemporaryDirectory() as nowhere:  # it may still have to take part in gathering the weights
            return run(nowhere)
    push = begin_push(model, [settings], kwargs, destination) if is_pushed else None
    writing.save(model, destination, family, run, settings)
    if push:
        upload(push, destination, is_pipeline=False)
    return None


@patch(MODELING, "ModelMixin.push_to_hub", PUSHING, uses=("repo_id",), asked_by=_is_asked)
def push_to_hub(
    original: Callable[..., object], model: ModelMixin, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    return push_parts(original, model, [model], compress, args, kwargs)


@patch("diffusers.utils.hub_utils", "PushToHubMixin._upload_folder", GUARDING)
def upload_plain(
    original: Callable[..., object], whole: object, working_dir: str, repo_id: str, *args: Any, **kwargs: Any
) -> object:
    """diffusers' own upload, unless there are compressed weights in it, as from a modular pipeline, or in the repo.

    Those would stay, unguarded, and could win.
    """
    inside, files = (kwargs.get("subfolder") or "").strip("/"), Folder(working_dir).names()
    guarded = [
        name
        for name in files
        if posixpath.basename(name) == names.CONFIG
        and guard.OPENING.encode()
        in (config_of(repo_id, None, kwargs.get("token"), posixpath.join(inside, name)) or b"")
    ]
    if not guarded and not any(is_marked(Path(working_dir, name)) for name in files if names.is_safetensors(name)):
        return original(whole, working_dir, repo_id, *args, **kwargs)
    with tempfile.TemporaryDirectory() as root:
        place = Path(root, inside)
        shutil.copytree(os.path.abspath(working_dir), place, copy_function=os.symlink, dirs_exist_ok=True)
        for config in (place / name for name in guarded):
            if not any(map(names.is_safetensors, os.listdir(config.parent))):  # so the repo's weights stay
                text = guard.add(config.read_bytes())
                config.unlink()
                config.write_bytes(text)
        if not any(map(names.is_safetensors, files)):
            return original(whole, str(place), repo_id, *args, **kwargs)
        push = begin_push(whole, [], kwargs | {"repo_id": repo_id})
        return upload(push, Path(root), "model_index.json" in files, replaces_card=True)  # as diffusers' upload does


def push_parts(
    original: Callable[..., object],
    whole: ModelMixin | DiffusionPipeline,
    parts: list[object],
    compress: Compress,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> object:
    """`push_to_hub` of a model or a pipeline, whose `parts` say how they save."""
    given = inspect.signature(original).bind(whole, *args, **kwargs).arguments
    is_ours = compress is not None or any(saves_compressed(part) for part in parts)
    if not uses_safetensors(given, compress) or not is_ours:
        return original(whole, *args, **kwargs)
    push = begin_push(whole, [Settings.of(part, compress) for part in parts], given)
    with tempfile.TemporaryDirectory() as folder:
        place = os.path.join(folder, (given.get("subfolder") or "").strip("/"))
        whole.save_pretrained(place, variant=given.get("variant"), compress=compress, token=given.get("token"))
        return upload(push, Path(folder), is_pipeline=parts != [whole])


def uses_safetensors(given: dict[str, Any], compress: Compress) -> bool:
    is_other = not given.get("safe_serialization", True) or given.get("use_flashpack")
    if is_other and compress:
        raise ValueError("compress= needs safetensors; leave out safe_serialization=False and use_flashpack")
    return not is_other


def begin_push(whole: object, settings: Iterable[Settings], given: dict[str, Any], folder: Path | None = None) -> Push:
    """Like diffusers, this ignores the arguments that the Hub has no use for."""
    from huggingface_hub import HfApi

    from ptwm_hf.hub.publishing import Push, refuse_local_base

    for held in settings:
        refuse_local_base(held.base_model if held.recipe else None)
    known = {*inspect.signature(Push).parameters, *inspect.signature(HfApi().create_repo).parameters}
    options = {key: value for key, value in given.items() if key in known and value is not None}
    name = type(whole).__name__
    usual: dict[str, Any] = {
        "repo_id": folder and folder.absolute().name,
        "commit_message": f"Upload {'model' if 'Model' in name else name}",
    }
    return Push(**usual | options)


def upload(push: Push, folder: Path, is_pipeline: bool, replaces_card: bool = False) -> CommitInfo:
    from diffusers.utils.hub_utils import load_or_create_model_card, populate_model_card

    def first_card() -> str:
        return populate_model_card(
            load_or_create_model_card(push.repo, token=push.token, is_pipeline=is_pipeline)
        ).content

    return push.upload(folder, Folder(folder).names(), first_card, replaces_card)


def _plain_state(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """A pickle of kept weights would need the plugin, and has no guard to say so."""

    def decode(module: torch.nn.Module, state: dict[str, torch.Tensor], *rest: object) -> None:
        state.update({name: tensor.decoded() for name, tensor in state.items() if is_compressed(tensor)})

    return model.register_state_dict_post_hook(decode)


def _warn_if_hidden(destination: Path, family: str) -> None:
    """diffusers leaves them too, because a folder often holds the same weights in both formats."""
    if any(names.family(name) == family for name in conversion.compressed_files(destination)):
        message = f"{destination} still holds compressed safetensors weights, which will be loaded instead of these"
        warnings.warn(printable(message), stacklevel=2)
