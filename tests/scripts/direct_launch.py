"""Compares the direct launch with Triton's public one, by what each hands to a driver that runs nothing."""

import ctypes
import inspect
import os
from unittest import mock

from benchmarks import idle_gpu

os.environ["CUDA_VISIBLE_DEVICES"] = ""
driver = idle_gpu.install()

import torch  # noqa: E402
import triton  # noqa: E402

from ptwm_hf.layouts.base import Matrix  # noqa: E402
from ptwm_hf.layouts.device import launch, self_check  # noqa: E402
from tests.support import devices  # noqa: E402
from tests.support import tensors as t  # noqa: E402

TARGET, X, BIAS = devices.Target(torch.device("cpu"), "triton"), t.weights(5, 1024), t.weights(64)
sizes, received, public, memory = {}, [], [], {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def on_launch(config, function, parameters):
    """A CUlaunchConfig begins with the grid, the block and the shared memory, and then has the stream."""
    where = ctypes.string_at(config, 28), ctypes.string_at(config + 32, 8)
    received.append(
        (function, where, [ctypes.string_at(parameters[n], size) for n, size in enumerate(sizes[function])])
    )


def note_sizes(compiled, load=triton.compiler.CompiledKernel._init_handles):
    load(compiled)
    kinds = [kind for kind in compiled.src.signature.values() if kind != "constexpr"]
    sizes[compiled.function] = [4 if kind == "i32" else 8 for kind in kinds]


def counted(kernel, *arguments, run=triton.JITFunction.run, **options):
    public.append(kernel)
    return run(kernel, *arguments, **options)


def the_same_memory(tensor, size, dtype=None):
    key = str(size), dtype
    return memory.setdefault(key, torch.empty(size, dtype=dtype or tensor.dtype))


def calls():
    """A freshly bound function for each kind of argument that kernels take."""
    rows, tiles, out = TARGET.float_rows(t.weights(64, 1024)), TARGET.tiles(t.weights(64, 1024)), t.weights(64, 1024)
    levels, matrix = TARGET.level_rows(t.levels(64, 1024)), Matrix(0, 1024, 64, True)
    for layout in (rows, tiles, levels):
        yield layout, layout.bind_decode(0, layout.numel), (out,)
    for layout, batch in [(rows, 1), (rows, 5), (tiles, 1), (levels, 5)]:
        yield layout, layout.bind_linear(matrix, (batch,)), (X[:batch], BIAS)
    yield rows, rows.bind_routed(matrix, 1, 1), (X[:1], torch.zeros(1, dtype=torch.int64))


def launched(function, arguments):
    received.clear(), public.clear()
    function(*arguments)
    return list(received), len(public)


ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
triton.compiler.CompiledKernel._init_handles, triton.JITFunction.run = note_sizes, counted
torch.Tensor.new_empty = the_same_memory
self_check._choose_mode = lambda *question: launch.LaunchMode(is_direct=True, uses_ptx=question[-1])

for layout, function, arguments in calls():
    first, publicly = launched(function, arguments)
    assert first and publicly == len(first) and launched(function, arguments) == (first, 0)
    assert not layout.is_captured

with mock.patch.object(torch._C, "_cuda_isCurrentStreamCapturing", lambda: True):
    layout, function, arguments = next(calls())
    function(*arguments), function(*arguments)
    assert layout.is_captured

# Another current device, and a launcher that we do not know, are both left to Triton.
for change in (
    mock.patch.object(torch._C, "_cuda_getDevice", lambda: 1),
    mock.patch.multiple(launch, _is_known={}, inspect=mock.Mock(signature=lambda run: inspect.signature(print))),
):
    with change:
        _, function, arguments = next(calls())
        assert launched(function, arguments) == launched(function, arguments) and len(public) == 1
