"""Handlers for a config that is saved or pushed alone, which transformers would strip of the guard."""

from __future__ import annotations

import os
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
    with guarding(json_file_path):
        original(config, json_file_path, *args, **kwargs)


@patch(CONFIGURATION, "PreTrainedConfig._upload_modified_files", GUARDING)
def upload(
    original: Callable[..., object],
    config: PreTrainedConfig,
    working_dir: str | os.PathLike[str],
    repo_id: str,
    *args: Any,
    **kwargs: Any,
) -> object:
    """The repo's weights stay, so the pushed config has the guard if the repo's own has."""
    from ptwm_hf.checkpoint import guard

    path = Path(working_dir, names.CONFIG)
    local = path.read_bytes()
    remote = config_of(repo_id, kwargs.get("revision"), kwargs.get("token"))
    if remote is None:
        return original(config, working_dir, repo_id, *args, **kwargs)
    try:
        path.write_bytes(guard.add(local) if guard.OPENING.encode() in remote else guard.remove(local))
        return original(config, working_dir, repo_id, *args, **kwargs)
    finally:
        path.write_bytes(local)
