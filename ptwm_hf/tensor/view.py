"""A kept tensor's geometry: a real shape, strides and offset over a compressed storage."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeGuard

import torch

from ptwm_hf.codec.tensors import extent
from ptwm_hf.tensor.storage import BaseStorage, Storage, needs_plain

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)  # no other subclass, which may hold its values in any way


class Geometry(NamedTuple):
    """The place of a view's elements in its storage."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    def within(self, values: torch.Tensor) -> torch.Tensor:
        """Return this view of the flat tensor `values`."""
        if values.dtype != self.dtype:
            size = len(values) * values.itemsize
            whole_elements = size - size % self.dtype.itemsize
            values = values.view(torch.uint8)[:whole_elements].view(self.dtype)
        return values.as_strided(self.size, self.stride, self.offset)

    def ends_within(self, store: BaseStorage) -> bool:
        """Tell whether this view is empty, or its last byte lies in `store`."""
        span = extent(self.size, self.stride)
        return not span or (self.offset + span) * self.dtype.itemsize <= store.numel * store.dtype.itemsize


class _MissingStore:
    """Raises when a tensor has no `store`, as after a transform that copies only the wrapper."""

    def __get__(self, tensor: object, owner: object) -> object:
        if tensor is None:
            return self
        raise needs_plain("This transform, which has copied the tensor without its values,")


class KeptView(torch.Tensor):
    """A view of a compressed storage, and the base of `CompressedTensor` alone.

    The operators are written against this class, so that they need not import the one that calls them.
    """

    # The storage; torch's own method has that name. While torch.compile traces, it is a `TracedStorage`.
    store: Storage = _MissingStore()  # type: ignore[assignment]

    @classmethod
    def over(
        cls,
        store: BaseStorage,
        size: Sequence[int],
        stride: Sequence[int] | None = None,
        offset: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Make a tensor of this geometry over `store`."""
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype or store.dtype, device=store.device
        )
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # C++ code that bypasses the dispatcher gets an error
        tensor.store = store  # type: ignore[assignment]
        return tensor

    def restrided(
        self, size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype | None = None
    ) -> Self:
        """Make another view of this tensor's storage."""
        if torch.is_inference_mode_enabled() != self.is_inference():
            with torch.inference_mode(self.is_inference()):  # a view must be the same kind of tensor as its base
                return self.restrided(size, stride, offset, dtype)
        store = self.store
        view = torch.Tensor._make_wrapper_subclass(
            type(self), size, stride, offset, dtype=dtype or self.dtype, device=store.device
        )
        torch._functionalize_unsafe_set(view, self)  # so that torch's C++ side sees the two as aliases
        view.store = store
        return view

    def is_whole(self) -> bool:
        """Tell whether this view has each element of its storage once, in any order of the axes."""
        return self.dtype == self.store.dtype and self.numel() == self.store.numel and is_dense(self)

    def decoded(self) -> torch.Tensor:
        """Decode the values, with this tensor's strides and alignment."""
        if self.dtype != self.store.dtype:
            return self.decoded_with_storage()
        return self.store.decoded(tuple(self.shape), self.stride(), self.storage_offset())  # type: ignore[arg-type]

    def decoded_with_storage(self) -> torch.Tensor:
        """Decode the whole storage, and return this view of the copy."""
        return Geometry.of(self).within(self.store.decoded((self.store.numel,), (1,), 0).clone())

    def borrowed(self) -> torch.Tensor:
        """Return an ordinary tensor that shares this one's values for as long as it lives."""
        return Geometry.of(self).within(self.store.lend())


def is_kept(value: object) -> TypeGuard[KeptView]:
    return isinstance(value, KeptView)


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Sort the axes of `tensor` by stride. The result is contiguous if the tensor is dense."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether the elements fill their memory without gaps or overlaps, in any order of the axes."""
    return tensor.is_contiguous() or in_memory_order(meta_like(tensor)).is_contiguous()


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor of the same shape, strides and dtype, without memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
