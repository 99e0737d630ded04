"""`safe_open`, `load_file` and `save_file`: the safetensors interface, for compressed files."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from safetensors import SafetensorError

from ptwm_hf import progress
from ptwm_hf.api import is_kept
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.staging import replacing
from ptwm_hf.checkpoint.weight_sets import Opener
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import bytes_of, check_dense, element_of
from ptwm_hf.container.header import Spec
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource, MemorySource
from ptwm_hf.container.stored import StoredTensor
from ptwm_hf.container.writer import Compression, Item, write_compressed
from ptwm_hf.errors import PtwmError, UnsupportedFormatError, also
from ptwm_hf.hub import bases

PathLike = str | os.PathLike[str]
Device = str | int | torch.device
_HOW_TO_KEEP = (
    "This lossy file was decoded, so it takes the memory of the plain one. To keep it small, load it with "
    "load_file(..., keep_compressed=True), and pass that to load_state_dict(..., assign=True)"
)


class SafeSlice:
    """A tensor that is not read yet. Indexing it decodes only the blocks that the index touches."""

    def __init__(self, stored: StoredTensor, file: "SafeFile") -> None:
        self.stored, self.target_device, self._as_numpy = stored, file.device, file.as_numpy

    def get_shape(self) -> list[int]:
        return list(self.stored.spec.file_shape)

    def get_dtype(self) -> str:
        return self.stored.spec.tag or self.stored.spec.element.name.upper()

    def __getitem__(self, index: Any) -> Any:
        tensor = self.read_whole() if index is Ellipsis else self.stored[index].to(self.target_device)
        return _as_array(tensor) if self._as_numpy else tensor

    def read_whole(self) -> torch.Tensor:
        if self.target_device.type == "cpu":
            return self.stored.tensor()
        from ptwm_hf.api.keeping import decode_to_device

        return decode_to_device(self.stored, self.target_device)


class SafeFile:
    """An open weight file. It is safe to use from several threads, and in forked or spawned workers."""

    stands_in_for = "safe_open"  # so that `isinstance(file, safetensors.safe_open)` holds for the patched name

    def __init__(
        self,
        shard: Shard,
        framework: str = "pt",
        device: Device | None = "cpu",
        *,
        backend: str = "mmap",
        opener: Callable[[], Opener] = bases.opener,
        **options: object,
    ) -> None:
        """`opener` gives what `shard` was opened with. A pickle of this handle opens the file again with it."""
        if framework not in ("pt", "torch", "pytorch", "np", "numpy"):
            raise UnsupportedFormatError(f"{shard.source.name}: ptwm_hf reads torch and NumPy, not {framework!r}")
        if backend not in ("mmap", "pread"):
            raise PtwmError(f"backend must be 'mmap' or 'pread', not {backend!r}")
        self._shard: Shard | None = shard
        self._backend, self._opener = backend, opener
        self.as_numpy = framework in ("np", "numpy")
        try:
            self.device = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise also(error, SafetensorError) from None
        if self.as_numpy and self.device.type != "cpu":
            raise PtwmError(f"NumPy has no device {self.device}")

    def __enter__(self) -> "SafeFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._shard = None  # the file closes once the slices taken from it are gone too

    def __reduce__(self) -> tuple[Any, ...]:
        framework = "np" if self.as_numpy else "pt"
        return reopen, (self._opened.source.path, framework, self.device, self._backend, self._opener)

    def keys(self) -> list[str]:
        return sorted(self._opened.specs)

    def offset_keys(self) -> list[str]:
        return list(self._opened.specs)

    def metadata(self) -> dict[str, str] | None:
        """Return the file's own metadata, without the keys that describe its compression."""
        return None if self._opened.metadata is None else dict(self._opened.metadata)

    def get_slice(self, name: str) -> SafeSlice:
        if name not in self._opened.specs:
            error = PtwmError(f"{self._opened.source.name}: it has no tensor {name!r}")
            raise error if isinstance(name, str) else also(error, TypeError)
        return SafeSlice(self._opened.open(name), self)

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        self.check_memory()
        return {name: self.get_tensor(name) for name in self._opened.specs}

    def check_memory(self) -> None:
        """Raise if all tensors together could not fit in this machine's memory."""
        shard = self._opened
        if self.device.type == "cpu" and shard.plain_size > psutil.virtual_memory().total:
            raise PtwmError(
                f"{shard.source.name}: it decodes to {shard.plain_size:,} bytes, more than this machine's memory; "
                "read it in parts with safe_open"
            )

    @property
    def _opened(self) -> Shard:
        if self._shard is None:
            raise PtwmError("the file is closed")
        return self._shard


