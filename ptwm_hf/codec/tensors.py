"""Between torch tensors and the bytes that the codec works on.

Decodes part of a tensor, touching only the blocks that the part lies in.

A shortcut for the commonest case: all of a blob whose root is a tiered node, in one kernel call.

A typical weight decodes in 150 microseconds, and the general parser takes as long again. Here Python
validates only the headers, whose few distinct values it remembers; the kernel checks the checksums
and the sizes as it goes. On any doubt the shortcut declines, and the general path says what is wrong.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ptwm_hf.codec import blob as blobs
from ptwm_hf.codec import jobs
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.jobs import MAX_TIERS, PAGE, TIER_BLOCK, TIER_SCRATCH, WholeBlob
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.nodes.blocks import FIELDS
from ptwm_hf.codec.nodes.node import NODE_HEADER
from ptwm_hf.codec.nodes.tiered import Tiered, check_code, palette_size
from ptwm_hf.dtypes import BY_NAME, ElementType
from ptwm_hf.errors import PtwmError, UnsupportedFormatError

_ELEMENTS = {getattr(torch, name): element for name, element in BY_NAME.items() if hasattr(torch, name)}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}
SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = torch.device("cpu")

if sys.byteorder != "little":
    raise ImportError("ptwm_hf needs a little-endian machine")


def element_of(dtype: torch.dtype) -> ElementType:
    if dtype not in _ELEMENTS:
        raise TypeError(f"{dtype} is not a dense dtype that ptwm_hf can store")
    return _ELEMENTS[dtype]


def dtype_of(element: ElementType) -> torch.dtype:
    if element not in _DTYPES:
        raise UnsupportedFormatError(f"torch {torch.__version__} has no dtype {element.name}; upgrade torch")
    return _DTYPES[element]


def check_dense(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ValueError("only dense tensors that hold data can be stored; this one is sparse, nested or meta")


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's bytes in row-major order: a view of it where they already lie so on the CPU.

    Not through `numpy()`, after which torch refuses ever to resize the caller's storage.
    """
    check_dense(tensor)
    element = element_of(tensor.dtype)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_row_major(tensor):
        return memory_at(tensor.data_ptr(), tensor.nbytes, owner=tensor.untyped_storage())
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        tensor = tensor.clone()  # a subclass may hold its values in another form
    if not tensor.numel():
        return np.empty(0, np.uint8)
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    # Copying as integers keeps every bit, and works for dtypes that torch has no copy for.
    words = tensor.view(SAME_SIZE_INTEGER[element.word]).cpu().contiguous()
    if not is_row_major(words):
        raise ValueError("the tensor's storage is smaller than its shape needs")
    return bytes_of(words)


def is_row_major(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes > 0


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor in torch's own memory."""
    size = math.prod(shape) * dtype.itemsize
    heap.before_allocating(size)
    try:
        tensor = torch.empty(shape, dtype=dtype, device=CPU)
    except RuntimeError as error:
        raise PtwmError(f"not enough memory for a {dtype} tensor of shape {list(shape)}") from error
    if type(tensor) is not torch.Tensor or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        raise PtwmError("weights cannot be decoded under a fake or tracing mode; decode or decompress_model before it")
    heap.after_allocating(tensor.data_ptr(), size)
    return tensor


def read_tensor(blob: Blob, engine: Engine) -> torch.Tensor:
    tensor = allocate(blob.shape, dtype_of(blob.element))
    blob.read(0, blob.size, tensor.data_ptr(), engine)
    return tensor


# read(start, stop, out): bytes `start` to `stop` of the whole tensor, to the address `out`.
ReadBytes = Callable[[int, int, int], None]

_CHUNK = 1 << 21  # elements decoded at a time when only some of them are wanted


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))


def read_view(read: ReadBytes, geometry: torch.Tensor) -> torch.Tensor:
    """The contiguous values of a view. `geometry` gives its dtype, shape, strides and offset."""
    out = allocate(geometry.shape, geometry.dtype)
    if out.numel():
        bits = out.view(SAME_SIZE_INTEGER.get(out.element_size(), out.dtype))
        _fill(read, bits, geometry.stride(), int(geometry.storage_offset()))
    return out


def _fill(read: ReadBytes, out: torch.Tensor, stride: tuple[int, ...], offset: int) -> None:
    span, unit = extent(out.shape, stride), out.element_size()
    axes = [axis for axis, size in enumerate(out.shape) if size > 1]
    if out.is_contiguous() and all(out.stride(axis) == stride[axis] for axis in axes):
        read(offset * unit, (offset + span) * unit, out.data_ptr())
        return
    axis = max(axes, key=stride.__getitem__)
    size, step = out.shape[axis], max(stride[axis], 1)
    gap = step * size - span
    piece = 1 if gap >= TIER_BLOCK else max(_CHUNK // step, 1)
    if piece < size:
        for first in range(0, size, piece):
            _fill(read, out.narrow(axis, first, min(piece, size - first)), stride, offset + first * stride[axis])
    else:
        whole = allocate((span,), out.dtype)
        read(offset * unit, (offset + span) * unit, whole.data_ptr())
        out.copy_(whole.as_strided(out.shape, stride))


_HEAD = 96  # bytes; enough for the headers up to rank 7
_CODE = FIELDS.size + MAX_TIERS


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    word: int
    blocks: int
    fixed: tuple[int, ...]  # the start of a WholeBlob
    masks: object  # kept alive


def decode_in_one_call(start: int, size: int, engine: Engine, expected: object = None) -> torch.Tensor | None:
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
