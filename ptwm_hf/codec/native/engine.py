"""Loads compiled kernels, and runs them on one thread or several.

Where torch uses GNU OpenMP we borrow its team. Those threads spin between torch's operations, so a
second pool would fight them for the cores, and they start in microseconds where a sleeping thread
takes tens. A team does not survive a fork, so it is dismissed before one. Elsewhere a plain pool runs.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch

from ptwm_hf import forks
from ptwm_hf.codec.jobs import Control, Job, Kernel
from ptwm_hf.codec.native import cache, isa
from ptwm_hf.errors import BackendUnavailableError

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in /proc/PID/stat
_OMP_PAUSE_SOFT = 1
MAX_THREADS = 64
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_from_buffer: Any = ctypes.c_char.from_buffer
_AnyBytes: Any = ctypes.c_uint8 * (1 << 46)  # one type for every size: ctypes never frees those it makes
_STATUS, _SCRATCH, _SCRATCH_SIZE, _TEAM_RANK, _TEAM_SIZE = map(
    Control._fields.index, ("status", "scratch", "scratch_size", "team_rank", "team_size")
)
_kernels: dict[tuple[Kernel, object, str], Callable[[int], None]] = {}
_libraries: dict[tuple[str, object, str], Any] = {}
_local = threading.local()


class Engine(NamedTuple):
    """Where kernels run: an instruction set and a number of threads. Neither changes any result."""

    chosen_isa: str | None  # None for the default, which takes LLVM to find, and so waits for the first kernel
    threads: int

    @classmethod
    def default(cls, thread_count: int | None = None) -> "Engine":
        return _engine(None, _thread_count(thread_count))

    @classmethod
    def named(cls, backend: str | None, thread_count: int | None) -> "Engine":
        """Return the engine of the back end "simd" or "scalar", and the default one for any other."""
        engine = cls.default(thread_count)
        if backend == "simd" and engine.isa == "scalar":
            if isa.supported()[0] == "scalar":
                raise BackendUnavailableError("the 'simd' back end needs a CPU with AVX2 or NEON; use 'scalar'")
            return cls(isa.supported()[0], engine.threads)
        return cls("scalar", engine.threads) if backend == "scalar" else engine

    @property
    def isa(self) -> str:
        return self.chosen_isa or isa.default()

    def run(self, kernel: Kernel[Job], variant: object, job: Job, items: int, scratch: int = 0) -> int:
        """Run a kernel on `items` items, with `scratch` bytes for each thread. Return 0, or a failed status."""
        return _launch(*self._prepare(kernel, variant, job, items, scratch))

    def bind(
        self,
        kernel: Kernel[Job],
        variant: object,
        job: Job,
        items: int,
        scratch: int,
        operands: int,
        owner: object = None,
    ) -> Callable[..., int]:
        """Return `run` as a function of the job's last `operands` fields.

        The function keeps `owner` alive, whose memory the job's other fields point into.
        """
        function, workers, control = self._prepare(kernel, variant, job, items, scratch)
        launch = functools.partial(_launch, function, workers, control[:-operands])
        vars(launch)["owner"] = owner
        return launch

    def _prepare(
        self, kernel: Kernel[Job], variant: object, job: Job, items: int, scratch: int
    ) -> tuple[Callable[[int], None], int, array]:
        key = (kernel, variant, self.chosen_isa or isa.default())
        # OpenMP rebuilds its team when the size changes, so it is all threads or one.
        workers = self.threads if items > 1 else 1
        shares, scratch_size = 2 * workers, (scratch + 63) & -64
        control = array("q", (0, 0, 0, items, shares, 0, scratch_size, 0, 0, *job))  # a Control, which is slow to make
        return _kernels.get(key) or _load(*key), workers, control


_engine = functools.cache(Engine)  # making one takes longer than finding it


def _launch(function: Callable[[int], None], workers: int, control: array, *operands: int) -> int:
    """Run a kernel. `control` is a Control, then a job that `operands` complete."""
    if operands:
        control = control + array("q", operands)
    if scratch := control[_SCRATCH_SIZE]:
        control[_SCRATCH] = workspace("scratch", workers * scratch)
    if workers == 1:
        function(control.buffer_info()[0])
    else:
        control[_TEAM_RANK], control[_TEAM_SIZE] = team_functions()
        _run_on_threads(function, control.buffer_info()[0], workers, bool(control[_TEAM_RANK]))
    return control[_STATUS]


def has_kernels() -> bool:
    """Whether this process has loaded a kernel, and with it LLVM."""
    return bool(_kernels)


def address(data: np.ndarray) -> int:
    """Return where a contiguous array starts. The caller keeps the array alive."""
    try:
        return ctypes.addressof(_from_buffer(data))  # several times faster than the other way
    except (TypeError, ValueError):  # read-only, or empty
        return data.ctypes.data


def memory_at(start: int, size: int, owner: object = None) -> np.ndarray:
    """Return the bytes at an address, as an array that keeps `owner` alive."""
    memory = _AnyBytes.from_address(start)
    memory.owner = owner
    return np.frombuffer(memory, np.uint8, size)


def workspace(name: str, size: int) -> int:
    """Return the address of `size` bytes that this thread reuses under `name`, aligned to a cache line."""
    held = getattr(_local, name, None)
    if held is None or held[0] < size:
        buffer = np.empty(size + 64, np.uint8)
        held = (size, (address(buffer) + 63) & -64, buffer)
        setattr(_local, name, held)
    return held[1]


def _load(kernel: Kernel, variant: object, isa_name: str) -> Callable[[int], None]:
    import llvmlite.binding as llvm

    key = (kernel.library, variant, isa_name)
    code = None if key in _libraries else cache.object_code(kernel.library, str(variant), isa_name)
    with forks.LOCK:  # llvmlite has a lock of its own, which a child must not inherit held
        if key not in _libraries:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
            linker = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)
            linker.add_object_file(llvm.ObjectFileRef.from_data(code))
            linker.finalize_object()
            _libraries[key] = linker
        start = _libraries[key].get_function_address(f"ptwm_kernel_{kernel.name}")
    return _kernels.setdefault((kernel, variant, isa_name), _Function(start))


def _thread_count(threads: int | None) -> int:
    """Check the number of threads to use. It is by default torch's, which is 1 in a DataLoader worker."""
    if threads is None:
        threads = torch.get_num_threads()
    elif not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
    return min(threads, MAX_THREADS)


@functools.cache
def team_functions() -> tuple[int, int]:
    """Return the addresses of OpenMP's functions for a thread's number and its team's size, or zeros without it.

    With them work is shared out as torch shares it, so each core's cache keeps what that core wrote.
    """
    if not (openmp := _openmp()):
        return 0, 0
    rank, size = (
        ctypes.cast(f, ctypes.c_void_p).value for f in (openmp.omp_get_thread_num, openmp.omp_get_num_threads)
    )
    return rank or 0, size or 0


def _run_on_threads(function: Callable[[int], None], argument: int, threads: int, as_team: bool) -> None:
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
            _wait_through_interrupts([helper for helper in helpers if not helper.cancel()])


def _wait_through_interrupts(helpers: list[Any]) -> None:
    """Wait even through Ctrl-C, since the helpers write to buffers that the caller is about to free."""
    try:
        wait(helpers)
    except BaseException:
        _wait_through_interrupts(helpers)
        raise


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="ptwm_hf")


@functools.cache
def _openmp() -> Any:
    """Return torch's GNU OpenMP library, or None if its team cannot be used."""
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
