"""Serves a layout's operations by its kernels, once they have passed the self-check."""

import functools
import math

import torch

from ptwm_hf.codec.tensors import CPU
from ptwm_hf.layouts.base import Decoder, Matrix, Product, Table, expert_of_each
from ptwm_hf.layouts.device import backends, self_check
from ptwm_hf.layouts.device.kernel_layout import KernelLayout, KernelProduct, Read
from ptwm_hf.layouts.device.launch import Launch

_ROUTED_PER_EXPERT = 2  # each vector reads its expert for itself, which beats decoding only while experts have few
_MOST_ROUTED = 4096  # vectors; a grid's second axis is short


class CheckedLayout(KernelLayout):
    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        return self.bind_read(Read(Table(start, 1, stop - start)))

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        # A lookup in a table of that height fails as the plain weight's would, and without waiting for the host.
        self.data[:1].expand(table.rows).index_select(0, indices)
        out = torch.empty(len(indices), table.width, dtype=self.dtype, device=self.device)
        self.bind_read(Read(table, len(indices)))(out, indices.long().contiguous())
        return out

    def decode_used_experts(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        if tokens >= experts.rows:
            self.decode(experts.start, experts.stop, out)
        elif tokens:
            self.bind_read(Read(experts, tokens, in_place=True))(out, expert_of_each(ends, tokens))

    def bind_linear(self, matrix: Matrix, batch: tuple[int, ...], order: int | None = None) -> Product | None:
        return self._bind_product(matrix, batch, 0) if order is None else None

    def bind_routed(self, first: Matrix, experts: int, batch: int) -> Product | None:
        if batch > min(_ROUTED_PER_EXPERT * experts, _MOST_ROUTED):
            return None
        product = self._bind_product(first, (batch,), experts)
        return (lambda x, picks: product(x, None, picks)) if product else None

    def bind_read(self, read: Read) -> Launch:
        """Return the quickest reader that passes the self-check: the kernel, torch's operators, or the CPU."""
        self.check_range(read.table.start, read.table.stop)
        if self.backend == backends.TRITON and (mode := self_check.read_mode(self, read)):
            return self.bind_read_kernel(read, mode)
        return functools.partial(self._read_on_device if self_check.torch_reads(self) else self._read_on_host, read)

    def _bind_product(self, matrix: Matrix, batch: tuple[int, ...], experts: int) -> KernelProduct | None:
        self.check_range(matrix.start, matrix.start + max(experts, 1) * matrix.inputs * matrix.outputs)
        if self.backend != backends.TRITON or not (plan := self.plan(matrix, math.prod(batch), experts)):
            return None
        mode = self_check.product_mode(self, plan)
        return self.bind_product_kernel(plan, matrix, batch, mode) if mode else None

    def _read_on_device(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        self.note_use()
        self.read_by_torch(read, out, indices)

    def _read_on_host(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        """Decode on the CPU. This is the last resort, because each call copies the whole buffer."""
        values = out.cpu()
        self.to(CPU).read_by_torch(read, values, None if indices is None else indices.cpu())
        out.copy_(values)
