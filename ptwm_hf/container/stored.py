"""Blobs used where they lie, in a read-only mapping of their file. Every process that maps it shares the pages.

One tensor in a file, read lazily: plain, or as a blob.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any, Protocol

import numpy as np
import torch

from ptwm_hf.codec.blob import Blob, check_magic
from ptwm_hf.codec.levels import Band, Levels
from ptwm_hf.codec.native.engine import Engine, address, has_kernels, memory_at, workspace
from ptwm_hf.codec.nodes.node import BaseWeight, windows
from ptwm_hf.codec.pages import WINDOW, MappedPages, MemoryPages, Pages, RemotePages
from ptwm_hf.codec.tensors import allocate, bytes_of, decode_in_one_call, dtype_of, read_view
from ptwm_hf.container import manifest
from ptwm_hf.container.header import Spec
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.errors import CorruptCheckpointError, UnsupportedFormatError, located

_mapped: "weakref.WeakKeyDictionary[FileSource, MappedFile]" = weakref.WeakKeyDictionary()


class _Sent(Protocol):
    def detach(self) -> int: ...


class MappedFile:
    """It holds the file itself, not its name, so replacing or deleting the file changes nothing here."""

    def __init__(self, descriptor: int, size: int) -> None:
        """Takes over `descriptor`."""
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        pages = np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
        self.data = memory_at(address(pages), size, owner=pages)  # torch takes no read-only array

    @staticmethod
    def of(source: FileSource) -> "MappedFile":
        if source not in _mapped:
            descriptor = source.descriptor()
            _mapped[source] = MappedFile(os.dup(descriptor.fileno()), source.size)
        return _mapped[source]

    def __reduce__(self) -> tuple[object, ...]:
        """For multiprocessing, which passes the open file on."""
        return _received, (DupFd(self._descriptor), len(self.data))


def _received(descriptor: _Sent, size: int) -> MappedFile:
    return MappedFile(descriptor.detach(), size)


@dataclass(frozen=True)
class MappedBlob:
    """Where a blob lies, and the checksum that the header gives it. None of it is read before `parse`."""

    file: MappedFile
    start: int
    size: int
    checksum: str

    def parse(self) -> Blob:
        data = self.file.data[self.start : self.start + self.size]
        check_magic(data[:5].tobytes())
        pages = MappedPages(data, Engine.default())
        if manifest.checksum(pages.sums) != self.checksum:
            raise CorruptCheckpointError("checksum mismatch: this is not the data that was saved under this name")
        return Blob(pages)


class StoredTensor:
    """Every error names the file and the tensor."""

    def __init__(self, file: str, name: str, spec: Spec, engine: Engine) -> None:
        self.name, self.spec, self.size, self.engine = name, spec, spec.size, engine
        self.description, self.located = file, located(file, name)

    def _read(self, start: int, stop: int, out: int) -> None:
        raise NotImplementedError

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        with self.located:
            out = bytes_of(allocate((stop - start,), torch.uint8))
            self._read(start, stop, address(out))
            return out

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        """Elements `start` to `stop`, to the start of the contiguous CPU tensor `out`."""
        with self.located:
            self._read(start * self.spec.element.size, stop * self.spec.element.size, out.data_ptr())

    def tensor(self) -> torch.Tensor:
        with self.located:
            out = allocate(self.spec.shape, self._dtype())
            self._read(0, self.size, out.data_ptr())
            return out

    def levels(self) -> Levels | None:
        """The integers and steps, if the values were rounded to such."""
        return None

    def __getitem__(self, index: Any) -> torch.Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(int(part) if isinstance(part, np.integer) else part for part in parts)
        if all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in parts):
            return self.tensor()[index]
        if not all(part is None or part is Ellipsis or type(part) in (int, slice) for part in parts):
            return self.tensor()[index]
        with self.located:
            return read_view(self._read, torch.empty(self.spec.shape, dtype=self._dtype(), device="meta")[parts])

    def verify(self) -> None:
        """Check every checksum, and decode everything, a window at a time."""
        for start, stop in windows(0, max(self.size, 1), 4 * WINDOW):
            self.read_bytes(start, min(stop, self.size))

    def _dtype(self) -> torch.dtype:
        if self.spec.is_opaque:
            raise UnsupportedFormatError(f"torch has no {self.spec.tag} tensor of shape {list(self.spec.file_shape)}")
        return dtype_of(self.spec.element)


class PlainTensor(StoredTensor):
    """`checksums` is None in a file that has none."""

    def __init__(
        self, source: Source, name: str, spec: Spec, engine: Engine, offset: int, checksums: str | None
    ) -> None:
        super().__init__(source.name, name, spec, engine)
        self._source, self._offset, self._checksums = source, offset, checksums

    def _read(self, start: int, stop: int, out: int) -> None:
        if start == stop:
            return
        target = memory_at(out, stop - start)
        if self._checksums is None:
            self._source.read_into(self._offset + start, target, self.engine if has_kernels() else None)
            return
        for low, high in windows(start, stop, manifest.PLAIN_CHUNK):
            number = low // manifest.PLAIN_CHUNK
            first = number * manifest.PLAIN_CHUNK
            chunk = self._source.read(self._offset + first, self._offset + min(first + manifest.PLAIN_CHUNK, self.size))
            if not self._checksums.startswith(manifest.checksum(chunk), number * manifest.DIGITS):
                raise CorruptCheckpointError("checksum mismatch; the file is damaged, so download or copy it again")
            target[low - start : high - start] = chunk[low - first : high - first]


class CodedTensor(StoredTensor):
    def __init__(
        self,
        source: Source,
        name: str,
        spec: Spec,
        engine: Engine,
        span: tuple[int, int],
        checksum: str,
        find_base: Callable[[], BaseWeight],
    ) -> None:
        super().__init__(source.name, name, spec, engine)
        self._source, self._offset, self.stored_size = source, span[0], span[1] - span[0]
        self._checksum, self._find_base = checksum, find_base
        self._remote: Blob | None = None

    def load_blob(self) -> Blob:
        """The whole blob, in memory and verified."""
        with self.located:
            return self._load()

    def levels(self) -> Levels | None:
        with self.located:
            found = self._lazy().levels(self.engine)
        if found is None:
            return None

        def band(number: int) -> Band:
            with self.located:
                return found.band(number)

        return found._replace(band=band)

    def mapped(self) -> MappedBlob:
        assert isinstance(self._source, FileSource)
        return MappedBlob(MappedFile.of(self._source), self._offset, self.stored_size, self._checksum)

    def tensor(self) -> torch.Tensor:
        if self.stored_size <= WINDOW:
            with self.located:
                data = memory_at(workspace("blob", WINDOW), self.stored_size)
                self._source.read_into(self._offset, data, self.engine)
                if manifest.blob_checksum(data) == self._checksum:
                    tensor = decode_in_one_call(address(data), len(data), self.engine, (self._dtype(), self.spec.shape))
                    if tensor is not None:
                        return tensor
        return super().tensor()

    def verify(self) -> None:
        with self.located:
            self._lazy().pages.verify_all()
        super().verify()

    def _read(self, start: int, stop: int, out: int) -> None:
        at_once = stop - start == self.size and self.stored_size <= WINDOW
        (self._load() if at_once else self._lazy()).read(start, stop, out, self.engine)

    def _load(self) -> Blob:
        data = self._source.read(self._offset, self._offset + self.stored_size, self.engine)
        check_magic(data[:5].tobytes())
        pages = MemoryPages(data, self.engine)
        pages.verify_all()
        return self._parse(pages)

    def _lazy(self) -> Blob:
        if self._remote is None:
            source, offset, engine = (
                self._source,
                self._offset,
                self.engine,
            )  # not `self`: a cycle would keep the file open
            check_magic(source.read(offset, offset + min(self.stored_size, 5)).tobytes())
            self._remote = self._parse(
                RemotePages(
                    lambda start, stop: source.read(offset + start, offset + stop, engine), self.stored_size, engine
                )
            )
        return self._remote

    def _parse(self, pages: Pages) -> Blob:
        if manifest.checksum(pages.sums) != self._checksum:
            raise CorruptCheckpointError("checksum mismatch: this is not the data that was saved under this name")
        blob = Blob(pages, self._find_base)
        if (blob.element, blob.shape) != self.spec[:2]:
            raise CorruptCheckpointError("its blob and the header disagree about its dtype or shape")
        return blob


class ProducedTensor(StoredTensor):
    """A tensor that something else yields whole: another package's decoder, or a pickle."""

    def __init__(self, file: str, name: str, spec: Spec, engine: Engine, produce: Callable[[], torch.Tensor]) -> None:
        super().__init__(file, name, spec, engine)
        self._produce = produce
        self._held: np.ndarray | None = None

    def _read(self, start: int, stop: int, out: int) -> None:
        data = self._held
        if data is None:
            tensor = self._produce()
            if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.shape) != (self._dtype(), self.spec.shape):
                raise CorruptCheckpointError("it decodes to another dtype or shape than the header states")
            data = bytes_of(tensor)
        if stop > start:
            memory_at(out, stop - start)[:] = data[start:stop]
        self._held = data if stop < self.size else None  # a reader in windows will be back
