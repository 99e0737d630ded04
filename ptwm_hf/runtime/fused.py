"""Small-batch products straight from the compressed stream. They accumulate in float32, in their own order."""

import torch

from ptwm_hf.codec.kernels.jobs import MAX_BATCH, TIER_BLOCK, TIER_SCRATCH, Product
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.blocks import MALFORMED_BLOCK
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.errors import CorruptCheckpointError
from ptwm_hf.runtime.payload import DevicePayload, HostPayload, Payload

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PARTIAL_SUMS = 16  # fixed, so that the result does not depend on the number of threads


def product(
    payload: Payload, start: int, outputs: int, transposed: bool, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor | None:
    """`x @ matrix + bias` for the matrix at element `start`, or None if no kernel serves it.

    The matrix is stored as [outputs, inputs] if `transposed`, as Linear does, and else as [inputs, outputs].
    """
    batch, inputs = x.shape
    if payload.dtype not in _DTYPES or batch > MAX_BATCH:
        return None
    if isinstance(payload, DevicePayload):
        backend = payload.backend
        if not transposed or batch > getattr(backend, "MAX_BATCH", 0) or payload.stream.fields.word != x.itemsize:
            return None
        sums = backend.product(payload.stream, start, outputs, x.contiguous())
        return (sums if bias is None else sums + bias).to(x.dtype)

    assert isinstance(payload, HostPayload)
    node, engine = payload.parsed.root, Engine.default()
    if not isinstance(node, Tiered) or node.fields.word != x.itemsize or engine.isa == "scalar":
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
        payload.blob.data_ptr(),
        start,
        rows,
        columns,
        per_item,
        batch,
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
    )
    scratch = TIER_SCRATCH + 4 * (batch * padded + padded + TIER_BLOCK)
    name = "dot" if transposed else "weighted_rows"
    if engine.run("products", payload.parsed.element.name, name, job, items, scratch):
        raise CorruptCheckpointError(MALFORMED_BLOCK)
    if transposed:
        return out
    sums = out.sum(0)[:, :outputs]
    return (sums if bias is None else sums + bias).to(x.dtype).contiguous()
