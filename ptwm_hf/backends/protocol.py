"""What a back end does with a stream: compressed words, in the layout that suits its hardware."""

from typing import NamedTuple, Protocol, TypeVar

import torch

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
