"""Operations that read some rows of a weight: embeddings, and picking experts. Only those rows are decoded."""

import math

import torch
from torch._ops import OpOverload

from ptwm_hf.layouts.base import Table
from ptwm_hf.tensor.dispatch import aten, shortcut
from ptwm_hf.tensor.storage import cast
from ptwm_hf.tensor.view import is_kept

_BAG_MODE_MAX = 2  # torch's number for the mode "max" of an embedding bag


def _decode_rows(weight: torch.Tensor, indices: torch.Tensor | None, wrap: bool = False) -> torch.Tensor | None:
    """Decode `weight[indices]`, or return None to leave that to torch. With `wrap`, negative indices count back."""
    if not is_kept(weight) or type(indices) is not torch.Tensor or weight.store.is_lent:
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not indices.numel() or not weight.numel():
        return None
    if not weight.dim() or weight.dtype != weight.store.dtype or indices.device != weight.device:
        return None
    # A row may have its axes in any order, as the experts of `weight.transpose(1, 2)` have.
    order = sorted(range(1, weight.dim()), key=lambda axis: -weight.stride()[axis])
    if not weight.is_contiguous() and not weight.permute(0, *order).is_contiguous():
        return None
    table = Table(int(weight.storage_offset()), len(weight), math.prod(weight.shape[1:]))
    flat = indices.flatten()
    layout, casts = weight.store.layout()
    if wrap:
        flat = torch.where(flat < 0, flat + table.rows, flat)
    try:
        rows = cast(layout.gather(table, flat), casts)
    except IndexError:
        return None  # torch's own kernel knows what to say
    if weight.is_contiguous():
        return rows.view(*indices.shape, *weight.shape[1:])
    return rows.as_strided((len(flat), *weight.shape[1:]), (table.width, *weight.stride()[1:]))


def _lookup_result(rows: torch.Tensor | None, weight: torch.Tensor, shape: torch.Size) -> object:
    """Give decoded `rows` the `shape` of their indices, or return NotImplemented if there are none."""
    return NotImplemented if rows is None else rows.contiguous().view(*shape, *weight.shape[1:])


@shortcut(aten.embedding.default)
def _embedding(func: OpOverload, weight: torch.Tensor, indices: torch.Tensor, *only_for_backward: object) -> object:
    return _lookup_result(_decode_rows(weight, indices) if weight.dim() == 2 else None, weight, indices.shape)


@shortcut(aten.index_select.default)
def _index_select(func: OpOverload, weight: torch.Tensor, dim: int, indices: torch.Tensor) -> object:
    return _lookup_result(
        _decode_rows(weight, indices) if dim == 0 and indices.dim() == 1 else None, weight, indices.shape
    )


@shortcut(aten.index.Tensor)
def _index(func: OpOverload, weight: torch.Tensor, indices: list[torch.Tensor | None]) -> object:
    """Serve `weight[indices, ...]` by decoding the rows that the first index names."""
    first = indices[0] if indices else None
    if first is None or (rows := _decode_rows(weight, first, wrap=True)) is None:
        return NotImplemented
    if len(indices) == 1 and weight.is_contiguous() and first.is_contiguous():
        return rows
    # torch derives the result's strides from those of its arguments, so it gets a table and indices like them.
    places = torch.empty_like(first).copy_(torch.arange(first.numel(), device=first.device).view(first.shape))
    return func(rows.view(-1, *weight.shape[1:]) if weight.is_contiguous() else rows, [places, *indices[1:]])


@shortcut(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    func: OpOverload,
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> object:
    """Run torch's own kernel on a small table of the rows that the bags use."""
    if not weight.is_contiguous() or not weight.is_cpu or is_kept(indices):
        return NotImplemented
    # The padding row is always in the table, because torch sums in another order without one.
    wanted = torch.cat([indices.flatten(), indices.new_tensor([padding_idx] if padding_idx >= 0 else [])])
    used_rows, places = wanted.unique(return_inverse=True)
    if (table := _decode_rows(weight, used_rows)) is None:
        return NotImplemented
    options = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset
    padding = int(places[-1]) if padding_idx >= 0 else -1
    table_indices = places[: indices.numel()].view(indices.shape).to(indices)
    *results, max_indices = func(table, table_indices, offsets, *options, padding)
    if mode == _BAG_MODE_MAX:  # backward needs the rows' own numbers; an empty bag has none
        bag_sizes = results[-1].view(-1, 1)[: len(max_indices)]
        max_indices = torch.where(bag_sizes > 0, used_rows.to(max_indices)[max_indices], max_indices)
    return *results, max_indices
