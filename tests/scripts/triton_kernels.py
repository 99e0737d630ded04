"""Checks the Triton kernels without a GPU. Triton picks its mode when it is imported, hence a process each.

`interpret reads` and `interpret products` (with TRITON_INTERPRET=1) run them on the CPU. `compile` builds them for
sm_80, sm_89 and sm_90: each kernel's first variant and every third after it for one of those, or with --all each
variant for each.
"""

import collections
import contextlib
import functools
import itertools
import sys
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter

from benchmarks import gpu_counts
from ptwm_hf.layouts.base import Matrix, Table
from ptwm_hf.layouts.device import self_check
from ptwm_hf.layouts.device.kernel_layout import Read
from ptwm_hf.layouts.device.launch import LaunchMode
from tests.support import devices, ptx, quick_interpreter  # noqa: F401
from tests.support import tensors as t

CPU = torch.device("cpu")
TARGET = devices.Target(CPU, "triton")
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that a program may have


@contextlib.contextmanager
def bounds_checked():
    """Makes the interpreter refuse any load or store that is outside the tensors of its launch, and a pointer that
    is less aligned than a kernel says: on a GPU, both are faults."""
    spans, builder = [], interpreter.InterpreterBuilder

    def note(kernel, *arguments, **options):
        spans[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in arguments if torch.is_tensor(x)]

    def check(pointers, mask):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        # All of one access is within one tensor, so a stray one cannot pass for an access to its neighbour.
        assert not at.size or any(start <= at.min() and at.max() < stop for start, stop in spans), "out of bounds"

    def check_hint(handle, name, value):
        assert name != "tt.divisibility" or not (handle.data % np.uint64(value[0])).any(), "misaligned"

    def before(owner, name, hook):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (hook(*a, **k), original(*a, **k))[1])

    with (
        before(interpreter.TensorHandle, "set_attr", check_hint),
        before(interpreter.GridExecutor, "__call__", note),
        before(builder, "create_masked_load", lambda _, pointers, mask, *a, **k: check(pointers, mask)),
        before(builder, "create_masked_store", lambda _, pointers, value, mask, *a, **k: check(pointers, mask)),
    ):
        yield


def interpret_reads():
    devices.check_all(CPU, "triton", devices.READS)
    for layout in devices.scrambled(TARGET):
        x, out = t.weights(1, 1000, dtype=layout.dtype), torch.empty(5, 1000, dtype=layout.dtype)
        layout.decode(0, 5000)
        layout.bind_read(Read(Table(0, 5, 1000), 2, in_place=True))(out, torch.tensor([-1, 1 << 40]))
        layout.bind_linear(Matrix(0, 1000, 5, True), (1,))(x, None)
        layout.bind_linear(Matrix(0, 5, 1000, False), (1,))(x[:, :5], None)
        layout.bind_routed(Matrix(0, 1000, 1, True), 5, 1)(x, torch.tensor([77]))
    for layout, _ in devices.stacks(TARGET, 96):  # indices are held to the table
        layout.bind_read(Read(Table(0, 6, 384), 2, in_place=True))(t.weights(6, 384), torch.tensor([-1, 1 << 40]))


def interpret_products():
    """The self-check runs each twin, and then the PTX, which the products use."""
    ptx.install()
    devices.check_all(CPU, "triton", devices.PRODUCTS)
    assert any(mode.uses_ptx for mode in self_check._results.values())


def launches_of(layout, batches=(), transposed=True):
    """What the layout launches to be decoded and looked up in, and for those batches; 0 stands for routed vectors."""
    rows, columns = layout.shape[-2:]
    matrix = Matrix(0, columns, rows, True) if transposed else Matrix(0, rows, columns, False)
    out, picks = torch.empty(layout.numel, dtype=layout.dtype), torch.zeros(1, dtype=torch.int64)
    with gpu_counts.recorded_launches() as launches:
        layout.bind_read_kernel(Read(Table(0, 1, layout.numel)), LaunchMode())(out)
        layout.bind_read_kernel(Read(Table(0, rows, columns), 1), LaunchMode())(out, picks)
        for batch in batches:
            plan, x = layout.plan(matrix, batch or 1, int(not batch)), out.new_empty(batch or 1, matrix.inputs)
            for uses_ptx in {False, plan.has_ptx}:
                product = layout.bind_product_kernel(plan, matrix, (len(x),), LaunchMode(uses_ptx=uses_ptx))
                product(x, None, *([] if batch else [picks]))
    return launches


