"""What the hooks of different libraries share: features, and the load or save that is running.

A running call is held in a context variable, so a call on one thread never affects a call on another.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ptwm_hf.errors import PtwmError
from ptwm_hf.integrations.mechanism import Feature

if TYPE_CHECKING:
    import torch

    from ptwm_hf.api.settings import Compress
    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.container.shard import Shard
    from ptwm_hf.container.stored import StoredTensor

    # write(tensors, path, metadata): True if it has written the file.
    ShardWriter = Callable[[dict[str, torch.Tensor], str | os.PathLike[str], dict[str, str] | None], bool]

READING = Feature("reading compressed files through safetensors")
WRITING = Feature("writing compressed files through safetensors")
SAVING_KEPT = Feature("saving weights that are kept compressed")


@dataclass
class Load:
    name: str | os.PathLike[str] | None
    arguments: dict[str, Any]
    config: PtwmConfig | None = None  # the caller's
    is_default: bool = False  # the config is that of `ptwm-hf run`, so it has no say in how the model saves
    is_quantized: bool = False  # the checkpoint's config names a quantization of its own
    guarded: bool = False  # config.json says that the checkpoint is compressed
    shards: dict[str, Shard] = field(default_factory=dict)  # opened and checked, by absolute path
    error: Exception | None = None  # transformers turns some errors into a line of its report
    # Asked first whenever the loader reads a whole tensor. It returns None to have the tensor decoded.
    keep: Callable[[StoredTensor, torch.device], torch.Tensor | None] | None = None

    @property
    def keeps_compressed(self) -> bool:
        return bool(self.config and self.config.keep_compressed)

    def shard_at(self, path: str | os.PathLike[str]) -> Shard | None:
        return self.shards.get(os.path.abspath(path))

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (PtwmError, OSError) as error:
            self.error = error
            raise


LOAD: ContextVar[Load | None] = ContextVar("ptwm_hf_load", default=None)
SHARD_WRITER: ContextVar[ShardWriter | None] = ContextVar("ptwm_hf_shard_writer", default=None)
# Whether Trainer will push what is being saved.
IS_PUBLISHED: ContextVar[bool] = ContextVar("ptwm_hf_is_published", default=False)
# The `compress=` of a pipeline's save, which diffusers does not pass on to the components.
COMPRESS: ContextVar[Compress] = ContextVar("ptwm_hf_compress", default=None)
