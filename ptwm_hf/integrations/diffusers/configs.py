"""Handlers that lift the guard from a config as it is read, and keep it as one is written."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptwm_hf.checkpoint import guard, staging
from ptwm_hf.errors import CorruptCheckpointError
from ptwm_hf.integrations.configs import guarding
from ptwm_hf.integrations.diffusers import CONFIGURATION, GUARDING, LOADING
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import LOAD

if TYPE_CHECKING:
    from diffusers import ConfigMixin

Fields = dict[str, Any]


@patch(CONFIGURATION, "ConfigMixin._dict_from_json_file", LOADING)
def read(
    original: Callable[..., Fields],
    cls: type[ConfigMixin],
    json_file: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Fields:
    fields = original(cls, json_file, *args, **kwargs)
    sentence = guard.remove_from_fields(fields) if isinstance(fields, dict) else None
    if sentence == guard.INTERRUPTED:
        staging.recover_for_reading(folder := Path(json_file).parent)
        sentence = guard.remove_from_fields(fields := original(cls, json_file, *args, **kwargs))
        if sentence == guard.INTERRUPTED:
            raise CorruptCheckpointError(f"{folder}: its save was interrupted and cannot be completed; save it again")
    if sentence:
        LOADING.require()
    if (load := LOAD.get()) and not load.shards and isinstance(fields, dict):  # a single file's config is another's
        load.guarded, load.is_quantized = bool(sentence), bool(fields.get(guard.DIFFUSERS_KEY))
    return fields


@patch(CONFIGURATION, "ConfigMixin.to_json_file", GUARDING)
def to_json_file(
    original: Callable[..., None],
    config: ConfigMixin,
    json_file_path: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    with guarding(json_file_path) as path:
        original(config, path, *args, **kwargs)