def safe_open(
    filename: PathLike,
    framework: str = "pt",
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    base_model: PathLike | None = None,
) -> SafeFile:
    """Open a compressed or plain safetensors file lazily, as `safetensors.safe_open` does.

    `base_model` says where the base is now, if the file stores differences from one. Either `backend` reads
    the file, because mapped bytes could change after they were verified.
    """
    return reopen(filename, framework, device, backend, bases.opener_factory(base_model))


def reopen(filename: PathLike, framework: str, device: Device, backend: str, opener: Callable[[], Opener]) -> SafeFile:
    """Open a file with all of a handle's arguments. Pickles name this function, so it stays where it is."""
    return SafeFile(opener().lone_shard(FileSource(filename)), framework, device, backend=backend, opener=opener)


def load_file(
    filename: PathLike,
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    base_model: PathLike | None = None,
    keep_compressed: bool = False,
    mmap: bool = False,
) -> dict[str, torch.Tensor]:
    """Return all tensors of a compressed or plain safetensors file.

    With `keep_compressed` its matrices stay compressed, for `load_state_dict(assign=True)`.
    With `mmap` too, they stay in the file.
    """
    if mmap and not keep_compressed:
        raise ValueError("mmap=True needs keep_compressed=True")
    with safe_open(filename, "pt", device, backend=backend, base_model=base_model) as file:
        if not keep_compressed:
            if (manifest := file._opened.manifest) and manifest.recipe.lossy:
                progress.advise_once(_HOW_TO_KEEP)
            return file.get_tensors()
        from ptwm_hf.api.keeping import read_kept

        return read_kept(file._opened, file.device, mmap)


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: PathLike | None = None,
    metadata: dict[str, str] | None = None,
    method: str = "huffman",
    *,
    path: PathLike | None = None,
) -> None:
    """Write `tensors` to a compressed safetensors file, which replaces `filename` only once it is whole.

    The tensors may be non-contiguous, share memory, and have any dense dtype. `path` is another name for `filename`.
    """
    target = path if filename is None else filename
    if target is None or (filename is not None and path is not None):
        raise TypeError("save_file() takes exactly one of filename and path")
    how, items = Compression(Recipe(method), Engine.default()), items_of(tensors)
    destination = Path(target).expanduser()
    try:
        with replacing(destination, Safeguard(bases.opener(), entries=[destination.name])) as draft:
            write_compressed(draft, items, metadata, how, lambda size: None)
    except OSError as error:
        raise also(error, SafetensorError).with_traceback(error.__traceback__) from None


def open_shard(filename: PathLike, base_model: PathLike | None = None) -> Shard:
    """Open and check one weight file, of any format."""
    return bases.opener(base_model).lone_shard(FileSource(filename))


def shard_of_bytes(data: bytes) -> Shard:
    """Open and check a weight file that is held in memory."""
    return bases.opener().shard(MemorySource(data))


def items_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Item]:
    """Check the tensors, and describe them for the writer. Errors have the types that safetensors' own have too."""
    if not isinstance(tensors, Mapping):
        raise also(
            TypeError(f"tensors must be a dictionary of names and tensors, not {type(tensors).__name__}"), ValueError
        )
    items = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise also(ValueError(f"tensor names must be strings, not {type(name).__name__}"), TypeError)
        try:
            check_dense(tensor)
            spec = Spec.of(element_of(tensor.dtype), tuple(tensor.shape))
        except (TypeError, ValueError) as error:
            raise also(type(error)(f"tensor {name!r}: {error}"), ValueError) from None
        items[name] = _item_of(spec, tensor)
    return items


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """Convert to NumPy by the dtype's name, because NumPy knows bfloat16 and float8 once ml_dtypes is imported."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _item_of(spec: Spec, tensor: torch.Tensor) -> Item:
    """Describe one tensor for the writer. A kept one also offers its blob, so that it is not encoded again."""
    if is_kept(tensor):
        from ptwm_hf.nn import own_layout

        if layout := own_layout(tensor):
            return Item(spec, partial(bytes_of, tensor), layout.blob, layout.levels())
    return Item(spec, partial(bytes_of, tensor))
