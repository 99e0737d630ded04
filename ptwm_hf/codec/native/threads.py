"""Runs a compiled function on several threads at once.

Where torch uses GNU OpenMP we borrow its team. Those threads spin between torch's operations, so a
second pool would fight them for the cores, and they start in microseconds where a sleeping thread
takes tens. A team does not survive a fork, so it is dismissed before one. Elsewhere a plain pool runs.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in /proc/PID/stat
_OMP_PAUSE_SOFT = 1
MOST = 64


def resolve(threads: int | None) -> int:
    """The number of threads to use; by default torch's, which is 1 in a DataLoader worker."""
    if threads is None:
        threads = torch.get_num_threads()
    elif not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
    return min(threads, MOST)


@functools.cache
def team_functions() -> tuple[int, int]:
    """The addresses of OpenMP's functions for a thread's number and its team's size, or zeros without it.

    With them work is shared out as torch shares it, so each core's cache keeps what that core wrote.
    """
    if not (openmp := _openmp()):
        return 0, 0
    rank, size = (
        ctypes.cast(f, ctypes.c_void_p).value for f in (openmp.omp_get_thread_num, openmp.omp_get_num_threads)
    )
    return rank or 0, size or 0


def run(function: Callable[[int], None], argument: int, threads: int, as_team: bool) -> None:
    """Call `function(argument)` on up to `threads` threads. Outside a team, any call finishes what others leave."""
    if as_team:
        _openmp().GOMP_parallel(function, argument, threads, 0)
    else:
        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                for _ in range(threads - 1):
                    helpers.append(_pool().submit(function, argument))
            function(argument)
        finally:
            _outlast([helper for helper in helpers if not helper.cancel()])


def _outlast(helpers: list[Any]) -> None:
    """Wait even through Ctrl-C: the helpers write to buffers that the caller is about to free."""
    try:
        wait(helpers)
    except BaseException:
        _outlast(helpers)
        raise


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST, thread_name_prefix="ptwm_hf")


@functools.cache
def _openmp() -> Any:
    if sys.platform != "linux":
        return None
    try:
        with open("/proc/self/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
                return None  # the parent may have left a dead team behind
        # Looking through torch's own library finds the copy of OpenMP that torch uses.
        library = ctypes.CDLL(torch._C.__file__)
        if hasattr(library, "__kmpc_fork_call"):
            return None  # LLVM's or Intel's runtime
        library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        library.GOMP_parallel.restype = None
        dismiss = functools.partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT)
    except (OSError, AttributeError):
        return None
    os.register_at_fork(before=dismiss)
    return library


def _forget_threads() -> None:
    _pool.cache_clear()
    _openmp.cache_clear()
    team_functions.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
