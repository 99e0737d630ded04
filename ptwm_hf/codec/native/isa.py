"""The instruction sets that kernels are compiled for, and which of them this CPU runs."""

import functools
import os
import platform
from typing import NamedTuple

from ptwm_hf import forks
from ptwm_hf.errors import BackendUnavailableError


class Isa(NamedTuple):
    name: str
    machines: tuple[str, ...]
    features: tuple[str, ...]


_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "popcnt", "sse4.2", "crc32")
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi", "avx512vbmi2", "avx512vpopcntdq")
_BFLOAT16 = "avx512bf16"  # LLVM uses it only when told to, and one kernel does: see `has_bfloat16`
ISAS = {
    isa.name: isa
    for isa in [
        Isa("avx512", _X86, (*_AVX2, *_AVX512, _BFLOAT16)),
        Isa("avx2", _X86, _AVX2),
        Isa("neon", _ARM, ("neon", "crc")),
        Isa("scalar", (), ()),
    ]
}


def _host_features() -> dict[str, bool]:
    import llvmlite.binding  # not sooner: a program that uses no compressed weights must not load LLVM

    with forks.LOCK:
        return llvmlite.binding.get_host_cpu_features()


@functools.cache
def supported() -> tuple[str, ...]:
    """List the instruction sets that this CPU runs, fastest first."""
    machine = platform.machine().lower()
    if machine in _ARM and platform.system() == "Darwin":
        return ("neon", "scalar")  # LLVM lists no features there; every such Mac has both
    try:
        present = {**_host_features(), _BFLOAT16: True}
    except RuntimeError:
        return ("scalar",)
    vector = [i.name for i in ISAS.values() if machine in i.machines and all(map(present.get, i.features))]
    return (*vector, "scalar")


@functools.cache
def has_bfloat16(name: str) -> bool:
    """Whether kernels of this supported instruction set may use `add_pairs`."""
    return _BFLOAT16 in ISAS[name].features and bool(_host_features().get(_BFLOAT16))


@functools.cache
def default() -> str:
    """Return the fastest instruction set, or the one that PTWM_HF_ISA names."""
    name = os.environ.get("PTWM_HF_ISA") or supported()[0]
    if name not in supported():
        raise BackendUnavailableError(f"PTWM_HF_ISA is {name!r}, but this CPU runs {', '.join(supported())}")
    return name
