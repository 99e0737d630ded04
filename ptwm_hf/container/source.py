"""Where a file's bytes come from.

Files are read, never mapped: mapped bytes can change after their checksum was verified, a truncated
mapping kills the process, and mapped pages count against its memory.
"""

import ctypes
import errno
import os
import stat
import threading
import weakref
from pathlib import Path
from typing import ClassVar

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import Read
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.errors import CorruptCheckpointError, PtwmError

_PREAD = ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value if os.name == "posix" else None
_WORTH_THREADS = 128 << 10


class Source:
    """Random access to `size` bytes, from any thread. `path` is set if they are a local file."""

    name: str
    size: int
    path: str | None = None
    modified = 0  # in nanoseconds
    identity: tuple[int, int] | None = None  # a local file's device and inode

    def is_current(self) -> bool:
        """Whether the name that it was opened by still leads to these bytes."""
        return True

    def release(self) -> None:
        """Close the file for now. It is opened again if it is read."""

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        raise NotImplementedError

    def read(self, start: int, stop: int, engine: Engine | None = None) -> np.ndarray:
        """With an `engine`, its threads may share the copying."""
        heap.before_allocating(stop - start)
        try:
            out = np.empty(stop - start, np.uint8)
        except MemoryError:
            raise PtwmError(f"not enough memory to read {stop - start:,} bytes") from None
        self.read_into(start, out, engine)
        return out


class MemorySource(Source):
    def __init__(self, data: bytes, name: str = "<bytes>") -> None:
        self._data = np.frombuffer(data, np.uint8)
        self.name, self.size = name, len(self._data)

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        out[:] = self._data[start : start + len(out)]


class Descriptor:
    """An open file. It closes once nothing refers to it, and so never under a thread that reads it."""

    def __init__(self, path: str) -> None:
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.status, self.position_lock = os.fstat(self.fileno()), threading.Lock()

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def fileno(self) -> int:
        return self.file.fileno()


class FileSource(Source):
    """Keeps the file open while anything refers to it, so replacing the file does not disturb a reader.

    Past half of the process's limit on open files, the oldest let go. They open their file again when they are
    read, and refuse it if it is another by then.
    """

    _holders: ClassVar[dict[int, "weakref.ref[FileSource]"]] = {}

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(os.fsdecode(path))
        mode = os.stat(self.name).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "Is a folder, not a weight file", self.name)
        if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
            raise CorruptCheckpointError(f"{self.name}: it is not a regular file")
        self.path, self._place = os.path.abspath(self.name), str(Path(self.name).absolute())  # keeps "link/.."
        self._descriptor: Descriptor | None = None
        self._status = (descriptor := Descriptor(self.name)).status
        self._hold(descriptor)
        self.size, self.modified = self._status.st_size, self._status.st_mtime_ns
        self.identity = self._status.st_dev, self._status.st_ino

    def __del__(self) -> None:
        self._holders.pop(id(self), None)

    @classmethod
    def let_go(cls, *paths: str | os.PathLike[str]) -> None:
        """Have this process's readers of these files close them."""
        files = [os.stat(path) for path in paths if os.path.exists(path)]
        for key, holder in cls._holders.copy().items():
            if (source := holder()) and any(os.path.samestat(source._status, file) for file in files):
                cls._release(key)

    def descriptor(self) -> Descriptor:
        """Hold on to the result for as long as its `fileno` is in use."""
        if descriptor := self._descriptor:
            return descriptor
        try:
            descriptor = Descriptor(self._place)
        except FileNotFoundError:
            raise PtwmError("the file was moved or deleted while it was read") from None
        if not self._is_unchanged(descriptor.status):
            raise PtwmError("the file was replaced while it was read: a save is running; open it again")
        return self._hold(descriptor)

    def release(self) -> None:
        self._release(id(self))

    def is_current(self) -> bool:
        try:
            return self._is_unchanged(os.stat(self._place))
        except FileNotFoundError:
            return False

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        descriptor = self.descriptor()
        if engine and engine.threads > 1 and _PREAD and len(out) >= _WORTH_THREADS:
            per_item = min(-(-len(out) // engine.threads), 1 << 30)
            job = Read(_PREAD, descriptor.fileno(), start, len(out), per_item, address(out))
            if not engine.run(jobs.READ, 0, job, -(-len(out) // per_item)):
                return
        done = 0
        while done < len(out):
            piece = out[done : done + (1 << 30)].data
            if hasattr(os, "preadv"):
                count = os.preadv(descriptor.fileno(), [piece], start + done)
            else:
                with descriptor.position_lock:
                    descriptor.file.seek(start + done)
                    count = descriptor.file.readinto(piece)
            if not count:
                raise CorruptCheckpointError("the file was truncated while it was open")
            done += count

    def _is_unchanged(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns, status.st_ino) == (self.size, self.modified, self._status.st_ino)

    def _hold(self, descriptor: Descriptor) -> Descriptor:
        most = (os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 8192) // 2
        if 0 < most <= len(self._holders):
            for key in list(self._holders)[: -most // 2]:
                self._release(key)
        self._descriptor, self._holders[id(self)] = descriptor, weakref.ref(self)
        return descriptor

    @classmethod
    def _release(cls, key: int) -> None:
        if (holder := cls._holders.pop(key, None)) and (source := holder()):
            source._descriptor = None
