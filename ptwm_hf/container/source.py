"""Where a file's bytes come from.

Files are read, never mapped: mapped bytes can change after their checksum was verified, a truncated
mapping kills the process, and mapped pages count against its memory.
"""

import ctypes
import errno
import os
import stat
import threading

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import Read
from ptwm_hf.codec.native import huge_pages
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.errors import CorruptCheckpointError, PtwmError

_PREAD = ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value if os.name == "posix" else None
_WORTH_THREADS = 128 << 10


class Source:
    """Random access to `size` bytes, from any thread. `path` is set if they are a local file."""

    name: str
    size: int
    path: str | None = None

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        raise NotImplementedError

    def read(self, start: int, stop: int, engine: Engine | None = None) -> np.ndarray:
        """With an `engine`, its threads may share the copying."""
        huge_pages.before_allocating(stop - start)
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


class FileSource(Source):
    """Keeps the file open while anything refers to it, so replacing the file does not disturb a reader."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(os.fsdecode(path))
        self.path = os.path.abspath(self.name)
        mode = os.stat(self.name).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "Is a folder, not a weight file", self.name)
        if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
            raise CorruptCheckpointError(f"{self.name}: it is not a regular file")
        self._file = open(self.name, "rb", buffering=0)  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size
        self._position_lock = threading.Lock()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        if engine and engine.threads > 1 and _PREAD and len(out) >= _WORTH_THREADS:
            per_item = min(-(-len(out) // engine.threads), 1 << 30)
            job = Read(_PREAD, self._file.fileno(), start, len(out), per_item, address(out))
            if not engine.run(jobs.READ, 0, job, -(-len(out) // per_item)):
                return
        done = 0
        while done < len(out):
            piece = out[done : done + (1 << 30)].data
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [piece], start + done)
            else:
                with self._position_lock:
                    self._file.seek(start + done)
                    count = self._file.readinto(piece)
            if not count:
                raise CorruptCheckpointError("the file was truncated while it was open")
            done += count
