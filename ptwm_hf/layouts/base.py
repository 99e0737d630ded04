"""Defines `Layout`: one tensor's values in some form, with the code that decodes that form and multiplies by it."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch

from ptwm_hf.codec.blob import encode_bytes, encode_levels
from ptwm_hf.codec.jobs import TIER_BLOCK
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import allocate, bytes_of, element_of

# decoder(out) writes values to the start of the contiguous tensor `out`.
Decoder = Callable[[torch.Tensor], object]
# product(x, bias) is `x @ matrix + bias`, or None if the kernel declines these very values.
Product = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor | None]

_LONGEST_RUN = 1 << 22  # elements decoded at once for the sake of scattered rows
_ENCODED_WINDOW = 1 << 24  # elements taken from a device at once, which may be nearly full


class Role(NamedTuple):
    """How a weight is used, which decides its layout on a device."""

    fused: bool = False
    inputs_first: bool = False  # its matrices lie as [inputs, outputs], as GPT-2's do, and not as Linear's


EXACT = Role()


class Matrix(NamedTuple):
    """The operand of `x @ matrix`, within a flat tensor.

    If `transposed`, it lies as [outputs, inputs], as Linear's weight does. Otherwise it has its inputs first.
    """

    start: int
    inputs: int
    outputs: int
    transposed: bool

    @property
    def stop(self) -> int:
        return self.start + self.inputs * self.outputs


class Table(NamedTuple):
    """Consecutive rows within a flat tensor: an embedding, or a stack of experts."""

    start: int
    rows: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.width


class Layout(ABC):
    """One tensor's values. They never change. Positions count elements in row-major order.

    A layout never rounds: it gives back the very bits that it was packed from, and a save writes those as lossless.
    Only a lossy mode may round.

    A `bind_` method chooses and checks a kernel, and returns a function with nothing left to decide.
    The defaults serve any layout on the CPU, through `bind_decode`.
    """

    is_mapped = False  # it lies in a mapped file

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
        self.dtype, self.shape, self.device, self.numel = dtype, shape, device, math.prod(shape)

    @classmethod
    def pack(cls, values: "Layout", role: Role, device: torch.device) -> Self | None:
        """Return `values`, bit for bit, in this layout, or None if it does not suit them.

        The result is on `device` or the CPU. A layout that `choice` lists must define this, or it is never chosen.
        """
        return None

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes of memory that it holds."""

    @abstractmethod
    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        """Return the decoder of a range that is inside the tensor and not empty.

        On a device, its `out` must be aligned to 16 bytes. With `past_cache` it writes by non-temporal stores.
        Those suit memory that other cores have read, where an ordinary store must take each cache line from them.
        """

    def bind_linear(self, matrix: Matrix, batch: tuple[int, ...], order: int | None = None) -> Product | None:
        """Return a product for a contiguous x of shape [*batch, inputs], or None if no kernel serves it.

        It reads the compressed weight, and sums in float32. With no `order` it is the fused product, which may sum in
        any order. Otherwise it is an exact one, and sums in that order of torch's (see `tiered.layout.orders`).
        """
        return None

    def bind_routed(self, first: Matrix, experts: int, batch: int) -> Product | None:
        """Return the fused product with `experts` consecutive matrices, or None if no kernel serves it.

        It has no bias. Its second argument is an int64 tensor, which names each vector's expert.
        """
        return None

    def levels(self) -> Levels | None:
        """Return the integers and their scales, if the values were rounded to such."""
        return None

    def blob(self) -> np.ndarray:
        """Return the values as a verified blob that needs no base, for files and pickles. Do not write to it."""
        if levels := self.levels():
            return encode_levels(levels, Engine.default())
        values = allocate((self.numel,), self.dtype)
        for start, stop in windows(0, self.numel, _ENCODED_WINDOW):
            values[start:stop].view(torch.uint8).copy_(self.decode(start, stop).view(torch.uint8))
        return encode_bytes(bytes_of(values), element_of(self.dtype), self.shape, Recipe(), Engine.default())

    def decode(self, start: int, stop: int, out: torch.Tensor | None = None) -> torch.Tensor:
        """Decode elements `start` to `stop`, into new memory or to the start of the contiguous tensor `out`."""
        self.check_range(start, stop)
        out = empty(stop - start, self.dtype, self.device) if out is None else out
        if stop > start:
            self.bind_decode(start, stop)(out)
        return out

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        """Decode the rows that the flat, non-empty `indices` name, as [len(indices), width].

        An index outside the table raises IndexError.
        """
        rows, inverse = np.unique(indices.cpu().numpy().astype(np.int64), return_inverse=True)
        if rows[0] < 0 or rows[-1] >= table.rows:
            raise IndexError("index out of range in self")
        width = table.width
        found = empty(len(rows) * width, self.dtype, self.device).view(len(rows), width)
        # Rows that share a block are decoded together.
        is_far_apart = (np.diff(rows) - 1) * width >= TIER_BLOCK // 2
        is_too_long = np.diff(rows * width // _LONGEST_RUN) > 0
        cuts = np.flatnonzero(is_far_apart | is_too_long) + 1
        for low, high in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
            first, last = int(rows[low]), int(rows[high - 1]) + 1
            span = table.start + first * width, table.start + last * width
            if last - first == high - low:
                self.decode(*span, found[low:high].view(-1))
            else:
                found[low:high] = self.decode(*span).view(-1, width)[torch.from_numpy(rows[low:high] - first)]
        return found if len(indices) == 1 else found[torch.from_numpy(inverse)]

    def decode_used_experts(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        """Decode each expert that has tokens to its place in the flat `out`.

        The `tokens` are sorted by expert, and those of expert e end at `ends[e]`.
        """
        for expert, _, _ in experts_with_tokens(ends):
            first = experts.start + expert * experts.width
            self.decode(first, first + experts.width, out[expert * experts.width :])

    def check_range(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside a tensor of {self.numel}")


def experts_with_tokens(ends: torch.Tensor) -> list[tuple[int, int, int]]:
    """List each expert that has tokens, with the start and the end of its tokens."""
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [(expert, start, end) for expert, (start, end) in enumerate(bounds) if end != start]


def expert_of_each(ends: torch.Tensor, tokens: int) -> torch.Tensor:
    """Return each token's expert. Tokens past the last end, whose results torch leaves undefined, get the last."""
    numbers = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends[:-1].contiguous(), numbers, right=True)


def empty(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return allocate((count,), dtype) if device.type == "cpu" else torch.empty(count, dtype=dtype, device=device)
