"""Kept tensors under torch.compile.

A graph sees a storage as a handle: a tensor of one byte, whatever its layout and size. One opaque operator
takes the handle and runs a product or a lookup just as eager mode does. So like layers share a graph, lookups stay
lazy, `fused` applies, and all that backward saves of a weight is its handle.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ptwm_hf.tensor.conversions import is_autocasting
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.storage import BaseStorage, Storage, needs_plain
from ptwm_hf.tensor.view import Geometry, KeptView, is_kept

# What the operator can run. Each key but "decode" is the name of an aten operator. Each function takes the weight, and
# then the other tensors in the order in which its shortcut gives them to `_add_to_graph`.
_CALLS: dict[str, Callable[..., torch.Tensor]] = {
    "decode": lambda weight: weight.decoded() if is_kept(weight) else weight,
    "mm": lambda weight, x: torch.mm(x, weight),
    "addmm": lambda weight, bias, x: torch.addmm(bias, x, weight),
    "_grouped_mm": lambda weight, x, ends: aten._grouped_mm(x, weight, ends),
    "embedding": lambda weight, indices: aten.embedding(weight, indices),
    "index": lambda weight, indices: weight[indices],
}


class GraphContext(NamedTuple):
    """All that a graph depends on, besides the tensor's shape and strides."""

    numel: int
    stored_as: torch.dtype
    cast: torch.dtype | None
    offset: int
    dtype: torch.dtype


