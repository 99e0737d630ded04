"""Composite operators that would treat a kept tensor wrongly before any part of them reaches `dispatch`.

Their kernels are registered at the first dispatch key that a subclass has, so ordinary tensors never meet them.
"""

import functools

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._pytree import tree_map_only

from ptwm_hf.tensor.dispatch import aten
from ptwm_hf.tensor.storage import needs_plain
from ptwm_hf.tensor.view import KeptView, is_kept

_FIRST_KEY = torch._C.DispatchKey.PythonTLSSnapshot
_MAY_ASSIGN = aten._has_compatible_shallow_copy_type.default
# For any subclass, torch computes these or their gradients by another algorithm, which gives other bits.
_BY_KIND_OF_TENSOR = (
    aten.linalg_eigvals, aten.linalg_eigvalsh, aten.linalg_svdvals, aten.linalg_matrix_rank, aten.prod, aten.cumprod,
)  # fmt: skip


def _may_assign(keys: torch._C.DispatchKeySet, tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Give a kept `values` real memory. torch calls this before `tensor.data = values`, which takes that memory."""
    if is_kept(values) and not is_kept(tensor):
        if values.store.is_traced or values.store.is_seen_by_other_processes():
            raise needs_plain("Sharing a weight's memory with an ordinary tensor (assign its .clone() instead)")
        torch._functionalize_unsafe_set(values, values.borrowed())
    return _MAY_ASSIGN.redispatch(keys.remove(_FIRST_KEY), tensor, values)


def _on_plain(
    func: OpOverload, keys: torch._C.DispatchKeySet, x: torch.Tensor, *args: object, **kwargs: object
) -> object:
    if is_kept(x):
        return func(x.clone(), *args, **kwargs)
    return func.redispatch(keys.remove(_FIRST_KEY), x, *args, **kwargs)


def _on_copies(operator: HigherOrderOperator, *args: object, **kwargs: object) -> object:
    args, kwargs = tree_map_only(KeptView, KeptView.clone, (args, kwargs))
    return operator(*args, **kwargs)


def serve_control_flow(kind: type[KeptView]) -> None:
    """Let torch.cond and its like run on decoded copies. They need a rule for each subclass."""
    for name in ("cond", "while_loop", "scan", "map_impl", "flex_attention"):
        if operator := getattr(torch.ops.higher_order, name, None):
            operator.py_impl(kind)(functools.partial(_on_copies, operator))


_library = torch.library.Library("aten", "IMPL")
_library.impl(_MAY_ASSIGN, _may_assign, _FIRST_KEY.name, with_keyset=True)
for _packet in _BY_KIND_OF_TENSOR:
    for _func in (getattr(_packet, overload) for overload in _packet.overloads()):
        if torch._C._dispatch_has_kernel(_func.name()):
            _library.impl(_func, functools.partial(_on_plain, _func), _FIRST_KEY.name, with_keyset=True)
