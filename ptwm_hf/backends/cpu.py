"""The CPU's back end. It reads the file's own tiered layout."""

from typing import NamedTuple

import torch

from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec import jobs
from ptwm_hf.codec.fields import BFLOAT16
from ptwm_hf.codec.jobs import CHAIN_ROWS, MALFORMED, MAX_BATCH, TIER_BLOCK, TIER_SCRATCH, Product
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.blocks import MALFORMED_BLOCK
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.dtypes import ElementType
from ptwm_hf.errors import CorruptCheckpointError

LANES = 0  # the order of `kernels.products`
_CHAINS = (512, 1024)  # columns
_FLOATS = ("bfloat16", "float16", "float32")
_PARTIAL_SUMS = 16  # fixed, so that the result does not depend on the number of threads


class HostStream(NamedTuple):
    """A tiered root whose blob lies at the address `origin`. The caller has verified the blocks that it asks for."""

    node: Tiered
    origin: int
    element: ElementType


def decode(stream: HostStream, start: int, stop: int, out: torch.Tensor) -> None:
    node, unit = stream.node, stream.element.size
    node.run(node.stream, stream.origin, start * unit, stop * unit, out.data_ptr(), Engine.default())


def gather(stream: HostStream, table: Table, indices: torch.Tensor, out: torch.Tensor) -> None:
    for row, target in zip(indices.tolist(), out, strict=True):
        first = table.start + row * table.width
        decode(stream, first, first + table.width, target)


def product(stream: HostStream, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
    engine = Engine.default()
    if not _has_kernel(stream, x, engine):
        return None
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    if matrix.transposed:
        return _dot(stream, matrix, x, bias, engine, False, LANES)
    rows, columns, batch = matrix.inputs, matrix.outputs, len(x)
    per_item = _rows_per_item(rows, columns, _PARTIAL_SUMS)
    items = -(-rows // per_item)
    out = x.new_zeros((items, batch, (columns + 63) & -64), dtype=torch.float32)
    place = stream.node.stream.buffer_info()[0], stream.origin, matrix.start
    job = Product(*place, rows, columns, per_item, batch, x.data_ptr(), 0, out.data_ptr(), 0, 0)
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
    stream: HostStream, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int
) -> torch.Tensor | None:
    """As `product`, in one of `orders`, for a transposed matrix and contiguous tensors.

    None also if the order alone does not settle every bit, as for a NaN or a denormal result.
    """
    engine = Engine.default()
    if not _has_kernel(stream, x, engine):
        return None
    if order != LANES and ((matrix.start | matrix.inputs) & 63 or stream.node.fields != BFLOAT16):
        return None
    return _dot(stream, matrix, x, bias, engine, True, order)


def _has_kernel(stream: HostStream, x: torch.Tensor, engine: Engine) -> bool:
    is_float = stream.element.name in _FLOATS and stream.node.fields.word == x.itemsize
    return is_float and x.shape[0] <= MAX_BATCH and engine.isa != "scalar"


def _rows_per_item(rows: int, columns: int, most_items: int) -> int:
    """Each item decodes parts of the blocks at its ends again, so items are few."""
    return -(-rows // min(most_items, rows * columns // (2 * TIER_BLOCK) + 1))


def _scratch(batch: int, columns: int) -> int:
    return TIER_SCRATCH + 4 * ((batch + 1) * (columns + 63) + TIER_BLOCK)


def _dot(
    stream: HostStream,
    matrix: Matrix,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    engine: Engine,
    strict: bool,
    order: int,
) -> torch.Tensor | None:
    rows, columns, batch = matrix.outputs, matrix.inputs, x.shape[0]
    per_item, out = _rows_per_item(rows, columns, engine.threads), x.new_empty((batch, rows))
    kernel, scratch = jobs.DOT, _scratch(batch, columns)
    if order != LANES:
        per_item += -per_item % CHAIN_ROWS
        kernel, scratch = jobs.CHAINED_DOT, TIER_SCRATCH + CHAIN_ROWS * (2 * columns + 64)
    place = stream.node.stream.buffer_info()[0], stream.origin, matrix.start
    operands = x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
    job = Product(*place, rows, columns, per_item, batch, *operands, strict, order)
    # Even a thread without rows must say whether it flushes denormals: torch might have given it some.
    status = engine.run(kernel, stream.element.name, job, engine.threads if strict else -(-rows // per_item), scratch)
    if status == MALFORMED:
        raise CorruptCheckpointError(MALFORMED_BLOCK)
    return None if status else out
