"""Matrix products and convolutions with a kept weight. `binding` chooses how a matrix is multiplied."""

import functools

import torch
from torch._ops import OpOverload

from ptwm_hf.codec.tensors import extent
from ptwm_hf.layouts.base import Matrix, Table, expert_of_each, experts_with_tokens
from ptwm_hf.tensor import binding, probes
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.storage import ALIGNMENT, Storage
from ptwm_hf.tensor.view import ORDINARY_TYPES, KeptView, is_dense, is_kept


def is_ordinary_input(x: torch.Tensor, weight: KeptView) -> bool:
    """Say whether `x` is a plain tensor that agrees with the compressed `weight`. Others get the general rule."""
    return (
        type(x) in ORDINARY_TYPES
        and x.dtype == weight.dtype == weight.store.dtype
        and x.device == weight.store.device
        and x.layout == torch.strided
        and not weight.store.is_lent
    )


def is_ordinary_bias(bias: torch.Tensor | None, x: torch.Tensor, outputs: int) -> bool:
    """Say whether `bias` is None, or a plain vector that suits the product."""
    return bias is None or (
        type(bias) in ORDINARY_TYPES and (bias.shape, bias.dtype, bias.device) == ((outputs,), x.dtype, x.device)
    )


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> object:
    """Compute `x @ weight + bias` by a bound product, or return NotImplemented."""
    if not isinstance(weight, KeptView) or not is_ordinary_input(x, weight):
        return NotImplemented
    store = weight.store
    matrix = _matrix_of(x.shape, weight.shape, weight.stride(), weight.storage_offset())
    if not matrix or not is_ordinary_bias(bias, x, matrix.outputs):
        return NotImplemented
    probed_for = x.is_cpu and (x.data_ptr() % ALIGNMENT == 0, probes.torch_settings())
    # The dtypes and devices need no place in the key: the checks above have found them equal to the storage's.
    key = matrix, x.shape, x.stride(), None if bias is None else bias.stride(), probed_for
    product = store.products.get(key) or binding.bind(store, key, matrix, x, bias)
    result = product(x, bias)
    if result is None:  # the kernel has declined these values
        result = binding.decoding_product(store, matrix, x, bias)(x, bias)
    return result


@functools.lru_cache(4096)
def _matrix_of(x_size: torch.Size, size: torch.Size, stride: tuple[int, ...], start: int) -> Matrix | None:
    """Return the weight's place in its storage, if it is a dense matrix that fits x and nothing is empty."""
    if not len(x_size) == len(size) == 2 or x_size[1] != size[0] or 0 in (*x_size, *size):
        return None
    transposed = stride == (1, size[0])
    return Matrix(start, size[0], size[1], transposed) if transposed or stride == (size[1], 1) else None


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
    """Turn a fused `bmm` with one repeated matrix into `mm`. An exact one stays, since torch sums it in another order.

    `F.linear` comes here with a frozen weight and a slice of x.
    """
    if not is_kept(weight) or not weight.store.role.fused or not is_ordinary_input(x, weight) or x.dim() != 3:
        return NotImplemented
    if weight.dim() != 3 or not 0 < len(x) == len(weight) or (len(x) > 1 and weight.stride(0)):
        return NotImplemented
    return torch.mm(x.flatten(0, 1), weight[0]).unflatten(0, x.shape[:2])


@shortcut(aten.convolution.default)
def _convolution(func: OpOverload, x: torch.Tensor, weight: torch.Tensor, *rest: object) -> object:
    """Run torch's own convolution on the weight, decoded into scratch memory."""
    if not is_kept(weight) or not is_ordinary_input(x, weight) or not weight.numel():
        return NotImplemented
    store, start, span = weight.store, int(weight.storage_offset()), extent(weight.shape, weight.stride())
    align_offset = store.align_offset(start)
    buffer = binding.scratch(align_offset + span, x.dtype, x.device)
    decode = binding.bind_decode(*store.layout(), start, start + span, align_offset, all_threads_read=True)
    decode(buffer[align_offset:])
    values = buffer.as_strided(weight.shape, weight.stride(), align_offset)
    values.requires_grad = weight.requires_grad  # torch picks the kernel by that too
    return func(x, values, *(part.decoded() if is_kept(part) else part for part in rest))


@shortcut(aten._grouped_mm.default)
def _grouped_mm(
    func: OpOverload, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None = None, *rest: object
) -> object:
    """Multiply tokens that are sorted by expert by a stack of experts. Experts without a token are not decoded."""
    if not is_kept(weight) or not is_ordinary_input(x, weight) or (x.dim(), weight.dim()) != (2, 3):
        return NotImplemented
    count, inputs, outputs = weight.shape
    store, start = weight.store, int(weight.storage_offset())
    if ends is None or ends.shape != (count,) or weight.stride(0) != inputs * outputs or not is_dense(weight):
        return NotImplemented
    layout, experts = store.layout_without_casts(), Table(start, count, inputs * outputs)
    if store.role.fused and layout and x.shape[1] == inputs and x.numel() and all(value is None for value in rest):
        used = experts_with_tokens(ends) if x.is_cpu else []
        if used and used[-1][2] == len(x):  # every token has an expert
            return torch.cat([torch.mm(x[first:last], weight[expert]) for expert, first, last in used])
        first = Matrix(start, inputs, outputs, transposed=weight.stride(1) == 1)
        if ends.device == x.device and (result := _routed_product(store, first, x, ends)) is not None:
            return result
    buffer = binding.scratch(weight.numel(), x.dtype, x.device)
    if layout:
        layout.decode_used_experts(experts, ends, buffer, len(x))
    elif not x.is_cpu:  # reading `ends` would make the host wait, so decode all
        store.read(start, start + weight.numel(), buffer)
    else:
        for expert, _, _ in experts_with_tokens(ends):
            at = expert * experts.width
            store.read(start + at, start + at + experts.width, buffer[at:])
    return func(x, buffer.as_strided(weight.shape, weight.stride()), ends, *rest)


def _routed_product(store: Storage, first: Matrix, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor | None:
    """Run the fused product with each vector's own expert, which the device looks up itself."""
    key, products = (first, len(ends), len(x)), store.products
    if not (product := products.get(key)):
        layout = store.layout_without_casts()
        product = layout.bind_routed(first, len(ends), len(x)) if layout else None
        if not product:
            return None
        binding.remember(products, key, product)
    return product(x.contiguous(), expert_of_each(ends, len(x)))
