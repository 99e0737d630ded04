"""Memory between pages that may not be touched, so that a kernel which leaves its buffers crashes the test."""

import ctypes
import mmap

import numpy as np


def between_guards(memory, size, flush_with_end):
    """`size` bytes of a mapping that is `room_for(size)` long, hard against its first or its last page."""
    memory, page = np.frombuffer(memory, np.uint8), mmap.PAGESIZE
    for at in (0, len(memory) - page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + at), page, 0) == 0
    return memory[len(memory) - page - size if flush_with_end else page :][:size]


def room_for(size):
    return -size % mmap.PAGESIZE + size + 2 * mmap.PAGESIZE


def guarded(size, flush_with_end=True):
    return between_guards(mmap.mmap(-1, room_for(size)), size, flush_with_end)