def variants(everything):
    """A product from levels with one vector takes half a minute to compile, so those wait for `everything`."""
    for dtype, width in [(torch.bfloat16, 64), (torch.bfloat16, 63), (torch.float16, 64), (torch.float32, 64)]:
        is_main = (dtype, width) == (torch.bfloat16, 64) or everything
        layout = TARGET.tiles(t.weights(8, width, dtype=dtype))
        yield from launches_of(layout, (0, 1, 2, 4) if is_main else (1,))
        yield from launches_of(layout, (0, 1, 4), False) if width == 64 and is_main else ()
    for shape in [(64, 1024), (4096, 1021), (8192, 96)]:
        yield from launches_of(
            TARGET.float_rows(t.weights(*shape)), (0, 1, 16, 32, 64) if everything or shape[0] > 4096 else (1, 16)
        )
    cases = [(4096, {"shifted": True}), (93, {"spread": 100})]
    if everything:
        cases += [(4096, {}), (4096, {"spread": 100}), (96, {"shifted": True})]
        cases += [(96, {"spread": 9000, "dtype": torch.float32}), (96, {"dtype": torch.float16})]
    for columns, options in cases:
        layout = TARGET.level_rows(t.levels(64, columns, **options))
        batches = ([0, 1] if everything else []) + ([16, 32] if layout.dtype == torch.bfloat16 else [])
        yield from launches_of(layout, batches)


def compile_all(everything):
    distinct = {launch.source()[0].hash(): launch for launch in variants(everything)}
    by_kernel = collections.defaultdict(list)
    for launch in distinct.values():
        by_kernel[launch.kernel].append(launch)
    chosen = [launch for launches in by_kernel.values() for launch in launches[:: 1 if everything else 3]]
    for launch, in_turn in zip(chosen, itertools.cycle(SHARED_MEMORY)):
        for capability in SHARED_MEMORY if everything else [in_turn]:
            compiled, what = (
                launch.compiled(capability),
                f"{launch.kernel.__name__} {launch.arguments[-5:]} {capability}",
            )
            assert not any("STL" in line for line in gpu_counts.listing(compiled)), f"{what} spills registers"
            assert compiled.metadata.shared <= SHARED_MEMORY[capability], f"{what} takes too much shared memory"
            if (
                "tiles" in launch.kernel.fn.__module__
                and launch.argument("GROUP") == 8
                and launch.argument("BYTES") == 1
            ):
                assert compiled.metadata.shared <= 256, f"{what} passes weights through shared memory"
    print(f"{len(chosen)} variants")


def check_amd_takes_the_launch_options():
    """Triton refuses an option that the device's back end does not know."""
    known = vars(make_backend(GPUTarget("hip", "gfx942", 64)).parse_options({}))
    with mock.patch.object(torch.version, "hip", "7.0"):
        launches = launches_of(TARGET.level_rows(t.levels(64, 4096)), (1, 16))
    assert {"vector_kernel", "batch_kernel"} <= {launch.kernel.__name__ for launch in launches}
    assert {name for launch in launches for name in launch.options} <= known.keys()


def check_samples_launch_the_real_kernels():
    """Whatever the sizes and addresses of a call, Triton gives it a binary that its trial ran."""

    def binaries(work):
        with gpu_counts.recorded_launches() as launches, contextlib.suppress(self_check.WrongResult):
            work()
        return {launch.source()[0].hash() for launch in launches}

    def trusting(layout, variant, what, fallback, trial, has_ptx):
        tried.update(binaries(lambda: trial(LaunchMode(uses_ptx=has_ptx))))
        return LaunchMode(uses_ptx=has_ptx)

    memory, picks = t.weights(1 << 19), torch.zeros(9, dtype=torch.int64)
    for rows, width, at in [(1, 64, 0), (16, 33, 1), (1100, 4096, 8)]:
        values, levels = t.weights(2, rows, width), devices.stacked(2, rows, width, shifted=rows == 16)
        for layout in (TARGET.tiles(values), TARGET.float_rows(values), TARGET.level_rows(levels)):
            second, bias = Matrix(rows * width, width, rows, True), memory[at:][:rows]
            calls = [(layout.decode, at, at + width), (layout.gather, Table(width, 1, width), picks[at:][:1])]
            calls += [
                (multiply, layout.bind_linear, second, (batch,), memory[at:][: batch * width], bias) for batch in (1, 3)
            ]
            calls += [(multiply, layout.bind_routed, second, 1, 1, memory[at:][:width], picks[1:2])]
            for function, *arguments in calls:
                tried = set()
                with mock.patch.object(self_check, "_choose_mode", trusting):
                    real = binaries(functools.partial(function, *arguments))
                assert real and real <= tried, (type(layout), rows, function)


def multiply(bind, *arguments):
    *question, x, other = arguments
    bind(*question)(x.view(-1, question[0].inputs), other)


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        with bounds_checked():
            {"reads": interpret_reads, "products": interpret_products}[sys.argv[2]]()
    else:
        check_amd_takes_the_launch_options()
        check_samples_launch_the_real_kernels()
        compile_all(everything="--all" in sys.argv)
