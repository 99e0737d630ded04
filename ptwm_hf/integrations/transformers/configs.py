"""Handlers for a config that is saved or pushed alone, which transformers would strip of the guard."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptwm_hf.checkpoint import names
from ptwm_hf.integrations.configs import config_of, guarding
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.transformers import CONFIGURATION, GUARDING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@patch(CONFIGURATION, "PreTrainedConfig.to_json_file", GUARDING)
def to_json_file(
    original: Callable[..., None],
    config: PreTrainedConfig,
    json_file_path: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    with guarding(json_file_path) as path:
        original(config, path, *args, **kwargs)


@patch(CONFIGURATION, "PreTrainedConfig._upload_modified_files", GUARDING, uses=("files_timestamps",))
def upload(
    original: Callable[..., object],
    config: PreTrainedConfig,
    working_dir: str | os.PathLike[str],
    repo_id: str,
    files_timestamps: dict[str, float],
    *args: Any,
    **kwargs: Any,
) -> object:
    """The repo's weights stay, so the pushed config has the guard if the repo's own has."""
    from ptwm_hf.checkpoint import guard

    local = text = Path(working_dir, names.CONFIG).read_bytes()
    if (remote := config_of(repo_id, kwargs.get("revision"), kwargs.get("token"))) is not None:
        text = guard.add(local) if guard.OPENING.encode() in remote else guard.remove(local)
    if text == local:
        return original(config, working_dir, repo_id, files_timestamps, *args, **kwargs)
    with tempfile.TemporaryDirectory() as folder:  # the local config must stay true to the local weights
        for file in Path(working_dir).iterdir():
            if file.is_file() and file.stat().st_mtime > files_timestamps.get(file.name, 0):
                shutil.copyfile(file, Path(folder, file.name))
        Path(folder, names.CONFIG).write_bytes(text)
        return original(config, folder, repo_id, {}, *args, **kwargs)
