"""Matrix products with a compressed weight.

By default the weight is decoded into scratch memory and torch's own kernel runs on it with the same
strides, so the result is the plain model's, bit for bit.
"""

import threading
from typing import Any

import torch

from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.codec.views import extent
from ptwm_hf.tensor import banding
from ptwm_hf.tensor.payloads.base import empty
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.subclass import CompressedTensor, aten, shortcut

_KEPT_SCRATCH = 64 << 20  # bytes; a larger buffer is not worth keeping between products
_local = threading.local()


def _scratch(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """At least `count` elements, valid until this thread's next call. Fresh memory costs as much as decoding."""
    if device.type != "cpu" or count * dtype.itemsize > _KEPT_SCRATCH:
        return empty(count, dtype, device)
    held = getattr(_local, "buffer", None)
    if held is None or held.dtype != dtype or held.numel() < count:
        _local.buffer = held = None
        with torch.inference_mode(False):
            _local.buffer = held = empty(count, dtype, device)
    return held


def _is_ordinary(x: Any, weight: Any) -> bool:
    """A plain tensor times a compressed one that it agrees with. Anything else is left to torch."""
    return (
        type(weight) is CompressedTensor
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.dim() == 2
        and x.dtype == weight.dtype == weight.store.dtype
        and x.device == weight.device
        and x.layout == torch.strided
        and not weight.store.is_traced
    )


def _multiply(x: Any, weight: Any, bias: Any) -> Any:
    if not _is_ordinary(x, weight) or weight.dim() != 2:
        return NotImplemented
    (inputs, outputs), stride, store, start = weight.shape, weight.stride(), weight.store, weight.storage_offset()
    transposed = stride == (1, inputs)
    if not (transposed or stride == (outputs, 1)) or x.shape[1] != inputs or not x.numel() or not outputs:
        return NotImplemented
    if bias is not None and (
        type(bias) is CompressedTensor or (bias.shape, bias.dtype, bias.device) != ((outputs,), x.dtype, x.device)
    ):
        return NotImplemented
    if store.fused and not store.casts:
        result = store.payload.product(Matrix(start, inputs, outputs, transposed), x, bias)
        if result is not None:
            return result
    if (
        transposed
        and inputs * outputs * x.itemsize > banding.BAND_BYTES
        and banding.is_exact(x, outputs, bias is not None)
    ):
        return banding.banded(
            x, outputs, bias, lambda a, b: _decoded(store, start + a * inputs, (b - a, inputs), (inputs, 1))
        )
    matrix = _decoded(store, start, (inputs, outputs), stride)
    return torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)


def _decoded(store: Storage, start: int, size: tuple[int, int], stride: tuple[int, ...]) -> torch.Tensor:
    count = size[0] * size[1]
    buffer = _scratch(count, store.dtype, store.payload.device)
    store.read_into(start, start + count, buffer)
    return buffer.as_strided(size, stride)


@shortcut(aten.mm.default)
def _mm(func: Any, x: Any, weight: Any) -> Any:
    return _multiply(x, weight, None)


@shortcut(aten.addmm.default)
def _addmm(func: Any, bias: Any, x: Any, weight: Any, beta: float = 1, alpha: float = 1) -> Any:
    return _multiply(x, weight, bias) if beta == alpha == 1 else NotImplemented


@shortcut(*([aten._grouped_mm.default] if hasattr(aten, "_grouped_mm") else []))
def _grouped_mm(func: Any, x: Any, weight: Any, offsets: Any = None, *rest: Any, **options: Any) -> Any:
    """Tokens sorted by expert, times a stack of experts: those that got no token are not decoded."""
    if not _is_ordinary(x, weight) or weight.dim() != 3 or offsets is None or offsets.shape != weight.shape[:1]:
        return NotImplemented
    ends, store, step = offsets.tolist(), weight.store, weight.stride(0)
    used = [(e, start, end) for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)) if end != start]
    if store.fused and used and ends[-1] == len(x) and all(value is None for value in (*rest, *options.values())):
        return torch.cat([torch.mm(x[start:end], weight[expert]) for expert, start, end in used])
    buffer, span = (
        _scratch(extent(weight.shape, weight.stride()), x.dtype, x.device),
        extent(weight.shape[1:], weight.stride()[1:]),
    )
    for expert, _, _ in used:
        first = weight.storage_offset() + expert * step
        store.read_into(first, first + span, buffer[expert * step :])
    return func(x, buffer.as_strided(weight.shape, weight.stride()), offsets, *rest, **options)
