"""Chooses the back end for a device."""

import functools
import importlib
import warnings
from typing import cast

import torch

from ptwm_hf.backends import torch_backend
from ptwm_hf.backends.checked import CheckedBackend
from ptwm_hf.backends.protocol import DeviceBackend
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.errors import BackendUnavailableError

NAMES = ("simd", "scalar", "torch", "triton")


def cpu_engine(backend: str | None, threads: int | None) -> Engine:
    engine = Engine.default(threads)
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))} or None, not {backend!r}")
    if backend == "simd" and engine.isa == "scalar":
        if isa.supported()[0] == "scalar":
            raise BackendUnavailableError("the 'simd' back end needs a CPU with AVX2 or NEON; use 'scalar'")
        return engine._replace(isa=isa.supported()[0])
    return engine._replace(isa="scalar") if backend == "scalar" else engine


def for_device(device: torch.device, backend: str | None = None) -> CheckedBackend:
    """The back end asked for, or else the fastest that is installed."""
    return _checked(device, backend or _fastest(device.type))


def decodes_quickly(device: torch.device) -> bool:
    """Whether `device` decodes faster than the CPU would for it."""
    return for_device(device).name == "triton"


@functools.cache
def warn_if_slow(device_type: str) -> None:
    if device_type not in ("cpu", "meta") and _fastest(device_type) != "triton":
        cure = "Install ptwm-hf[cuda] on Linux, or load" if device_type == "cuda" else "For speed, load"
        warnings.warn(
            f"ptwm_hf has no Triton kernels for {device_type} here, so kept weights are decoded by torch operations: "
            f"they save memory, but run many times slower than plain ones. {cure} without keep_compressed.",
            stacklevel=1,
        )


@functools.cache
def _fastest(device_type: str) -> str:
    if device_type != "cuda":
        return "torch"
    try:
        _import_triton(device_type)
    except BackendUnavailableError:
        return "torch"
    return "triton"


@functools.cache
def _checked(device: torch.device, backend: str) -> CheckedBackend:
    first = {"triton": _import_triton(device.type)} if backend == "triton" else {}
    return CheckedBackend(device, first | {"torch": torch_backend})


def _import_triton(device_type: str) -> DeviceBackend:
    try:
        module = importlib.import_module("ptwm_hf.backends.triton_backend")
    except ImportError as error:
        raise BackendUnavailableError("the 'triton' back end needs Triton; install ptwm-hf[cuda]") from error
    if device_type != "cuda" and not module.is_interpreted():
        raise BackendUnavailableError(
            f"the 'triton' back end needs a blob on a CUDA device, not on {device_type}: install a CUDA build of torch "
            "and ptwm-hf[cuda], or set TRITON_INTERPRET=1"
        )
    return cast(DeviceBackend, module)
