"""Runs our inline PTX in Triton's interpreter, which has none. It knows only the instructions that we use."""

import re
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from ptwm_hf.layouts.device import backends


def _halves(words):
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int16)).view(torch.bfloat16).double()


def _fma(a, b, c):
    return (_halves(a) * _halves(b) + _halves(c)).bfloat16().view(torch.int16).numpy().view(np.uint32)


def _lop3(a, b, c, table):
    minterms = (
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1
    )
    return np.bitwise_or.reduce(list(minterms))


_INSTRUCTIONS = {
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "shr.b32": np.right_shift,
    "shl.b32": np.left_shift,
    "lop3.b32": _lop3,
    "fma.rn.bf16x2": _fma,
    "setp.eq.b32": np.equal,
}


def run(code, constraints, inputs):
    """The outputs for 16-bit `inputs`, whose neighbours share a register."""
    outputs = constraints.count("=")
    assert constraints.count("=&") == outputs, "an output could take the register of an input that is still needed"
    assert constraints.count("r") == outputs + len(inputs)
    words = [np.ascontiguousarray(each).reshape(-1).view(np.uint32) for each in inputs]
    registers = {f"${outputs + number}": each for number, each in enumerate(words)}
    lines = [line.strip() for line in re.split(r"[;{}]|(?<=:)", code) if line.strip() and ".reg" not in line]
    at = 0
    while at < len(lines):
        name, *operands = lines[at].replace(",", " ").split()
        at += 1
        if "bra.uni" in (name, *operands):
            taken = registers[name[1:]] if name.startswith("@") else np.True_
            assert taken.all() or not taken.any(), "the branch is not uniform"
            at = lines.index(operands[-1] + ":") if taken.all() else at
        elif not name.endswith(":"):
            sources = (np.full_like(words[0], int(x, 0)) if x[0].isdigit() else registers[x] for x in operands[1:])
            registers[operands[0]] = _INSTRUCTIONS[name](*sources)
    return [registers[f"${number}"].view(np.uint16).reshape(inputs[0].shape) for number in range(outputs)]


def _inline_asm(builder, code, constraints, values, types, is_pure, pack):
    assert pack == 2
    results = [
        interpreter.TensorHandle(data, interpreter.tl.bfloat16)
        for data in run(code, constraints, [v.data for v in values])
    ]
    return mock.Mock(get_result=results.__getitem__)


def install():
    """From now on the self-check tries the PTX too, and products use it."""
    interpreter.InterpreterBuilder.create_inline_asm = _inline_asm
    backends.has_ptx = lambda device: True
