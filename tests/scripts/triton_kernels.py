"""Checks the Triton kernels without a GPU. Triton picks its mode when it is imported, hence a process each.

`interpret` (with TRITON_INTERPRET=1) runs them on the CPU; `compile` builds them for sm_80 and sm_90.
"""

import inspect
import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from ptwm_hf.backends import triton_backend
from tests.support.devices import check_decoder, check_fused_product, check_garbage_stays_in_bounds

STREAM = {"blob": "*u8", "offsets": "*i64", "starts": "*i64", "positions": "*i16", "code": "*u8"}
VARIANTS = [(triton_backend.decode_kernel, {"out": f"*{out}"}, {"WORD": tl.uint32}) for out in ("u8", "i16", "i32")]
VARIANTS += [(triton_backend.decode_kernel, {"out": "*i64"}, {"WORD": tl.uint64})]
VARIANTS += [
    (triton_backend.product_kernel, {"x": f"*{x}", "out": "*fp32"}, {"BATCH": batch})
    for x in ("bf16", "fp16", "fp32")
    for batch in (1, triton_backend.MAX_BATCH)
]


def compile_all():
    for kernel, pointers, constants in VARIANTS:
        parameters = inspect.signature(kernel.fn).parameters
        types = STREAM | pointers | dict.fromkeys(constants, "constexpr")
        signature = {n: types.get(n) or {tl.int32: "i32", tl.int64: "i64"}[p.annotation] for n, p in parameters.items()}
        for capability in (80, 90):
            source = triton.compiler.ASTSource(kernel, signature, constants)
            assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        compile_all()
    else:
        for check in (check_decoder, check_fused_product, check_garbage_stays_in_bounds):
            check(torch.device("cpu"), "triton")
