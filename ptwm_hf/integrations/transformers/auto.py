"""The auto classes read the config before the model's own `from_pretrained` begins, so a save could come between."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import Load
from ptwm_hf.integrations.transformers import AUTO_CONFIG, WATCHING

if TYPE_CHECKING:
    from ptwm_hf.checkpoint.staging import Watch

_LAST_READ: ContextVar[tuple[object, Watch] | None] = ContextVar("ptwm_hf_last_config", default=None)


@patch(AUTO_CONFIG, "AutoConfig.from_pretrained", WATCHING)
def read_config(original: Callable[..., object], cls: type, /, *args: Any, **kwargs: Any) -> object:
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    # A config that the user reads is theirs, to use with whatever weights they like.
    is_for_model = kwargs.get("_from_pipeline") or (kwargs.get("_from_auto") and kwargs.get("return_unused_kwargs"))
    if not is_for_model or not os.path.isdir(str(name)):
        return original(cls, *args, **kwargs)
    from ptwm_hf.integrations import opening

    watch = opening.watch(Load(name, kwargs), "model")
    result = original(cls, *args, **kwargs)
    _LAST_READ.set((result[0] if isinstance(result, tuple) else result, watch))
    return result


def check_config(config: object) -> None:
    """Raise if an auto class has read `config` for this load, and a save has come since."""
    if last := _LAST_READ.get():
        _LAST_READ.set(None)
        if last[0] is config:
            last[1].check()
