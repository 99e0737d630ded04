"""A device's back end, which trusts no kernel until it has given the CPU's results on that device."""

import warnings

import torch

from ptwm_hf.backends import self_check, torch_backend
from ptwm_hf.backends.device_stream import DeviceStream
from ptwm_hf.backends.protocol import DeviceBackend, Matrix, Table
from ptwm_hf.errors import PtwmError, printable


class CheckedBackend:
    """Uses the first of `candidates` that has never failed a trial, and after them all, the CPU."""

    def __init__(self, device: torch.device, candidates: dict[str, DeviceBackend]) -> None:
        self.device, self._candidates = device, candidates
        self._passed: dict[self_check.Rows | self_check.Product, DeviceBackend] = {}

    @property
    def name(self) -> str:
        return next(iter(self._candidates), "cpu")

    def decode(self, stream: DeviceStream, start: int, stop: int, out: torch.Tensor) -> None:
        trial = self_check.Rows(stream.layout, stream.is_aligned(start, stop - start), gathers=False)
        self._trusted(trial).decode(stream, start, stop, out)

    def gather(
        self, stream: DeviceStream, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool = False
    ) -> None:
        trial = self_check.Rows(stream.layout, stream.is_aligned(table.start, table.width), gathers=True)
        self._trusted(trial).gather(stream, table, indices, out, in_place)

    def product(
        self,
        stream: DeviceStream,
        matrix: Matrix,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        experts: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        aligned = stream.is_aligned(matrix.start, matrix.inputs if matrix.transposed else matrix.outputs)
        routed = experts is not None
        batch = 3 if routed else len(x)  # one kernel serves any number of routed vectors
        trial = self_check.Product(stream.layout, aligned, matrix.transposed, batch, bias is not None, routed)
        return self._trusted(trial).product(stream, matrix, x, bias, experts)

    def _trusted(self, trial: self_check.Rows | self_check.Product) -> DeviceBackend:
        if backend := self._passed.get(trial):
            return backend
        if is_capturing(self.device):
            raise PtwmError("a kernel is checked on its first use, so run the model once before capturing a CUDA graph")
        for name, backend in list(self._candidates.items()):
            try:
                if self.device.type != "meta":  # which has no values
                    trial.run(backend, self.device)
            except Exception as error:
                if _is_out_of_memory(error):
                    raise  # it says nothing about the kernel, which is tried again next time
                self._retire(name, error)
            else:
                return self._passed.setdefault(trial, backend)
        return self._passed.setdefault(trial, _ThroughHost())

    def _retire(self, name: str, error: Exception) -> None:
        self._candidates, self._passed = {key: value for key, value in self._candidates.items() if key != name}, {}
        warnings.warn(
            f"ptwm_hf's {name!r} back end fails on {self.device} ({type(error).__name__}: {printable(error)[:300]}); "
            f"using {self.name!r}, which is much slower",
            stacklevel=1,
        )


class _ThroughHost:
    """The last resort: it copies the whole stream to the CPU for each call."""

    def decode(self, stream: DeviceStream, start: int, stop: int, out: torch.Tensor) -> None:
        values = torch.empty(stop - start, dtype=out.dtype, device="cpu")
        torch_backend.decode(stream.over(stream.data.cpu()), start, stop, values)
        out.view(-1)[: stop - start] = values

    def gather(
        self, stream: DeviceStream, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool = False
    ) -> None:
        values = out.cpu()
        torch_backend.gather(stream.over(stream.data.cpu()), table, indices.cpu(), values, in_place)
        out.copy_(values)

    product = staticmethod(torch_backend.product)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has a class for it; the driver, Triton and MPS have words."""
    words = str(error).lower()
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in words or "enough memory" in words
    )
