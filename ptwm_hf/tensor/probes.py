"""Finds out, by experiment, whether a quicker way to a matrix product on the CPU gives torch's very bits.

There are two such ways. `exact_order` looks for an order of summation that both torch and one of our kernels use, so
that the weight never has to be stored decoded. `exact_band_width` checks that a large weight may be multiplied a band
of outputs at a time, which stays in the cache and needs little scratch memory.

A BLAS library may order its sums by the shape, the threads and the CPU, and documents none of it. So each shape is
probed once in each process, on data whose exact sums are zero. The results are then pure rounding error, which any
change of order alters.
"""

import contextlib
import functools
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.layouts.base import Matrix
from ptwm_hf.layouts.tiered.jobs import MAX_BATCH
from ptwm_hf.layouts.tiered.layout import TieredLayout, orders
from ptwm_hf.tensor.storage import ALIGNMENT

BAND_BYTES = 8 << 20
HUGE_BYTES, HUGE_BANDS = 256 << 20, 8  # a vocabulary's matrix, decoded whole, would undo much of the saving

_CAN_PROBE = hasattr(mmap, "MAP_PRIVATE")
_HUGE_ZERO_PAGE = Path("/sys/kernel/mm/transparent_hugepage/use_zero_page")
_CANCELLING_ROWS, _ORDINARY_ROWS, _TINY_ROWS = 23, 6, 3  # of the small matrix that an order is probed on
_PROBE_ROWS = _CANCELLING_ROWS + _ORDINARY_ROWS + _TINY_ROWS
_MAX_ROUNDS = 6  # one row's rounding error may agree by chance, so small shapes get several inputs
_WEIGHTS_IN_ALL_ROUNDS = 1 << 23
_PROBED_INPUTS = 2048  # of a matrix whose outputs lie side by side
_INPUT_MULTIPLE = 64  # our exact kernels take so many inputs at a time
_BAND_MULTIPLE = 64  # outputs; bands of such widths all have the matrix's own alignment
_LARGE_BIAS = 64  # scales a bias to the size of an ordinary sum
_SMALL_BIAS = 2.0**-16  # scales a bias so that it hides no rounding error


