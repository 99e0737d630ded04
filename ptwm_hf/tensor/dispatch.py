"""The rule that serves every operator: a view stays lazy, a write borrows the values, and the rest decode them.

A few composite operators would treat a kept tensor wrongly before any part of them reaches that rule. Their kernels, at
the end of this file, stand at the first dispatch key that a subclass has, so ordinary tensors never meet them.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ptwm_hf.tensor.storage import needs_plain, recompress_all
from ptwm_hf.tensor.view import Geometry, KeptView, is_kept

aten = torch.ops.aten
Rule = Callable[[OpOverload, Sequence[object], dict[str, object]], object]
Shortcut = TypeVar("Shortcut", bound=Callable[..., object])

_KEYS = torch._C.DispatchKey
_SetExcluded = torch._C._SetExcludeDispatchKeyGuard  # with False, it switches a key on again for a block
_RestoreCallersKeys = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_TRANSPOSE = aten.t.default
_TRACER = torch._C._dispatch_key_parse("Tracer")
_UNDECLARED_WRITES = ("running_mean", "running_var")  # the schemas of batch norm do not say so
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_RESTRIDING = (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_)
_READ_THE_STORAGE = (aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias_copy)
FIRST_KEY = torch._C.DispatchKey.PythonTLSSnapshot  # the first that a subclass has, and ordinary tensors lack
_BEFORE_DATA_ASSIGNMENT = aten._has_compatible_shallow_copy_type.default
# For any subclass, torch computes these or their gradients by another algorithm, which gives other bits.
_DIFFER_FOR_SUBCLASSES = (
    aten.linalg_eigvals, aten.linalg_eigvalsh, aten.linalg_svdvals, aten.linalg_matrix_rank, aten.prod, aten.cumprod,
)  # fmt: skip

# A *shortcut* is called as function(func, *args, **kwargs), before the rule. It may return NotImplemented.
_SHORTCUTS: dict[OpOverload, Callable[..., object]] = {}
_TRACED_SHORTCUTS: dict[OpOverload, Callable[..., object]] = {}


def shortcut(*operators: OpOverload, eager: bool = True, traced: bool = False) -> Callable[[Shortcut], Shortcut]:
    """Register a shortcut for real tensors, for those that torch.compile traces, or for both."""

    def register(function: Shortcut) -> Shortcut:
        for operator in operators:
            if eager:
                _SHORTCUTS[operator] = function
            if traced:
                _TRACED_SHORTCUTS[operator] = function
        return function

    return register


def run(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Serve an operator that was given a kept tensor: by its shortcut if one accepts, or else by its rule."""
    # A transpose comes before each product. It skips the checks below, because it reads no values.
    if func is _TRANSPOSE and (result := _transpose(func, args[0])) is not NotImplemented:  # type: ignore[arg-type]
        return result
    table = _SHORTCUTS
    for argument in args:
        if isinstance(argument, KeptView):
            if argument.store.is_traced:
                table = _TRACED_SHORTCUTS
            elif argument.store.is_lent:
                argument.store.recompress()
    with _RestoreCallersKeys():  # the tracer is suspended by the time that we are called
        if torch._C._dispatch_tls_is_dispatch_key_included(_TRACER):
            raise needs_plain("Tracing for TorchScript or ONNX")
    if table is _SHORTCUTS and torch._C._len_torch_dispatch_stack() and _rule_for(func) is not _view:
        return _under_a_mode(func, args, kwargs)
    if (quick_way := table.get(func)) and (result := quick_way(func, *args, **kwargs)) is not NotImplemented:
        return result
    # torch has switched off every key above ours. Kernels use these inside, and would ignore a lazy conjugate.
    with (
        _SetExcluded(_KEYS.Conjugate, False),
        _SetExcluded(_KEYS.Negative, False),
        _SetExcluded(_KEYS.ZeroTensor, False),
    ):
        return _rule_for(func)(func, args, kwargs)


