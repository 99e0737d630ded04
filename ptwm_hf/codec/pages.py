"""Checksummed access to a blob. A blob is a body, then one CRC-32C for each 32 KiB page of the body.

All that parses or decodes gets its bytes from here, so no unverified byte reaches it, and reading
part of a tensor costs only the pages that the part lies in.
"""

from collections.abc import Callable

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import PAGE, Checksum
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.errors import CorruptCheckpointError

# Data is verified and decoded a window at a time, so that the decoder finds it still in the cache.
WINDOW = 4 << 20


def body_size(blob_size: int) -> int:
    """Return the size of a blob without its checksums."""
    pages = -(-blob_size // (PAGE + 4))
    body = blob_size - 4 * pages
    if body <= (pages - 1) * PAGE or not pages:
        raise CorruptCheckpointError(f"{blob_size} bytes is not the size of any blob; it is truncated")
    return body


def sealed_size(body: int) -> int:
    """Return the size of a blob with its checksums."""
    return body + 4 * -(-body // PAGE)


def seal(blob: np.ndarray, engine: Engine) -> None:
    """Fill in the checksums at the end of `blob`."""
    start, body = address(blob), body_size(len(blob))
    engine.run(jobs.CHECKSUM, 0, Checksum(start, body, start + body, 0), -(-body // (4 * PAGE)))


class Pages:
    """A blob's body. `sums` is the table of checksums."""

    def __init__(self, size: int, sums: np.ndarray, engine: Engine) -> None:
        self.size, self.sums, self.engine = size, sums, engine

    def fetch(self, start: int, stop: int) -> np.ndarray:
        """Return bytes `start` to `stop` of the body, verified."""
        raise NotImplementedError

    def verify_all(self) -> None:
        for start in range(0, self.size, WINDOW):
            self.fetch(start, min(start + WINDOW, self.size))

    def _whole_pages(self, start: int, stop: int) -> tuple[int, int]:
        return start - start % PAGE, min(stop + -stop % PAGE, self.size)

    def _verify(self, data: np.ndarray, start: int) -> None:
        job = Checksum(address(data), len(data), address(self.sums) + start // PAGE * 4, 1)
        if self.engine.run(jobs.CHECKSUM, 0, job, -(-len(data) // (4 * PAGE))):
            raise CorruptCheckpointError(
                f"checksum mismatch within bytes {start:,} to {start + len(data):,} of the compressed data; "
                "it is damaged, so download or copy it again"
            )


class MemoryPages(Pages):
    """A blob in memory. `verified` says that its checksums were already checked, or just made."""

    def __init__(self, blob: np.ndarray, engine: Engine, verified: bool = False) -> None:
        size = body_size(len(blob))
        super().__init__(size, blob[size:], engine)
        self.blob, self.is_verified = blob, verified
        if not verified and size <= WINDOW:
            self._verify(blob[:size], 0)
            self.is_verified = True

    def fetch(self, start: int, stop: int) -> np.ndarray:
        if not self.is_verified:
            first, last = self._whole_pages(start, stop)
            self._verify(self.blob[first:last], first)
        return self.blob[start:stop]

    def verify_all(self) -> None:
        if not self.is_verified:
            super().verify_all()
            self.is_verified = True


class MappedPages(MemoryPages):
    """A blob in a mapped file. Each page is verified once, before its first use, and none is touched sooner."""

    def __init__(self, blob: np.ndarray, engine: Engine) -> None:
        size = body_size(len(blob))
        Pages.__init__(self, size, blob[size:].copy(), engine)
        self.blob, self.is_verified = blob, False
        self._is_done = bytearray(-(-size // PAGE))  # for each page

    def fetch(self, start: int, stop: int) -> np.ndarray:
        done, end = self._is_done, -(-stop // PAGE)
        while (first := done.find(0, start // PAGE, end)) >= 0:
            next_done = done.find(1, first, end)
            last = end if next_done < 0 else next_done
            self._verify(self.blob[first * PAGE : min(last * PAGE, self.size)], first * PAGE)
            done[first:last] = b"\1" * (last - first)
            self.is_verified = 0 not in done
        return self.blob[start:stop]


class RemotePages(Pages):
    """A blob that is read piece by piece through `read(start, stop)`."""

    def __init__(self, read: Callable[[int, int], np.ndarray], blob_size: int, engine: Engine) -> None:
        size = body_size(blob_size)
        super().__init__(size, read(size, blob_size), engine)
        self._read = read
        self._recent = (0, np.empty(0, np.uint8))

    def fetch(self, start: int, stop: int) -> np.ndarray:
        first, data = self._recent
        if start < first or stop > first + len(data):
            first, last = self._whole_pages(start, stop)
            data = self._read(first, last)
            self._verify(data, first)
            if len(data) <= 4 * PAGE:  # headers are parsed in many small steps
                self._recent = (first, data)
        return data[start - first : stop - first]
