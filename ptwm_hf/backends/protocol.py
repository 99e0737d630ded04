"""What a back end does with a stream: compressed words, in the layout that suits its hardware."""

from typing import NamedTuple, Protocol, TypeVar

import torch

from ptwm_hf.backends.device_stream import DeviceStream

Stream = TypeVar("Stream", contravariant=True)


class Matrix(NamedTuple):
    """A matrix within a flat tensor. It lies as [outputs, inputs] if `transposed`, as Linear's does."""

    start: int
    inputs: int
    outputs: int
    transposed: bool


class Table(NamedTuple):
    """Consecutive rows within a flat tensor: an embedding, or a stack of experts."""

    start: int
    rows: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.width


class Backend(Protocol[Stream]):
    """A module with these functions. Positions count elements, and the caller has checked them."""

    def decode(self, stream: Stream, start: int, stop: int, out: torch.Tensor) -> None:
        """Elements `start` to `stop`, to the start of the contiguous tensor `out`."""

    def gather(self, stream: Stream, table: Table, indices: torch.Tensor, out: torch.Tensor) -> None:
        """The rows that the flat `indices` name, to the rows of the contiguous tensor `out`."""

    def product(
        self, stream: Stream, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        """`x @ matrix + bias`, summed in float32 in the back end's own order; None if no kernel serves it."""


class DeviceBackend(Backend[DeviceStream], Protocol):
    """A back end for devices. It never reads a value on the host, so experts are named by tensors too."""

    def gather(
        self, stream: DeviceStream, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool = False
    ) -> None:
        """With `in_place`, a row goes to the row of `out` that has its own number. Indices are held to the table."""

    def product(
        self,
        stream: DeviceStream,
        matrix: Matrix,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        experts: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """With `experts`, int64, vector i is multiplied by the matrix that lies `experts[i]` after `matrix`."""
