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
from ptwm_hf.layouts.levels.jobs import ExactMatmul, FusedMatmul, Unpack
from ptwm_hf.layouts.levels.packing import BandBuffer, Factors
from ptwm_hf.layouts.tiered.layout import LANES, TieredLayout

_NO_FACTORS = np.empty(0, np.uint16)
_WORTH_A_THREAD = 1 << 16  # weights
_FEW_LOOKUPS = 8  # rows that are decoded one by one
_SHORTEST_ROW = 16  # a shorter one takes more room packed than plain


class PackedLayout(Layout):
    """A tensor as packed bands. Each launch holds addresses in a band, and so names that band as its `owner`."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], bands: list[BandBuffer]) -> None:
        super().__init__(dtype, shape, CPU)
        self._bands, self._columns, self._cuts = bands, bands[0].columns, Cuts(band.rows for band in bands)
        self._variant = element_of(dtype).name

    @property
    def nbytes(self) -> int:
        return sum(band.memory.nbytes for band in self._bands)

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        self.check_range(start, stop)
        width = self._columns
        first, last = start // width, -(-stop // width)
        dtype = self._kernel_dtype()
        launches = [
            (self._bind_unpack(band, low, high, dtype, past_cache), done)
            for band, low, high, done in self._spans(first, last)
        ]

        def decode_rows(out: torch.Tensor) -> None:
            for launch, done in launches:
                launch(out.data_ptr() + done * width * dtype.itemsize)

        def decode_part(out: torch.Tensor) -> None:
            decode_rows(rows := empty((last - first) * width, dtype, CPU))
            out.view(-1)[: stop - start] = rows[start % width :][: stop - start]

        return decode_rows if (last - first) * width == stop - start and dtype == self.dtype else decode_part

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        rows = indices.tolist()
        if len(rows) > _FEW_LOOKUPS or not all(0 <= row < table.rows for row in rows):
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
        if math.prod(batch) > jobs.MAX_BATCH or Engine.default().isa == "scalar":
            return None
        if order is not None:
            return self._bind_exact_dot(matrix, batch) if order == LANES and matrix.transposed else None
        return self._bind_dot(matrix, batch) if matrix.transposed else self._bind_weighted_rows(matrix, batch)

    def _bind_exact_dot(self, matrix: Matrix, batch: tuple[int, ...]) -> Product | None:
        """Bind the matmul that sums in the order LANES, if the layout has a kernel for it."""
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
        launches = self._bind_bands(jobs.WEIGHTED_ROWS, matrix, math.prod(batch), jobs.PARTIAL_SUMS)

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            partial = x.new_zeros((jobs.PARTIAL_SUMS, *batch, matrix.outputs), dtype=torch.float32)
            for launch, done in launches:
                launch(x.data_ptr() + done * self.dtype.itemsize, matrix.inputs, matrix.outputs, 0, partial.data_ptr())
            return (partial.sum(0) if bias is None else partial.sum(0) + bias).to(x.dtype)

        return product

    def _bind_bands(
        self, kernel: Kernel[FusedMatmul], matrix: Matrix, batch: int, most_items: int
    ) -> list[tuple[Callable[..., int], int]]:
        """Bind a launch for each band, and count the matrix's rows before it. It takes the fields from `x` on."""
        engine, launches = Engine.default(), []
        for band, low, high, done in self._spans(matrix.start // self._columns, matrix.stop // self._columns):
            blocks_per_item, items = band.split(low, high, most_items)
            job = FusedMatmul(band.address, low, high, blocks_per_item, batch)
            scratch = band.scratch_bytes(kernel, batch)
            launches.append((engine.bind(kernel, self._variant, job, items, scratch, operands=5, owner=band), done))
        return launches

    def _bind_unpack(
        self, band: BandBuffer, first: int, last: int, dtype: torch.dtype, past_cache: bool = False
    ) -> Callable[[int], int]:
        """Bind the launch that writes these rows of the band to an address, as values or, for int32, as levels."""
        engine = Engine.default()
        threads = engine.threads if (last - first) * self._columns >= _WORTH_A_THREAD else 1
        blocks_per_item, items = band.split(first, last, threads)
        as_integers = dtype == torch.int32
        variant = element_of(self._kernel_dtype()).name  # every variant writes integers
        job = Unpack(band.address, first, last, blocks_per_item, as_integers, past_cache)
        return engine.bind(jobs.UNPACK, variant, job, items, band.scratch_bytes(jobs.UNPACK), operands=1, owner=band)

    def _kernel_dtype(self) -> torch.dtype:
        """Return the dtype that the kernel decodes to. Scalar CPUs cannot convert to float16, so they use float32."""
        return torch.float32 if Engine.default().isa == "scalar" else self.dtype

    def _spans(self, first: int, last: int) -> Iterator[tuple[BandBuffer, int, int, int]]:
        """Each band with some of these rows, their range in it, and how many of them precede it."""
        for number, low, high, done in self._cuts.spans(first, last):
            yield self._bands[number], low, high, done


class LevelsLayout(PackedLayout):
    """Calibrated or fixed-point levels."""

    def __init__(self, levels: Levels) -> None:
        engine, bands = Engine.default(), []
        for band in levels.bands():
            vectors = band.row_scales, band.row_shifts, band.column_scales, band.column_shifts
            factors = Factors(*(_NO_FACTORS if vector is None else to_words(vector) for vector in vectors))
            kind = jobs.SCALED if band.row_shifts is None else jobs.SHIFTED
            bands.append(BandBuffer(band.integers.contiguous().numpy(), factors, kind, 0, engine))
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
            blocks_per_item, _ = band.split(low, high, engine.threads)
            scratch = band.scratch_bytes(jobs.EXACT_DOT, vectors)
            job = ExactMatmul(band.address, low, high, blocks_per_item, batch=vectors, done=done, rows=matrix.outputs)
            # It runs on every thread, because torch might compute these rows on one that flushes denormals.
            launch = engine.bind(jobs.EXACT_DOT, self._variant, job, engine.threads, scratch, operands=3, owner=band)
            launches.append(launch)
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
            row_scales, row_shifts, column_scales, column_shifts = map(from_words, band.factors)
            shifts = (row_shifts, column_shifts) if len(row_shifts) else ()
            return Band(integers, row_scales, column_scales, *shifts)

        heights = tuple(band.rows for band in self._bands)
        return Levels(self.dtype, self.shape, self._columns, heights, unpacked, self._fixed_point)


class RowwiseLayout(PackedLayout):
    """The levels of the lossy mode "rowwise"."""

    def __init__(self, node: Rowwise) -> None:
        engine, columns, top, bands = Engine.default(), node.shape[-1], (1 << node.bits) - 1, []
        rows = node.size // node.unit // columns
        for first, last in windows(0, rows, band_rows(rows, columns)):
            minima, maxima, levels = node.rows(first, last, engine)
            integers = np.minimum(levels, top).astype(np.int32) - (top + 1) // 2
            ones = to_words(torch.ones(columns))
            factors = Factors(minima, maxima, ones, ones)
            bands.append(BandBuffer(integers, factors, jobs.ROWWISE, top, engine))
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
