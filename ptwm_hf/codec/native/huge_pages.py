"""Asks Linux for huge pages under fresh output, because faulting in small ones costs more than decoding.

A large buffer is advised where it lies. A smaller one cannot hold a huge page of its own, but malloc
carves consecutive ones from the same heap. So now and then we advise a stretch of that heap and hand it
straight back, untouched. The memory stays torch's own, which FSDP needs in order to resize it.

Huge pages are the slower kind when the kernel must compact memory to find one, or when a hypervisor
has reclaimed the free ones. So one fault is timed, and if it is slow the advice is taken back for a while.
"""

import ctypes
import mmap
import sys
import time

_LARGE, _STRETCH = 8 << 20, 24 << 20  # glibc serves at most 32 MiB at a time from its heap
_PAUSE = 256 << 20
_SMALL = 64 << 10
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15
_SLOW_FAULT = 1e-3  # seconds; about what 512 small faults take
_heap_end = 0  # when a stretch was last advised; races between threads only make this inexact
_allocated = 0  # bytes since then
_paused = 0  # bytes to go before huge pages are tried again

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
if _libc:
    _libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    _libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_size_t
    _libc.sbrk.argtypes, _libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    _libc.free.argtypes, _libc.free.restype = [ctypes.c_size_t], None


def before_allocating(size: int) -> None:
    global _heap_end, _allocated, _paused
    _paused = max(_paused - size, 0)
    if _libc and not _paused and _SMALL <= size < _LARGE:
        _allocated += size
        if _allocated > _STRETCH // 2 or _libc.sbrk(0) != _heap_end:  # a heap that shrank lost its advice
            stretch = _libc.malloc(_STRETCH)
            after_allocating(stretch, _STRETCH)
            _libc.free(stretch)
            _heap_end, _allocated = _libc.sbrk(0), 0


def after_allocating(start: int, size: int) -> None:
    """The memory must be uninitialised: one byte of it is written."""
    global _paused
    if _libc and not _paused and start and size >= _LARGE:
        skip = -start % mmap.PAGESIZE
        region = start + skip, (size - skip) & -mmap.PAGESIZE
        _libc.madvise(*region, _MADV_HUGEPAGE)
        began = time.perf_counter()
        ctypes.c_uint8.from_address(start + size // 2).value = 0
        if time.perf_counter() - began > _SLOW_FAULT:
            _libc.madvise(*region, _MADV_NOHUGEPAGE)
            _paused = _PAUSE
