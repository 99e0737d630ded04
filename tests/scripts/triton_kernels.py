"""Checks the Triton kernels without a GPU. Triton picks its mode when it is imported, hence a process each.

`interpret` (with TRITON_INTERPRET=1) runs them on the CPU; `compile` builds them for sm_80, sm_89 and sm_90.
"""

import contextlib
import itertools
import sys
from unittest import mock

import numpy as np
import torch
from ptwm_hf.backends import self_check, triton_backend
from ptwm_hf.backends.checked import CheckedBackend
from ptwm_hf.backends.device_stream import Layout
from ptwm_hf.backends.protocol import Matrix, Table
from triton.runtime import interpreter

from benchmarks import gpu_counts
from tests.support import devices
from tests.support import tensors as t

CPU = torch.device("cpu")
BFLOAT16 = Layout(torch.bfloat16, 1, 1)
LAYOUTS = [Layout(torch.float16, 1, 4), Layout(torch.float32, 3, 1), Layout(torch.bfloat16, 0, 2, 1)]
LAYOUTS += [Layout(torch.float16, 0, 3, 2, is_wide=True)]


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


def interpret():
    with bounds_checked():
        devices.check_all(CPU, "triton")
        for payload in devices.scrambled(CPU, "triton"):
            x, out = t.weights(1, 1000, dtype=payload.dtype), torch.empty(5, 1000, dtype=payload.dtype)
            payload.read(0, 5000)
            payload.backend.gather(payload.stream, Table(0, 5, 1000), torch.tensor([-1, 1 << 40]), out, in_place=True)
            payload.product(Matrix(0, 1000, 5, True), x, None)
            payload.product(Matrix(0, 5, 1000, False), x[:, :5], None)
            payload.routed_product(Matrix(0, 1000, 1, True), x, torch.tensor([9, -4, 0, -1, 77], dtype=torch.int32))
        assert payload.backend.name == "triton"


def launch_of(trial):
    with gpu_counts.recorded_launches() as launches, contextlib.suppress(self_check.WrongResult):
        trial.run(triton_backend, CPU)
    return launches[0]


def kernels_of(layout, aligned=True):
    yield from (self_check.Rows(layout, aligned, gathers) for gathers in (False, True))
    yield self_check.Product(layout, aligned, True, 1, False, False)
    yield from [self_check.Product(layout, aligned, False, 3, False, True)] * aligned


def compile_all(everything):
    """Each kernel for each capability, and each option once. With `everything`, all their combinations."""
    capabilities = (80, 89, 90)
    main = [*kernels_of(BFLOAT16)]
    others = [*kernels_of(BFLOAT16, False), self_check.Product(BFLOAT16, True, True, 3, False, True)]
    others += [self_check.Product(BFLOAT16, True, transposed, 8, True, False) for transposed in (True, False)]
    others += [trial for layout in LAYOUTS for trial in kernels_of(layout)]
    for trial, capability in [
        *itertools.product(main + others * everything, capabilities),
        *zip(others, itertools.cycle(capabilities)),
    ]:
        compiled = launch_of(trial).compiled(capability)
        assert not any("STL" in line for line in gpu_counts.listing(compiled)), f"{trial} spills registers"
        if trial.aligned and trial.layout.dtype.itemsize == 2:  # a thread's eight weights are one load or store
            assert compiled.metadata.shared <= 256, f"{trial} passes weights through shared memory"


def check_trials_launch_the_real_kernels():
    """Whatever the sizes and addresses of a call, Triton gives it the binary that its trial ran."""
    backend = CheckedBackend(CPU, {"triton": triton_backend})
    for payload in (
        devices.packed(t.weights(64, 64), CPU, "torch"),
        devices.packed_levels(t.levels(64, 64), CPU, "torch")[0],
    ):
        stream, memory, picks = payload.stream, t.weights(5000), torch.zeros(9, dtype=torch.int64)
        for start, width, at, batch in [(0, 64, 0, 1), (16, 8, 1, 3), (1, 1, 0, 8), (8, 16, 8, 5)]:
            x, bias = memory[at:][: batch * width].view(batch, width), memory[at:][:width]
            calls = [
                ("decode", start, start + width, memory[at:]),
                ("gather", Table(start, 1, width), picks[at:][:1], bias),
            ]
            calls += [("product", Matrix(start, width, width, way), x, bias) for way in (True, False)]
            calls += [("product", Matrix(start, width, width, True), x, None, picks[1:][:batch])]
            for method, *arguments in calls:
                with (
                    mock.patch.object(backend, "_trusted", return_value=triton_backend) as trusted,
                    gpu_counts.recorded_launches() as launches,
                ):
                    getattr(backend, method)(stream, *arguments)
                for launch in launches:
                    assert launch.source()[0].hash() == launch_of(*trusted.call_args.args).source()[0].hash(), method


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    else:
        check_trials_launch_the_real_kernels()
        compile_all(everything="--all" in sys.argv)
