"""The layout of a lossless blob in the CPU's memory or in a mapped file, and the launches of its products."""

import contextlib
import math
from typing import Self

import numpy as np
import torch

from ptwm_hf.codec.blob import Blob, encode_bytes
from ptwm_hf.codec.jobs import TIER_BLOCK, TIER_SCRATCH
from ptwm_hf.codec.levels import DTYPES, Levels
from ptwm_hf.codec.native import heap, isa
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.blocks import BFLOAT16, MALFORMED_BLOCK
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.codec.pages import MappedPages, MemoryPages
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, bytes_of, dtype_of, element_of
from ptwm_hf.errors import CorruptCheckpointError, located
from ptwm_hf.layouts.base import Decoder, Layout, Matrix, Product, Role
from ptwm_hf.layouts.tiered import jobs
from ptwm_hf.layouts.tiered.jobs import CHAIN_ROWS, MALFORMED, MAX_BATCH, TierProduct

LANES = 0  # the order of `kernels`
_CHAINS = (512, 1024)  # columns
_PARTIAL_SUMS = 16  # fixed, so that the result does not depend on the number of threads


class TieredLayout(Layout):
    """A blob that needs no base. It decodes any such blob, but multiplies straight from it only if its root is tiered.

    Errors name the place `where` the blob came from.
    """

    def __init__(self, parsed: Blob, where: located | None = None) -> None:
        assert isinstance(parsed.pages, MemoryPages)
        super().__init__(dtype_of(parsed.element), parsed.shape, CPU)
        self.parsed, self._pages, self.data = parsed, parsed.pages, parsed.pages.blob
        self.is_mapped, self._where = isinstance(parsed.pages, MappedPages), where or contextlib.nullcontext()
        if not self.is_mapped:
            parsed.pages.verify_all()

    @classmethod
    def encode(cls, tensor: torch.Tensor) -> Self:
        engine, element = Engine.default(), element_of(tensor.dtype)
        data = encode_bytes(bytes_of(tensor), element, tuple(tensor.shape), Recipe(), engine)
        return cls(Blob(MemoryPages(heap.lasting_copy(data), engine, verified=True)))

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self:
        if isinstance(values, cls):
            return values
        return cls(Blob(MemoryPages(values.blob(), Engine.default(), verified=True)))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def levels(self) -> Levels | None:
        return self.parsed.levels(Engine.default())

    def blob(self) -> np.ndarray:
        with self._where:
            self._pages.verify_all()
        return self.data

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        engine, unit = Engine.default(), self.dtype.itemsize
        if not (node := self._verified_root(start, stop)):

            def decode_any_node(out: torch.Tensor) -> None:
                with self._where:
                    self.parsed.read(start * unit, stop * unit, out.data_ptr(), engine)

            return decode_any_node
        job, blocks = node.job(node.stream, address(self.data), start * unit, stop * unit, 0)
        launch = engine.bind(node.DECODE, node.fields.word, job, blocks, node.SCRATCH, operands=2)

        def decode(out: torch.Tensor) -> None:
            if launch(out.data_ptr(), past_cache):
                self._report_malformed()

        return decode

    def bind_linear(self, matrix: Matrix, batch: tuple[int, ...], order: int | None = None) -> Product | None:
        """Return the product, as `Layout.bind_linear` does.

        With an `order`, the product declines where that order does not decide every bit, as for a NaN or a denormal.
        """
        engine, node = Engine.default(), self._verified_root(matrix.start, matrix.stop)
        if not node or self.dtype not in DTYPES or node.fields.word != self.dtype.itemsize:
            return None
        if math.prod(batch) > MAX_BATCH or engine.isa == "scalar":
            return None
        if matrix.transposed:
            return self._bind_dot(node, matrix, batch, order, engine)
        return self._bind_weighted_rows(node, matrix, batch, engine) if order is None else None

    def _bind_dot(
        self, node: Tiered, matrix: Matrix, batch: tuple[int, ...], order: int | None, engine: Engine
    ) -> Product | None:
        (start, columns, rows, _), vectors = matrix, math.prod(batch)
        per_item, kernel, scratch = _rows_per_item(rows, columns, engine.threads), jobs.DOT, _scratch(vectors, columns)
        if order in _CHAINS:
            if start % 64 or columns % 64 or node.fields != BFLOAT16:
                return None
            per_item += -per_item % CHAIN_ROWS
            kernel, scratch = jobs.CHAINED_DOT, TIER_SCRATCH + CHAIN_ROWS * (2 * columns + 64)
        # Even a thread without rows must say whether it flushes denormals: torch might have given it some.
        items = -(-rows // per_item) if order is None else engine.threads
        blob = node.stream.buffer_info()[0], address(self.data)
        job = TierProduct(start, rows, columns, per_item, vectors, order is not None, order or 0, *blob, 0, 0, 0)
        launch, shape = engine.bind(kernel, self.parsed.element.name, job, items, scratch, operands=3), (*batch, rows)

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
            out = x.new_empty(shape)
            status = launch(x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())
            if status == MALFORMED:
                self._report_malformed()
            return None if status else out

        return product

    def _bind_weighted_rows(self, node: Tiered, matrix: Matrix, batch: tuple[int, ...], engine: Engine) -> Product:
        (start, rows, columns, _), vectors = matrix, math.prod(batch)
        per_item, scratch = _rows_per_item(rows, columns, _PARTIAL_SUMS), _scratch(vectors, columns)
        items, blob = -(-rows // per_item), (node.stream.buffer_info()[0], address(self.data))
        job = TierProduct(start, rows, columns, per_item, vectors, 0, 0, *blob, 0, 0, 0)
        launch = engine.bind(jobs.WEIGHTED_ROWS, self.parsed.element.name, job, items, scratch, operands=3)

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            partial = x.new_zeros((items, *batch, columns + -columns % 64), dtype=torch.float32)
            if launch(x.data_ptr(), 0, partial.data_ptr()):
                self._report_malformed()
            sums = partial.sum(0)[..., :columns]
            return (sums if bias is None else sums + bias).to(x.dtype).contiguous()

        return product

    def _verified_root(self, start: int, stop: int) -> Tiered | None:
        """Verify the blocks of elements `start` to `stop`, and return the root. None if the root is not tiered."""
        self.check_range(start, stop)
        if not isinstance(node := self.parsed.root, Tiered):
            return None
        if not self._pages.is_verified:
            block = node.BLOCK * node.fields.word // self.dtype.itemsize
            with self._where:
                self._pages.fetch(node.offsets.item(start // block), node.offsets.item(-(-stop // block)))
        return node

    def _report_malformed(self) -> None:
        with self._where:
            raise CorruptCheckpointError(MALFORMED_BLOCK)


def orders(dtype: torch.dtype, instructions: str) -> tuple[int, ...]:
    """Return the orders of summation that the kernels have: LANES, or the number of columns in a chain."""
    if dtype not in (torch.bfloat16, torch.float16) or instructions == "scalar":
        return ()
    return (*_CHAINS, LANES) if dtype == torch.bfloat16 and isa.has_bfloat16(instructions) else (LANES,)


def _rows_per_item(rows: int, columns: int, most_items: int) -> int:
    """Divide the rows among few work items, because each item decodes parts of the blocks at its ends again."""
    return -(-rows // min(most_items, rows * columns // (2 * TIER_BLOCK) + 1))


def _scratch(vectors: int, columns: int) -> int:
    """Return the bytes that `kernels` needs: the decoder's, the padded vectors as float32, a row, and a block."""
    return TIER_SCRATCH + 4 * ((vectors + 1) * (columns + 63) + TIER_BLOCK)
