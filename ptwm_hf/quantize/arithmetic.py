"""How products are computed while a model is calibrated. They need not have torch's bits, but must be quick."""

import functools
from collections.abc import Sequence

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ptwm_hf import nn
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.tensor.view import KeptView, is_kept

aten = torch.ops.aten
_CPU_BAND, _DEVICE_BAND = 1 << 20, 1 << 25  # elements of a weight at a time. On a CPU they stay in the cache
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    _ATTENTION,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


class QuickProducts(TorchDispatchMode):
    """Multiplies a kept weight a band at a time, and in float32 on a CPU that only emulates 16-bit arithmetic."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func not in _PRODUCTS:
            return func(*args, **kwargs)
        tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
        if func in (aten.mm.default, aten.addmm.default) and not kwargs:
            *bias, x, weight = tensors
            if is_kept(weight) and _fits(x, weight):
                return _in_bands(x, weight, *bias)
        first = tensors[0]
        # Operands that disagree are left to torch, whose error says that an input has the wrong dtype.
        if not _is_emulated(first) or first.dtype != tensors[1].dtype:
            return func(*args, **kwargs)
        return _in_float32(func, args, kwargs, first.dtype)


def _fits(x: torch.Tensor, weight: KeptView) -> bool:
    agree = (x.dtype, x.device, x.shape[-1]) == (weight.store.dtype, weight.device, len(weight))
    is_dense = weight.is_contiguous() or weight.stride() == (1, len(weight))
    return agree and is_dense and weight.dtype == x.dtype and not is_kept(x) and weight.numel() > 0


def _in_bands(x: torch.Tensor, weight: KeptView, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight + bias`. A band is some of the weight's rows as they lie, which are its inputs or its outputs."""
    (inputs, outputs), start, inputs_first = weight.shape, int(weight.storage_offset()), weight.is_contiguous()
    rows, length = (inputs, outputs) if inputs_first else (outputs, inputs)
    spans = windows(0, rows, max((_CPU_BAND if x.is_cpu else _DEVICE_BAND) // length, 256))
    x = x.float() if _is_emulated(x) else x

    def band(first: int, last: int) -> torch.Tensor:
        return weight.store.read(start + first * length, start + last * length).view(-1, length).to(x.dtype)

    def finished(sums: torch.Tensor, columns: slice) -> torch.Tensor:
        added = sums if bias is None else sums + nn.plain(bias).expand(len(x), outputs)[:, columns]
        return added.to(weight.dtype)

    if inputs_first:
        parts = (x[:, first:last] @ band(first, last) for first, last in spans)
        return finished(functools.reduce(lambda total, part: total.float().add_(part), parts), slice(None))
    results = [finished(x @ band(first, last).t(), slice(first, last)) for first, last in spans]
    return torch.cat(results, 1) if len(results) > 1 else results[0]


def _in_float32(func: OpOverload, args: Sequence[object], kwargs: dict[str, object], dtype: torch.dtype) -> object:
    def widened(value: object) -> object:
        return nn.plain(value).float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    result = func(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    if func is _ATTENTION:  # its second result is always float32
        return result[0].to(dtype), result[1]
    return tuple(None if part is None else part.to(dtype) for part in result)


def _is_emulated(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _emulated_dtypes()


@functools.cache
def _emulated_dtypes() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return {torch.bfloat16, torch.float16}
    # oneDNN says that it has bfloat16 with any AVX-512, but emulates it without the instructions for it.
    lacks_bfloat16 = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    is_native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported() and not lacks_bfloat16,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return {dtype for dtype in is_native if not is_native[dtype]}
