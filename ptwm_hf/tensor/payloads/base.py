"""What every form of compressed values offers."""

import itertools
import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec.jobs import TIER_BLOCK
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.tensors import allocate

_LONGEST_RUN = 1 << 22  # elements decoded at once for the sake of scattered rows


class Payload(ABC):
    """One tensor's values in row-major order. They never change. Positions count elements.

    The defaults serve any payload on the CPU, through `read_into`.
    """

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
        self.dtype, self.shape, self.device, self.numel = dtype, shape, device, math.prod(shape)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory held."""

    @abstractmethod
    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        """Elements `start` to `stop`, to the start of the contiguous tensor `out`."""

    @abstractmethod
    def blob(self) -> np.ndarray:
        """The values as a verified blob that needs no base, for files and pickles. Callers do not write to it."""

    def levels(self) -> Levels | None:
        """The integers and steps, if the values were rounded to such."""
        return None

    def parts(self) -> "set[Payload]":
        """The payloads that hold the memory."""
        return {self}

    def read(self, start: int, stop: int) -> torch.Tensor:
        out = empty(stop - start, self.dtype, self.device)
        self.read_into(start, stop, out)
        return out

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        """The rows that the flat, non-empty `indices` name, as [len(indices), width]. IndexError if one is outside."""
        rows, inverse = np.unique(indices.cpu().numpy().astype(np.int64), return_inverse=True)
        if rows[0] < 0 or rows[-1] >= table.rows:
            raise IndexError("index out of range in self")
        width = table.width
        found = empty(len(rows) * width, self.dtype, self.device).view(len(rows), width)
        # Rows that share a block are decoded together.
        apart = ((np.diff(rows) - 1) * width >= TIER_BLOCK // 2) | (np.diff(rows * width // _LONGEST_RUN) > 0)
        for low, high in itertools.pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)]):
            first, last = int(rows[low]), int(rows[high - 1]) + 1
            span = table.start + first * width, table.start + last * width
            if last - first == high - low:
                self.read_into(*span, found[low:high].view(-1))
            else:
                found[low:high] = self.read(*span).view(-1, width)[torch.from_numpy(rows[low:high] - first)]
        return found if len(indices) == 1 else found[torch.from_numpy(inverse)]

    def read_reached(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        """Each expert that has tokens, to its place in the flat `out`. Of the `tokens`, expert e's end at `ends[e]`."""
        for expert, _, _ in reached(ends):
            first = experts.start + expert * experts.width
            self.read_into(first, first + experts.width, out[expert * experts.width :])

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """The fused `x @ matrix + bias` for a 2-D `x` of this dtype, or None if no kernel serves it."""
        return None

    def ordered_product(
        self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int
    ) -> torch.Tensor | None:
        """As `product`, summed in one of `backends.cpu.orders`; None unless that order settles every bit."""
        return None

    def routed_product(self, first: Matrix, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor | None:
        """The fused product of rows sorted by expert, with experts that lie one after another from `first`.

        None leaves it to one product for each expert, which reads `ends` on the host.
        """
        return None


def reached(ends: torch.Tensor) -> list[tuple[int, int, int]]:
    """Each expert that has tokens, with the start and the end of its tokens."""
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [(expert, start, end) for expert, (start, end) in enumerate(bounds) if end != start]


def empty(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return allocate((count,), dtype) if device.type == "cpu" else torch.empty(count, dtype=dtype, device=device)
