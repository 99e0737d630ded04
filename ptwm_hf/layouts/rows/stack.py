"""The shape of a layout of rows."""

import math
from typing import NamedTuple

from ptwm_hf.layouts.base import Role

GROUP = 32  # columns. Rows are padded with zeros to a multiple of it


class Stack(NamedTuple):
    """Matrices of [outputs, inputs], one after another. If `is_transposed`, the tensor has each the other way."""

    matrices: int
    rows: int
    columns: int
    is_transposed: bool = False

    @classmethod
    def of(cls, shape: tuple[int, ...], columns: int, role: Role) -> "Stack":
        """For a tensor whose own rows have `columns` elements."""
        are_matrices = len(shape) in (2, 3) and shape[-1] == columns
        matrices = math.prod(shape[:-2]) if are_matrices else 1
        rows = math.prod(shape) // (matrices * columns)
        if are_matrices and role.inputs_first:
            return cls(matrices, columns, rows, is_transposed=True)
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
