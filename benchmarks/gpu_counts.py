"""Ways to count without a GPU: the instructions of a kernel, Python's calls, and reads on the host."""

import contextlib
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?([\w.]+)(.*)")
_LABEL, _TARGET, _PREDICATE = re.compile(r"(\.L_\w+):"), re.compile(r"\.L_\w+"), re.compile(r"\bU?P\d")


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def source(self, capability: int = 90) -> tuple[ASTSource, Any]:
        """What Triton's launcher would compile for these arguments, by the launcher's own code."""
        backend = make_backend(GPUTarget("cuda", capability, 32))
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        bound = bind(*self.arguments, **self.options)
        options, *described = self.kernel._pack_args(backend, self.options, *bound)
        return ASTSource(self.kernel, *described), options

    def compiled(self, capability: int = 90) -> Any:
        source, options = self.source(capability)
        return triton.compile(source, GPUTarget("cuda", capability, 32), vars(options))

    def argument(self, name: str) -> Any:
        return self.arguments[self.kernel.arg_names.index(name)]


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Notes each Triton launch, and runs none."""
    launches: list[Launch] = []

    def run(kernel: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        launches.append(Launch(kernel, grid, arguments, options))

    with mock.patch.object(triton.JITFunction, "run", run):
        yield launches


def listing(compiled: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", str(Path(folder, "kernel"))]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines()


class Loop(NamedTuple):
    first: int  # instructions
    last: int
    weight_loads: int  # those marked to be evicted first, as only the loads of weights are


class MachineCode:
    """A launch's instructions, as far as counting them needs."""

    def __init__(self, launch: Launch, capability: int = 90) -> None:
        compiled, labels, lines = launch.compiled(capability), {}, []
        for line in listing(compiled):
            if label := _LABEL.match(line):
                labels[label[1]] = len(lines)
            elif (found := _INSTRUCTION.search(line)) and found[2] != "NOP":
                lines.append(found.groups())
        self.threads = 32 * compiled.metadata.num_warps * math.prod(launch.grid)
        self.loops: list[Loop] = []
        self._next: list[list[int]] = []  # where each instruction may lead, but for a loop's way back
        for number, (guard, name, operands) in enumerate(lines):
            if name.startswith(("CALL", "RET")):
                raise ValueError(f"cannot follow {name}")
            is_jump = name.startswith(("BRA", "BRX"))
            targets = [labels[label] for label in _TARGET.findall(operands)] if is_jump else []
            goes_on = guard or _PREDICATE.search(operands) or not (is_jump or name == "EXIT")
            self._next.append([target for target in targets if target > number] + ([number + 1] if goes_on else []))
            for first in (target for target in targets if target < number):
                self.loops.append(Loop(first, number, sum(".EF" in line[1] for line in lines[first:number])))
        self._exit = max(number for number, line in enumerate(lines) if line[1] == "EXIT")

    def executed(self, trips: Mapping[Loop, float]) -> float:
        """A thread's instructions on the longest way that enters only these loops, each so many times.

        Predicated instructions count, whether or not they act.
        """
        costs = [1.0] * len(self._next)
        for loop in self.loops:
            costs[loop.first : loop.last + 1] = [trips.get(loop, -math.inf)] * (loop.last + 1 - loop.first)
        longest = [costs[0]] + [-math.inf] * len(costs)
        for number, following in enumerate(self._next[:-1]):
            for target in following:
                longest[target] = max(longest[target], longest[number] + costs[target])
        return longest[self._exit]

    def loop(self, weight_loads: int) -> Loop:
        """The one loop with so many. If the compiler has unrolled it, there is none or several, and no count."""
        (found,) = (loop for loop in self.loops if loop.weight_loads == weight_loads)
        return found


def python_calls(layer: torch.nn.Module, x: torch.Tensor, launcher: str) -> int:
    """The calls of Python functions from the layer's `forward` on, until the first function named `launcher` ends.

    Those inside `new_empty` do not count: it is Python on the meta device alone.
    """
    calls, at_launch, is_allocating = 0, [], False

    def note(frame: FrameType, event: str, argument: object) -> None:
        nonlocal calls, is_allocating
        if event in ("c_call", "c_return") and argument.__name__ == "new_empty":
            is_allocating = event == "c_call"
        calls += event == "call" and not is_allocating
        if event == "return" and frame.f_code.co_name == launcher:
            at_launch.append(calls)

    sys.setprofile(note)
    try:
        layer.forward(x)
    finally:
        sys.setprofile(None)
    return at_launch[0]


def host_reads(work: Callable[[], Any]) -> int:
    """How often `work` asks for a value that is on the meta device, which stands for a GPU. It is told zero.

    A read that this misses, or whose shape depends on values, raises an error: a meta tensor has none.
    """
    reads = 0

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal reads
            kwargs = kwargs or {}
            if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tree_leaves(args) if torch.is_tensor(x)):
                return NotImplemented  # a kept weight goes first, and what it does comes back here
            to_host = func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
            if (to_host or func is torch.ops.aten._local_scalar_dense.default) and args[0].is_meta:
                reads += 1
                return func(torch.zeros_like(args[0], device="cpu"), *args[1:], **kwargs)
            return func(*args, **kwargs)

    with Counter():
        work()
    return reads
