"""Blobs used where they lie, in a read-only mapping of their file. Every process that maps it shares the pages."""

import mmap
import os
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Protocol

import numpy as np

from ptwm_hf.codec.blob import Blob, check_magic
from ptwm_hf.codec.native.engine import Engine, address, memory_at
from ptwm_hf.codec.pages import MappedPages
from ptwm_hf.container import manifest
from ptwm_hf.container.source import FileSource
from ptwm_hf.errors import CorruptCheckpointError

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
