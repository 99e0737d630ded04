"""A rounded tensor's levels, packed in the CPU's memory."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec.blob import Blob, encode_bytes
from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.levels import Band, Cuts, Levels, band_rows, from_words, to_words
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.lossy import Rowwise
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, bytes_of, element_of
from ptwm_hf.layouts.base import Decoder, Layout, Matrix, Product, Role, Table, empty
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import (
    CENTRED,
    MAX_BATCH,
    PARTIAL_SUMS,
    ROWWISE,
    STEPS,
    ExactProduct,
    LevelProduct,
    Unpack,
)
from ptwm_hf.layouts.levels.packing import Packed
from ptwm_hf.layouts.tiered.layout import LANES, TieredLayout

_NONE = np.empty(0, np.uint16)
_WORTH_A_THREAD = 1 << 16  # weights
_SHORTEST_ROW = 16  # a shorter one takes more room packed than plain


class PackedLayout(Layout):
    """Its bound functions refer to it, which keeps alive the memory whose addresses they hold."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], bands: list[Packed]) -> None:
        super().__init__(dtype, shape, CPU)
        self._bands, self._columns, self._cuts = bands, bands[0].columns, Cuts(band.rows for band in bands)
        self._variant = element_of(dtype).name

    @property
    def nbytes(self) -> int:
        return sum(band.memory.nbytes for band in self._bands)

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        self.check_range(start, stop)
        engine, width = Engine.default(), self._columns
        first, last = start // width, -(-stop // width)
        # Without vector instructions there is none to make a float16 either.
        dtype = torch.float32 if engine.isa == "scalar" else self.dtype
        launches = [
            (self._bind_unpack(band, low, high, dtype, past_cache), done)
            for band, low, high, done in self._spans(first, last)
        ]

        def decode_rows(out: torch.Tensor) -> None:
            for launch, done in launches:
                launch(out.data_ptr() + done * self._columns * dtype.itemsize)

        def decode_part(out: torch.Tensor) -> None:
            decode_rows(rows := empty((last - first) * width, dtype, CPU))
            out.view(-1)[: stop - start] = rows[start % width :][: stop - start]

        return decode_rows if (last - first) * width == stop - start and dtype == self.dtype else decode_part

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        rows = indices.tolist()
        if len(rows) > 8 or not all(0 <= row < table.rows for row in rows):
            return super().gather(table, indices)
        found = empty(len(rows) * table.width, self.dtype, CPU).view(len(rows), -1)
        for row, out in zip(rows, found, strict=True):
            self.decode(table.start + row * table.width, table.start + (row + 1) * table.width, out)
        return found

    def bind_linear(self, matrix: Matrix, batch: tuple[int, ...], order: int | None = None) -> Product | None:
        self.check_range(matrix.start, matrix.stop)
        columns = matrix.inputs if matrix.transposed else matrix.outputs
        if columns != self._columns or matrix.start % columns:
            return None
        if math.prod(batch) > MAX_BATCH or Engine.default().isa == "scalar":
            return None
        if order is not None:
            return self._bind_exact_dot(matrix, batch) if order == LANES and matrix.transposed else None
        return self._bind_dot(matrix, batch) if matrix.transposed else self._bind_weighted_rows(matrix, batch)

    def _bind_exact_dot(self, matrix: Matrix, batch: tuple[int, ...]) -> Product | None:
        """The product in the order LANES, if the layout has a kernel for it."""
        return None

    def _bind_dot(self, matrix: Matrix, batch: tuple[int, ...]) -> Product:
        launches = self._bind_bands(jobs.LEVEL_DOT, matrix, math.prod(batch), Engine.default().threads)
        inputs, outputs, shape = matrix.inputs, matrix.outputs, (*batch, matrix.outputs)

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
            out = x.new_empty(shape)
            for launch, done in launches:
                skipped = done * self.dtype.itemsize
                own_bias = 0 if bias is None else bias.data_ptr() + skipped
                if launch(x.data_ptr(), inputs, outputs, own_bias, out.data_ptr() + skipped):
                    return None  # the inputs are out of the kernel's range
            return out

        return product

    def _bind_weighted_rows(self, matrix: Matrix, batch: tuple[int, ...]) -> Product:
        launches = self._bind_bands(jobs.LEVEL_ROWS, matrix, math.prod(batch), PARTIAL_SUMS)

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            partial = x.new_zeros((PARTIAL_SUMS, *batch, matrix.outputs), dtype=torch.float32)
            for launch, done in launches:
                launch(x.data_ptr() + done * self.dtype.itemsize, matrix.inputs, matrix.outputs, 0, partial.data_ptr())
            return (partial.sum(0) if bias is None else partial.sum(0) + bias).to(x.dtype)

        return product

    def _bind_bands(
        self, kernel: Kernel[LevelProduct], matrix: Matrix, vectors: int, most_items: int
    ) -> list[tuple[Callable[..., int], int]]:
        """Each band's launch, which takes the fields from `x` on, and how many of the matrix's rows precede it."""
        engine, launches = Engine.default(), []
        for band, low, high, done in self._spans(matrix.start // self._columns, matrix.stop // self._columns):
            per_item, items = band.shares(low, high, most_items)
            job = LevelProduct(band.address, low, high, per_item, vectors, 0, 0, 0, 0, 0)
            launches.append((engine.bind(kernel, self._variant, job, items, band.scratch(vectors), operands=5), done))
        return launches

    def _bind_unpack(
        self, band: Packed, first: int, last: int, dtype: torch.dtype, past_cache: bool = False
    ) -> Callable[[int], int]:
        """The launch that writes these rows of the band to an address, as values or, for int32, as levels."""
        engine = Engine.default()
        threads = engine.threads if (last - first) * self._columns >= _WORTH_A_THREAD else 1
        (per_item, items), as_integers = band.shares(first, last, threads), dtype == torch.int32
        variant = "bfloat16" if as_integers else element_of(dtype).name
        job = Unpack(band.address, first, last, per_item, as_integers, past_cache, 0)
        return engine.bind(jobs.UNPACK, variant, job, items, band.scratch(0), operands=1)

    def _spans(self, first: int, last: int) -> Iterator[tuple[Packed, int, int, int]]:
        """Each band with some of these rows, their range in it, and how many of them precede it."""
        for number, low, high, done in self._cuts.spans(first, last):
            yield self._bands[number], low, high, done


class LevelsLayout(PackedLayout):
    """Calibrated or fixed-point levels."""

    def __init__(self, levels: Levels) -> None:
        engine, bands = Engine.default(), []
        for band in levels.bands():
            vectors = band.row_steps, band.row_centres, band.column_steps, band.column_centres
            factors = [_NONE if vector is None else to_words(vector) for vector in vectors]
            kind = STEPS if band.row_centres is None else CENTRED
            bands.append(Packed(band.integers.contiguous().numpy(), factors, kind, 0, engine))
        super().__init__(levels.dtype, levels.shape, bands)
        self._fixed_point = levels.fixed_point

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self | None:
        return cls(levels) if (levels := values.levels()) else None

    def _bind_exact_dot(self, matrix: Matrix, batch: tuple[int, ...]) -> Product | None:
        spans = list(self._spans(matrix.start // self._columns, matrix.stop // self._columns))
        if self.dtype.itemsize != 2 or self._columns % 64 or not all(band.fits_16_bits for band, *_ in spans):
            return None
        engine, vectors, launches = Engine.default(), math.prod(batch), []
        for band, low, high, done in spans:
            per_item, scratch = band.shares(low, high, engine.threads)[0], band.scratch(vectors)
            job = ExactProduct(band.address, low, high, per_item, vectors, done, matrix.outputs, 1, 0, 0, 0)
            # Even a thread without rows must say whether it flushes denormals: torch might have given it some.
            launches.append(engine.bind(jobs.EXACT_DOT, self._variant, job, engine.threads, scratch, operands=3))
        shape = (*batch, matrix.outputs)

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
            out = x.new_empty(shape, dtype=self.dtype)
            operands = x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
            return None if any(launch(*operands) for launch in launches) else out

        return product

    def levels(self) -> Levels:
        def unpacked(number: int) -> Band:
            band = self._bands[number]
            integers = torch.empty((band.rows, band.columns), dtype=torch.int32, device=CPU)
            self._bind_unpack(band, 0, band.rows, torch.int32)(integers.data_ptr())
            row_steps, row_centres, column_steps, column_centres = map(from_words, band.factors)
            centres = (row_centres, column_centres) if len(row_centres) else ()
            return Band(integers, row_steps, column_steps, *centres)

        sizes = self.shape, self._columns, tuple(band.rows for band in self._bands)
        return Levels(self.dtype, *sizes, unpacked, self._fixed_point)


class RowwiseLayout(PackedLayout):
    def __init__(self, node: Rowwise) -> None:
        engine, columns, top, bands = Engine.default(), node.shape[-1], (1 << node.bits) - 1, []
        rows = node.size // node.unit // columns
        for first, last in windows(0, rows, band_rows(rows, columns)):
            minima, maxima, levels = node.rows(first, last, engine)
            integers = np.minimum(levels, top).astype(np.int32) - (top + 1) // 2
            factors = [minima, maxima, *[to_words(torch.ones(columns))] * 2]
            bands.append(Packed(integers, factors, ROWWISE, top, engine))
        super().__init__(getattr(torch, node.element.name), node.shape, bands)
        self._recipe = Recipe("huffman", "rowwise", node.bits, already_rounded=True)

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self | None:
        node = cls.node_of(values.parsed) if isinstance(values, TieredLayout) else None
        return cls(node) if node else None

    @staticmethod
    def node_of(blob: Blob) -> Rowwise | None:
        """The blob's root, if this layout can hold it."""
        if isinstance(blob.root, Rowwise) and _SHORTEST_ROW <= blob.shape[-1] <= limits.BAND_ELEMENTS:
            return blob.root
        return None

    def blob(self) -> np.ndarray:
        values = bytes_of(self.decode(0, self.numel))
        return encode_bytes(values, element_of(self.dtype), self.shape, self._recipe, Engine.default())
