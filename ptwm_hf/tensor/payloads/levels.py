"""A rounded tensor's levels, packed in the CPU's memory."""

from array import array
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ptwm_hf.backends import cpu
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec import level_jobs
from ptwm_hf.codec.blob import encode_bytes, encode_levels
from ptwm_hf.codec.level_jobs import CENTRED, MAX_BATCH, PARTIAL_SUMS, ROWWISE, STEPS, LevelProduct, Unpack
from ptwm_hf.codec.levels import Band, Cuts, Levels, band_rows, from_words, to_words
from ptwm_hf.codec.native.engine import Engine, launch
from ptwm_hf.codec.nodes.lossy import Rowwise
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.packing import Packed
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, bytes_of, element_of
from ptwm_hf.tensor.payloads.base import Payload, empty

_Launch = tuple[Callable[[int], None], int, array, int]
_NONE = np.empty(0, np.uint16)
_WORTH_A_THREAD = 1 << 16  # weights


class PackedPayload(Payload):
    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], bands: list[Packed]) -> None:
        super().__init__(dtype, shape, CPU)
        self._bands, self._columns, self._cuts = bands, bands[0].columns, Cuts(band.rows for band in bands)
        self._variant = element_of(dtype).name
        self._plans: dict[tuple[Matrix, int, Engine], list[_Launch]] = {}

    @property
    def nbytes(self) -> int:
        return sum(band.memory.nbytes for band in self._bands)

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside a tensor of {self.numel}")
        engine, width = Engine.default(), self._columns
        first, last = start // width, -(-stop // width)
        # Without vector instructions there is none to make a float16 either.
        dtype = torch.float32 if engine.isa == "scalar" else self.dtype
        is_direct = (last - first) * width == stop - start and dtype == self.dtype
        rows = out if is_direct else empty((last - first) * width, dtype, CPU)
        for band, low, high, done in self._spans(first, last):
            self._unpack(band, low, high, dtype, rows.data_ptr() + done * width * dtype.itemsize, engine)
        if not is_direct:
            out.view(-1)[: stop - start] = rows[start % width :][: stop - start]

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        rows = indices.tolist()
        if len(rows) > 8 or not all(0 <= row < table.rows for row in rows):
            return super().gather(table, indices)
        found = empty(len(rows) * table.width, self.dtype, CPU).view(len(rows), -1)
        for row, out in zip(rows, found, strict=True):
            self.read_into(table.start + row * table.width, table.start + (row + 1) * table.width, out)
        return found

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        (start, inputs, outputs, transposed), engine, batch = matrix, Engine.default(), x.shape[0]
        rows, columns = (outputs, inputs) if transposed else (inputs, outputs)
        if columns != self._columns or start % columns or batch > MAX_BATCH or engine.isa == "scalar":
            return None
        x, size = x.contiguous(), x.itemsize
        if transposed:
            out, bias = x.new_empty((batch, outputs)), None if bias is None else bias.contiguous()
            vectors, sums, shifts = x.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr()
            key = (matrix, batch, engine)
            for function, workers, head, done in self._plans.get(key) or self._plan(*key):
                operands = vectors, inputs, outputs, shifts and shifts + done * size, sums + done * size
                if launch(function, workers, head + array("q", operands)):
                    return None  # the inputs are out of the kernel's range
            return out
        parts = x.new_zeros((PARTIAL_SUMS, batch, outputs), dtype=torch.float32)
        for band, low, high, done in self._spans(start // columns, start // columns + rows):
            (per_item, items), vectors = band.shares(low, high, PARTIAL_SUMS), x.data_ptr() + done * size
            job = LevelProduct(band.address, low, high, per_item, batch, vectors, inputs, outputs, 0, parts.data_ptr())
            engine.run(level_jobs.LEVEL_ROWS, self._variant, job, items, band.scratch(batch))
        return (parts.sum(0) if bias is None else parts.sum(0) + bias).to(x.dtype)

    def _plan(self, matrix: Matrix, batch: int, engine: Engine) -> list[_Launch]:
        """Each band's launch less its operands, and how many rows precede it. Every token asks for the same."""
        first, plan = matrix.start // self._columns, []
        for band, low, high, done in self._spans(first, first + matrix.outputs):
            per_item, items = band.shares(low, high, engine.threads)
            job = LevelProduct(band.address, low, high, per_item, batch, 0, 0, 0, 0, 0)
            function, workers, control = engine.prepare(
                level_jobs.LEVEL_DOT, self._variant, job, items, band.scratch(batch)
            )
            plan.append((function, workers, control[: LevelProduct._fields.index("x") - len(job)], done))
        return self._plans.setdefault((matrix, batch, engine), plan)

    def _spans(self, first: int, last: int) -> Iterator[tuple[Packed, int, int, int]]:
        """Each band with some of these rows, their range in it, and how many of them precede it."""
        for number, low, high, done in self._cuts.spans(first, last):
            yield self._bands[number], low, high, done

    def _unpack(self, band: Packed, first: int, last: int, dtype: torch.dtype, out: int, engine: Engine) -> None:
        threads = engine.threads if (last - first) * self._columns >= _WORTH_A_THREAD else 1
        (per_item, items), as_integers = band.shares(first, last, threads), dtype == torch.int32
        variant = "bfloat16" if as_integers else element_of(dtype).name
        job = Unpack(band.address, first, last, per_item, as_integers, cpu.is_streaming(), out)
        engine.run(level_jobs.UNPACK, variant, job, items, band.scratch(0))


class LevelsPayload(PackedPayload):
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

    def levels(self) -> Levels:
        def unpacked(band: Packed) -> Band:
            integers = torch.empty((band.rows, band.columns), dtype=torch.int32, device=CPU)
            self._unpack(band, 0, band.rows, torch.int32, integers.data_ptr(), Engine.default())
            row_steps, row_centres, column_steps, column_centres = map(from_words, band.factors)
            return Band(integers, row_steps, column_steps, *[row_centres, column_centres] * bool(len(row_centres)))

        sizes = self.shape, self._columns, tuple(band.rows for band in self._bands)
        return Levels(self.dtype, *sizes, lambda: map(unpacked, self._bands), self._fixed_point)

    def blob(self) -> np.ndarray:
        return encode_levels(self.levels(), Engine.default())


class RowwisePayload(PackedPayload):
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

    def blob(self) -> np.ndarray:
        values = bytes_of(self.read(0, self.numel))
        return encode_bytes(values, element_of(self.dtype), self.shape, self._recipe, Engine.default())
