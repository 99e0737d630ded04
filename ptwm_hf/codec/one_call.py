"""A shortcut for the commonest case: all of a blob whose root is a tiered node, in one kernel call.

A typical weight decodes in 150 microseconds, and the general parser takes as long again. Here Python
validates only the headers, whose few distinct values it remembers; the kernel checks the checksums
and the sizes as it goes. On any doubt the shortcut declines, and the general path says what is wrong.
"""

import ctypes
import functools
from typing import NamedTuple

import torch

from ptwm_hf.codec import blob as blobs
from ptwm_hf.codec import jobs
from ptwm_hf.codec.fields import FIELDS
from ptwm_hf.codec.jobs import MAX_TIERS, PAGE, TIER_BLOCK, TIER_SCRATCH, WholeBlob
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.tiered import Tiered, check_code, palette_size
from ptwm_hf.codec.sink import NODE_HEADER
from ptwm_hf.codec.tensors import allocate, dtype_of
from ptwm_hf.errors import PtwmError

_HEAD = 96  # bytes; enough for the headers up to rank 7
_CODE = FIELDS.size + MAX_TIERS


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    word: int
    blocks: int
    fixed: tuple[int, ...]  # the start of a WholeBlob
    masks: object  # kept alive


def decode(start: int, size: int, engine: Engine, expected: object = None) -> torch.Tensor | None:
    """The tensor of the `size`-byte blob at the address `start`, or None. `expected` is a (dtype, shape)."""
    if size < _HEAD:
        return None
    head = ctypes.string_at(start, _HEAD)
    node = 8 + 8 * head[7]
    code = node + NODE_HEADER.size
    if code + _CODE > _HEAD or head[node] != Tiered.KIND or head[4] != Tiered.VERSION:
        return None
    plan = _plan(head[:node], head[code : code + _CODE])
    pages = -(-size // (PAGE + 4))
    body, end = size - 4 * pages, code + int.from_bytes(head[node + 1 : code], "little")
    # Blocks of constant bits are empty, so a damaged shape could otherwise ask for any amount of memory.
    if plan is None or not 0 <= body - end < blobs.MAX_PADDING or body <= (pages - 1) * PAGE or 4 * plan.blocks > size:
        return None
    if expected and expected != (plan.dtype, plan.shape):
        return None
    try:
        tensor = allocate(plan.shape, plan.dtype)
    except PtwmError:
        return None
    per_item = max(-(-plan.blocks // engine.threads), 2)
    job = WholeBlob._make((*plan.fixed, start, body, end, per_item, tensor.data_ptr()))
    scratch = TIER_SCRATCH + 8 * per_item + 8
    return None if engine.run(jobs.DECODE_WHOLE, plan.word, job, -(-plan.blocks // per_item), scratch) else tensor


@functools.lru_cache(1024)
def _plan(header: bytes, code: bytes) -> _Plan | None:
    try:
        _, element, shape, size = blobs.parse_header(header)
        fields, masks, widths = check_code(code, element.size)
        dtype = dtype_of(element)
    except PtwmError:
        return None
    length, widths_at = size // fields.word, len(header) + NODE_HEADER.size + FIELDS.size
    packed, sizes_at = int.from_bytes(widths, "little"), widths_at + MAX_TIERS + palette_size(widths)
    fixed = masks.buffer_info()[0], packed, length, widths_at + MAX_TIERS, sizes_at
    return _Plan(shape, dtype, fields.word, -(-length // TIER_BLOCK), fixed, masks) if length else None
