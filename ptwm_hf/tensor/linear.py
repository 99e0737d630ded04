"""Catches `F.linear` before torch takes it apart, and runs a product that was bound for such a call.

Its parts would each come through `__torch_dispatch__`, which costs several times a plain layer's time. This kernel
stands at the first dispatch key that a subclass has, so ordinary tensors never meet it. `__torch_function__` would be
no quicker, and torch's attention modules leave their fast paths, and so their bits, for any tensor that has one.
"""

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from ptwm_hf.layouts.base import Matrix, Product
from ptwm_hf.tensor import binding, probes
from ptwm_hf.tensor.dispatch import FIRST_KEY, aten, stand_before, torchs_own
from ptwm_hf.tensor.products import is_ordinary_bias, is_ordinary_input
from ptwm_hf.tensor.storage import ALIGNMENT
from ptwm_hf.tensor.view import ORDINARY_TYPES, KeptView

# A longer sequence is a prompt, which comes once, and may as well be exact. Only this kernel sees the sequence's axis:
# a product that goes through `products` is fused whenever the layout has a kernel for its number of rows.
_MAX_FUSED_POSITIONS = 8
_is_grad_enabled = torch.is_grad_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_only_autograd_by_keys: dict[int, bool] = {}  # the answers of `_has_only_autograd`


def _linear(
    keys: DispatchKeySet, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Run `F.linear` by a bound product. Every layer of every token comes this way, so it calls little Python.

    The product is looked up by the weight's present storage and by all that was checked, so it is never stale.
    """
    if (has_only_autograd := _has_only_autograd_by_keys.get(keys.raw_repr())) is None:
        has_only_autograd = _has_only_autograd_by_keys[keys.raw_repr()] = _has_only_autograd(keys)
    if (
        has_only_autograd
        and isinstance(weight, KeptView)
        and type(x) in ORDINARY_TYPES
        and (bias is None or type(bias) in ORDINARY_TYPES)
        and not _count_dispatch_modes()
        and not (store := weight.store).is_traced
        and not (
            _is_grad_enabled()
            and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
        )
        and forward_ad._current_level < 0  # no forward-mode autograd
    ):
        key = (
            x.shape, x.stride(), x.dtype, x.device,
            weight.shape, weight.stride(), weight.storage_offset(), weight.dtype,
            None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device),
            x.is_cpu and (x.data_ptr() % ALIGNMENT == 0, probes.torch_settings()),  # what the probes depend on
        )  # fmt: skip
        product = store.products.get(key) or _bind(key, x, weight, bias)
        if product and (result := product(x, bias)) is not None:
            return result
    return torchs_own[aten.linear.default].call_boxed(keys, x, weight, bias)


def _has_only_autograd(keys: DispatchKeySet) -> bool:
    """Tell whether only autograd stands before a dense tensor's kernel: no autocast, tracing, vmap or the like."""
    rest = keys.remove(FIRST_KEY).remove(DispatchKey.Python).remove(DispatchKey.AutogradFunctionality)
    return not rest.remove(DispatchKey.Dense).highestPriorityTypeId().value


def _bind(key: tuple[object, ...], x: torch.Tensor, weight: KeptView, bias: torch.Tensor | None) -> Product | None:
    """Bind the product for this call. Return None unless torch would compute it as one product of matrices."""
    if x.dim() < 2 or weight.dim() != 2 or not x.numel() or not weight.numel() or not is_ordinary_input(x, weight):
        return None
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or weight.stride() != (inputs, 1) or not is_ordinary_bias(bias, x, outputs):
        return None
    if x.stride() != torch.empty(x.shape, device="meta").stride() or not (bias is None or bias.stride() == (1,)):
        return None
    matrix = Matrix(int(weight.storage_offset()), inputs, outputs, transposed=True)
    is_prompt = x.dim() > 2 and x.shape[-2] > _MAX_FUSED_POSITIONS
    return binding.bind(weight.store, key, matrix, x, bias, may_fuse=not is_prompt)


stand_before(aten.linear.default, _linear)
