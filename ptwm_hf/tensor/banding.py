"""Decides whether a large product may be computed a band of output rows at a time.

Bands stay in the cache and need little scratch memory. But the result must be bit-identical to the
whole product, and a BLAS library may order its sums by the shape that it is given. So each shape is
tried once, both ways, on data whose exact sums are zero: the results are then pure rounding error,
which any change of order alters.
"""

import contextlib
import functools
import mmap
from collections.abc import Callable

import numpy as np
import torch

BAND_BYTES = 8 << 20
MAX_BATCH = 8  # larger products are limited by arithmetic, and come in too many shapes to try


def band_rows(columns: int, dtype: torch.dtype) -> int:
    return max(BAND_BYTES // (columns * dtype.itemsize) & -64, 64)


def banded(
    x: torch.Tensor, rows: int, bias: torch.Tensor | None, band: Callable[[int, int], torch.Tensor]
) -> torch.Tensor:
    """`x @ matrix.T + bias`, where `band(first, last)` gives those rows of the matrix."""
    step, parts = band_rows(x.shape[1], x.dtype), []
    for first in range(0, rows, step):
        last = min(first + step, rows)
        matrix = band(first, last).t()
        parts.append(torch.mm(x, matrix) if bias is None else torch.addmm(bias[first:last], x, matrix))
    return torch.cat(parts, 1)


def is_exact(x: torch.Tensor, rows: int, has_bias: bool) -> bool:
    if not x.is_cpu or len(x) > MAX_BATCH or not x.is_contiguous() or rows <= band_rows(x.shape[1], x.dtype):
        return False
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32) or not hasattr(mmap, "MAP_PRIVATE"):
        return False
    settings = (
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        getattr(torch.backends.mkldnn, "fp32_precision", None),
    )
    return _try(*x.shape, rows, x.dtype, has_bias, settings)


@functools.cache
def _try(batch: int, columns: int, rows: int, dtype: torch.dtype, has_bias: bool, settings: object) -> bool:
    # Untouched anonymous pages all read as the kernel's one zero page, so only the probed rows take memory.
    memory = mmap.mmap(-1, rows * columns * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    matrix = torch.frombuffer(memory, dtype=dtype).view(rows, columns)

    # Kernels treat remainders specially, so the rows at the ends of bands and of threads' shares are probed.
    random, step, threads = np.random.default_rng(0), band_rows(columns, dtype), torch.get_num_threads()
    last_band = (rows - 1) // step * step
    cuts = [
        start + size * share // threads
        for start, size in ((0, rows), (0, step), (last_band, rows - last_band))
        for share in range(threads + 1)
    ]
    near_cuts = np.add.outer(cuts, np.arange(-16, 16)).ravel().clip(0, rows - 1)
    probed = torch.from_numpy(np.unique([*near_cuts, *random.integers(rows, size=128)]))

    def noise(*shape: int) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(shape) * 2.0 ** random.integers(-4, 4, shape)).to(dtype)

    left, right = torch.from_numpy(random.permutation(columns)[: columns // 2 * 2]).view(2, -1)
    x, values = noise(batch, columns), noise(len(probed), columns)
    x[:, right] = x[:, left]
    bias = noise(rows) if has_bias else None
    for cancelling in (False, True):  # first ordinary sums, which show how the bias is rounded
        if cancelling:
            values[:, right] = -values[:, left]
            bias = None if bias is None else bias * 2.0**-16
        matrix[probed] = values
        whole = torch.mm(x, matrix.t()) if bias is None else torch.addmm(bias, x, matrix.t())
        parts = banded(x, rows, bias, lambda first, last: matrix[first:last])
        if not torch.equal(whole.view(torch.uint8), parts.view(torch.uint8)):
            return False
    return True
