"""Launches Triton kernels with as little Python as can be.

Triton's public launch finds the binary again from all its arguments, which takes longer than a small kernel runs. Our
kernels specialise on nothing that differs between calls, so from the second call on we hand raw addresses to the
binary's own launcher. That is no public interface, so it is used only while it has a signature that we know.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ptwm_hf.layouts.device.layout import DeviceLayout

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel

# launch(*tensors) runs a kernel whose first arguments are these. They are aligned, unless the kernel says otherwise.
Launch = Callable[..., None]
_GRID_AND_STREAM = ("gridX", "gridY", "gridZ", "stream", "function")
_KNOWN_LAUNCHERS = (
    (*_GRID_AND_STREAM, "args"),
    (*_GRID_AND_STREAM, "kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook", "args"),
)
_CUDA_QUERIES = ("_cuda_getDevice", "_cuda_getCurrentRawStream", "_cuda_isCurrentStreamCapturing")
_address = torch.Tensor.data_ptr
_is_known: dict[type, bool] = {}


class LaunchMode(NamedTuple):
    """How to run a kernel. The self-check chooses it."""

    is_direct: bool = False  # through the binary's own launcher
    uses_ptx: bool = False  # with its inline PTX, and not the twin of that


def bind(
    kernel: "JITFunction",
    grid: Sequence[int],
    layout: DeviceLayout,
    fixed: Sequence[torch.Tensor | int | str | None],
    mode: LaunchMode,
    **options: int,
) -> Launch:
    """Return a launch on `layout`'s device, whose last arguments are `fixed`. It keeps the layout alive."""
    device, (x, y, z) = layout.device, (*grid, 1, 1)[:3]
    index, direct = device.index, None

    def launch(*tensors: torch.Tensor) -> None:
        nonlocal direct
        if direct and current_device() == index:
            run, function, metadata, rest = direct
            if is_capturing():
                layout.is_captured = True
            run(x, y, z, current_stream(index), function, metadata, None, None, None, *map(_address, tensors), *rest)
            return
        layout.note_use()
        with _on(device):
            compiled = kernel[(x, y, z)](*tensors, *fixed, enable_fp_fusion=True, **options)
        if mode.is_direct and not direct and _has_known_launcher(compiled):
            addresses = [_address(value) if isinstance(value, torch.Tensor) else value for value in fixed]
            direct = compiled.run, compiled.function, compiled.packed_metadata, addresses

    if mode.is_direct:
        current_device, current_stream, is_capturing = (getattr(torch._C, name) for name in _CUDA_QUERIES)
    return launch


def all_registers() -> dict[str, int]:
    """Return the launch option that offers a kernel every register. Triton for AMD has no such option.

    Without it, NVIDIA's assembler may spill some to fit more programs on a processor.
    """
    return {} if torch.version.hip else {"maxnreg": 255}


def can_be_direct(device: torch.device) -> bool:
    return device.type == "cuda" and all(hasattr(torch._C, name) for name in _CUDA_QUERIES)


def _has_known_launcher(compiled: "CompiledKernel | None") -> bool:
    if not all(hasattr(compiled, name) for name in ("run", "function", "packed_metadata")):
        return False
    assert compiled
    if (kind := type(compiled.run)) not in _is_known:
        _is_known[kind] = tuple(inspect.signature(compiled.run).parameters) in _KNOWN_LAUNCHERS
    return _is_known[kind]


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current one, because Triton launches there wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