def torch_settings() -> tuple[object, ...]:
    """Return all that torch chooses a CPU kernel by, besides the operands. A probe holds for one value of this."""
    return (
        torch.get_num_threads(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_mkldnn_deterministic(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_cpu_allow_fp16_reduced_precision_reduction(),  # type: ignore[attr-defined]
        torch._C._get_fp32_precision_getter("mkldnn", "matmul"),
    )


def multiply(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)


def multiply_in_bands(
    x: torch.Tensor, outputs: int, bias: torch.Tensor | None, width: int, band: Callable[[int, int], torch.Tensor]
) -> torch.Tensor:
    """Compute `x @ matrix + bias`, `width` outputs at a time. `band(first, last)` gives those columns of the matrix."""
    result = x.new_empty((len(x), outputs))
    for first in range(0, outputs, width):
        last = min(first + width, outputs)
        result[:, first:last] = multiply(x, band(first, last), None if bias is None else bias[first:last])
    return result


def exact_order(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, align_offset: int = 0) -> int | None:
    """Return the `order` in which `Layout.bind_linear` gives torch's bits, or None if there is none.

    The plain matrix would begin `align_offset` elements past an aligned address.
    """
    batch, inputs, outputs = x.shape[0], matrix.inputs, matrix.outputs
    if not matrix.transposed or batch > MAX_BATCH or inputs % _INPUT_MULTIPLE or outputs <= _PROBE_ROWS:
        return None
    are_contiguous = x.stride() == (inputs, 1) and (bias is None or bias.stride() == (1,))
    if not (are_contiguous and x.data_ptr() % ALIGNMENT == 0 and x.is_cpu and _CAN_PROBE):  # as in the probe
        return None
    probed_matrix = matrix._replace(start=align_offset)  # only the alignment of its start matters
    return _probe_orders(batch, probed_matrix, x.dtype, bias is not None, Engine.default().isa, torch_settings())


def exact_band_width(x: torch.Tensor, matrix: Matrix, has_bias: bool, align_offset: int = 0) -> int | None:
    """Return how many outputs a band should have, or None if bands would not pay or would change a bit."""
    nbytes = matrix.inputs * matrix.outputs * x.itemsize
    if nbytes <= BAND_BYTES or not (x.is_cpu and x.is_contiguous() and _CAN_PROBE):
        return None
    # Larger batches are limited by arithmetic, and come in many shapes, each of which would cost a probe.
    if matrix.transposed and len(x) <= MAX_BATCH:
        width = BAND_BYTES // (matrix.inputs * x.itemsize)
    elif nbytes > HUGE_BYTES:
        width = matrix.outputs // HUGE_BANDS
    else:
        return None
    width = max(width - width % _BAND_MULTIPLE, _BAND_MULTIPLE)
    if matrix.outputs <= width or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return None
    probed_matrix = matrix._replace(start=align_offset)  # only the alignment of its start matters
    return width if _probe_bands(len(x), probed_matrix, width, x.dtype, has_bias, torch_settings()) else None


@functools.lru_cache(4096)
def _probe_orders(
    batch: int, probed_matrix: Matrix, dtype: torch.dtype, has_bias: bool, isa: str, settings: object
) -> int | None:
    """Return the order in which our kernel has torch's bits for `probed_matrix`, or None.

    torch multiplies a matrix of that size, which is zeros but for copies of a few distinct rows. Our kernel multiplies
    only those rows, in each of its orders. `settings` serves only as a key of the cache.
    """
    if not (candidates := orders(dtype, isa)):
        return None
    inputs, outputs = probed_matrix.inputs, probed_matrix.outputs
    random = np.random.default_rng(0)
    noise = functools.partial(_noise, random, dtype)
    left, right = torch.from_numpy(random.permutation(inputs)).view(2, -1)  # pairs of columns that cancel
    rows = noise(_PROBE_ROWS, inputs)
    rows[:_CANCELLING_ROWS, right] = -rows[:_CANCELLING_ROWS, left]
    # Some instructions take denormals for zero, as operands or as partial sums.
    denormals = torch.from_numpy(torch.finfo(dtype).tiny / np.array([[2], [8], [32]]))
    rows[-_TINY_ROWS:] = rows[-_TINY_ROWS:].abs() * denormals

    # Row r of the large matrix is row small_row[r] of the small one, or zeros where that is -1.
    edges, scattered = _edge_outputs(outputs, [(0, outputs)]), _scattered_outputs(random, outputs)
    small_row = torch.full((outputs,), -1, device="cpu")
    small_row.numpy()[edges] = np.arange(len(edges)) % _CANCELLING_ROWS
    small_row.numpy()[scattered] = np.arange(len(scattered)) % _PROBE_ROWS
    probed = (small_row >= 0).nonzero()[:, 0]
    large = _mostly_zeros(probed_matrix, dtype, lambda zeros: zeros.t().index_copy_(0, probed, rows[small_row[probed]]))
    small = TieredLayout.encode(rows)

    def cancelling_case() -> tuple[torch.Tensor, torch.Tensor | None]:
        x = noise(batch, inputs).abs()
        x[:, right] = x[:, left]
        bias = noise(_PROBE_ROWS).abs() * _SMALL_BIAS
        bias[-_TINY_ROWS:] = 0
        return x, bias if has_bias else None

    rounds = min(_WEIGHTS_IN_ALL_ROUNDS // (inputs * outputs) + 1, _MAX_ROUNDS)
    cases = [cancelling_case() for _ in range(rounds)]
    if has_bias:  # ordinary sums show how a bias is rounded
        cases.append((noise(batch, inputs), noise(_PROBE_ROWS) * _LARGE_BIAS))
    expected = [multiply(x, large, None if bias is None else bias[small_row])[:, probed] for x, bias in cases]

    def agrees(order: int) -> bool:
        if not (product := small.bind_linear(Matrix(0, inputs, _PROBE_ROWS, True), (batch,), order)):
            return False
        for (x, bias), theirs in zip(cases, expected, strict=True):
            ours = product(x, bias)
            if ours is None or not _same_bits(ours[:, small_row[probed]], theirs):
                return False
        return True

    return next(filter(agrees, candidates), None)


@functools.lru_cache(4096)
def _probe_bands(
    batch: int, probed_matrix: Matrix, width: int, dtype: torch.dtype, has_bias: bool, settings: object
) -> bool:
    """Run torch on `probed_matrix`, whole and in bands, and say whether the results have the same bits."""
    inputs, outputs = probed_matrix.inputs, probed_matrix.outputs
    random = np.random.default_rng(0)
    noise = functools.partial(_noise, random, dtype)
    last_band = (outputs - 1) // width * width
    edges = _edge_outputs(outputs, [(0, outputs), (0, width), (last_band, outputs - last_band)])
    probed = torch.from_numpy(np.unique([*edges, *_scattered_outputs(random, outputs)]))

    pairs = (inputs if probed_matrix.transposed else min(inputs, _PROBED_INPUTS)) // 2
    left, right = torch.from_numpy(random.permutation(inputs)[: 2 * pairs]).view(2, -1)  # pairs of inputs that cancel
    x = torch.zeros(batch, inputs, dtype=dtype)
    x[:, left] = x[:, right] = noise(batch, pairs)
    values = noise(pairs, len(probed))
    places = torch.cat([left, right])[:, None], probed
    matrix = _mostly_zeros(probed_matrix, dtype, lambda zeros: zeros.index_put_(places, values.repeat(2, 1)))

    def band(first: int, last: int) -> torch.Tensor:
        return matrix[:, first:last] if probed_matrix.transposed else matrix[:, first:last].contiguous()

    def agrees(right_values: torch.Tensor, bias: torch.Tensor | None) -> bool:
        matrix[right[:, None], probed] = right_values
        whole, in_bands = multiply(x, matrix, bias), multiply_in_bands(x, outputs, bias, width, band)
        return _same_bits(whole[:, probed], in_bands[:, probed])

    if not has_bias:
        return agrees(-values, None)
    bias = noise(outputs)
    return agrees(noise(pairs, len(probed)), bias) and agrees(-values, bias * _SMALL_BIAS)  # ordinary sums, then zeros


def _mostly_zeros(place: Matrix, dtype: torch.dtype, fill: Callable[[torch.Tensor], object]) -> torch.Tensor:
    """Return a matrix, as [inputs, outputs], of zeros but for what `fill` writes. Only that takes memory.

    Untouched pages all read as the system's one zero page. A huge zero page spares most of the page faults.
    """
    memory = mmap.mmap(-1, place.stop * dtype.itemsize, mmap.MAP_PRIVATE)
    flat = torch.frombuffer(memory, dtype=dtype)[place.start :]
    matrix = flat.view(place.outputs, place.inputs).t() if place.transposed else flat.view(place.inputs, place.outputs)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    fill(matrix)
    with contextlib.suppress(AttributeError, OSError):
        if _HUGE_ZERO_PAGE.read_text() == "1\n":
            memory.madvise(mmap.MADV_HUGEPAGE)
    return matrix


def _scattered_outputs(random: np.random.Generator, outputs: int) -> np.ndarray:
    """Pick a few runs of outputs from anywhere but the very end, long enough to meet each lane of a register."""
    return np.add.outer(random.integers(outputs, size=4), np.arange(32)).ravel() % (outputs - 1)


def _edge_outputs(outputs: int, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """Pick the outputs at the ends of each (start, size), and of each thread's share: kernels treat those apart."""
    threads = torch.get_num_threads()
    cuts = [start + size * share // threads for start, size in spans for share in range(threads + 1)]
    return np.unique(np.add.outer(cuts, np.arange(-16, 16)).clip(0, outputs - 1))


def _noise(random: np.random.Generator, dtype: torch.dtype, *size: int) -> torch.Tensor:
    """Draw values of many magnitudes, so that float32 cannot hold the sums of their products."""
    values = np.ldexp(random.random(size, np.float32) - 0.5, random.integers(-3, 6, size, np.int32))
    return torch.from_numpy(values).to(dtype)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
