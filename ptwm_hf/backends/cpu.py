"""The CPU's back end. It reads the file's own tiered layout."""

from typing import NamedTuple

import torch

from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import MAX_BATCH, TIER_BLOCK, TIER_SCRATCH, Product
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.blocks import MALFORMED_BLOCK
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.dtypes import ElementType
from ptwm_hf.errors import CorruptCheckpointError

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
    node, engine, batch = stream.node, Engine.default(), len(x)
    inputs, outputs, transposed = matrix.inputs, matrix.outputs, matrix.transposed
    if stream.element.name not in _FLOATS or batch > MAX_BATCH:
        return None
    if node.fields.word != x.itemsize or engine.isa == "scalar":
        return None
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    rows, columns = (outputs, inputs) if transposed else (inputs, outputs)
    padded = (columns + 63) & -64
    # Each item decodes the blocks at its ends again, so items are few.
    items = min(engine.threads if transposed else _PARTIAL_SUMS, rows * columns // (2 * TIER_BLOCK) + 1)
    per_item = -(-rows // items)
    items = -(-rows // per_item)
    out = x.new_empty((batch, outputs)) if transposed else x.new_zeros((items, batch, padded), dtype=torch.float32)
    job = Product(
        node.stream.buffer_info()[0],
        stream.origin,
        matrix.start,
        rows,
        columns,
        per_item,
        batch,
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
    )
    scratch = TIER_SCRATCH + 4 * (batch * padded + padded + TIER_BLOCK)
    kernel = jobs.DOT if transposed else jobs.WEIGHTED_ROWS
    if engine.run(kernel, stream.element.name, job, items, scratch):
        raise CorruptCheckpointError(MALFORMED_BLOCK)
    if transposed:
        return out
    sums = out.sum(0)[:, :outputs]
    return (sums if bias is None else sums + bias).to(x.dtype).contiguous()
