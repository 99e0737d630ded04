"""A packed weight, the parameter that stands for it in a layer, and the operators that compute with it.

Nothing here imports vLLM. The operators take a small tensor, whose address says which weight is meant. So a compiled
graph holds nothing that depends on a checkpoint's values, and vLLM's cache of such graphs cannot go stale.
"""

import functools
import math
import re
import weakref
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.nn.functional as F

from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.layouts.base import Decoder, Layout, Matrix, Product, Table, empty
from ptwm_hf.layouts.tiered.jobs import MAX_BATCH

_MOST_FUSED = 64  # tokens; no layout has a kernel for more
_MOST_GROUPED = 32  # tokens; for more, decoding and a product in float32 beat several fused products
_CPU_BAND, _DEVICE_BAND = 8 << 20, 256 << 20  # bytes of a weight that are decoded at once
# What a packed parameter still answers: attributes such as its dtype, and methods that read no values.
_DESCRIBING = {"__get__", "__hash__", "__len__", "dim", "element_size", "numel", "size", "stride"}
_DESCRIBING |= {"storage_offset", "untyped_storage"}
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
_by_handle: weakref.WeakValueDictionary[int, "PackedWeight"] = weakref.WeakValueDictionary()


class PackedWeight:
    """A matrix of [outputs, inputs], or a stack of such, as a layout. Its values are the layout's, cast to `dtype`."""

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        self.experts, (self.outputs, self.inputs) = math.prod(layout.shape[:-2]), layout.shape[-2:]
        self.handle = torch.zeros(64, dtype=dtype, device=layout.device)  # a compiler would copy a tiny constant
        self._products: dict[tuple[int, int], Product | None] = {}  # by expert and number of tokens
        self._routed: dict[int, Product | None] = {}
        self._bands: dict[int, list[tuple[slice, Decoder]]] = {}  # by expert
        self._is_torch_slow = layout.device.type == "cpu" and not _has_cpu_matmul(dtype)
        _by_handle[self.handle.data_ptr()] = self

    @staticmethod
    def of(handle: torch.Tensor) -> "PackedWeight":
        return _by_handle[handle.data_ptr()]

    def check_kernels(self, is_embedding: bool) -> None:
        """Bind every kernel that a call may need. Binding runs its self-check, which a CUDA graph could not hold."""
        self._bands_of(0)
        for tokens in range(1, _MOST_FUSED + 1):
            if len(self.layout.shape) == 3:
                self._routed_product(tokens)
            else:
                self._product(0, tokens)
        if is_embedding:
            self.lookup(torch.zeros(1, dtype=torch.int64, device=self.layout.device))

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None, expert: int = 0) -> torch.Tensor:
        """`F.linear` with this weight, up to the order of sums."""
        tokens = x.flatten(0, -2) if x.dim() > 1 else x[None]
        out = None
        if self._is_like_weight(tokens, bias):
            out = self._multiply_fused(tokens.contiguous(), None if bias is None else bias.contiguous(), expert)
        if out is None:
            out = self._decode_and_multiply(tokens, bias, expert)
        return out.view(*x.shape[:-1], self.outputs)

    def lookup(self, indices: torch.Tensor) -> torch.Tensor:
        """`F.embedding` with this weight."""
        if not indices.numel():
            return self.handle.new_empty(*indices.shape, self.inputs)
        rows = self.layout.gather(Table(0, self.outputs, self.inputs), indices.reshape(-1))
        return rows.to(self.dtype).view(*indices.shape, self.inputs)

    def routed(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor | None:
        """Each row of `x` times the matrix of its own expert, or None if no kernel serves so many."""
        product = self._routed_product(len(experts))
        if not product or not self._is_like_weight(x):
            return None
        out = product(x.contiguous().view(len(experts), self.inputs), experts.contiguous())
        return None if out is None else out.view(*x.shape[:-1], self.outputs)

    def decoded(self) -> torch.Tensor:
        return self.layout.decode(0, self.layout.numel).view(self.layout.shape).to(self.dtype)

    def _is_like_weight(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
        """Kernels take raw addresses, so anything unusual is left to torch, which has the errors for it."""
        kind = self.layout.dtype, self.layout.device
        if bias is not None and (bias.dtype, bias.device, bias.shape) != (*kind, (self.outputs,)):
            return False
        return (x.dtype, x.device, x.shape[-1]) == (*kind, self.inputs) and x.dtype == self.dtype

    def _routed_product(self, tokens: int) -> Product | None:
        if tokens not in self._routed:
            self._routed[tokens] = self.layout.bind_routed(self._matrix(0), self.experts, tokens)
        return self._routed[tokens]

    def _product(self, expert: int, tokens: int) -> Product | None:
        if (key := (expert, tokens)) not in self._products:
            self._products[key] = self.layout.bind_linear(self._matrix(expert), (tokens,))
        return self._products[key]

    def _multiply_fused(self, tokens: torch.Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor | None:
        """Multiply straight from the packed weight. None if no kernel serves these tokens."""
        count = len(tokens)
        if self._is_torch_slow and MAX_BATCH < count <= _MOST_GROUPED:
            groups = [self._multiply_fused(group, bias, expert) for group in tokens.split(MAX_BATCH)]
            outs = [out for out in groups if out is not None]
            return torch.cat(outs) if len(outs) == len(groups) else None
        product = self._product(expert, count) if 0 < count <= _MOST_FUSED else None
        return product(tokens, bias) if product else None

    def _decode_and_multiply(self, tokens: torch.Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        """The scratch memory is torch's own, and is freed at once, so vLLM's profiling run counts it."""
        bands, layout = self._bands_of(expert), self.layout
        scratch = empty(bands[0][0].stop * self.inputs, layout.dtype, layout.device).view(-1, self.inputs)
        inputs, working_dtype = tokens, self.dtype
        if self._is_torch_slow and tokens.dtype == self.dtype:
            inputs, bias, working_dtype = tokens.float(), None if bias is None else bias.float(), torch.float32

        def multiply(rows: slice, decode: Decoder) -> torch.Tensor:
            decode(values := scratch[: rows.stop - rows.start])
            return F.linear(inputs, values.to(self.dtype).to(working_dtype), None if bias is None else bias[rows])

        if len(bands) == 1:
            return multiply(*bands[0]).to(tokens.dtype)
        out = tokens.new_empty(len(tokens), self.outputs)
        for rows, decode in bands:
            out[:, rows] = multiply(rows, decode)
        return out

    def _bands_of(self, expert: int) -> list[tuple[slice, Decoder]]:
        if expert not in self._bands:
            size = _CPU_BAND if self.layout.device.type == "cpu" else _DEVICE_BAND
            height = max(size // (self.inputs * self.layout.dtype.itemsize) // 64, 1) * 64
            bands = [slice(first, min(first + height, self.outputs)) for first in range(0, self.outputs, height)]
            start = self._matrix(expert).start
            self._bands[expert] = [
                (rows, self.layout.bind_decode(start + rows.start * self.inputs, start + rows.stop * self.inputs))
                for rows in bands
            ]
        return self._bands[expert]

    def _matrix(self, expert: int) -> Matrix:
        return Matrix(expert * self.outputs * self.inputs, self.inputs, self.outputs, transposed=True)


@functools.cache
def _has_cpu_matmul(dtype: torch.dtype) -> bool:
    """Whether torch has a quick matrix product in `dtype` on this CPU. Otherwise it takes each token by itself."""
    if dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    mkldnn = torch.ops.mkldnn
    return mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported()


class PackedParameter(torch.nn.Parameter):
    """What a layer has as its `weight` once that is packed. It tells its dtype and device, and refuses other uses.

    It has no columns, so even a kernel that goes past these checks finds no values to mistake for the weight's.
    """

    packed: PackedWeight
    handle: torch.Tensor
    full_name: str

    @classmethod
    def convert(cls, weight: torch.nn.Parameter, name: str, packed: PackedWeight) -> None:
        """Change `weight` in place, which reaches every layer that is tied to it."""
        weight.data = packed.handle.new_empty(*weight.shape[:-1], 0)
        weight.__class__ = cls
        vars(weight).update(packed=packed, handle=packed.handle, full_name=name, weight_loader=cls.refuse_loading)

    def refuse_loading(self, *args: object, **kwargs: object) -> NoReturn:
        raise reload_error(self.full_name)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DESCRIBING or name.startswith(("is_", "_is_", "new_")):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
            if name != "__get__" or not isinstance(result, torch.Tensor):  # `.data` and `.T` are attributes too
                return result
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise direct_use_error(next(leaf for leaf in leaves if isinstance(leaf, cls)).full_name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedParameter({self.full_name!r}, shape={self.packed.layout.shape})"


def direct_use_error(name: str) -> PtwmError:
    """Return the error for a weight that code other than its layer's uses. It names that layer in every block."""
    layer = printable(name.rpartition(".")[0].removesuffix(".routed_experts"))
    in_any_block = re.sub(r"^.*\.\d+\.", "", layer)
    return PtwmError(
        f"--quantization ptwm cannot pack the weight of {layer}, because vLLM or the model uses it directly. Keep it "
        "plain with: --hf-overrides "
        f"""'{{"quantization_config": {{"quant_method": "ptwm", "modules_to_not_convert": ["{in_any_block}"]}}}}'"""
    )


def reload_error(name: str) -> PtwmError:
    return PtwmError(f"--quantization ptwm cannot load {printable(name)} again once it is packed; restart the engine")


def linear(x: torch.Tensor, weight: PackedParameter, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.ptwm_hf_vllm.linear(x, weight.handle, bias, weight.packed.outputs)


def embedding(indices: torch.Tensor, weight: PackedParameter) -> torch.Tensor:
    return torch.ops.ptwm_hf_vllm.embedding(indices, weight.handle, weight.packed.inputs)


def run_experts(
    x: torch.Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    shares: torch.Tensor,
    picks: torch.Tensor,
    activation: str,
) -> torch.Tensor | None:
    """Sum each token's experts, which are `picks`, by their `shares`. A pick of -1 is padding.

    None if the weights are on a device that has no fused kernel for so many tokens.
    """

    def activate(both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    if not len(x):
        return x.new_empty(x.shape)
    if x.is_cpu:
        total = x.new_zeros(x.shape, dtype=torch.float32)
        for expert in picks[picks >= 0].unique().tolist():
            tokens, places = torch.where(picks == expert)
            out = down.linear(activate(gate_up.linear(x[tokens], expert=expert)), expert=expert)
            total.index_add_(0, tokens, out.float() * shares[tokens, places, None].float())
        return total.to(x.dtype)

    # On a device nothing may wait for the picks, or a CUDA graph could not hold it.
    experts, inputs = picks.long().clamp(min=0).flatten(), x[:, None].expand(-1, picks.shape[1], -1)
    hidden = gate_up.routed(inputs, experts)
    outs = None if hidden is None else down.routed(activate(hidden), experts)
    if outs is None:
        return None
    weighted = outs.float() * shares[..., None].float()
    return weighted.masked_fill(picks[..., None] < 0, 0).sum(1).to(x.dtype)


_library = torch.library.Library("ptwm_hf_vllm", "DEF")


def define_operator(schema: str, compute: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor]) -> None:
    """Define an operator that compilers do not look into. `torch.library.custom_op` would add to each call's time."""
    name = _library.define(schema)
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ptwm_hf_vllm::{name}", fake, lib=_library)


define_operator(
    "linear(Tensor x, Tensor handle, Tensor? bias, int outputs) -> Tensor",
    lambda x, handle, bias, outputs: PackedWeight.of(handle).linear(x, bias),
    lambda x, handle, bias, outputs: x.new_empty(*x.shape[:-1], outputs),
)
define_operator(
    "embedding(Tensor indices, Tensor handle, int width) -> Tensor",
    lambda indices, handle, width: PackedWeight.of(handle).lookup(indices),
    lambda indices, handle, width: handle.new_empty(*indices.shape, width),
)
