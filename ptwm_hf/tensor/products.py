"""Matrix products and convolutions with a compressed weight.

Unless it is fused, the result is the plain model's, bit for bit. Either our kernel is known to sum as torch's does,
or the weight is decoded into scratch memory, and torch's kernel runs on it with the same strides and alignment.
"""

import contextlib
import functools
import mmap
import threading

import torch
from torch._ops import OpOverload

from ptwm_hf.backends import cpu
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec.native import huge_pages
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.tensor import banding, orders, trials
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.payloads.base import empty, reached
from ptwm_hf.tensor.storage import ALIGNMENT, Storage
from ptwm_hf.tensor.view import KeptView, is_dense, is_kept

_KEPT_SCRATCH = 64 << 20  # bytes; a larger buffer is not worth keeping between products
_SHARED_BY_ROWS = 64  # with more rows in x, torch's threads divide those between them, and not the weight
_STREAMED = 1 << 20  # bytes
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_local = threading.local()


def _scratch(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """At least `count` elements, valid until this thread's next call. Fresh memory costs as much as decoding."""
    if device.type != "cpu" or count * dtype.itemsize > _KEPT_SCRATCH:
        return empty(count, dtype, device)
    held = getattr(_local, "buffer", None)
    if held is None or held.dtype != dtype:
        with torch.inference_mode(False):
            _local.buffer = held = (_reserve() if held is None else held).view(dtype)
    return held


def _reserve() -> torch.Tensor:
    """Pages cost nothing until they are written. A buffer that grew through malloc would leave holes in its heap."""
    buffer = torch.frombuffer(mmap.mmap(-1, _KEPT_SCRATCH, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    huge_pages.after_allocating(buffer.data_ptr(), _KEPT_SCRATCH)
    return buffer


def _is_ordinary(x: torch.Tensor, weight: KeptView) -> bool:
    """A plain tensor with a compressed one that it agrees with. Anything else is left to the general rule."""
    return (
        type(x) in _PLAIN
        and x.dtype == weight.dtype == weight.store.dtype
        and x.device == weight.store.device
        and x.layout == torch.strided
        and not weight.store.is_lent
    )


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> object:
    """Every layer of every token comes this way, so it asks torch as little as it can."""
    if not isinstance(weight, KeptView) or not _is_ordinary(x, weight):
        return NotImplemented
    store, stride = weight.store, weight.stride()
    if not (matrix := _matrix(x.shape, weight.shape, stride, weight.storage_offset())):
        return NotImplemented
    start, inputs, outputs, _ = matrix
    if bias is not None and (
        type(bias) not in _PLAIN or (bias.shape, bias.dtype, bias.device) != ((outputs,), x.dtype, x.device)
    ):
        return NotImplemented
    payload = store.own_values()
    if store.fused and payload and (result := payload.product(matrix, x, bias)) is not None:
        return result
    count, lead = inputs * outputs, (start + store.skew) % (ALIGNMENT // x.itemsize)
    if count < orders.SMALLEST and payload and x.is_cpu:
        flat, values = _small_scratch(inputs, outputs, stride, lead, store.dtype, threading.get_ident())
        payload.read_into(start, start + count, flat)
        return trials.multiply(x, values, bias)
    order = orders.exact_order(x, matrix, bias, lead) if payload else None
    if payload and order is not None and (result := payload.ordered_product(matrix, x, bias, order)) is not None:
        return result
    if width := banding.exact_width(x, matrix, bias is not None, lead):
        return banding.banded(x, outputs, bias, width, lambda first, last: _band(store, matrix, first, last))
    if len(x) > _SHARED_BY_ROWS:
        return trials.multiply(x, _for_all_threads(weight), bias)
    return trials.multiply(x, store.decoded((inputs, outputs), stride, start, _scratch), bias)


@functools.lru_cache(32)
def _small_scratch(
    inputs: int, outputs: int, stride: tuple[int, ...], lead: int, dtype: torch.dtype, thread: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """One thread's memory for a small matrix, flat and in its shape. Making a view takes as long as decoding it."""
    with torch.inference_mode(False):
        flat = empty(lead + inputs * outputs, dtype, CPU)[lead:]
        return flat, flat.as_strided((inputs, outputs), stride)


def _for_all_threads(weight: KeptView) -> torch.Tensor:
    """The values in scratch memory, for a kernel whose threads each read all of them."""
    is_large = weight.numel() * weight.itemsize > _STREAMED
    with cpu.streaming() if is_large else contextlib.nullcontext():
        return weight.store.decoded(tuple(weight.shape), weight.stride(), int(weight.storage_offset()), _scratch)


@functools.lru_cache(4096)
def _matrix(x_size: torch.Size, size: torch.Size, stride: tuple[int, ...], start: int) -> Matrix | None:
    """The weight's place, if it is a dense matrix that fits x and nothing is empty."""
    if not len(x_size) == len(size) == 2 or x_size[1] != size[0] or 0 in (*x_size, *size):
        return None
    transposed = stride == (1, size[0])
    return Matrix(start, size[0], size[1], transposed) if transposed or stride == (size[1], 1) else None


def _band(store: Storage, matrix: Matrix, first: int, last: int) -> torch.Tensor:
    """Outputs `first` to `last` of the matrix, as [inputs, last - first] in the matrix's own order."""
    inputs, outputs = matrix.inputs, matrix.outputs
    if matrix.transposed:
        return store.decoded((inputs, last - first), (1, inputs), matrix.start + first * inputs, _scratch)
    band = empty(inputs * (last - first), store.dtype, store.device).view(inputs, -1)
    step = max(banding.BAND_BYTES // (outputs * store.dtype.itemsize), 1)
    for row in range(0, inputs, step):
        size = (min(step, inputs - row), outputs)
        band[row : row + step] = store.decoded(size, (outputs, 1), matrix.start + row * outputs, _scratch)[
            :, first:last
        ]
    return band


@shortcut(aten.mm.default)
def _mm(func: OpOverload, x: torch.Tensor, weight: torch.Tensor) -> object:
    return _multiply(x, weight, None)


@shortcut(aten.addmm.default)
def _addmm(
    func: OpOverload, bias: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, beta: float = 1, alpha: float = 1
) -> object:
    return _multiply(x, weight, bias) if beta == alpha == 1 else NotImplemented


@shortcut(aten.bmm.default)
def _bmm(func: OpOverload, x: torch.Tensor, weight: torch.Tensor) -> object:
    """`F.linear` comes here with a frozen weight and a slice of x. torch sums that in another order than `mm`."""
    if not is_kept(weight) or not weight.store.fused or not _is_ordinary(x, weight) or x.dim() != 3:
        return NotImplemented
    if weight.dim() != 3 or not 0 < len(x) == len(weight) or (len(x) > 1 and weight.stride(0)):
        return NotImplemented
    return torch.mm(x.flatten(0, 1), weight[0]).unflatten(0, x.shape[:2])


@shortcut(aten.convolution.default)
def _convolution(func: OpOverload, x: torch.Tensor, weight: torch.Tensor, *rest: object) -> object:
    if not is_kept(weight) or not _is_ordinary(x, weight):
        return NotImplemented
    values = _for_all_threads(weight)
    values.requires_grad = weight.requires_grad  # torch picks the kernel by that too
    return func(x, values, *(part.decoded() if is_kept(part) else part for part in rest))


@shortcut(aten._grouped_mm.default)
def _grouped_mm(
    func: OpOverload, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None = None, *rest: object
) -> object:
    """Tokens sorted by expert, times a stack of experts: those that got no token are not decoded."""
    if not is_kept(weight) or not _is_ordinary(x, weight) or (x.dim(), weight.dim()) != (2, 3):
        return NotImplemented
    (count, inputs, outputs), store, start = weight.shape, weight.store, int(weight.storage_offset())
    if ends is None or ends.shape != (count,) or weight.stride(0) != inputs * outputs or not is_dense(weight):
        return NotImplemented
    payload, experts = store.own_values(), Table(start, count, inputs * outputs)
    if store.fused and payload and x.shape[1] == inputs and all(value is None for value in rest):
        result = payload.routed_product(Matrix(start, inputs, outputs, weight.stride(1) == 1), x, ends)
        if result is not None:
            return result
        if x.is_cpu and (used := reached(ends)) and used[-1][2] == len(x):
            return torch.cat([torch.mm(x[first:last], weight[expert]) for expert, first, last in used])
    buffer = _scratch(weight.numel(), x.dtype, x.device)
    if payload:
        payload.read_reached(experts, ends, buffer, len(x))
    elif not x.is_cpu:  # where `ends` may not be read
        store.read_into(start, start + weight.numel(), buffer)
    else:
        for expert, _, _ in reached(ends):
            at = expert * experts.width
            store.read_into(start + at, start + at + experts.width, buffer[at:])
    return func(x, buffer.as_strided(weight.shape, weight.stride()), ends, *rest)
