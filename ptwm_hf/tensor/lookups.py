"""Operations that read some rows of a weight: embeddings, and picking experts. Only those rows are decoded."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from ptwm_hf.codec.jobs import TIER_BLOCK
from ptwm_hf.tensor.payloads.base import empty
from ptwm_hf.tensor.subclass import CompressedTensor, aten, shortcut

_LONGEST_RUN = 1 << 22  # elements decoded at once for the sake of scattered rows


def _needed_rows(weight: Any, indices: Any) -> tuple[torch.Tensor, torch.Tensor, np.ndarray] | None:
    """A table of just the rows that `indices` name, the indices into it, and those rows' numbers."""
    if not isinstance(weight, CompressedTensor) or weight.store.is_traced or type(indices) is not torch.Tensor:
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not indices.numel() or not weight.numel():
        return None
    if not weight.dim() or not weight.is_contiguous() or weight.dtype != weight.store.dtype:
        return None
    rows, inverse = np.unique(indices.cpu().numpy(), return_inverse=True)
    if rows[0] < 0 or rows[-1] >= len(weight):
        return None  # torch's own kernel knows what to do, or to say, about these
    width, offset = math.prod(weight.shape[1:]), int(weight.storage_offset())
    table = empty(len(rows) * width, weight.dtype, weight.device).view(len(rows), width)
    # Rows that share a block are decoded together.
    apart = ((np.diff(rows) - 1) * width >= TIER_BLOCK // 2) | (np.diff(rows * width // _LONGEST_RUN) > 0)
    bounds = [0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)]
    for low, high in itertools.pairwise(bounds):
        first, last = int(rows[low]), int(rows[high - 1]) + 1
        span = offset + first * width, offset + last * width
        if last - first == high - low:
            weight.store.read_into(*span, table[low:high].view(-1))
        else:
            table[low:high] = weight.store.read(*span).view(-1, width)[torch.from_numpy(rows[low:high] - first)]
    inverse_indices = torch.from_numpy(inverse.reshape(indices.shape)).to(indices)
    return table.view(len(rows), *weight.shape[1:]), inverse_indices, rows


@shortcut(aten.embedding.default)
def _embedding(func: Any, weight: Any, indices: Any, *only_for_backward: Any) -> Any:
    found = _needed_rows(weight, indices)
    return func(found[0], found[1]) if found else NotImplemented


@shortcut(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(func: Any, weight: Any, indices: Any, *rest: Any) -> Any:
    if not (found := _needed_rows(weight, indices)):
        return NotImplemented
    table, inverse, rows = found
    options = list(rest)
    if len(options) > 6 and options[6] >= 0:  # padding_idx
        place = np.flatnonzero(rows == options[6])
        options[6] = int(place[0]) if len(place) else -1
    *results, winners = func(table, inverse, *options)
    if len(options) > 2 and options[2] == 2:  # in mode "max", backward needs the rows' own numbers
        winners = torch.from_numpy(rows).to(winners)[winners]
    return *results, winners


@shortcut(aten.index_select.default)
def _index_select(func: Any, weight: Any, dim: int, indices: Any) -> Any:
    found = _needed_rows(weight, indices) if dim == 0 else None
    return func(found[0], 0, found[1]) if found else NotImplemented


@shortcut(aten.index.Tensor)
def _index(func: Any, weight: Any, indices: list[Any]) -> Any:
    found = _needed_rows(weight, indices[0])
    return func(found[0], [found[1], *indices[1:]]) if found else NotImplemented
