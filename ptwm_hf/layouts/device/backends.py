"""Decides which code reads a device's layouts: Triton's kernels where they run, and torch's operators elsewhere."""

import functools
import importlib
import warnings

import torch

from ptwm_hf.errors import BackendUnavailableError

TRITON, TORCH = "triton", "torch"


@functools.cache
def fastest(device_type: str) -> str:
    if device_type != "cuda":
        return TORCH
    try:
        require_triton(device_type)
    except BackendUnavailableError:
        return TORCH
    return TRITON


def accelerator() -> torch.device:
    """Return the kind of device that weights will go to, when nobody has said."""
    return torch.accelerator.current_accelerator() or torch.device("cpu")


def require_triton(device_type: str) -> None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise BackendUnavailableError("the 'triton' back end needs Triton; install ptwm-hf[cuda]") from error
    if device_type != "cuda" and not triton.knobs.runtime.interpret:
        raise BackendUnavailableError(
            f"the 'triton' back end needs a blob on a CUDA device, not on {device_type}: install a CUDA build of torch "
            "and ptwm-hf[cuda], or set TRITON_INTERPRET=1"
        )


@functools.cache
def warn_if_slow(device_type: str) -> None:
    if device_type not in ("cpu", "meta") and fastest(device_type) != TRITON:
        cure = "Install ptwm-hf[cuda] on Linux, or load" if device_type == "cuda" else "For speed, load"
        warnings.warn(
            f"ptwm_hf has no Triton kernels for {device_type} here, so kept weights are decoded by torch operations: "
            f"they save memory, but run many times slower than plain ones. {cure} without keep_compressed.",
            stacklevel=1,
        )


def packs_quickly(device: torch.device) -> bool:
    """Whether the torch operators that build a row layout should run on `device`, and not on the CPU."""
    return device.type != "meta" and fastest(device.type) == TRITON


def has_ptx(device: torch.device) -> bool:
    """Whether `device` runs our inline PTX, whose bfloat16 instructions came with sm_80."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def has_bfloat16_dot(device: torch.device) -> bool:
    """Without such an instruction, a kernel for many vectors would lose to decoding."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
