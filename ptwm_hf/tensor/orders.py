"""Finds the order in which torch sums a small product, if it is one that our kernels have.

The weight can then go from its blob to the sums without being stored, and the result is still torch's, bit for bit.
The trial runs both kernels, in this process and on this very shape.
"""

import functools

import numpy as np
import torch

from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.layouts.base import Matrix
from ptwm_hf.layouts.tiered.layout import TieredLayout, orders
from ptwm_hf.tensor import trials

SMALLEST = 1 << 16  # weights; fewer decode in less time than a call takes
_CANCELLING, _ORDINARY, _TINY = 23, 6, 3  # kinds of row in a trial
_KINDS = _CANCELLING + _ORDINARY + _TINY
_MOST_ROUNDS, _BUDGET = 6, 1 << 23  # one row's rounding error may agree by chance; weights multiplied in all rounds


def exact_order(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, lead: int = 0) -> int | None:
    """The order for `Layout.bind_linear`, or None. The matrix begins `lead` elements past alignment."""
    batch, (_, inputs, outputs, transposed) = x.shape[0], matrix
    if not transposed or batch > trials.MAX_BATCH or inputs & 63 or outputs <= _KINDS:
        return None
    is_as_tried = x.stride() == (inputs, 1) and not x.data_ptr() & 63 and (bias is None or bias.stride() == (1,))
    if not (is_as_tried and x.is_cpu and trials.ARE_POSSIBLE):
        return None
    return _try(batch, lead, inputs, outputs, x.dtype, bias is not None, Engine.default().isa, trials.settings())


@functools.lru_cache(4096)
def _try(
    batch: int, lead: int, inputs: int, outputs: int, dtype: torch.dtype, has_bias: bool, isa: str, settings: object
) -> int | None:
    if not (candidates := orders(dtype, isa)):
        return None
    random = np.random.default_rng(0)
    noise = functools.partial(trials.noise, random, dtype)
    left, right = torch.from_numpy(random.permutation(inputs)).view(2, -1)
    rows = noise(_KINDS, inputs)
    rows[:_CANCELLING, right] = -rows[:_CANCELLING, left]
    # Some instructions take denormals for zero, as operands or as partial sums.
    rows[-_TINY:] = rows[-_TINY:].abs() * torch.from_numpy(torch.finfo(dtype).tiny / np.array([[2], [8], [32]]))

    # Row r of the large matrix is row kinds[r] of the small one, which our kernel takes in its place.
    edges, scattered = trials.edges(outputs, [(0, outputs)]), trials.scattered(random, outputs)
    kinds = np.full(outputs, -1)
    kinds[edges] = np.arange(len(edges)) % _CANCELLING
    kinds[scattered] = np.arange(len(scattered)) % _KINDS
    probed, kind = torch.from_numpy(np.flatnonzero(kinds >= 0)), torch.from_numpy(kinds[kinds >= 0])
    large = trials.blank(Matrix(lead, inputs, outputs, True), dtype, lambda m: m.t().index_copy_(0, probed, rows[kind]))
    small = TieredLayout.encode(rows)

    def cancelling() -> tuple[torch.Tensor, torch.Tensor | None]:
        x, slight = noise(batch, inputs).abs(), noise(_KINDS).abs() * 2.0**-16  # a bias that hides no rounding error
        x[:, right], slight[-_TINY:] = x[:, left], 0
        return x, slight if has_bias else None

    cases = [cancelling() for _ in range(min(_BUDGET // (inputs * outputs) + 1, _MOST_ROUNDS))]
    if has_bias:
        cases.append((noise(batch, inputs), noise(_KINDS) * 64))  # ordinary sums show how it is rounded
    spread = torch.from_numpy(kinds)
    expected = [trials.multiply(x, large, None if bias is None else bias[spread])[:, probed] for x, bias in cases]

    def agrees(order: int) -> bool:
        if not (product := small.bind_linear(Matrix(0, inputs, _KINDS, True), (batch,), order)):
            return False
        found = (product(x, bias) for x, bias in cases)
        return all(y is not None and trials.same_bits(y[:, kind], z) for y, z in zip(found, expected, strict=True))

    return next(filter(agrees, candidates), None)