class TracedStorage(BaseStorage):
    """The storage that torch.compile traces. It has no values. `cast` is autocast's conversion of the real one."""

    is_traced = True

    def __init__(self, handle: torch.Tensor, stored_as: torch.dtype, numel: int, cast: torch.dtype | None) -> None:
        super().__init__(cast or stored_as, numel, handle.device)
        self._handle, self.stored_as, self.cast, self._uses = handle, stored_as, cast, itertools.count()

    def handle(self) -> torch.Tensor:
        return self._handle

    def call(self, name: str, geometry: Geometry, others: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        # Each use has its own number, or backward's would be merged with forward's, and the result saved.
        return torch.ops.ptwm_hf.call(name, self._handle, *geometry, self.cast, next(self._uses), others)

    def decoded(self, size: tuple[int, ...], stride: tuple[int, ...], offset: int) -> torch.Tensor:
        return self.call("decode", Geometry(size, stride, offset, self.dtype))


def flatten(tensor: KeptView) -> tuple[list[str], tuple[object, ...]]:
    """Return the name of the tensor's one inner tensor, its handle, and its context. This is `__tensor_flatten__`."""
    if torch.compiler.is_exporting():  # the exported program would hold handles in place of weights
        raise needs_plain("Export")
    store: BaseStorage = tensor.store
    stored_as, cast = store.dtype, None
    if isinstance(store, TracedStorage):
        stored_as, cast = store.stored_as, store.cast
    return ["handle"], GraphContext(store.numel, stored_as, cast, tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]


def unflatten(
    subclass: type[KeptView],
    inner: dict[str, torch.Tensor],
    context: GraphContext,
    size: Sequence[int],
    stride: Sequence[int],
) -> KeptView:
    """Make a kept tensor from a handle: over the real storage, or over a traced one if the handle is traced."""
    handle = inner["handle"]
    store: BaseStorage
    if type(handle) is torch.Tensor and not handle.is_meta and not torch._is_functional_tensor(handle):
        store = _real_storage(handle, context.cast)
    else:
        store = TracedStorage(handle, context.stored_as, context.numel, context.cast)
    return subclass.over(store, size, stride, context.offset, context.dtype)


def _real_storage(handle: torch.Tensor, cast: torch.dtype | None) -> Storage:
    """Return the storage of a handle, with autocast's `cast` if there is one."""
    store = Storage.of_handle(handle)
    if cast is None:
        return store
    source, casts = store.snapshot()
    return Storage(source, (*casts, cast), store.role)


def _run_call(name: str, weight: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """Run the operation `name`, and give its result the strides and offset that the graph expects."""
    result = _CALLS[name](weight, *others)
    if name != "decode":
        return result.contiguous()
    return _aligned(result) if result.storage_offset() else result


def _aligned(values: torch.Tensor) -> torch.Tensor:
    """Copy `values` to the start of new memory, where compiled code expects an operator's result."""
    to_the_end = values.untyped_storage().nbytes() // values.itemsize - values.storage_offset()
    return values.as_strided((to_the_end,), (1,)).clone().as_strided(values.shape, values.stride())


def _real_call(
    name: str,
    handle: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    cast: torch.dtype | None,
    use: int,
    others: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Run the operator `ptwm_hf::call`: rebuild the kept weight from its handle, and compute as eager mode does."""
    (subclass,) = KeptView.__subclasses__()  # CompressedTensor, whose module imports this one
    return _run_call(name, subclass.over(_real_storage(handle, cast), size, stride, offset, dtype), others)


def _fake_call(name: str, handle: torch.Tensor, size: Sequence[int], stride: Sequence[int], *rest: Any) -> torch.Tensor:
    """Work out the shape of that operator's result, for the compiler."""
    _offset, dtype, _cast, _use, others = rest
    return _run_call(name, handle.new_empty_strided(size, stride, dtype=dtype), others)


_library = torch.library.Library("ptwm_hf", "FRAGMENT")
_library.define("call" + torch.library.infer_schema(_real_call, mutates_args=()), tags=(torch.Tag.needs_exact_strides,))
_library.impl("call", _real_call, "CompositeExplicitAutograd")
_library.impl("call", _fake_call, "Meta")  # register_fake would look up its source, which takes 30 ms


def _add_to_graph(func: OpOverload, weight: object, *others: object) -> object:
    """Trace `func` as one opaque call on the weight's handle. Any second kept argument leaves it to the rule."""
    if not is_kept(weight) or not all(isinstance(x, torch.Tensor) and not is_kept(x) for x in others):
        return NotImplemented
    store: BaseStorage = weight.store
    assert isinstance(store, TracedStorage)
    return store.call(func.overloadpacket.__name__, Geometry.of(weight), others)  # type: ignore[arg-type]


@shortcut(aten.mm.default, eager=False, traced=True)
def _mm(func: OpOverload, x: torch.Tensor, weight: torch.Tensor) -> object:
    return _add_to_graph(func, weight, x)


@shortcut(aten.addmm.default, eager=False, traced=True)
def _addmm(
    func: OpOverload, bias: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, beta: float = 1, alpha: float = 1
) -> object:
    return _add_to_graph(func, weight, bias, x) if beta == alpha == 1 else NotImplemented


@shortcut(aten._grouped_mm.default, eager=False, traced=True)
def _grouped_mm(func: OpOverload, x: torch.Tensor, weight: torch.Tensor, ends: object = None, *rest: object) -> object:
    return _add_to_graph(func, weight, x, ends) if all(value is None for value in rest) else NotImplemented


@shortcut(aten.embedding.default, eager=False, traced=True)
def _embedding(func: OpOverload, weight: torch.Tensor, indices: torch.Tensor, *only_for_backward: object) -> object:
    return _add_to_graph(func, weight, indices)


@shortcut(aten.index.Tensor, eager=False, traced=True)
def _index(func: OpOverload, weight: torch.Tensor, indices: list[torch.Tensor | None]) -> object:
    is_lookup = len(indices) == 1 and indices[0] is not None and indices[0].dtype in (torch.int32, torch.int64)
    return _add_to_graph(func, weight, *indices) if is_lookup and weight.is_contiguous() else NotImplemented


@shortcut(aten.index_select.default, eager=False, traced=True)
def _index_select(func: OpOverload, weight: torch.Tensor, dim: int, indices: torch.Tensor) -> object:
    is_lookup = dim == 0 and indices.dim() == 1 and weight.dim() > 0
    return _add_to_graph(aten.index.Tensor, weight, indices) if is_lookup else NotImplemented


@shortcut(aten._to_copy.default, eager=False, traced=True)
def _autocast(func: OpOverload, x: KeptView, dtype: torch.dtype | None = None, **options: object) -> object:
    """Keep autocast's copy of a weight a handle too, or backward would save it."""
    store: BaseStorage = x.store
    assert isinstance(store, TracedStorage)
    changes_only_dtype = options.get("device") in (None, x.device) and options.get("memory_format") in (
        None,
        torch.preserve_format,
    )
    if (
        not (dtype and dtype.is_floating_point and changes_only_dtype and is_autocasting() and x.is_whole())
        or store.cast
    ):
        return NotImplemented
    return x.over(TracedStorage(store.handle(), store.stored_as, store.numel, dtype), x.shape, x.stride())
