"""Chooses the decoder for a device, and checks it against the CPU's before trusting it."""

import functools
import importlib
import warnings
from types import ModuleType

import numpy as np
import torch

from ptwm_hf.backends import torch_backend
from ptwm_hf.backends.device_stream import DeviceStream
from ptwm_hf.codec.blob import Blob, encode_bytes
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER, bytes_of, element_of, read_tensor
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


@functools.cache
def for_device(device: torch.device, backend: str | None = None) -> ModuleType:
    """The module whose `decode` serves `device`: the one asked for, or else the fastest that works."""
    if backend == "triton" or (backend is None and device.type == "cuda"):
        try:
            triton = _import_triton(device)
        except BackendUnavailableError:
            if backend:
                raise
        else:
            if not (failure := _self_check(triton, device)):
                return triton
            warnings.warn(f"ptwm_hf's Triton decoder fails on {device} ({failure}); using 'torch'", stacklevel=2)
    if failure := _self_check(torch_backend, device):
        raise BackendUnavailableError(f"the 'torch' decoder fails on {device} ({failure}); decode on the CPU")
    return torch_backend


def _import_triton(device: torch.device) -> ModuleType:
    try:
        module = importlib.import_module("ptwm_hf.backends.triton_backend")
    except ImportError as error:
        raise BackendUnavailableError("the 'triton' back end needs Triton; install ptwm-hf[cuda]") from error
    if device.type != "cuda" and not module.is_interpreted():
        raise BackendUnavailableError(
            f"the 'triton' back end needs a blob on a CUDA device, not on {device}: install a CUDA build of torch "
            "and ptwm-hf[cuda], or set TRITON_INTERPRET=1"
        )
    return module


def _self_check(backend: ModuleType, device: torch.device) -> str | None:
    """Decode a range across a block boundary, in each word size that floats have. Returns what went wrong."""
    engine, start, stop = Engine.default(1), 31_000, 34_001
    values = torch.from_numpy(np.random.default_rng(0).standard_cauchy(stop).astype(np.float32))
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2):
        data = encode_bytes(bytes_of(values.to(dtype)), element_of(dtype), (stop,), Recipe(), engine, for_device=True)
        blob = Blob(MemoryPages(data, engine))
        assert isinstance(blob.root, Tiered)
        expected = read_tensor(blob, engine).view(SAME_SIZE_INTEGER[dtype.itemsize])[start:]
        try:
            out = torch.zeros_like(expected, device=device)
            backend.decode(DeviceStream.build(torch.from_numpy(data), blob.root, engine).to(device), start, stop, out)
            if not torch.equal(out.cpu(), expected):
                return f"wrong {dtype} values in its self-check"
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None
