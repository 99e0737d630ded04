"""Decides whether a large product may be computed a band of outputs at a time.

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

from ptwm_hf.backends.protocol import Matrix

BAND_BYTES = 8 << 20
MAX_BATCH = 8  # larger products are limited by arithmetic, and come in many shapes, each of which costs a trial
HUGE_BYTES, HUGE_BANDS = 256 << 20, 8  # a vocabulary's matrix, decoded whole, would undo much of the saving
_PROBED_INPUTS = 2048  # of a matrix whose outputs lie side by side


def banded(
    x: torch.Tensor, outputs: int, bias: torch.Tensor | None, width: int, band: Callable[[int, int], torch.Tensor]
) -> torch.Tensor:
    """`x @ matrix + bias`, `width` outputs at a time. `band(first, last)` gives those columns of the matrix."""
    result = x.new_empty((len(x), outputs))
    for first in range(0, outputs, width):
        last = min(first + width, outputs)
        matrix = band(first, last)
        result[:, first:last] = torch.mm(x, matrix) if bias is None else torch.addmm(bias[first:last], x, matrix)
        del matrix  # before the next is decoded
    return result


def exact_width(x: torch.Tensor, matrix: Matrix, has_bias: bool, lead: int = 0) -> int | None:
    """The outputs in a band, if bands pay and change no bit. The matrix begins `lead` elements past alignment."""
    if not x.is_cpu or not x.is_contiguous() or not hasattr(mmap, "MAP_PRIVATE"):
        return None
    if matrix.transposed and len(x) <= MAX_BATCH:
        width = max(BAND_BYTES // (matrix.inputs * x.itemsize) & -64, 64)
    elif matrix.inputs * matrix.outputs * x.itemsize > HUGE_BYTES:
        width = max(matrix.outputs // HUGE_BANDS & -64, 64)
    else:
        return None
    if matrix.outputs <= width or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return None
    mkldnn = torch.backends.mkldnn
    settings = torch.get_num_threads(), mkldnn.enabled, torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    return width if _try(len(x), matrix._replace(start=lead), width, x.dtype, has_bias, settings) else None


@functools.lru_cache(4096)
def _try(batch: int, shape: Matrix, width: int, dtype: torch.dtype, has_bias: bool, settings: object) -> bool:
    inputs, outputs = shape.inputs, shape.outputs
    # Untouched anonymous pages all read as the kernel's one zero page, so only the probed rows take memory.
    memory = mmap.mmap(-1, (shape.start + inputs * outputs) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    flat = torch.frombuffer(memory, dtype=dtype)[shape.start :]
    matrix = flat.view(outputs, inputs).t() if shape.transposed else flat.view(inputs, outputs)

    # Kernels treat remainders specially, so the outputs at the ends of bands and of threads' shares are probed.
    random, threads = np.random.default_rng(0), torch.get_num_threads()
    last_band = (outputs - 1) // width * width
    cuts = [
        start + size * share // threads
        for start, size in ((0, outputs), (0, width), (last_band, outputs - last_band))
        for share in range(threads + 1)
    ]
    near_cuts = np.add.outer(cuts, np.arange(-16, 16)).ravel().clip(0, outputs - 1)
    probed = torch.from_numpy(np.unique([*near_cuts, *random.integers(outputs, size=128)]))

    def noise(*size: int) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(size) * 2.0 ** random.integers(-4, 4, size)).to(dtype)

    def band(first: int, last: int) -> torch.Tensor:
        return matrix[:, first:last] if shape.transposed else matrix[:, first:last].contiguous()

    pairs = (inputs if shape.transposed else min(inputs, _PROBED_INPUTS)) // 2
    left, right = torch.from_numpy(random.permutation(inputs)[: 2 * pairs]).view(2, -1)
    x = torch.zeros(batch, inputs, dtype=dtype)
    x[:, left] = x[:, right] = noise(batch, pairs)
    matrix[left[:, None], probed] = values = noise(pairs, len(probed))
    bias = noise(outputs) if has_bias else None
    for cancelling in (False, True)[not has_bias :]:  # first ordinary sums, which show how the bias is rounded
        matrix[right[:, None], probed] = -values if cancelling else noise(pairs, len(probed))
        bias = bias * 2.0**-16 if cancelling and bias is not None else bias
        whole = (torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix))[:, probed]
        if not torch.equal(whole.view(torch.uint8), banded(x, outputs, bias, width, band)[:, probed].view(torch.uint8)):
            return False
    return True
