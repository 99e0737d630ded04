"""Decides whether a large product may be computed a band of outputs at a time.

Bands stay in the cache and need little scratch memory. But the result must be bit-identical to the
whole product, so each shape is tried once, both ways (see `trials`).
"""

import functools
from collections.abc import Callable

import numpy as np
import torch

from ptwm_hf.layouts.base import Matrix
from ptwm_hf.tensor import trials

BAND_BYTES = 8 << 20
HUGE_BYTES, HUGE_BANDS = 256 << 20, 8  # a vocabulary's matrix, decoded whole, would undo much of the saving
_PROBED_INPUTS = 2048  # of a matrix whose outputs lie side by side


def banded(
    x: torch.Tensor, outputs: int, bias: torch.Tensor | None, width: int, band: Callable[[int, int], torch.Tensor]
) -> torch.Tensor:
    """`x @ matrix + bias`, `width` outputs at a time. `band(first, last)` gives those columns of the matrix."""
    result = x.new_empty((len(x), outputs))
    for first in range(0, outputs, width):
        last = min(first + width, outputs)
        result[:, first:last] = trials.multiply(x, band(first, last), None if bias is None else bias[first:last])
    return result


def exact_width(x: torch.Tensor, matrix: Matrix, has_bias: bool, lead: int = 0) -> int | None:
    """The outputs in a band, if bands pay and change no bit. The matrix begins `lead` elements past alignment."""
    if matrix.inputs * matrix.outputs * x.itemsize <= BAND_BYTES:
        return None
    if not x.is_cpu or not x.is_contiguous() or not trials.ARE_POSSIBLE:
        return None
    if matrix.transposed and len(x) <= trials.MAX_BATCH:
        width = max(BAND_BYTES // (matrix.inputs * x.itemsize) & -64, 64)
    elif matrix.inputs * matrix.outputs * x.itemsize > HUGE_BYTES:
        width = max(matrix.outputs // HUGE_BANDS & -64, 64)
    else:
        return None
    if matrix.outputs <= width or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return None
    return width if _try(len(x), matrix._replace(start=lead), width, x.dtype, has_bias, trials.settings()) else None


@functools.lru_cache(4096)
def _try(batch: int, shape: Matrix, width: int, dtype: torch.dtype, has_bias: bool, settings: object) -> bool:
    inputs, outputs, random = shape.inputs, shape.outputs, np.random.default_rng(0)
    noise = functools.partial(trials.noise, random, dtype)
    last_band = (outputs - 1) // width * width
    edges = trials.edges(outputs, [(0, outputs), (0, width), (last_band, outputs - last_band)])
    probed = torch.from_numpy(np.unique([*edges, *trials.scattered(random, outputs)]))

    def band(first: int, last: int) -> torch.Tensor:
        return matrix[:, first:last] if shape.transposed else matrix[:, first:last].contiguous()

    pairs = (inputs if shape.transposed else min(inputs, _PROBED_INPUTS)) // 2
    left, right = torch.from_numpy(random.permutation(inputs)[: 2 * pairs]).view(2, -1)
    x = torch.zeros(batch, inputs, dtype=dtype)
    x[:, left] = x[:, right] = noise(batch, pairs)
    values, both = noise(pairs, len(probed)), (torch.cat([left, right])[:, None], probed)
    matrix = trials.blank(shape, dtype, lambda zeros: zeros.index_put_(both, values.repeat(2, 1)))
    bias = noise(outputs) if has_bias else None
    for cancelling in (False, True) if has_bias else (True,):  # ordinary sums show how the bias is rounded
        matrix[right[:, None], probed] = -values if cancelling else noise(pairs, len(probed))
        bias = bias * 2.0**-16 if cancelling and bias is not None else bias
        whole = trials.multiply(x, matrix, bias)[:, probed]
        if not trials.same_bits(whole, banded(x, outputs, bias, width, band)[:, probed]):
            return False
    return True
