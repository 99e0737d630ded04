"""Rows of levels, and the launches of their kernels."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch

from ptwm_hf.codec.levels import Band, Levels
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.layouts.base import EXACT, Layout, Matrix, Role
from ptwm_hf.layouts.device import backends, launch
from ptwm_hf.layouts.device.kernel_layout import KernelPlan, KernelProduct, Read
from ptwm_hf.layouts.device.launch import Launch, LaunchMode
from ptwm_hf.layouts.device.rows import GROUP, RowLayout, Stack, split_for
from ptwm_hf.layouts.level_rows import format, ptx
from ptwm_hf.layouts.level_rows.format import BLOCK, FIELDS, WIDTHS, LevelRows, Variant
from ptwm_hf.layouts.level_rows.packing import Packer

MAX_BATCH = 32
MAX_SEPARATE = 4  # vectors of another dtype than bfloat16, each of which reads the weight for itself
VECTOR_ROWS = 4  # that share each scaled input
_BATCH_STEP, _SCALE_STEP, _FINISH_ROWS = 16, 256, 8


class LevelRowLayout(RowLayout):
    def __init__(self, levels: Levels, stack: Stack, device: torch.device, narrowest: int | None = None) -> None:
        """Packs `levels`, on `device` if that is quick. A transposed stack has one band for each matrix."""
        packer = Packer(stack, levels.dtype, device if backends.packs_quickly(device) else CPU, narrowest)
        bands = map(Band.transposed, levels.bands()) if stack.inputs_first else levels.bands()
        data, self._kind, self._counts = packer.pack(bands)
        self._columns, self._heights, self._fixed_point = levels.columns, levels.heights, levels.fixed_point
        heights = [stack.rows] * stack.matrices if stack.inputs_first else levels.heights
        self._band_starts = list(itertools.accumulate(heights, initial=0))
        super().__init__(data, levels.dtype, levels.shape, stack, self._counts.most_in_a_row)

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self | None:
        if not values.numel or not (levels := values.levels()):
            return None
        stack = Stack.of(levels.shape, levels.columns, role)
        if stack.inputs_first and set(levels.heights) != {stack.columns}:
            stack = Stack.of(levels.shape, levels.columns, EXACT)
        layout = cls(levels, stack, device)
        return layout if layout.nbytes < values.numel * values.dtype.itemsize else None

    def set_buffer(self, data: torch.Tensor) -> None:
        super().set_buffer(data)
        self.sections = LevelRows.within(data, self.stack, self._kind, self._counts)

    @property
    def kind(self) -> tuple[Variant, bool]:
        return self._kind, bool(self.stack.padding)

    def levels(self) -> Levels:
        band = functools.partial(self._band, functools.cache(lambda: self.to(CPU).sections))
        return Levels(self.dtype, self.shape, self._columns, self._heights, band, self._fixed_point)

    def sample(self, rows: int, is_aligned: bool, is_finite: bool) -> tuple[Self, torch.Tensor]:
        """Make a sample in which each matrix has a band for each width, and most rows have outliers."""
        kind, random = self._kind, np.random.default_rng(0)
        columns = 4224 if is_aligned else 1152
        if kind.load == 2:
            columns = 1120
        if self.stack.padding:
            columns -= 3
        heights, bands = (1,) * (WIDTHS - 1) + (rows - WIDTHS + 1,), []

        def factors(count: int, scale: float) -> torch.Tensor:
            return torch.from_numpy(scale * random.uniform(1, 2, count)).bfloat16().float()

        for number, height in enumerate(heights * 3):
            width = kind.narrowest + number * 3 % WIDTHS
            integers = random.integers(-1 << (width - 1), 1 << (width - 1), (height, columns), np.int32)
            if is_finite:  # a kernel for many vectors rounds levels to bfloat16, which holds these
                integers &= -1 << max(width - 8, 0)
            integers[random.random(integers.shape) < 0.01] *= 4
            scale = 2.0 ** -(3 + width / 2)
            shifts = [factors(height, -1), factors(columns, 1)] if kind.factors == 2 else []
            bands.append(Band(torch.from_numpy(integers), factors(height, scale), factors(columns, scale), *shifts))
        levels = Levels(self.dtype, (3, rows, columns), columns, heights * 3, bands.__getitem__)
        dtype = torch.float32 if is_finite else self.dtype  # a product takes the weights before their last rounding
        values = torch.cat([band.values(dtype) for band in bands]).view(levels.shape)
        return type(self)(levels, Stack(3, rows, columns), self.device, kind.narrowest).to(self.device), values

    def rows_by_torch(self, rows: torch.Tensor) -> torch.Tensor:
        scales, *shifts = zip(*format.factors_of(self.sections, self.stack, rows), strict=True)
        integers = format.levels_of(self.sections, self.stack, self._counts, rows)
        return Band(integers, *scales, *(shifts[0] if shifts else ())).values(self.dtype)

    def bind_read_kernel(self, read: Read, mode: LaunchMode) -> Launch:
        from ptwm_hf.layouts.level_rows.kernels import read_kernel

        stack, sections, no_indices = self.stack, self.sections, [] if read.picks else [None]
        buffers = sections.words, sections.blocks, sections.places, *self._factors_and_outliers()
        sizes = len(sections.places), stack.columns, stack.groups, format.column_bits(stack), self._counts.entry_bits
        constants = self._kind.factors, self._kind.load, bool(stack.padding), 128
        fixed = *no_indices, *buffers, *self.rows_of(read), *sizes, *constants
        programs = max(read.picks, 1) * read.table.width // stack.columns
        return launch.bind(read_kernel, [programs], self, fixed, mode, num_warps=4)

    def plan(self, matrix: Matrix, vectors: int, experts: int = 0) -> KernelPlan | None:
        """Choose a kernel. Rows are sorted, so only a whole matrix has one."""
        if not self.has_rows_of(matrix) or matrix.start % self.stack.size or matrix.outputs != self.stack.rows:
            return None
        length = self.stack.groups * GROUP // FIELDS
        has_dot = self.dtype == torch.bfloat16 and backends.has_bfloat16_dot(self.device)
        if experts or vectors == 1 or (not has_dot and vectors <= MAX_SEPARATE):
            is_long = self._kind.load == 8 and length >= 192
            has_shifts = self._kind.factors == 2
            rows = VECTOR_ROWS // 2 if is_long and has_shifts else VECTOR_ROWS  # more would spill registers
            return KernelPlan(is_routed=bool(experts), is_aligned=is_long, rows=rows, step=128 if is_long else 32)
        if not has_dot or vectors > MAX_BATCH or self._kind.narrowest == format.NARROWEST[-1]:
            return None
        split = split_for(-(-self._counts.matrix_blocks // 2), -(-length // _BATCH_STEP))
        return KernelPlan(
            16 if vectors <= 16 else 32, is_aligned=False, rows=BLOCK, step=_BATCH_STEP, split=split, has_ptx=True
        )

    def bind_product_kernel(
        self, plan: KernelPlan, matrix: Matrix, batch: tuple[int, ...], mode: LaunchMode
    ) -> KernelProduct:
        bind = self._bind_vector if plan.vectors == 1 else self._bind_batch
        number, count = matrix.start // self.stack.size, math.prod(batch)
        return self.product_of((*batch, matrix.outputs), lambda has_bias: bind(plan, number, count, has_bias, mode))

    def _bind_vector(self, plan: KernelPlan, number: int, count: int, has_bias: int, mode: LaunchMode) -> Launch:
        from ptwm_hf.layouts.level_rows.kernels import vector_kernel

        sections, kind, blocks = self.sections, self._kind, self._counts.matrix_blocks
        no_experts = [] if plan.is_routed else [None]
        buffers = sections.words, sections.blocks, sections.offsets, *self._factors_and_outliers()
        constants = kind.narrowest, kind.factors, plan.rows, plan.step
        fixed = *no_experts, *buffers, number * blocks, blocks, *self._sizes(), has_bias, *constants
        grid = blocks * BLOCK // plan.rows, count
        # For short rows the assembler would fill every register that it is offered, and then spill.
        registers = launch.all_registers() if plan.is_aligned else {}
        return launch.bind(vector_kernel, grid, self, fixed, mode, num_warps=1, **registers)

    def _bind_batch(self, plan: KernelPlan, number: int, count: int, has_bias: int, mode: LaunchMode) -> Launch:
        from ptwm_hf.layouts.level_rows.kernels import batch_kernel, finish_kernel, scale_kernel

        sections, kind, stack, blocks = self.sections, self._kind, self.stack, self._counts.matrix_blocks
        first_band = bisect.bisect_right(self._band_starts, number * stack.rows) - 1
        bands = bisect.bisect_left(self._band_starts, (number + 1) * stack.rows) - first_band
        firsts, columns = (number * blocks, first_band), stack.groups * GROUP
        chunks = -(-columns // _SCALE_STEP)

        for_scale = sections.column_factors, first_band, stack.groups, count, kind.factors, plan.vectors, _SCALE_STEP
        scale = launch.bind(scale_kernel, (chunks, bands), self, for_scale, mode, num_warps=4)

        inline = (ptx.levels(kind.narrowest), ptx.constraints(kind.narrowest)) if mode.uses_ptx else (None, None)
        constants = kind.narrowest, kind.load, plan.vectors, plan.step, *inline
        weight = sections.words, sections.blocks, *firsts, stack.groups, plan.split, *constants
        options = {"num_warps": 4, "num_stages": 3, **launch.all_registers()}
        multiply = launch.bind(batch_kernel, (blocks, plan.split), self, weight, mode, **options)

        buffers = sections.blocks, sections.offsets, sections.row_factors, sections.starts, sections.outliers
        numbers = *firsts, *self._sizes(), count, plan.split, chunks, has_bias
        for_finish = *buffers, *numbers, kind.factors, plan.vectors, _FINISH_ROWS
        finish = launch.bind(finish_kernel, [blocks * BLOCK // _FINISH_ROWS], self, for_finish, mode, num_warps=4)

        def run(out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor) -> None:
            scaled = x.new_empty(bands * columns * plan.vectors)
            partial = x.new_empty(plan.split * blocks * BLOCK * plan.vectors, dtype=torch.float32)
            shift_sums = partial.new_empty(bands * chunks * plan.vectors) if kind.factors == 2 else partial
            scale(scaled, shift_sums, x)
            multiply(partial, scaled)
            finish(out, partial, scaled, shift_sums, bias)

        return run

    def _factors_and_outliers(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.sections.row_factors, self.sections.column_factors, self.sections.starts, self.sections.outliers

    def _sizes(self) -> tuple[int, int, int, int, int]:
        stack = self.stack
        return len(self.sections.places), stack.rows, stack.groups, format.column_bits(stack), self._counts.entry_bits

    def _band(self, on_cpu: Callable[[], LevelRows], number: int) -> Band:
        sections, rows = on_cpu(), torch.arange(*self._band_starts[number : number + 2], device=CPU)
        parts = rows.split(self.reference_rows)
        integers = torch.cat([format.levels_of(sections, self.stack, self._counts, part) for part in parts])
        scales, *shifts = zip(*format.factors_of(sections, self.stack, rows, number), strict=True)
        band = Band(integers, *scales, *(shifts[0] if shifts and shifts[0][0].any() else ()))
        return band.transposed() if self.stack.inputs_first else band
