"""Rows of 12-bit floats, and the launches of their kernels."""

import math
from typing import Self

import numpy as np
import torch

from ptwm_hf.codec.tensors import CPU
from ptwm_hf.layouts.base import Layout, Matrix, Role
from ptwm_hf.layouts.device import backends, launch
from ptwm_hf.layouts.device.kernel_layout import KernelPlan, KernelProduct, Read
from ptwm_hf.layouts.device.launch import Launch, LaunchMode
from ptwm_hf.layouts.device.rows import GROUP, RowLayout, Stack, split_for
from ptwm_hf.layouts.float_rows import format
from ptwm_hf.layouts.float_rows.format import ExceptionCounts, FloatRows
from ptwm_hf.layouts.plain import PlainLayout

MAX_BATCH = 64
VECTOR_ROWS = 1  # a warp has a row to itself
# Trained matrices have 1 to 3 exceptions in 10,000. Kernels walk them one by one, so with many the tiles do better.
_MOST_EXCEPTIONS, _MOST_IN_A_ROW = 1 / 128, 64
_LARGEST_SIZE = 0.9  # of the plain size. Only rows that are mostly padding come above it
_VECTOR_STEP, _SUM_ROWS = 128, 256


class FloatRowLayout(RowLayout):
    def __init__(self, data: torch.Tensor, counts: ExceptionCounts, shape: tuple[int, ...], stack: Stack) -> None:
        self._counts = counts
        super().__init__(data, torch.bfloat16, shape, stack, counts.most_in_a_row)

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self | None:
        if not role.fused or values.dtype != torch.bfloat16 or len(values.shape) not in (2, 3) or not values.numel:
            return None
        stack = Stack.of(values.shape, values.shape[-1], role)
        row_bits = 12 * GROUP * stack.groups + 16 + 32  # with its scale, and the start of its exceptions
        if row_bits > _LARGEST_SIZE * 16 * stack.columns:
            return None
        packed = format.pack(values, stack, device if backends.packs_quickly(device) else CPU, _MOST_EXCEPTIONS)
        if not packed:
            return None
        data, counts = packed
        if counts.most_in_a_row > max(_MOST_IN_A_ROW, _MOST_EXCEPTIONS * stack.columns):
            return None
        return cls(data, counts, values.shape, stack)

    def set_buffer(self, data: torch.Tensor) -> None:
        super().set_buffer(data)
        self.sections = FloatRows.within(data, self.stack, self._counts)

    @property
    def kind(self) -> bool:
        """Whether its rows are padded."""
        return bool(self.stack.padding)

    def sample(self, rows: int, is_aligned: bool, is_finite: bool) -> tuple[Self, torch.Tensor]:
        """Make a sample whose rows have scales of their own, and from none to dozens of exceptions."""
        random, columns = np.random.default_rng(0), 2048 if is_aligned else 1120
        stack = Stack(3, rows, columns - 3 if self.stack.padding else columns)
        exponents = random.integers(-8, 0, (3, rows, 1))
        exponents[:, ::2] = 15  # one weight in 20 is then too large for any scale
        values = torch.from_numpy(random.normal(size=stack[:3]) * 2.0**exponents).bfloat16()
        values[:, 1::3, ::29] *= -0.0
        if not is_finite:
            words = values[:, ::3, ::7].view(torch.int16)
            words[...] = torch.from_numpy(random.integers(1 << 16, size=words.shape))
        packed = format.pack(
            PlainLayout.of(values), stack, self.device if backends.packs_quickly(self.device) else CPU, 1
        )
        assert packed
        return type(self)(*packed, stack[:3], stack).to(self.device), values

    def rows_by_torch(self, rows: torch.Tensor) -> torch.Tensor:
        return format.unpack(self.sections, self._counts, rows)[:, : self.stack.columns].view(torch.bfloat16)

    def bind_read_kernel(self, read: Read, mode: LaunchMode) -> Launch:
        from ptwm_hf.layouts.float_rows.kernels import read_kernel

        stack, no_indices = self.stack, [] if read.picks else [None]
        fixed = *no_indices, *self.sections, *self.rows_of(read), stack.columns, stack.groups, self.kind, 512
        programs = max(read.picks, 1) * read.table.width // stack.columns
        return launch.bind(read_kernel, [programs], self, fixed, mode, num_warps=4)

    def plan(self, matrix: Matrix, vectors: int, experts: int = 0) -> KernelPlan | None:
        """Choose a kernel, with the settings that were fastest on an H200 for the shapes of Llama 3 8B."""
        if not self.has_rows_of(matrix):
            return None
        if experts or vectors == 1:
            is_even = not self.stack.groups * GROUP % (8 * _VECTOR_STEP)
            return KernelPlan(is_routed=bool(experts), is_aligned=is_even, rows=VECTOR_ROWS, step=_VECTOR_STEP)
        if vectors > MAX_BATCH or not backends.has_bfloat16_dot(self.device):
            return None
        together, length = max(1 << (vectors - 1).bit_length(), 16), self.stack.groups * GROUP // 4
        rows = 32 if matrix.outputs <= 1024 or together == 64 else 64  # 64 rows by 64 vectors would spill registers
        blocks = -(-matrix.outputs // rows)
        step, split = 64, split_for(blocks, -(-length // 64))
        if rows == 64 and split > 1 and length <= 1024:
            step, split = 32, 2 * split
        if together == 64:
            step = 32  # or three stages would not fit into the shared memory of smaller GPUs
        return KernelPlan(together, is_aligned=False, rows=rows, step=step, split=split, has_ptx=True)

    def bind_product_kernel(
        self, plan: KernelPlan, matrix: Matrix, batch: tuple[int, ...], mode: LaunchMode
    ) -> KernelProduct:
        from ptwm_hf.layouts.float_rows.kernels import batch_kernel, sum_kernel, vector_kernel

        count, rows, blocks = math.prod(batch), matrix.outputs, -(-matrix.outputs // plan.rows)
        weight = *self.sections, matrix.start // self.stack.columns, rows, self.stack.groups

        def by_vector(has_bias: int) -> Launch:
            fixed = *([] if plan.is_routed else [None]), *weight, has_bias, plan.rows, plan.step, plan.is_aligned
            return launch.bind(vector_kernel, (blocks, count), self, fixed, mode, num_warps=1, num_stages=1)

        def by_batch(has_bias: int) -> Launch:
            fixed = *weight, count, plan.split, has_bias, plan.rows, plan.step, plan.vectors, mode.uses_ptx
            return launch.bind(batch_kernel, (blocks, plan.split), self, fixed, mode, num_warps=4, num_stages=3)

        def by_parts(has_bias: int) -> Launch:
            multiply, grid = by_batch(0), (-(-rows // _SUM_ROWS), count)
            add = launch.bind(sum_kernel, grid, self, (rows, plan.split, has_bias, _SUM_ROWS), mode, num_warps=4)

            def run(out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor) -> None:
                multiply(partial := x.new_empty(plan.split * count * rows, dtype=torch.float32), x, x)
                add(out, partial, bias)

            return run

        if plan.vectors == 1:
            return self.product_of((*batch, rows), by_vector)
        return self.product_of((*batch, rows), by_parts if plan.split > 1 else by_batch)
