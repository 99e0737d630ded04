"""Checks each kernel on its device, against the CPU's results, before `CheckedLayout` puts it to use.

The check runs the very binary that a real call is about to, launched in the same way, on a sample. A kernel that
fails is given up, and the others stay in use.
"""

import functools
import math
import warnings
from collections.abc import Callable, Hashable

import numpy as np
import torch

from ptwm_hf.codec.tensors import CPU, SAME_SIZE_INTEGER
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.layouts.base import Decoder, Matrix, Product, Table, expert_of_each
from ptwm_hf.layouts.device import backends, launch
from ptwm_hf.layouts.device.kernel_layout import KernelLayout, KernelPlan, KernelProduct, Read
from ptwm_hf.layouts.device.launch import Launch, LaunchMode

FEW_ROWS, MANY_ROWS = 10, 83  # of a sample's matrices: for kernels that take a few rows at a time, and for blocks
_ROUTED_PER_EXPERT = 2  # each vector reads its expert for itself, which beats decoding only while experts have few
_MOST_ROUTED = 4096  # vectors; a grid's second axis is short
_results: dict[Hashable, LaunchMode | None] = {}
_warned: set[tuple[torch.device, str]] = set()


class WrongResult(Exception):
    pass


class CheckedLayout(KernelLayout):
    """Serves a layout's operations by its kernels, once they have passed the self-check."""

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
        if self.backend == backends.TRITON and (mode := read_mode(self, read)):
            return self.bind_read_kernel(read, mode)
        return functools.partial(self._read_on_device if torch_reads(self) else self._read_on_host, read)

    def _bind_product(self, matrix: Matrix, batch: tuple[int, ...], experts: int) -> KernelProduct | None:
        self.check_range(matrix.start, matrix.start + max(experts, 1) * matrix.inputs * matrix.outputs)
        if self.backend != backends.TRITON or not (plan := self.plan(matrix, math.prod(batch), experts)):
            return None
        mode = product_mode(self, plan)
        return self.bind_product_kernel(plan, matrix, batch, mode) if mode else None

    def _read_on_device(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        self.note_use()
        self.read_by_torch(read, out, indices)

    def _read_on_host(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        """Decode on the CPU. This is the last resort, because each call copies the whole buffer."""
        values = out.cpu()
        self.to(CPU).read_by_torch(read, values, None if indices is None else indices.cpu())
        out.copy_(values)


def read_mode(layout: KernelLayout, read: Read) -> LaunchMode | None:
    """Return how to launch the kernel for `read`, or None if it fails its check."""
    question = layout.is_aligned(read.table.start, read.table.width), bool(read.picks)
    check = functools.partial(try_read, layout, *question)
    return _choose_mode(layout, question, "decoding kernel", "torch's operators, which are much slower", check, False)


def product_mode(layout: KernelLayout, plan: KernelPlan) -> LaunchMode | None:
    """Return how to launch the kernel of `plan`, or None if it fails its check."""
    check = functools.partial(try_product, layout, plan)
    return _choose_mode(layout, plan, "fused kernel", "the exact product, which is slower", check, plan.has_ptx)


def torch_reads(layout: KernelLayout) -> bool:
    """Whether the reference decoder works on the layout's device."""

    def check(mode: LaunchMode) -> None:
        for gathers in (False, True):
            try_read(layout, True, gathers, None)

    return (
        _choose_mode(layout, backends.TORCH, "decoder in torch", "the CPU, which is much slower", check, False)
        is not None
    )


def _choose_mode(
    layout: KernelLayout,
    variant: Hashable,
    what: str,
    fallback: str,
    check: Callable[[LaunchMode], None],
    has_ptx: bool,
) -> LaunchMode | None:
    """Return the quickest mode in which `check` passes, and warn once of what failed. The answer is remembered."""
    device = layout.device
    if (key := (device, type(layout), layout.kind, variant)) in _results:
        return _results[key]
    if backends.is_capturing(device):
        raise PtwmError("a kernel is checked on its first use, so run the model once before capturing a CUDA graph")

    def passes(mode: LaunchMode, instead: str) -> bool:
        try:
            if device.type != "meta":  # which has no values
                check(mode)
        except Exception as error:
            if _is_out_of_memory(error):
                raise  # it says nothing about the kernel, which is tried again next time
            failures.append((f"{type(error).__name__}: {printable(error)[:300]}", instead))
            return False
        return True

    failures: list[tuple[str, str]] = []
    mode = None
    if launch.can_be_direct(device) and passes(LaunchMode(is_direct=True), "Triton's public launch, which is slower"):
        mode = LaunchMode(is_direct=True)
    elif passes(LaunchMode(), fallback):
        mode = LaunchMode()
    if mode and has_ptx and backends.has_ptx(device) and passes(mode._replace(uses_ptx=True), "its twin without PTX"):
        mode = mode._replace(uses_ptx=True)
    if failures:
        cause, instead = failures[-1]
        if (device, cause) not in _warned:  # a missing C compiler fails every kernel
            _warned.add((device, cause))
            warnings.warn(f"ptwm_hf's {what} fails on {device} ({cause}); using {instead}", stacklevel=1)
    return _results.setdefault(key, mode)


def try_read(layout: KernelLayout, is_aligned: bool, gathers: bool, mode: LaunchMode | None) -> None:
    """Raise WrongResult unless the sample is decoded exactly. Without a `mode`, try the reference decoder."""
    sample, values = layout.sample(FEW_ROWS, is_aligned, is_finite=False)
    values = values.flatten(0, 1).view(SAME_SIZE_INTEGER[values.itemsize])
    width, count = values.shape[1], FEW_ROWS + 1
    table, picks = Table(width, count, width), torch.tensor([3, 0, count - 1, 3], device=CPU)
    cases: list[tuple[Read, slice | torch.Tensor, slice | torch.Tensor]]  # with where rows go, and which
    if gathers:
        cases = [(Read(table, 4), slice(4), picks), (Read(table, 4, in_place=True), picks, picks)]
    else:
        cases = [(Read(Table(width, 1, count * width)), slice(count), slice(count))]
    for read, targets, rows in cases:
        run: Launch = sample.bind_read_kernel(read, mode) if mode else functools.partial(sample.read_by_torch, read)
        expected = torch.ones_like(values)
        expected[targets] = values[1:][rows]
        for _ in range(_calls(mode)):
            found = torch.ones_like(values, device=layout.device)
            run(found.view(layout.dtype), *([picks.to(layout.device)] if gathers else []))
            if not torch.equal(found.cpu(), expected):
                raise WrongResult(f"wrong {layout.dtype} weights")


def try_product(layout: KernelLayout, plan: KernelPlan, mode: LaunchMode) -> None:
    """Raise WrongResult unless the sample's product is within the error of summing in float32."""
    sample, values = layout.sample(MANY_ROWS if plan.rows > FEW_ROWS else FEW_ROWS, plan.is_aligned, is_finite=True)
    stack = values[1:].transpose(1, 2) if plan.transposed else values[1:]
    (_, inputs, outputs), device, random = stack.shape, layout.device, np.random.default_rng(1)
    count = 2 if plan.vectors == 1 else max(plan.vectors - 1, 2)
    # Powers of two, so that a kernel which scales its inputs adds no error, and one wrong bit of a weight shows.
    x = torch.from_numpy(random.choice([-2, -1, -0.5, 0.5, 1, 2], (count, inputs))).to(layout.dtype)
    bias = torch.from_numpy(random.normal(size=outputs)).to(layout.dtype)
    experts = torch.arange(1, count + 1, device=CPU) % (2 if plan.is_routed else 1)
    matrices = stack.double()
    exact = torch.stack([vector @ matrices[expert] for vector, expert in zip(x.double(), experts, strict=True)])
    magnitudes = matrices.abs().sum(1)[experts]
    product = sample.bind_product_kernel(
        plan, Matrix(inputs * outputs, inputs, outputs, plan.transposed), (count,), mode
    )
    for call in range(_calls(mode)):
        has_bias = not plan.is_routed and call == _calls(mode) - 1
        routing = [experts.to(device)] if plan.is_routed else []
        found = product(x.to(device), bias.to(device) if has_bias else None, *routing).cpu().double()
        expected = exact + bias.double() if has_bias else exact
        allowed = torch.finfo(layout.dtype).eps * expected.abs() + 2.0**-18 * magnitudes + 2.0**-24
        if not ((found - expected).abs() <= allowed).all():
            raise WrongResult(f"a wrong {layout.dtype} product")


def _calls(mode: LaunchMode | None) -> int:
    """Return how many calls a check needs. A direct launch begins with its second call."""
    return 2 if mode and mode.is_direct else 1


def _is_out_of_memory(error: Exception) -> bool:
    """Recognise a lack of memory. Only CUDA's allocator has a class for it; the driver, Triton and MPS have words."""
    words = str(error).lower()
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in words or "enough memory" in words
    )
