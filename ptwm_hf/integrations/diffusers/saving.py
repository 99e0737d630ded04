"""Handlers for a model's `save_pretrained` and `push_to_hub`, which gain a `compress=` argument."""

from __future__ import annotations

import contextlib
import inspect
import os
import posixpath
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf.api import is_kept
from ptwm_hf.checkpoint import conversion, guard, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.container.marks import is_marked
from ptwm_hf.errors import printable
from ptwm_hf.integrations import configs, saving
from ptwm_hf.integrations.diffusers.loading import STEM
from ptwm_hf.integrations.patches import SAVING, require
from ptwm_hf.save_settings import SaveSettings

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModelMixin
    from diffusers.utils import PushToHubMixin
    from huggingface_hub import CommitInfo

    from ptwm_hf.hub.publishing import Push
    from ptwm_hf.save_settings import Compress


def save_pretrained(
    original: Callable[..., None], model: ModelMixin, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    """Save the model as `compress` says, or else as its pipeline's `compress` or its own settings do."""
    save = saving.ModelSave(original, model, args, kwargs, compress, STEM)
    check_format(save.arguments, save.compress)
    if not uses_safetensors(save.arguments):
        with _decoding_state_dict(model):
            original(model, *args, **kwargs)
        return _warn_if_hidden(save.destination, save.family)
    if save.can_be_left_to_library():
        return original(model, *args, **kwargs)
    if save.settings.recipe:
        require("diffusers", SAVING)

    if not save.arguments.get("is_main_process", True):
        return save.run_without_writing()
    push = begin_push(model, [save.settings], kwargs, save.destination) if save.arguments.get("push_to_hub") else None
    save.write(sum(weight.numel() for weight in model.parameters()))
    if push:
        upload(push, save.destination, is_pipeline=False)
    return None


def push_to_hub(
    original: Callable[..., object], model: ModelMixin, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    """Save the model to a temporary folder as `save_pretrained` would, and push that."""
    return save_and_push(original, model, [model], compress, args, kwargs)


def upload_plain(
    original: Callable[..., object], pushed: PushToHubMixin, working_dir: str, repo_id: str, *args: Any, **kwargs: Any
) -> object:
    """Take over diffusers' own upload if it has compressed weights, as from a modular pipeline, or the repo has.

    Otherwise those in the repo would stay without their guard, and could be loaded instead of the new ones.
    """
    subfolder, files = (kwargs.get("subfolder") or "").strip("/"), Folder(working_dir).names()
    guarded_in_repo = []
    for name in files:
        if posixpath.basename(name) == names.CONFIG:
            remote = configs.read_from_repo(repo_id, posixpath.join(subfolder, name), None, kwargs.get("token"))
            if configs.has_guard(remote):
                guarded_in_repo.append(name)
    weights = list(filter(names.is_safetensors, files))
    if not guarded_in_repo and not any(is_marked(Path(working_dir, name)) for name in weights):
        return original(pushed, working_dir, repo_id, *args, **kwargs)

    with tempfile.TemporaryDirectory() as root:  # of links, so that the user's own files stay as they are
        copy = Path(root, subfolder)
        shutil.copytree(os.path.abspath(working_dir), copy, copy_function=os.symlink, dirs_exist_ok=True)
        for config in (copy / name for name in guarded_in_repo):
            if not any(map(names.is_safetensors, os.listdir(config.parent))):  # so the repo's weights stay
                text = guard.add(config.read_bytes())
                config.unlink()
                config.write_bytes(text)
        if not weights:
            return original(pushed, str(copy), repo_id, *args, **kwargs)
        push = begin_push(pushed, [], kwargs | {"repo_id": repo_id})
        is_pipeline = "model_index.json" in files
        return upload(push, Path(root), is_pipeline, replaces_card=True)  # as diffusers' upload does


def save_and_push(
    original: Callable[..., object],
    pushed: ModelMixin | DiffusionPipeline,
    models: Sequence[torch.nn.Module],
    compress: Compress,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> object:
    """Do the `push_to_hub` of a model, or of a pipeline of `models`, through a temporary folder."""
    arguments = inspect.signature(original).bind(pushed, *args, **kwargs).arguments
    check_format(arguments, compress)
    if not saving.has_settings(models, compress) or not uses_safetensors(arguments):
        return original(pushed, *args, **kwargs)
    push = begin_push(pushed, [SaveSettings.of(model, compress) for model in models], arguments)
    with tempfile.TemporaryDirectory() as root:
        folder = os.path.join(root, (arguments.get("subfolder") or "").strip("/"))
        pushed.save_pretrained(
            folder, variant=arguments.get("variant"), compress=compress, token=arguments.get("token")
        )
        return upload(push, Path(root), is_pipeline=pushed not in models)


def uses_safetensors(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("safe_serialization", True)) and not arguments.get("use_flashpack")


def check_format(arguments: dict[str, Any], compress: Compress) -> None:
    if compress and not uses_safetensors(arguments):
        raise ValueError("compress= needs safetensors; leave out safe_serialization=False and use_flashpack")


def begin_push(
    pushed: object, settings: Iterable[SaveSettings], arguments: dict[str, Any], folder: Path | None = None
) -> Push:
    """Create the repo, which by default is named after `folder`. Like diffusers, ignore arguments that have no use."""
    from huggingface_hub import HfApi

    from ptwm_hf.hub.publishing import Push

    known = {*inspect.signature(Push).parameters, *inspect.signature(HfApi().create_repo).parameters}
    options = {key: value for key, value in arguments.items() if key in known and value is not None}
    if folder:
        options.setdefault("repo_id", folder.absolute().name)
    return saving.begin_push(pushed, settings, options)


def upload(push: Push, folder: Path, is_pipeline: bool, replaces_card: bool = False) -> CommitInfo:
    """Upload all of `folder`. A repo without a card gets diffusers' usual one."""
    from diffusers.utils.hub_utils import load_or_create_model_card, populate_model_card

    def first_card() -> str:
        card = load_or_create_model_card(push.repo, token=push.token, is_pipeline=is_pipeline)
        return populate_model_card(card).content

    return push.upload(folder, Folder(folder).names(), first_card, replaces_card)


def _decoding_state_dict(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Have `model.state_dict()` give plain tensors. A pickle of kept ones would need the plugin, and has no guard."""

    def decode(module: torch.nn.Module, state: dict[str, torch.Tensor], *rest: object) -> None:
        state.update({name: tensor.decoded() for name, tensor in state.items() if is_kept(tensor)})

    return model.register_state_dict_post_hook(decode)


def _warn_if_hidden(destination: Path, family: str) -> None:
    """Warn if compressed weights will be loaded in place of the pickle that was just saved.

    They are not removed, as diffusers leaves plain ones too: a folder often holds the same weights in both formats.
    """
    if any(names.family(name) == family for name in conversion.compressed_files(destination)):
        message = f"{destination} still holds compressed safetensors weights, which will be loaded instead of these"
        warnings.warn(printable(message), stacklevel=2)
