"""The base of the two row layouts, in which each thread of a kernel finds its weights without a scan.

It turns a tensor's ranges, tables and matrices into the whole rows that those kernels take.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.layouts.base import Decoder, Matrix, Role, Table
from ptwm_hf.layouts.device.kernel_layout import REFERENCE_WINDOW, KernelProduct, Read
from ptwm_hf.layouts.device.launch import Launch
from ptwm_hf.layouts.device.layout import ALIGNMENT
from ptwm_hf.layouts.device.self_check import CheckedLayout

GROUP = 32  # columns. Rows are padded with zeros to a multiple of it


class Stack(NamedTuple):
    """Matrices of [outputs, inputs], one after another. If `inputs_first`, the tensor has each the other way."""

    matrices: int
    rows: int
    columns: int
    inputs_first: bool = False

    @classmethod
    def of(cls, shape: tuple[int, ...], columns: int, role: Role) -> "Stack":
        """Return the stack for a tensor whose own rows have `columns` elements."""
        are_matrices = len(shape) in (2, 3) and shape[-1] == columns
        matrices = math.prod(shape[:-2]) if are_matrices else 1
        rows = math.prod(shape) // (matrices * columns)
        if are_matrices and role.inputs_first:
            return cls(matrices, columns, rows, inputs_first=True)
        return cls(matrices, rows, columns)

    @property
    def size(self) -> int:
        """The weights of one matrix."""
        return self.rows * self.columns

    @property
    def groups(self) -> int:
        return -(-self.columns // GROUP)

    @property
    def padding(self) -> int:
        return -self.columns % GROUP


ENOUGH_PROGRAMS, MOST_SPLIT = 128, 8  # fewer programs leave a large GPU idle, so the sums are split between more


class RowLayout(CheckedLayout):
    """A stack of matrices that is read by whole rows. Its `Read`s count the elements of the stack."""

    def __init__(
        self, data: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], stack: Stack, most_listed: int
    ) -> None:
        """`most_listed` is the greatest number of exceptions or outliers that one row has."""
        self.stack = stack
        self.reference_rows = max(REFERENCE_WINDOW // (stack.columns + stack.padding + 4 * most_listed), 1)
        # The tensor and the stack have the same elements between any two multiples of this.
        self._grain = stack.size if stack.inputs_first else stack.columns
        super().__init__(data, dtype, shape)

    @abstractmethod
    def rows_by_torch(self, rows: torch.Tensor) -> torch.Tensor:
        """Decode those rows of the stack with torch's operators, as [len(rows), columns]."""

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        low, high = start - start % self._grain, stop + -stop % self._grain
        read = super().bind_decode(low, high)

        def decode(out: torch.Tensor) -> None:
            read(held := torch.empty(high - low, dtype=self.dtype, device=self.device))
            target, values = _bits(out).view(-1)[: stop - start], self._as_in_tensor(_bits(held))
            if (low, high) == (start, stop):
                target.view(values.shape).copy_(values)
            else:
                target.copy_(values.reshape(-1)[start - low : stop - low])

        return read if (low, high) == (start, stop) and not self.stack.inputs_first else decode

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        if self._is_whole(table):
            found = self._as_in_tensor(_bits(super().gather(table, indices)))
        else:
            found = _bits(self.decode(table.start, table.stop)).view(table.rows, -1).index_select(0, indices)
        return found.reshape(len(indices), table.width).view(self.dtype)

    def decode_used_experts(self, experts: Table, ends: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
        if self._is_whole(experts) and not self.stack.inputs_first:
            super().decode_used_experts(experts, ends, out, tokens)
        else:
            self.decode(experts.start, experts.stop, out)

    def read_by_torch(self, read: Read, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        first, height, group, in_place = self.rows_of(read)
        columns, count = self.stack.columns, max(read.picks, 1) * group
        target = _bits(out).view(-1)[: (height * group if in_place else count) * columns].view(-1, columns)
        for low, high in windows(0, count, self.reference_rows):
            units = rows = torch.arange(low, high, device=self.device)
            if indices is not None:
                rows = indices[units // group].clamp(0, height - 1) * group + units % group
            target[rows if in_place else slice(low, high)] = _bits(self.rows_by_torch(first + rows))

    def rows_of(self, read: Read) -> tuple[int, int, int, int]:
        """Return `read` as the arguments of `triton_common.source_and_target`."""
        start, height, width = read.table
        return start // self.stack.columns, height, width // self.stack.columns, int(read.in_place)

    def has_rows_of(self, matrix: Matrix) -> bool:
        """Whether each output of `matrix` is one row of the stack."""
        stack = self.stack
        has_inputs_first = not matrix.transposed
        if has_inputs_first != stack.inputs_first or matrix.inputs != stack.columns or matrix.start % self._grain:
            return False
        return not stack.inputs_first or matrix.outputs == stack.rows

    def product_of(self, shape: Sequence[int], bind: Callable[[int], Launch]) -> KernelProduct:
        """Return a product whose result has `shape`. `bind(has_bias)` gives its launch(out, x, bias, *experts)."""
        padding, without_bias, with_bias = self.stack.padding, bind(0), bind(1)

        def product(x: torch.Tensor, bias: torch.Tensor | None, *experts: torch.Tensor) -> torch.Tensor:
            if padding or x.data_ptr() % ALIGNMENT:
                x = torch.constant_pad_nd(x, (0, padding)) if padding else x.clone()
            out = x.new_empty(shape)
            if bias is None:
                without_bias(out, x, x, *experts)
            else:
                with_bias(out, x, bias, *experts)
            return out

        return product

    def _is_whole(self, table: Table) -> bool:
        return not table.start % self._grain and not table.width % self._grain

    def _as_in_tensor(self, held: torch.Tensor) -> torch.Tensor:
        return held.view(-1, self.stack.rows, self.stack.columns).mT if self.stack.inputs_first else held


def with_entries(
    dense: torch.Tensor, starts: torch.Tensor, stops: torch.Tensor, most: int,
    entries: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> torch.Tensor:  # fmt: skip
    """Return `dense` with each row's listed entries put in: those from `starts` to `stops`, at most `most` of them.

    `entries(numbers)` gives their columns and values. A list ends with a spare entry.
    """
    numbers = starts[:, None] + torch.arange(most, device=dense.device)
    columns, values = entries(torch.minimum(numbers, stops[:, None]))
    columns = torch.where(numbers < stops[:, None], columns.long(), dense.shape[1])  # a column to throw away
    return torch.constant_pad_nd(dense, (0, 1)).scatter_(1, columns, values.to(dense.dtype))[:, :-1]


def split_for(programs: int, steps: int) -> int:
    """Return into how many parts to split sums of so many steps, so that the GPU has enough programs."""
    return min(-(-ENOUGH_PROGRAMS // programs), steps, MOST_SPLIT)


def _bits(values: torch.Tensor) -> torch.Tensor:
    """View floats as integers, because a copy of floats may change a NaN's bits."""
    return values.view(SAME_SIZE_INTEGER[values.itemsize])
