"""The auto classes read the config before the model's own `from_pretrained` begins, so a save could come between."""

from collections.abc import Callable
from typing import Any

from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import Load
from ptwm_hf.integrations.transformers import AUTO_FACTORY, WATCHING


@patch(AUTO_FACTORY, "_BaseAutoModelClass.from_pretrained", WATCHING)
def from_pretrained(original: Callable[..., object], cls: type, /, *args: Any, **kwargs: Any) -> object:
    from ptwm_hf.integrations import opening

    load = Load(args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs)
    with opening.watch(load, "model").checking():
        return original(cls, *args, **kwargs)
