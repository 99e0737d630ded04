"""The CPU's back end. It reads the file's own tiered layout."""

import contextlib
import functools
from array import array
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec import jobs
from ptwm_hf.codec.fields import BFLOAT16, Fields
from ptwm_hf.codec.jobs import CHAIN_ROWS, MALFORMED, MAX_BATCH, TIER_BLOCK, TIER_SCRATCH, Product
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine, launch
from ptwm_hf.codec.nodes.blocks import MALFORMED_BLOCK
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.dtypes import ElementType
from ptwm_hf.errors import CorruptCheckpointError

LANES = 0  # the order of `kernels.products`
_CHAINS = (512, 1024)  # columns
_STREAMING = ContextVar("streaming", default=False)
_FLOATS = ("bfloat16", "float16", "float32")
_PARTIAL_SUMS = 16  # fixed, so that the result does not depend on the number of threads


class HostStream(NamedTuple):
    """A tiered root whose blob lies at the address `origin`. The caller has verified the blocks that it asks for."""

    node: Tiered
    origin: int
    element: ElementType


@contextlib.contextmanager
def streaming() -> Iterator[None]:
    """Decode past the cache. A store to a line that other cores have read must otherwise take it from each of them."""
    token = _STREAMING.set(True)
    try:
        yield
    finally:
        _STREAMING.reset(token)


is_streaming = _STREAMING.get


def decode(stream: HostStream, start: int, stop: int, out: torch.Tensor) -> None:
    node, unit = stream.node, stream.element.size
    node.run(node.stream, stream.origin, start * unit, stop * unit, out.data_ptr(), Engine.default(), _STREAMING.get())


def gather(stream: HostStream, table: Table, indices: torch.Tensor, out: torch.Tensor) -> None:
    for row, target in zip(indices.tolist(), out, strict=True):
        first = table.start + row * table.width
        decode(stream, first, first + table.width, target)


def product(stream: HostStream, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    if matrix.transposed:
        return ordered_product(stream, matrix, x, bias, None)
    engine, batch, node, (start, rows, columns, _) = Engine.default(), len(x), stream.node, matrix
    if not _has_kernel(stream.element, node.fields, batch, engine):
        return None
    per_item = _rows_per_item(rows, columns, _PARTIAL_SUMS)
    items = -(-rows // per_item)
    out = x.new_zeros((items, batch, (columns + 63) & -64), dtype=torch.float32)
    operands = node.stream.buffer_info()[0], stream.origin, x.data_ptr(), 0, out.data_ptr()
    job = Product(start, rows, columns, per_item, batch, 0, 0, *operands)
    if engine.run(jobs.WEIGHTED_ROWS, stream.element.name, job, items, _scratch(batch, columns)):
        raise CorruptCheckpointError(MALFORMED_BLOCK)
    sums = out.sum(0)[:, :columns]
    return (sums if bias is None else sums + bias).to(x.dtype).contiguous()


def orders(dtype: torch.dtype, engine: Engine) -> tuple[int, ...]:
    """The orders of summation that `ordered_product` has: LANES, or the number of columns in a chain."""
    if dtype not in (torch.bfloat16, torch.float16) or engine.isa == "scalar":
        return ()
    return (*_CHAINS, LANES) if dtype == torch.bfloat16 and isa.has_bfloat16(engine.isa) else (LANES,)


def ordered_product(
    stream: HostStream, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int | None
) -> torch.Tensor | None:
    """As `product`, for a transposed matrix and contiguous tensors.

    Given one of `orders`, it is None also if the order does not settle every bit, as for a NaN or a denormal.
    """
    node, origin, element = stream
    batch = x.shape[0]
    if not (plan := _plan(matrix, batch, element, node.fields, order, Engine.default())):
        return None
    (function, workers, head), out = plan, x.new_empty((batch, matrix.outputs))
    operands = node.stream.buffer_info()[0], origin, x.data_ptr(), 0 if bias is None else bias.data_ptr()
    status = launch(function, workers, head + array("q", (*operands, out.data_ptr())))
    if status == MALFORMED:
        raise CorruptCheckpointError(MALFORMED_BLOCK)
    return None if status else out


@functools.lru_cache(4096)
def _plan(
    matrix: Matrix, batch: int, element: ElementType, fields: Fields, order: int | None, engine: Engine
) -> tuple[Callable[[int], None], int, array] | None:
    """A launch less its operands. Like layers share it, which is most of what Python can save on each token."""
    start, columns, rows, _ = matrix
    if not _has_kernel(element, fields, batch, engine):
        return None
    per_item, kernel, scratch = _rows_per_item(rows, columns, engine.threads), jobs.DOT, _scratch(batch, columns)
    if order in _CHAINS:
        if (start | columns) & 63 or fields != BFLOAT16:
            return None
        per_item += -per_item % CHAIN_ROWS
        kernel, scratch = jobs.CHAINED_DOT, TIER_SCRATCH + CHAIN_ROWS * (2 * columns + 64)
    # Even a thread without rows must say whether it flushes denormals: torch might have given it some.
    items = -(-rows // per_item) if order is None else engine.threads
    job = Product(start, rows, columns, per_item, batch, order is not None, order or 0, 0, 0, 0, 0, 0)
    function, workers, control = engine.prepare(kernel, element.name, job, items, scratch)
    return function, workers, control[: Product._fields.index("stream") - len(job)]


def _has_kernel(element: ElementType, fields: Fields, batch: int, engine: Engine) -> bool:
    return element.name in _FLOATS and fields.word == element.size and batch <= MAX_BATCH and engine.isa != "scalar"


def _rows_per_item(rows: int, columns: int, most_items: int) -> int:
    """Each item decodes parts of the blocks at its ends again, so items are few."""
    return -(-rows // min(most_items, rows * columns // (2 * TIER_BLOCK) + 1))


def _scratch(batch: int, columns: int) -> int:
    return TIER_SCRATCH + 4 * ((batch + 1) * (columns + 63) + TIER_BLOCK)
