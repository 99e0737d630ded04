"""Remembers scales and shifts, so that rounded values can be stored as their levels again.

A calibrated weight loses its levels when it is loaded as an ordinary tensor, or when a library splits or
transposes it for saving. With its scales the levels follow from the values. Bands are recognised by content,
since names change on the way, and what is recovered is compared bit for bit: a wrong guess costs only time.
"""

import functools
import math
from collections.abc import Iterable

import torch
import xxhash

from ptwm_hf.codec.levels import LARGEST_LEVEL, Band, Levels
from ptwm_hf.limits import BANDS

CORNER = 16  # a band is recognised by this many of its first rows and columns


class StepBook:
    """The *factors* (scales, then any shifts) of bands, by a hash of their corner. Pickles name this class."""

    def __init__(self) -> None:
        self._factors: dict[int, list[list[torch.Tensor]]] = {}

    def __bool__(self) -> bool:
        return bool(self._factors)

    def __deepcopy__(self, memo: object) -> "StepBook":
        return self  # entries are only ever added, and true of any copy of a model

    @classmethod
    def joined(cls, books: Iterable["StepBook"]) -> "StepBook":
        """Make a book with the entries of all these."""
        joined = cls()
        for book in dict.fromkeys(books):
            for key, factors in book._factors.items():
                joined._factors.setdefault(key, []).extend(factors)
        return joined

    def add(self, corner: torch.Tensor, factors: list[torch.Tensor]) -> None:
        """Remember the factors of the band whose first values are `corner`."""
        self._factors.setdefault(_key(corner), []).append([vector.bfloat16() for vector in factors])

    def add_band(self, band: Band, dtype: torch.dtype) -> None:
        self.add(band.rows(0, CORNER).values(dtype), [vector for vector in band[1:] if vector is not None])

    def find(self, values: torch.Tensor) -> Levels | None:
        """Find the levels that give exactly `values`, a contiguous tensor on the CPU, if its bands are known."""
        shape = tuple(values.shape)
        for columns in {math.prod(shape[axis:]) for axis in range(1, len(shape))}:
            rows = values.view(-1, columns)
            if found := self._cover(rows):
                heights = tuple(len(part) for part, _ in found)
                return Levels(values.dtype, shape, columns, heights, functools.partial(_band, found))
        return None

    def _cover(self, rows: torch.Tensor) -> list[tuple[torch.Tensor, list[torch.Tensor]]]:
        """Cut the rows into known bands, each with its factors. Return none unless all are known."""
        found: list[tuple[torch.Tensor, list[torch.Tensor]]] = []
        while len(rows):
            if len(found) == BANDS or not (factors := self._first_band(rows)):
                return []
            found.append((rows[: len(factors[0])], factors))
            rows = rows[len(factors[0]) :]
        return found

    def _first_band(self, rows: torch.Tensor) -> list[torch.Tensor] | None:
        for corner in range(min(CORNER, len(rows)), 0, -1):  # the band may be lower than it
            for known in self._factors.get(_key(rows[:corner]), ()):
                for factors in (known, _transposed(known)):
                    part = rows[: len(factors[0])]
                    if part.shape == (len(factors[0]), len(factors[1])) and _is_exact(part, factors):
                        return factors
        return None


def _key(values: torch.Tensor) -> int:
    """Hash a band's corner, to the same value as its transpose."""
    return xxhash.xxh3_64_intdigest(values[:CORNER, :CORNER].float().flatten().sort().values.numpy().data)


def _transposed(factors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Swap each vector of the rows with that of the columns."""
    return [vector for pair in zip(factors[1::2], factors[::2], strict=True) for vector in pair]


def _band(found: list[tuple[torch.Tensor, list[torch.Tensor]]], number: int) -> Band:
    return _recover_band(*found[number])


def _recover_band(values: torch.Tensor, factors: list[torch.Tensor]) -> Band:
    """Find the levels that come closest to `values` with these factors."""
    band = Band(torch.empty(values.shape, dtype=torch.int32), *(vector.float() for vector in factors))
    step = max((1 << 18) // values.shape[1], 1)
    for first in range(0, len(values), step):
        part = band.rows(first, first + step)
        wanted = values[first : first + step]
        exact = wanted.double() / (part.row_scales[:, None] * part.column_scales)
        if part.row_shifts is not None and part.column_shifts is not None:
            exact -= part.row_shifts[:, None] * part.column_shifts
        part.integers.copy_(exact.round_().nan_to_num_().clamp_(-LARGEST_LEVEL, LARGEST_LEVEL))
        # A power of two is reached from further above than from below, so the nearest level may fall short of it.
        short = _differs(part.values(values.dtype), wanted)
        part.integers[short] += torch.where(wanted[short].signbit(), -1, 1)
    return band


def _is_exact(values: torch.Tensor, factors: list[torch.Tensor]) -> bool:
    return not _differs(_recover_band(values, factors).values(values.dtype), values).any()


def _differs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    bits = torch.int16 if a.itemsize == 2 else torch.int32
    return a.view(bits) != b.view(bits)
