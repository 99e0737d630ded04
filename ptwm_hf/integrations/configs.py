"""Handlers for a config.json that transformers or diffusers reads, writes or pushes without its weights.

The config of a compressed checkpoint holds the guard (`checkpoint.guard`), which stops a library that lacks the plugin.
Programs that use only a config or a tokenizer import this module, so it imports the heavier parts of ours late.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError

from ptwm_hf.checkpoint import names
from ptwm_hf.container.marks import is_marked
from ptwm_hf.errors import CorruptCheckpointError
from ptwm_hf.integrations import patches
from ptwm_hf.integrations.state import LOAD, Load

if TYPE_CHECKING:
    from diffusers import ConfigMixin
    from transformers import PreTrainedConfig

    from ptwm_hf.checkpoint.staging import Watch

Fields = dict[str, Any]

# The config that an auto class has just read for a model, with a watch on its folder from before the read.
_LAST_AUTO_CONFIG: ContextVar[tuple[object, Watch] | None] = ContextVar("ptwm_hf_last_auto_config", default=None)


# Reading


def read_auto_config(original: Callable[..., object], cls: type, /, *args: Any, **kwargs: Any) -> object:
    """Watch the folder from which an auto class of transformers reads a model's config.

    It does so before the model's own `from_pretrained` begins, so a save could come between the two.
    """
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    # A config that the user reads is theirs, to use with whatever weights they like.
    is_for_model = kwargs.get("_from_pipeline") or (kwargs.get("_from_auto") and kwargs.get("return_unused_kwargs"))
    if not is_for_model or not os.path.isdir(str(name)):
        return original(cls, *args, **kwargs)
    from ptwm_hf.integrations import loading

    watch = loading.watch(Load(name, kwargs), "model")
    result = original(cls, *args, **kwargs)
    config = result[0] if isinstance(result, tuple) else result
    _LAST_AUTO_CONFIG.set((config, watch))
    return result


def check_auto_config(config: object) -> None:
    """Raise if an auto class has read `config` for this load, and a save has come since."""
    if last := _LAST_AUTO_CONFIG.get():
        _LAST_AUTO_CONFIG.set(None)
        last_config, watch = last
        if last_config is config:
            watch.check()


def read_diffusers_config(
    original: Callable[..., Fields],
    cls: type[ConfigMixin],
    json_file: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Fields:
    """Read a config of diffusers without its guard, and tell the running load what it said."""
    from ptwm_hf.checkpoint import guard, staging

    fields = original(cls, json_file, *args, **kwargs)
    if not isinstance(fields, dict):
        return fields
    sentence = guard.remove_from_fields(fields)
    if sentence == guard.INTERRUPTED:
        folder = Path(json_file).parent
        staging.recover_for_reading(folder)
        fields = original(cls, json_file, *args, **kwargs)
        sentence = guard.remove_from_fields(fields)
        if sentence == guard.INTERRUPTED:
            raise interrupted_save(folder)
    if sentence:
        patches.require("diffusers", patches.LOADING)
    load = LOAD.get()
    if load and not load.shards:  # `from_single_file` opens its weights first, and then reads another model's config
        load.is_guarded, load.is_quantized = bool(sentence), bool(fields.get(guard.DIFFUSERS_KEY))
    return fields


def interrupted_save(folder: Path) -> CorruptCheckpointError:
    """Return the error for a half-saved folder that cannot be recovered."""
    return CorruptCheckpointError(f"{folder}: its save was interrupted and cannot be completed; save it again")


# Writing


def write_config(
    original: Callable[..., None],
    config: PreTrainedConfig | ConfigMixin,
    json_file_path: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Write a config, with the guard if the weights beside it are compressed.

    It is written under another name first, so neither a kill nor a link to the old config leaves them unguarded.
    """
    path = Path(json_file_path)
    if not _needs_guard(path):
        return original(config, json_file_path, *args, **kwargs)
    from ptwm_hf.checkpoint import guard, staging

    with staging.replacing(path) as draft:
        original(config, draft, *args, **kwargs)
        draft.write_bytes(guard.add(draft.read_bytes()))
    return None


def _needs_guard(config: Path) -> bool:
    """Tell whether this path is a config.json that lies beside compressed weights."""
    if config.name != names.CONFIG:
        return False
    compressed = [file.name for file in config.parent.glob(f"*{names.SUFFIX}") if is_marked(file)]
    if not compressed:
        return False
    # A file of an unusual name may be the weights, or something else that the user has compressed.
    return any(map(names.is_main, compressed)) or (config.is_file() and has_guard(config.read_bytes()))


def has_guard(config: bytes | None) -> bool:
    """Tell whether the text of a config holds the guard."""
    from ptwm_hf.checkpoint import guard

    return config is not None and guard.OPENING.encode() in config


# Pushing


def upload_config(
    original: Callable[..., object],
    config: PreTrainedConfig,
    working_dir: str | os.PathLike[str],
    repo_id: str,
    files_timestamps: dict[str, float],
    *args: Any,
    **kwargs: Any,
) -> object:
    """Push a config of transformers. It gets the guard only if the repo's config has it: the weights there stay."""
    from ptwm_hf.checkpoint import guard

    local = pushed = Path(working_dir, names.CONFIG).read_bytes()
    remote = read_from_repo(repo_id, names.CONFIG, kwargs.get("revision"), kwargs.get("token"))
    if remote is not None:
        pushed = guard.add(local) if has_guard(remote) else guard.remove(local)
    if pushed == local:
        return original(config, working_dir, repo_id, files_timestamps, *args, **kwargs)
    with tempfile.TemporaryDirectory() as folder:  # the local config must stay true to the local weights
        for file in Path(working_dir).iterdir():
            if file.is_file() and file.stat().st_mtime > files_timestamps.get(file.name, 0):
                shutil.copyfile(file, Path(folder, file.name))
        Path(folder, names.CONFIG).write_bytes(pushed)
        return original(config, folder, repo_id, {}, *args, **kwargs)


def read_from_repo(repo: str, name: str, revision: str | None, token: str | bool | None) -> bytes | None:
    """Read a file from the branch that a push goes to. None if it has no such file."""
    branches = [revision, None] if revision else [None]  # a new branch starts from the main one
    for branch in branches:
        with contextlib.suppress(RevisionNotFoundError):
            try:
                return Path(hf_hub_download(repo, name, revision=branch, token=token)).read_bytes()
            except EntryNotFoundError:
                break
    return None
