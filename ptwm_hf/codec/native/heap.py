"""Steers malloc, for speed while weights are decoded and for memory while they are encoded.

Huge pages. Faulting in small pages under fresh output costs more than decoding, so we ask Linux for huge ones. A large
buffer is advised where it lies. A smaller one cannot hold a huge page of its own, but malloc carves consecutive ones
from the same heap. So now and then we advise a stretch of that heap and hand it straight back, untouched. The memory
stays torch's own, which FSDP needs in order to resize it. The advice outlives our buffers, and so affects the whole
process. PTWM_HF_HUGE_PAGES=0 turns it off.

Holes. malloc would put each blob among short-lived buffers of much the same size, and never return the holes that they
leave. So a blob that is to last gets pages of its own, and glibc is asked now and then to return what is free.
"""

import ctypes
import mmap
import os
import platform
import sys

import numpy as np

_LARGE, _STRETCH = 8 << 20, 24 << 20  # glibc serves at most 32 MiB at a time from its heap
_SMALL = 64 << 10
_MADV_HUGEPAGE = 14
_heap_end = 0  # when a stretch was last advised; races between threads only make this inexact
_allocated = 0  # bytes since then

_libc = ctypes.CDLL(None) if sys.platform == "linux" and os.environ.get("PTWM_HF_HUGE_PAGES") != "0" else None
if _libc:
    _libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    _libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_size_t
    _libc.sbrk.argtypes, _libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    _libc.free.argtypes, _libc.free.restype = [ctypes.c_size_t], None

_OWN_PAGES = 64 << 10  # bytes; below this the unused part of the last page would count
_TRIM_EVERY = 32 << 20  # bytes of blobs
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_release_tcmalloc = getattr(_glibc, "MallocExtension_ReleaseFreeMemory", None)
_since_trim = 0  # races between threads only make this inexact


def before_allocating(size: int) -> None:
    """Ask for huge pages under the heap that a medium-sized buffer is about to come from."""
    global _heap_end, _allocated
    if _libc and _SMALL <= size < _LARGE:
        _allocated += size
        if _allocated > _STRETCH // 2 or _libc.sbrk(0) != _heap_end:  # a heap that shrank lost its advice
            stretch = _libc.malloc(_STRETCH)
            after_allocating(stretch, _STRETCH)
            _libc.free(stretch)
            _heap_end, _allocated = _libc.sbrk(0), 0


def after_allocating(start: int, size: int) -> None:
    """Ask for huge pages under a large buffer."""
    if _libc and start and size >= _LARGE:
        skip = -start % mmap.PAGESIZE
        _libc.madvise(start + skip, (size - skip) & -mmap.PAGESIZE, _MADV_HUGEPAGE)


def lasting_copy(data: np.ndarray) -> np.ndarray:
    """Copy a blob that is to last to pages of its own."""
    global _since_trim
    _since_trim += len(data)
    if _since_trim > _TRIM_EVERY:
        trim()
    if len(data) < _OWN_PAGES:
        return data.copy()
    pages = mmap.mmap(-1, len(data), access=mmap.ACCESS_COPY)
    copy = np.frombuffer(pages, np.uint8)
    after_allocating(copy.ctypes.data, len(copy))
    copy[:] = data
    return copy


def trim() -> None:
    """Have malloc return its free memory to the system: glibc's, and tcmalloc's, which vLLM's workers preload."""
    global _since_trim
    _since_trim = 0
    if _glibc:
        _glibc.malloc_trim(0)
    if _release_tcmalloc:
        _release_tcmalloc()
