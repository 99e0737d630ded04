"""The load or save that is running, which one handler sets and the handlers below it read.

It is held in context variables, so a call on one thread never affects a call on another.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ptwm_hf.errors import PtwmError

if TYPE_CHECKING:
    import torch

    from ptwm_hf.config import PtwmConfig
    from ptwm_hf.container.shard import Shard
    from ptwm_hf.container.stored import StoredTensor
    from ptwm_hf.save_settings import Compress

    # write(tensors, path, metadata) returns False to leave the file to safetensors.
    ShardWriter = Callable[[dict[str, torch.Tensor], str | os.PathLike[str], dict[str, str] | None], bool]

T = TypeVar("T")

LOAD: ContextVar[Load | None] = ContextVar("ptwm_hf_load", default=None)
# What `safetensors.torch.save_file` offers each file to.
SHARD_WRITER: ContextVar[ShardWriter | None] = ContextVar("ptwm_hf_shard_writer", default=None)
# The `compress=` for saves that are not given one: a pipeline's for its components, or `PtwmCallback`'s.
COMPRESS: ContextVar[Compress] = ContextVar("ptwm_hf_compress", default=None)
# Whether Trainer will push what is being saved.
WILL_BE_PUSHED: ContextVar[bool] = ContextVar("ptwm_hf_will_be_pushed", default=False)

_RUN_MODE = "PTWM_HF_RUN"  # the environment variable that holds the option of `ptwm-hf run`


@dataclass
class Load:
    """One call of `from_pretrained` or `from_single_file`."""

    name: str | os.PathLike[str] | None  # of the checkpoint
    arguments: dict[str, Any]  # the call's keyword arguments
    config: PtwmConfig | None = None
    is_config_from_run: bool = False  # `ptwm-hf run` gave the config, which then affects only memory
    is_quantized: bool = False  # the checkpoint's config.json names a quantization of its own
    is_guarded: bool = False  # the checkpoint's config.json says that it is compressed
    shards: dict[str, Shard] = field(default_factory=dict)  # opened and checked, by absolute path
    error: Exception | None = None  # to raise at the end: transformers turns some errors into a line of its report
    # Is asked first whenever the loader reads a whole tensor. It returns None to have the tensor decoded.
    read_kept: Callable[[StoredTensor, torch.device], torch.Tensor | None] | None = None

    @property
    def keeps_compressed(self) -> bool:
        return bool(self.config and self.config.keep_compressed)

    def shard_at(self, path: str | os.PathLike[str]) -> Shard | None:
        return self.shards.get(os.path.abspath(path))

    def apply_run_options(self) -> None:
        """Give a load that has no config the one that `ptwm-hf run` was asked for."""
        mode = os.environ.get(_RUN_MODE)
        if mode and self.config is None:
            from ptwm_hf.config import PtwmConfig

            self.config = PtwmConfig(keep_compressed=True, fused=(mode == "fused"), mmap=True)
            self.is_config_from_run = True

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Note the error of a read in `error`, and pass it on."""
        try:
            yield
        except (PtwmError, OSError) as error:
            self.error = error
            raise


def run_environment(base: Mapping[str, str], keep_compressed: bool, fused: bool) -> dict[str, str]:
    """Return the environment in which every Python imports the plugin, and applies the options of `ptwm-hf run`."""
    mode = "keep_compressed" if keep_compressed else ""
    if fused:
        mode = "fused"
    search_path = [os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")]
    if base.get("PYTHONPATH"):
        search_path.append(base["PYTHONPATH"])
    return {**base, _RUN_MODE: mode, "PYTHONPATH": os.pathsep.join(search_path)}


@contextlib.contextmanager
def temporarily_set(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the time of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
