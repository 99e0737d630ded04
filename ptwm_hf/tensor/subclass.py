"""A tensor whose values stay compressed, and are decoded for each operation that reads them.

It has a real shape, strides and offset, so every view of it is another CompressedTensor on the same
storage and decodes only the range that it spans. Autograd saves it as it is, never its decoded form.
A write decodes the storage, applies the operation and encodes the result, so every view sees it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ptwm_hf.codec.views import extent
from ptwm_hf.errors import PtwmError
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.payloads.transfer import moved
from ptwm_hf.tensor.storage import Storage, restore

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DATA: Any = torch._C.TensorBase.__dict__["data"]

# An operator's shortcut, called as handler(func, *args, **kwargs). It may return NotImplemented.
SHORTCUTS: dict[Any, Callable[..., Any]] = {}


def shortcut(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        SHORTCUTS.update(dict.fromkeys(operators, handler))
        return handler

    return register


def _needs_plain(action: str) -> PtwmError:
    return PtwmError(f"{action} needs an ordinary weight, but this one is compressed; call decompress_model(model)")


def _refused(action: str) -> Any:
    def method(*args: Any, **kwargs: Any) -> None:
        raise _needs_plain(action)

    return method


class CompressedTensor(torch.Tensor):
    store: Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: torch.Tensor, requires_grad: bool = False) -> Any:
        """Accelerate rebuilds a parameter as `type(old)(new_value, requires_grad=...)`."""
        return torch.nn.Parameter(tensor, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def over(
        store: Storage,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        offset: Any = None,
        dtype: torch.dtype | None = None,
    ) -> "CompressedTensor":
        """A view of `store`; by default all of it."""
        size = store.payload.shape if size is None else size
        tensor = torch.Tensor._make_wrapper_subclass(
            CompressedTensor, size, stride, offset, dtype=dtype or store.dtype, device=store.payload.device
        )
        tensor.store = store
        return tensor

    def restrided(
        self, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype | None = None
    ) -> "CompressedTensor":
        if torch.is_inference_mode_enabled() == self.is_inference():
            return self.over(self.store, size, stride, offset, dtype or self.dtype)
        with torch.inference_mode(self.is_inference()):  # a view must be the same kind of tensor as its base
            return self.over(self.store, size, stride, offset, dtype or self.dtype)

    def is_whole(self) -> bool:
        """Whether this is its storage, in the shape that the blob records."""
        return self.shape == self.store.payload.shape and self.dtype == self.store.dtype and self.is_contiguous()

    def decoded(self) -> torch.Tensor:
        """The values, with this tensor's strides: torch picks kernels, and so rounding, by strides."""
        store, offset = self.store, int(self.storage_offset())
        if self.dtype != store.dtype:
            return self._within(store.read(0, store.payload.numel))
        span = extent(self.shape, self.stride())
        return (store.read(offset, offset + span) if span else store.read(0, 0)).as_strided(self.shape, self.stride())

    def _within(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in SHORTCUTS and (result := SHORTCUTS[func](func, *args, **kwargs)) is not NotImplemented:
            return result
        if func.has_kernel_for_dispatch_key(_COMPOSITE):  # these arrive whole in inference mode
            # With view tracking back on: matmul picks its kernel by whether `weight.t()` requires grad.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view:
            return _view(func, args, kwargs)
        if func._schema.is_mutable:
            return _write(func, args, kwargs)
        args, kwargs = tree_map_only(CompressedTensor, CompressedTensor.decoded, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not isinstance(values, CompressedTensor):
            if not values.is_floating_point() or values.is_meta:
                raise _needs_plain(f"Assigning a {values.dtype} tensor on {values.device} to .data")
            values = compress(values, self.store.fused)
        _DATA.__set__(self, values)
        self.store = values.store

    def data_ptr(self) -> int:
        return self.store.token + int(self.storage_offset()) * self.element_size()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        values = self.decoded().numpy(force=force)
        values.flags.writeable = False  # a write to this copy would be lost
        return values

    def tolist(self) -> Any:
        return self.decoded().tolist()

    # These reach for the memory without going through the dispatcher.
    apply_, map_, map2_ = _refused("apply_"), _refused("map_"), _refused("map2_")
    share_memory_, __dlpack__ = _refused("share_memory_"), _refused("DLPack export")

    def __format__(self, spec: str) -> str:
        return format(self.decoded(), spec) if spec else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompressedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedTensor":
        store = self.store
        twin = memo.setdefault(id(store), Storage(store.payload, store.casts, store.fused))
        return memo.setdefault(id(self), _rebuild(twin, *self._description()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self.store, *self._description())

    def _description(self) -> tuple[Any, ...]:
        geometry = tuple(self.shape), self.stride(), self.storage_offset(), self.dtype
        return geometry, self.requires_grad, isinstance(self, torch.nn.Parameter)


def compress(tensor: torch.Tensor, fused: bool = False) -> CompressedTensor:
    return CompressedTensor.over(Storage(moved(HostPayload.encode(tensor), tensor.device), fused=fused))


def _rebuild(store: Storage, geometry: tuple[Any, ...], requires_grad: bool, is_parameter: bool) -> Any:
    tensor = CompressedTensor.over(store, *geometry)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


# Both check what they are given, so `torch.load` may call them even with weights_only=True.
torch.serialization.add_safe_globals([_rebuild, restore])


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    with _disable_current_modes():
        everything = torch.empty(base.store.payload.numel, dtype=base.store.dtype, device="meta")
        views = func(base._within(everything), *args[1:], **kwargs)

    def lazy(view: torch.Tensor) -> torch.Tensor:
        if view.is_neg() or view.is_conj():
            raise _needs_plain(str(func))
        return base.restrided(view.shape, view.stride(), view.storage_offset(), view.dtype)

    return lazy(views) if isinstance(views, torch.Tensor) else [lazy(view) for view in views]


def _write(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    stores = {tensor.store for tensor in tree_leaves(written) if isinstance(tensor, CompressedTensor)}
    if torch.Tag.inplace_view in func.tags or any(store.is_traced for store in stores):
        raise _needs_plain(str(func))
    values = {store: store.read(0, store.payload.numel) for store in stores}
    stand_ins: list[tuple[torch.Tensor, CompressedTensor]] = []

    def stand_in(tensor: CompressedTensor) -> torch.Tensor:
        if tensor.store not in values:
            return tensor.decoded()
        stand_ins.append((tensor._within(values[tensor.store]), tensor))
        return stand_ins[-1][0]

    args, kwargs = tree_map_only(CompressedTensor, stand_in, (args, kwargs))
    result = func(*args, **kwargs)
    if any(plain.shape != tensor.shape for plain, tensor in stand_ins):  # out= resizes its argument
        raise _needs_plain(f"Resizing by {func}")
    for store in stores:
        store.write(values[store])
    originals = {id(plain): tensor for plain, tensor in stand_ins}
    return tree_map(lambda item: originals.get(id(item), item), result)


@shortcut(aten.detach.default, aten.alias.default)
def _alias(func: Any, x: CompressedTensor) -> Any:
    return x.restrided(x.shape, x.stride(), x.storage_offset())


@shortcut(aten.t.default)
def _transpose(func: Any, x: CompressedTensor) -> Any:
    return x.restrided(x.shape[::-1], x.stride()[::-1], x.storage_offset()) if x.dim() <= 2 else NotImplemented


@shortcut(aten._to_copy.default)
def _convert(func: Any, x: CompressedTensor, **options: Any) -> Any:
    """Moves the compressed bytes, and puts off a change of dtype until the values are read."""
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    if device.type == "meta":
        return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=device)
    same_layout = options.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    if not (x.is_whole() and dtype.is_floating_point and same_layout):
        return NotImplemented
    store = x.store
    payload = moved(store.payload, device)
    return CompressedTensor.over(Storage(payload, store.casts + (dtype,) * (dtype != x.dtype), store.fused))


@shortcut(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default)
def _like(func: Any, x: CompressedTensor, **options: Any) -> Any:
    return func(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), **options)
