"""Loads compiled kernels and calls them."""

import ctypes
import functools
import threading
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ptwm_hf import forks
from ptwm_hf.codec.jobs import Control, Job, Kernel
from ptwm_hf.codec.native import cache, isa, threads
from ptwm_hf.errors import BackendUnavailableError

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_from_buffer: Any = ctypes.c_char.from_buffer
_Anything: Any = ctypes.c_uint8 * (1 << 46)  # one type for every size: ctypes never frees those it makes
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
        return _engine(None, threads.resolve(thread_count))

    @classmethod
    def named(cls, backend: str | None, thread_count: int | None) -> "Engine":
        """The engine of the back end "simd" or "scalar", and the default one for any other."""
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
        """Run a kernel on `items` items, with `scratch` bytes for each thread. Returns 0 or a failed status."""
        return _launch(*self._prepare(kernel, variant, job, items, scratch))

    def bind(
        self, kernel: Kernel[Job], variant: object, job: Job, items: int, scratch: int, operands: int
    ) -> Callable[..., int]:
        """`run` as a function of the job's last `operands` fields."""
        function, workers, control = self._prepare(kernel, variant, job, items, scratch)
        return functools.partial(_launch, function, workers, control[:-operands])

    def _prepare(
        self, kernel: Kernel[Job], variant: object, job: Job, items: int, scratch: int
    ) -> tuple[Callable[[int], None], int, array]:
        key = (kernel, variant, self.chosen_isa or isa.default())
        # OpenMP rebuilds its team when the size changes, so it is all threads or one.
        workers = self.threads if items > 1 else 1
        control = array("q", (0, 0, 0, items, 2 * workers, 0, (scratch + 63) & -64, 0, 0, *job))
        return _kernels.get(key) or _load(*key), workers, control


_engine = functools.cache(Engine)  # making one takes longer than finding it


def _launch(function: Callable[[int], None], workers: int, control: array, *operands: int) -> int:
    """`control` is a Control, then a job that `operands` complete."""
    if operands:
        control = control + array("q", operands)
    if scratch := control[_SCRATCH_SIZE]:
        control[_SCRATCH] = workspace("scratch", workers * scratch)
    if workers == 1:
        function(control.buffer_info()[0])
    else:
        control[_TEAM_RANK], control[_TEAM_SIZE] = threads.team_functions()
        threads.run(function, control.buffer_info()[0], workers, bool(control[_TEAM_RANK]))
    return control[_STATUS]


def has_kernels() -> bool:
    """Whether this process has loaded a kernel, and with it LLVM."""
    return bool(_kernels)


def address(data: np.ndarray) -> int:
    """Where a contiguous array starts. The caller keeps the array alive."""
    try:
        return ctypes.addressof(_from_buffer(data))  # several times faster than the other way
    except (TypeError, ValueError):  # read-only, or empty
        return data.ctypes.data


def memory_at(start: int, size: int, owner: object = None) -> np.ndarray:
    """The bytes at an address, as an array that keeps `owner` alive."""
    memory = _Anything.from_address(start)
    memory.owner = owner
    return np.frombuffer(memory, np.uint8, size)


def workspace(name: str, size: int) -> int:
    """The address of `size` bytes that this thread reuses under `name`, aligned to a cache line."""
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
