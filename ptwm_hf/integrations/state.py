"""What the hooks inside one `from_pretrained` or `save_pretrained` call tell each other.

Both are context variables, so a call on one thread never affects a call on another.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

SETTINGS = "_ptwm_hf"  # the attribute, a plain dictionary, that makes a model save compressed


@dataclass
class Load:
    name: Any
    arguments: dict[str, Any]
    config: Any = None  # the caller's PtwmConfig
    guarded: bool = False  # config.json says that the checkpoint is compressed
    shards: dict[str, Any] = field(default_factory=dict)  # opened and checked, by absolute path
    error: Exception | None = None  # transformers turns some errors into a line of its report

    @property
    def keeps_compressed(self) -> bool:
        return bool(self.config and self.config.keep_compressed)


LOAD: ContextVar[Load | None] = ContextVar("ptwm_hf_load", default=None)
# Called as write(tensors, path, metadata); True if it has written the file.
SHARD_WRITER: ContextVar[Callable[..., bool] | None] = ContextVar("ptwm_hf_shard_writer", default=None)
# Where the user said that a file's base model is now. Disk offload opens files long after the load.
MOVED_BASES: dict[str, str] = {}