def _under_a_mode(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run an operator that a dispatch mode has declined. The mode would see our buffers, but not what fills them."""
    if _rule_for(func) is _decompose:
        return _decompose(func, args, kwargs)
    modes = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(modes.PROXY) or torch._C._get_dispatch_mode(modes.FUNCTIONAL):
        raise needs_plain("Tracing by make_fx or torch.export")
    if torch._C._get_dispatch_mode(modes.FAKE):
        return _call_on_plain(
            func, args, kwargs, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        )
    with _disable_current_modes():
        return run(func, args, kwargs)


@functools.cache
def _rule_for(func: OpOverload) -> Rule:
    """Choose the rule for an operator, from its schema and its kernels."""

    def has_kernel(key: str) -> bool:  # in C++: a Python decomposition is not what a plain tensor would run
        return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)

    if func.is_view and has_kernel("ADInplaceOrView"):
        return _view
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
        return _decompose
    if func.is_view or func.overloadpacket in _UNDECLARED_VIEWS:
        return _view
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
    return _write if _written_arguments(func) else _read


@functools.cache
def _written_arguments(func: OpOverload) -> tuple[str, ...]:
    """Return the names of the arguments that `func` may write to. Collectives declare none, and may write to any."""
    return tuple(
        argument.name
        for argument in func._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name in _UNDECLARED_WRITES
        or func.namespace == "c10d"
    )


def _decompose(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Take a composite operator apart. Such operators arrive whole in inference mode."""
    # With view tracking back on: matmul picks its kernel by whether `weight.t()` requires grad.
    with _SetExcluded(_KEYS.ADInplaceOrView, False), _SetExcluded(FIRST_KEY, False):
        return func._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def _read(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run an operator that only reads, on decoded copies."""

    @functools.cache  # some operators are quicker, and round otherwise, when given one tensor twice
    def values(tensor: KeptView) -> torch.Tensor:
        if tensor.store.is_lent:
            plain = tensor.borrowed()
        elif func.overloadpacket in _READ_THE_STORAGE:
            plain = tensor.decoded_with_storage()
        else:
            plain = tensor.decoded()
        # Autograd is off here, but a kernel may look at this to decide what backward will need.
        return plain.requires_grad_() if tensor.requires_grad and not tensor.store.is_traced else plain

    return _call_on_plain(func, args, kwargs, values)


def _call_on_plain(
    func: OpOverload, args: Sequence[object], kwargs: dict[str, object], plain: Callable[[KeptView], torch.Tensor]
) -> object:
    """Call `func` with each kept tensor replaced by `plain(tensor)`."""

    def stand_in(value: object) -> object:
        return plain(value) if is_kept(value) else value

    return func(
        *[_map_nested(stand_in, a) for a in args], **{name: _map_nested(stand_in, a) for name, a in kwargs.items()}
    )


def _map_nested(function: Callable[[object], object], value: object) -> object:
    """Apply `function` inside lists and tuples. torch's pytrees make cycles, which keep decoded weights alive."""
    if isinstance(value, list | tuple):
        return type(value)(_map_nested(function, item) for item in value)
    return function(value)


def _kept_in(value: object) -> list[KeptView]:
    """List the kept tensors in a value, or in its nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _kept_in(item)]
    return [value] if is_kept(value) else []


def _view(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run a view operator on a meta tensor, and give its geometry to a kept one. Nothing is decoded."""
    base = args[0]
    if not is_kept(base):
        return _read(func, args, kwargs)
    store = base.store
    with contextlib.nullcontext() if store.is_traced else _disable_current_modes():
        meta_storage = torch.empty(store.numel, dtype=store.dtype, device="meta")
        views = func(Geometry.of(base).within(meta_storage), *args[1:], **kwargs)

    def lazy(view: torch.Tensor) -> torch.Tensor:
        if view.is_neg() or view.is_conj() or view.is_nested or view.layout != torch.strided:
            raise needs_plain(str(func))
        geometry = Geometry.of(view)
        if not geometry.ends_within(store):  # the meta device does not check
            raise RuntimeError(f"{func}: the view is out of bounds for a storage of {store.numel} elements")
        return base.restrided(*geometry)

    return lazy(views) if isinstance(views, torch.Tensor) else [lazy(view) for view in views]


def _reshape_in_place(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Serve `t_`, `set_` and their like, which change a tensor's geometry or storage and not its values."""
    x = args[0]
    if func is aten.set_.source_Tensor and is_kept(x) and not x.store.is_traced:
        x.data = args[1]  # type: ignore[assignment]
    elif func.overloadpacket in _RESTRIDING and is_kept(x) and not x.store.is_traced:
        x.data = _view(func, args, kwargs)  # type: ignore[assignment]
    elif func is aten.set_.source_Tensor and not is_kept(x):
        return _call_on_plain(func, args, kwargs, KeptView.borrowed)
    elif is_kept(x) or func.overloadpacket is aten.set_:
        raise needs_plain(str(func))
    else:
        return _read(func, args, kwargs)
    return x


def _write(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run an operator that writes, on borrowed values, and compress those again afterwards."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    stores = {tensor.store for tensor in _kept_in([given.get(name) for name in _written_arguments(func)])}
    if any(store.is_traced for store in stores):
        raise needs_plain(f"{func} under torch.compile")
    recompress_all()
    stand_ins: dict[KeptView, torch.Tensor] = {}

    def stand_in(tensor: KeptView) -> torch.Tensor:
        if tensor not in stand_ins:
            stand_ins[tensor] = tensor.borrowed() if tensor.store in stores else tensor.decoded()
        return stand_ins[tensor]

    try:
        result = _call_on_plain(func, args, kwargs, stand_in)
        if any(Geometry.of(plain) != Geometry.of(kept) for kept, plain in stand_ins.items() if kept.store in stores):
            for store in stores:
                store.recompress(discard=True)
            raise needs_plain(f"Resizing by {func}")  # as out= does to an argument of another shape
        originals = {id(plain): kept for kept, plain in stand_ins.items()}
        result = _map_nested(lambda item: originals.get(id(item), item), result)
        for store in stores:
            store.after_write()
        return result
    finally:
        stand_ins.clear()
        for store in stores:
            store.recompress()


@shortcut(aten.detach.default, aten.alias.default, traced=True)
def _alias(func: OpOverload, x: KeptView) -> KeptView:
    return x.restrided(*Geometry.of(x))


def _transpose(func: OpOverload, x: KeptView) -> object:
    size = (*x.shape,)  # a torch.Size is slow to reverse
    return x.restrided(size[::-1], x.stride()[::-1], x.storage_offset()) if len(size) <= 2 else NotImplemented  # type: ignore[arg-type]


@shortcut(aten.is_set_to.default)
def _is_set_to(func: OpOverload, x: torch.Tensor, y: torch.Tensor) -> bool:
    return is_kept(x) and is_kept(y) and x.store is y.store and Geometry.of(x) == Geometry.of(y)


@shortcut(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default, traced=True)
def _new_like(func: OpOverload, x: KeptView, **options: object) -> object:
    return func(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), **options)


def _before_data_assignment(keys: torch._C.DispatchKeySet, tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Give a kept `values` real memory. torch calls this before `tensor.data = values`, which takes that memory."""
    if is_kept(values) and not is_kept(tensor):
        if values.store.is_traced or values.store.is_seen_by_other_processes():
            raise needs_plain("Sharing a weight's memory with an ordinary tensor (assign its .clone() instead)")
        torch._functionalize_unsafe_set(values, values.borrowed())
    return torchs_own[_BEFORE_DATA_ASSIGNMENT].call_boxed(keys, tensor, values)


def _run_on_copy(
    func: OpOverload, keys: torch._C.DispatchKeySet, x: torch.Tensor, *args: object, **kwargs: object
) -> object:
    """Run one of `_DIFFER_FOR_SUBCLASSES` on a decoded copy. Other subclasses pass through."""
    if is_kept(x):
        return func(x.clone(), *args, **kwargs)
    return torchs_own[func].call_boxed(keys, x, *args, **kwargs)


def _run_control_flow(operator: HigherOrderOperator, *args: object, **kwargs: object) -> object:
    """Run torch.cond or its like on decoded copies of its kept arguments."""
    args, kwargs = tree_map_only(KeptView, KeptView.clone, (args, kwargs))
    return operator(*args, **kwargs)


def serve_control_flow(kind: type[KeptView]) -> None:
    """Let torch.cond and its like run on decoded copies. They need a rule for each subclass."""
    for name in ("cond", "while_loop", "scan", "map_impl", "flex_attention"):
        if operator := getattr(torch.ops.higher_order, name, None):
            operator.py_impl(kind)(functools.partial(_run_control_flow, operator))


def stand_before(func: OpOverload, kernel: Callable[..., object]) -> None:
    """Register `kernel` at FIRST_KEY, and remember the one that torch has there."""
    torchs_own[func] = torch.library.get_kernel(func, FIRST_KEY)
    _library.impl(func, kernel, FIRST_KEY.name, with_keyset=True)


_library = torch.library.Library("aten", "IMPL")
torchs_own: "dict[OpOverload, torch._C._SafeKernelFunction]" = {}
stand_before(_BEFORE_DATA_ASSIGNMENT, _before_data_assignment)
for _packet in _DIFFER_FOR_SUBCLASSES:
    for _func in (getattr(_packet, overload) for overload in _packet.overloads()):
        if torch._C._dispatch_has_kernel(_func.name()):
            stand_before(_func, functools.partial(_run_on_copy, _func))
