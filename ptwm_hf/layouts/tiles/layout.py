"""The tile layout, and the launches of its kernels."""

import math
from typing import Self

import numpy as np
import torch

from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.layouts.base import Layout, Matrix, Role
from ptwm_hf.layouts.device import launch
from ptwm_hf.layouts.device.kernel_layout import KernelPlan, KernelProduct, Read
from ptwm_hf.layouts.device.launch import Launch, LaunchMode
from ptwm_hf.layouts.device.layout import ALIGNMENT
from ptwm_hf.layouts.device.self_check import CheckedLayout
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.tiles import format, packing
from ptwm_hf.layouts.tiles.format import PAIRS, Planes, Tiles, tiles_spanned
from ptwm_hf.layouts.tiles.jobs import TILE, WARPS

MAX_BATCH = 4  # vectors; with more, decoding and cuBLAS are faster
_OPTIONS = {"num_warps": WARPS, "num_stages": 1}
_ROWS_PER_PHASE, _MOST_PHASES = 32, 128  # more phases give more warps, and more partial sums to add up


class TileLayout(CheckedLayout):
    def __init__(self, data: torch.Tensor, planes: Planes, shape: tuple[int, ...]) -> None:
        self._planes = planes
        super().__init__(data, planes.dtype, shape)

    @classmethod
    def pack(cls, values: Layout, role: Role, device: torch.device) -> Self | None:
        if values.dtype not in DTYPES or not values.numel:
            return None
        try:
            layout = cls(*packing.pack(values), values.shape)
        except packing.TooManyLiterals:
            return None
        return layout if layout.nbytes < values.numel * values.dtype.itemsize else None

    def set_buffer(self, data: torch.Tensor) -> None:
        super().set_buffer(data)
        self.tiles = Tiles.within(data, self._planes, self.numel)

    @property
    def kind(self) -> Planes:
        return self._planes

    def is_aligned(self, start: int, width: int) -> bool:
        """Whether such rows hold only whole eights of weights."""
        return start % 8 == 0 and width % 8 == 0

    def sample(self, rows: int, is_aligned: bool, is_finite: bool) -> tuple[Self, torch.Tensor]:
        """Make a sample whose rows cross tiles, and many of whose pairs escape."""
        random, shape = np.random.default_rng(0), (3, rows, 1280 if is_aligned else 1283)
        noise = random.normal(size=shape) * np.where(random.random(shape) < 0.05, 16, 1)
        values = torch.from_numpy(noise / 64).to(self.dtype)
        words = values.view(-1).view(SAME_SIZE_INTEGER[values.itemsize])
        if not is_finite:
            words[::7] = torch.from_numpy(random.integers(1 << 32, size=len(words[::7])))
        if self.dtype == torch.float32:
            words &= -1 << (8 * (3 - self._planes.byte_planes))
        return type(self)(*packing.pack(PlainLayout.of(values)), shape).to(self.device), values

    def read_by_torch(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        if indices is None:
            format.decode(self.tiles, read.table.start, read.table.stop, out)
        else:
            format.gather(self.tiles, read.table, indices, out, read.in_place)

    def bind_read_kernel(self, read: Read, mode: LaunchMode) -> Launch:
        from ptwm_hf.layouts.tiles.kernels import read_kernel

        start, height, width = read.table
        span = tiles_spanned(start, width if read.picks else 0, width)
        units, no_indices = span * max(read.picks, 1), [] if read.picks else [None]
        numbers = start, width, height, span, units, int(read.in_place)
        fixed = *no_indices, *self._buffers(), *numbers, *self._constants(self.is_aligned(start, width))
        return launch.bind(read_kernel, [-(-units // WARPS)], self, fixed, mode, **_OPTIONS)

    def plan(self, matrix: Matrix, vectors: int, experts: int = 0) -> KernelPlan | None:
        is_aligned = self.is_aligned(matrix.start, matrix.inputs if matrix.transposed else matrix.outputs)
        if not (is_aligned or matrix.transposed):
            return None  # its partial sums would be as large as the matrix
        if vectors > MAX_BATCH and not experts:
            return None
        together = 2 if vectors == 2 and matrix.transposed else MAX_BATCH
        if experts or vectors == 1:
            together = 1
        return KernelPlan(together, bool(experts), is_aligned, matrix.transposed)

    def bind_product_kernel(
        self, plan: KernelPlan, matrix: Matrix, batch: tuple[int, ...], mode: LaunchMode
    ) -> KernelProduct:
        bind = self._bind_dot if plan.transposed else self._bind_weighted_rows
        return bind(plan, matrix, batch, mode)

    def _bind_dot(self, plan: KernelPlan, matrix: Matrix, batch: tuple[int, ...], mode: LaunchMode) -> KernelProduct:
        from ptwm_hf.layouts.tiles.kernels import dot_kernel

        (start, inputs, outputs, _), vectors, shape = matrix, math.prod(batch), (*batch, matrix.outputs)
        grid, no_experts = (-(-outputs // WARPS), -(-vectors // plan.vectors)), [] if plan.is_routed else [None]
        numbers = start, inputs, outputs, tiles_spanned(start, inputs, inputs), vectors
        constants = *self._constants(plan.is_aligned), plan.vectors
        would_spill = self.dtype == torch.float16 and plan.vectors == MAX_BATCH
        options = _OPTIONS | (launch.all_registers() if would_spill else {})
        leading = *no_experts, *self._buffers(), *numbers
        without_bias, with_bias = (
            launch.bind(dot_kernel, grid, self, [*leading, has_bias, *constants], mode, **options)
            for has_bias in (0, 1)
        )

        def product(x: torch.Tensor, bias: torch.Tensor | None, *experts: torch.Tensor) -> torch.Tensor:
            x, out = x.clone() if x.data_ptr() % ALIGNMENT else x, x.new_empty(shape)
            if bias is None:
                without_bias(out, x, x, *experts)
            else:
                with_bias(out, x, bias, *experts)
            return out

        return product

    def _bind_weighted_rows(
        self, plan: KernelPlan, matrix: Matrix, batch: tuple[int, ...], mode: LaunchMode
    ) -> KernelProduct:
        from ptwm_hf.layouts.tiles.kernels import weighted_rows_kernel

        (start, inputs, outputs, _), vectors = matrix, math.prod(batch)
        span, period = tiles_spanned(start, outputs, outputs), TILE // math.gcd(outputs, TILE)
        phases = min(max(min(inputs // _ROWS_PER_PHASE, _MOST_PHASES) // period, 1) * period, inputs)
        grid, no_experts = (-(-phases * span // WARPS), -(-vectors // plan.vectors)), [] if plan.is_routed else [None]
        numbers = start, outputs, inputs, span, vectors, phases
        fixed = *no_experts, *self._buffers(), *numbers, *self._constants(True), plan.vectors
        run = launch.bind(weighted_rows_kernel, grid, self, fixed, mode, **_OPTIONS)

        def product(x: torch.Tensor, bias: torch.Tensor | None, *experts: torch.Tensor) -> torch.Tensor:
            partial = x.new_empty((*batch, phases, outputs), dtype=torch.float32)
            run(partial, x.clone() if x.data_ptr() % ALIGNMENT else x, *experts)
            return (partial.sum(-2) if bias is None else partial.sum(-2) + bias).to(x.dtype)

        return product

    def _buffers(self) -> tuple[torch.Tensor | int, ...]:
        """Return the kernels' buffers, with the bounds that their loads are clamped to."""
        _, records, headers, literals = self.tiles
        return records, headers, literals, len(headers), len(literals) - PAIRS

    def _constants(self, is_aligned: bool) -> tuple[int, int, int]:
        return self._planes.byte_planes, self._planes.bit_planes, 8 if is_aligned else 1
