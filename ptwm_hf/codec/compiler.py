"""Compiles one library of kernels to an object file: `python -m ... FILE LIBRARY VARIANT ISA`.

numba turns each kernel into portable LLVM IR. That is linked with the instruction set's primitives
and optimised for it, so the result needs neither numba nor Python to run.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, types

from ptwm_hf.codec.jobs import Control
from ptwm_hf.codec.language import primitives
from ptwm_hf.codec.language.memory import call_c, fetch_add, put64, record_reader
from ptwm_hf.codec.native.isa import ISAS

_NEXT_SHARE, _NEXT_WORKER, _STATUS = map(Control._fields.index, ("next_share", "next_worker", "status"))
_JOB = 8 * len(Control._fields)
_FROM_LIBC = {"memcpy", "memmove", "memset"}


def _worker(job_type: Any, body: Any) -> Any:
    """Make the function that each thread runs. In an OpenMP team it takes its fixed share; otherwise, what is left."""
    read_control, read_job = record_reader(Control), record_reader(job_type)

    def worker(address: int) -> None:
        control, job = read_control(address), read_job(address + _JOB)
        if control.team_rank:
            rank, shares = call_c(control.team_rank), call_c(control.team_size)
        else:
            rank, shares = fetch_add(address + 8 * _NEXT_WORKER, 1), control.shares
        scratch = control.scratch + rank * control.scratch_size
        share = rank if control.team_rank else fetch_add(address + 8 * _NEXT_SHARE, 1)
        while share < shares:
            for item in range(share * control.items // shares, (share + 1) * control.items // shares):
                status = body(job, item, scratch)
                if status:
                    put64(address, _STATUS, status)
                    return
            share = shares if control.team_rank else fetch_add(address + 8 * _NEXT_SHARE, 1)

    return cfunc(types.void(types.int64), _nrt=False, error_model="numpy")(worker)


def compile_library(library: str, variant: str, isa: str, triple: str | None = None) -> bytes:
    """Compile an object file that exports `ptwm_kernel_NAME` for each kernel of the module `library`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target_triple = triple or llvm.get_process_triple()
    machine = llvm.Target.from_triple(target_triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in ISAS[isa].features),
        opt=3,
        jit=triple is None,
        codemodel="jitdefault" if triple is None else "default",
    )

    def parse(text: str) -> Any:
        part = llvm.parse_assembly(text)
        part.triple, part.data_layout = target_triple, str(machine.target_data)
        return part

    module = parse(str(primitives.module_for(isa)))
    source = importlib.import_module(library)
    for kernel, body in source.kernels(variant, isa != "scalar").items():
        worker = _worker(kernel.job, body)
        part = parse(worker.inspect_llvm())
        part.get_function(worker.native_name).name = f"ptwm_kernel_{kernel.name}"
        module.link_in(part)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith(("ptwm_kernel_", "llvm.")):
            value.linkage = "internal"

    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = isa != "scalar", False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    module.verify()
    needed = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
    if needed - _FROM_LIBC:
        raise RuntimeError(f"kernels may not call {sorted(needed - _FROM_LIBC)}")
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(compile_library(*sys.argv[2:]))  # not stdout, where a sitecustomize may print
