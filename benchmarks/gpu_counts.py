"""What can be known of the GPU path without a GPU: the instructions of its kernels, and its reads on the host."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([\w.]+)(.*)")
_LABEL, _TARGET = re.compile(r"(\.L_\w+):"), re.compile(r"`\((\.L_\w+)\)")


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
        return subprocess.check_output(command, text=True).splitlines()


def instructions(launch: Launch, capability: int = 90) -> int:
    """The instructions that all threads of a launch execute. Predicated ones count, whether or not they act.

    A loop's body counts once for each tile that the launch walks. If the compiler has unrolled it, that is too many.
    """
    compiled, labels, count, loops = launch.compiled(capability), {}, 0, []
    for line in listing(compiled):
        if label := _LABEL.match(line):
            labels[label[1]] = count
        elif (found := _INSTRUCTION.search(line)) and found[1] != "NOP":
            target = _TARGET.search(found[2])
            if target and labels.get(target[1]) == count:
                continue  # the trap after a kernel's end, which jumps to itself
            count += 1
            if found[1].startswith(("CALL", "BRX")):
                raise ValueError(f"cannot follow {line}")
            if target and target[1] in labels:
                loops.append(count - labels[target[1]])
    trips = _trips(launch)
    if bool(loops) != (trips is not None):
        raise ValueError(f"{launch.kernel.__name__} has {len(loops)} loops")
    threads = 32 * compiled.metadata.num_warps * int(torch.tensor(launch.grid).prod())
    return threads * (count + sum(loops) * ((trips or 1) - 1))


def _trips(launch: Launch) -> int | None:
    if launch.kernel.__name__ == "weighted_rows_kernel":
        return -(-launch.argument("height") // launch.argument("phases"))
    return launch.argument("span") if launch.kernel.__name__ == "dot_kernel" else None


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
