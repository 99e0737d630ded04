"""Keeps the process's memory near what it holds, while weights are encoded one after another.

malloc would put each blob among short-lived buffers of much the same size, and never return the holes that they
leave. So a blob that is to last gets pages of its own, and glibc is asked now and then to return what is free.
"""

import ctypes
import mmap
import platform

import numpy as np

from ptwm_hf.codec.native import huge_pages

_OWN_PAGES = 64 << 10  # bytes; below this the unused part of the last page would count
_TRIM_EVERY = 32 << 20  # bytes of blobs
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_since_trim = 0  # races between threads only make this inexact


def lasting_copy(data: np.ndarray) -> np.ndarray:
    global _since_trim
    _since_trim += len(data)
    if _since_trim > _TRIM_EVERY:
        trim()
    if len(data) < _OWN_PAGES:
        return data.copy()
    pages = mmap.mmap(-1, len(data), access=mmap.ACCESS_COPY)
    copy = np.frombuffer(pages, np.uint8)
    huge_pages.after_allocating(copy.ctypes.data, len(copy))
    copy[:] = data
    return copy


def trim() -> None:
    global _since_trim
    _since_trim = 0
    if _glibc:
        _glibc.malloc_trim(0)
