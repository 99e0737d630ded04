"""A tensor whose values stay compressed, and are decoded for each operation that reads them.

Operators go to `dispatch`. This module has the rest: the methods that would reach for the tensor's memory without
the dispatcher. Autograd saves the tensor as it is, never its decoded form.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf.layouts.base import EXACT, Role
from ptwm_hf.tensor import compiling, dispatch
from ptwm_hf.tensor.conversions import storage_of
from ptwm_hf.tensor.storage import Storage, needs_plain, recompress_all
from ptwm_hf.tensor.view import ORDINARY_TYPES, Geometry, KeptView, in_memory_order, is_dense, is_kept

_DATA = vars(torch._C.TensorBase)["data"]  # torch's own property


def _on_borrowed(name: str) -> Callable[..., object]:
    """Return a method that calls the method `name` of an ordinary tensor that shares the values."""

    def method(self: KeptView, *args: object, **kwargs: object) -> object:
        if self.store.is_seen_by_other_processes():
            raise needs_plain(f"{name} of a weight that other processes share")
        recompress_all()
        plain = self.borrowed().requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*(a.decoded() if is_kept(a) else a for a in args), **kwargs)
        return self if result is plain else result

    return method


class _UnflattenForCompilerOnly:
    """A `__tensor_unflatten__` that exists only when torch's compiler asks for it.

    Other callers take that method to mean that the inner tensors are the memory: huggingface_hub sizes shards by them,
    and `Module.to` swaps such a parameter, which fails while any graph refers to it, where it could assign `.data`.
    """

    def __get__(self, tensor: KeptView | None, owner: type[KeptView]) -> Callable[..., KeptView]:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") == "torch.utils._python_dispatch":
            frame = frame.f_back
        caller = str(frame.f_globals.get("__name__"))
        if tensor is not None and (not caller.startswith("torch.") or caller.startswith("torch.nn.")):
            raise AttributeError("__tensor_unflatten__")
        return lambda *parts: compiling.unflatten(owner, *parts)


class CompressedTensor(KeptView):
    """A kept tensor. Make one with `compress` or `over`; calling the class gives an ordinary parameter."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: torch.Tensor, requires_grad: bool = False) -> torch.nn.Parameter:  # type: ignore[misc]
        """Return an ordinary parameter. Accelerate rebuilds one as `type(old)(new_value, requires_grad=...)`."""
        return torch.nn.Parameter(tensor, requires_grad)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return dispatch.run(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not is_kept(values):
            values = self._sharing(values)
        elif values.dtype != self.dtype and not values.store.is_traced:  # as `Module.to` does it
            values.store.apply_casts_if_fused()
        _DATA.__set__(self, values)
        self.store = values.store
        vars(self).pop("_handle", None)

    def _sharing(self, values: torch.Tensor) -> Self:
        """Return a kept tensor in the very memory of `values`. It is compressed once the caller lets go of that."""
        if not isinstance(values, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(values).__name__}")
        is_ordinary = type(values) in ORDINARY_TYPES and values.layout == torch.strided
        if not is_ordinary or values.is_meta or values.is_nested or values.is_conj() or values.is_neg():
            raise needs_plain(f"Assigning this {type(values).__name__} on {values.device} to .data")
        fills_storage = is_dense(values) and values.nbytes == values.untyped_storage().nbytes()
        shape = tuple(in_memory_order(values).shape) if fills_storage else None
        return self.over(Storage.over_memory(values, shape, self.store.role), *Geometry.of(values))

    def data_ptr(self) -> int:
        return self.store.fake_address + int(self.storage_offset()) * self.element_size()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if self.store.is_traced else self.store.memory

    def share_memory_(self) -> Self:
        """Mark the values as shared. Other processes can read them, but would miss a write, so writes are refused."""
        self.store.is_shared = True
        return self

    def is_shared(self) -> bool:
        return self.store.is_shared

    def tolist(self) -> list[object]:
        with _disable_current_modes():
            return self.decoded().tolist()

    def __float__(self) -> float:
        """Decode one value. `torch.tensor` calls this with the dispatch to subclasses turned off."""
        return float(self.decoded()) if not self.store.is_traced else super().__float__()

    numpy: Callable[..., np.ndarray] = _on_borrowed("numpy")  # type: ignore[assignment]
    apply_ = _on_borrowed("apply_")  # type: ignore[assignment]
    map_ = _on_borrowed("map_")  # type: ignore[assignment]
    map2_ = _on_borrowed("map2_")  # type: ignore[assignment]
    __dlpack__ = _on_borrowed("__dlpack__")

    def __format__(self, spec: str) -> str:
        return format(self.decoded(), spec) if spec else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompressedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __copy__(self) -> Self:
        return self.assemble(self.store, Geometry.of(self), self.requires_grad, self.attributes())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        store = memo.get(id(self.store))
        if not isinstance(store, Storage):
            memo[id(self.store)] = store = Storage(*self.store.snapshot(), self.store.role)
        return self.assemble(store, Geometry.of(self), self.requires_grad, self.attributes())

    def attributes(self) -> dict[str, object]:
        """Return what torch and other libraries have noted on the tensor, such as that it is a parameter."""
        return {name: value for name, value in vars(self).items() if name not in ("store", "_handle")}

    @classmethod
    def assemble(cls, store: Storage, geometry: Geometry, requires_grad: bool, attributes: dict[str, object]) -> Self:
        """Make a kept tensor over `store`, with the `requires_grad` and `attributes` of one that it copies."""
        tensor = cls.over(store, *geometry)
        tensor.requires_grad = requires_grad
        vars(tensor).update(attributes, store=store)
        return tensor

    @property
    def handle(self) -> torch.Tensor:
        """The one-byte tensor that stands for this one in a compiled graph (see `compiling`)."""
        if "_handle" not in vars(self):
            self._handle = self.store.handle()  # the storage itself does not keep it alive
        return self._handle

    __tensor_flatten__ = compiling.flatten
    __tensor_unflatten__ = _UnflattenForCompilerOnly()

    def _stable_hash_for_caching(self) -> str:
        return repr((Geometry.of(self), self.requires_grad, self.__tensor_flatten__(), self.device))


dispatch.serve_control_flow(CompressedTensor)


def compress(tensor: torch.Tensor, role: Role = EXACT) -> CompressedTensor:
    """Return a kept copy of `tensor`, with its strides if it is dense."""
    tensor = tensor if is_dense(tensor) else tensor.contiguous()
    return CompressedTensor.over(storage_of(tensor, role), tensor.shape, tensor.stride())
