"""Files written by the ptwm and ZipNN packages. We recognise them; only those packages decode them.

`pytorch_model.bin` files, as input to a conversion. They are read with `weights_only=True`.
"""

import importlib
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import xxhash

from ptwm_hf import limits
from ptwm_hf.codec.blob import FOREIGN_MAGIC
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.tensors import element_of
from ptwm_hf.container import header, manifest
from ptwm_hf.container.header import Spec
from ptwm_hf.container.shard import Parsed, PlainShard, Shard
from ptwm_hf.container.source import Source
from ptwm_hf.container.stored import ProducedTensor, StoredTensor
from ptwm_hf.dtypes import BY_NAME
from ptwm_hf.errors import CorruptCheckpointError, UnsupportedFormatError

_ZIPNN_VECTORS = "znn_compressed_vectors"
_PAYLOAD = "__ptwm_payload__"


def open_native(source: Source, engine: Engine) -> Shard | None:
    """A `.ptwm` file, which is not safetensors."""
    head = source.read(0, min(source.size, 9)).tobytes()
    if head.startswith(FOREIGN_MAGIC) and head[8:] != b"{":
        _package("ptwm")
        return _PtwmArchive(source, engine, source.read(0, source.size).tobytes())
    return None


def open_safetensors(source: Source, engine: Engine, parsed: Parsed) -> Shard | None:
    metadata, plain = parsed.header.metadata or {}, PlainShard(source, engine, parsed)
    if _PAYLOAD in parsed.specs or metadata.get("weights_format") == "ptwm-shell":
        _package("ptwm")
        if list(parsed.specs) != [_PAYLOAD]:
            raise CorruptCheckpointError("a ptwm shell must hold its payload and nothing else")
        payload = source.read(*plain.span(_PAYLOAD)).tobytes()
        if xxhash.xxh64_hexdigest(payload) != metadata.get("ptwm_bytes_xxhash64"):
            raise CorruptCheckpointError("checksum mismatch in the ptwm payload; the file is damaged")
        return _PtwmArchive(source, engine, payload)
    for key, package in ((manifest.VECTORS, "ptwm"), (_ZIPNN_VECTORS, "zipnn")):
        if key in metadata:
            return _BlobPerTensor(source, engine, parsed, key, package)
    return None


class _BlobPerTensor(PlainShard):
    def __init__(self, source: Source, engine: Engine, parsed: Parsed, key: str, package: str) -> None:
        super().__init__(source, engine, parsed)
        assert self.metadata
        self._blobs = manifest.parse_vectors(self.metadata.pop(key))
        manifest.check_vectors(self._blobs, self.header)
        magic = FOREIGN_MAGIC if package == "ptwm" else b"ZN"
        for name in self._blobs:
            start, stop = self.span(name)
            if not source.read(start, min(stop, start + 4)).tobytes().startswith(magic):
                raise CorruptCheckpointError(f"tensor {name!r} is not the {package} blob that the metadata says it is")
        self.format, self.specs, self._package = package, self.specs | self._blobs, _package(package)
        self.metadata = {"format": "pt"} | self.metadata

    def open(self, name: str) -> StoredTensor:
        if name not in self._blobs:
            return super().open(name)
        return ProducedTensor(self.source.name, name, self.specs[name], self.engine, lambda: self._decode(name))

    def _decode(self, name: str) -> torch.Tensor:
        blob = self.source.read(*self.span(name))
        if self.format == "ptwm":
            return _guarded(lambda: self._package.Decompressor().decompress(blob.tobytes()))
        return _guarded(lambda: self._package.ZipNN(input_format="torch", threads=1).decompress(blob))


class _PtwmArchive(Shard):
    format = "ptwm"

    def __init__(self, source: Source, engine: Engine, payload: bytes) -> None:
        super().__init__(source, engine)
        self._payload, self.metadata, self.specs = payload, {"format": "pt"}, {}
        core = importlib.import_module("ptwm._rust")  # its public index opens paths only
        for name in _guarded(lambda: core.list_tensor_names(payload)):
            shape, dtype = _guarded(partial(core.decode_tensor_shape, payload, name)) or ((), None)
            if dtype not in BY_NAME:
                raise UnsupportedFormatError(f"tensor {name!r}: the ptwm archive records no known dtype and shape")
            limits.element_count(shape, BY_NAME[dtype].size)
            self.specs[name] = Spec.of(BY_NAME[dtype], tuple(shape))

    def open(self, name: str) -> StoredTensor:
        def decode() -> torch.Tensor:
            return _guarded(lambda: importlib.import_module("ptwm.utils").decode_ptwm_tensor(self._payload, name))

        return ProducedTensor(self.source.name, name, self.specs[name], self.engine, decode)


def _package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        needs = " (it needs Python 3.12 or later)" if name == "ptwm" else ""
        raise UnsupportedFormatError(
            f"it was compressed by the {name} package; install the extra ptwm-hf[{name}] to read it{needs}"
        ) from error


def _guarded(decode: Callable[[], Any]) -> Any:
    try:
        return decode()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # these packages also exit, and panic
        raise CorruptCheckpointError(f"the package that wrote it cannot decode it ({error})") from error


class PickledShard(Shard):
    format = "pytorch"

    def __init__(self, source: Source, engine: Engine) -> None:
        super().__init__(source, engine)
        if source.path is None:
            raise UnsupportedFormatError("a .bin file has no header to read; download it first")
        header.refuse_lookalike(source.read(0, min(source.size, 256)).tobytes())
        try:
            tensors = torch.load(source.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(source.path))
        except Exception as error:
            raise UnsupportedFormatError(
                f"torch.load(weights_only=True) refuses it ({type(error).__name__}): it is damaged, or holds "
                "more than tensors"
            ) from error
        if isinstance(tensors, dict) and any(isinstance(value, torch.Tensor) for value in tensors.values()):
            # Notes such as the epoch, which loaders ignore.
            tensors = {name: v for name, v in tensors.items() if not isinstance(v, int | float | str | None)}
        if not isinstance(tensors, dict) or not all(
            isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()
        ):
            raise UnsupportedFormatError("it is not a state dict of tensors")
        self._tensors, self.metadata = tensors, {"format": "pt"}
        self.specs = {name: Spec.of(element_of(t.dtype), tuple(t.shape)) for name, t in tensors.items()}

    def open(self, name: str) -> StoredTensor:
        return ProducedTensor(self.source.name, name, self.specs[name], self.engine, lambda: self._tensors[name])
