"""What `banding` and `orders` share. Each tries a quicker way to a product beside torch's own, once for each shape.

A BLAS library may order its sums by the shape, the threads and the CPU, and documents none of it. So the trial
is on data whose exact sums are zero: the results are then pure rounding error, which any change of order alters.
"""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from ptwm_hf.layouts.base import Matrix

MAX_BATCH = 8  # larger products are limited by arithmetic, and come in many shapes, each of which costs a trial
ARE_POSSIBLE = hasattr(mmap, "MAP_PRIVATE")
_HUGE_ZERO_PAGE = Path("/sys/kernel/mm/transparent_hugepage/use_zero_page")
_C = torch._C


def settings() -> tuple[object, ...]:
    """All that torch chooses a CPU kernel by, besides the operands. A trial holds for one value of this."""
    return (
        torch.get_num_threads(),
        _C._get_mkldnn_enabled(),
        _C._get_mkldnn_deterministic(),
        _C._get_deterministic_algorithms(),
        _C._get_cpu_allow_fp16_reduced_precision_reduction(),  # type: ignore[attr-defined]
        _C._get_fp32_precision_getter("mkldnn", "matmul"),
    )


def blank(shape: Matrix, dtype: torch.dtype, fill: Callable[[torch.Tensor], object]) -> torch.Tensor:
    """A matrix, as [inputs, outputs], of zeros but for what `fill` writes. Only that takes memory.

    Untouched pages all read as the kernel's one zero page. A huge one spares most of the faults.
    """
    memory = mmap.mmap(-1, (shape.start + shape.inputs * shape.outputs) * dtype.itemsize, mmap.MAP_PRIVATE)
    flat = torch.frombuffer(memory, dtype=dtype)[shape.start :]
    matrix = flat.view(shape.outputs, shape.inputs).t() if shape.transposed else flat.view(shape.inputs, shape.outputs)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    fill(matrix)
    with contextlib.suppress(AttributeError, OSError):
        if _HUGE_ZERO_PAGE.read_text() == "1\n":
            memory.madvise(mmap.MADV_HUGEPAGE)
    return matrix


def scattered(random: np.random.Generator, outputs: int) -> np.ndarray:
    """A few runs of outputs from anywhere but the very end, long enough to meet each lane of a register."""
    return np.add.outer(random.integers(outputs, size=4), np.arange(32)).ravel() % (outputs - 1)


def edges(outputs: int, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """The outputs at the ends of each (start, size) and of threads' shares of it, as kernels treat remainders apart."""
    threads = torch.get_num_threads()
    cuts = [start + size * share // threads for start, size in spans for share in range(threads + 1)]
    return np.unique(np.add.outer(cuts, np.arange(-16, 16)).clip(0, outputs - 1))


def noise(random: np.random.Generator, dtype: torch.dtype, *size: int) -> torch.Tensor:
    """Values of many magnitudes, so that float32 cannot hold the sums of their products."""
    values = np.ldexp(random.random(size, np.float32) - 0.5, random.integers(-3, 6, size, np.int32))
    return torch.from_numpy(values).to(dtype)


def multiply(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
