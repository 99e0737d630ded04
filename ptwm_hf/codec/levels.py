"""A rounded tensor as integer levels and their scales: what files, layouts and devices hand one another.

    value = (level + row shift * column shift) * (row scale * column scale)

The tensor's elements are rows of `columns`, cut into bands. A band has scales of its own, so a stack of
experts is a run of bands, and nothing ever needs a whole large tensor's integers at once.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ptwm_hf.limits import BAND_ELEMENTS, BANDS

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Scales and shifts are bfloat16 numbers within these, so the product of two is exact in float32 and no
# value is subnormal. Neither fused multiply-adds nor flushing to zero can then change a bit.
SCALE_LIMIT, SHIFT_LIMIT = 2.0**40, 2.0**16  # and their reciprocals; a shift may also be zero
LARGEST_LEVEL = 1 << 24  # that writers use: float32 holds every integer up to it


class Band(NamedTuple):
    """Some rows of a rounded tensor."""

    integers: torch.Tensor  # int32 [rows, columns]
    row_scales: torch.Tensor  # float32, as the rest
    column_scales: torch.Tensor
    row_shifts: torch.Tensor | None = None  # both or neither
    column_shifts: torch.Tensor | None = None

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """Compute the values. This is their definition: every back end gives these bits."""
        levels = self.integers.float()
        if self.row_shifts is not None and self.column_shifts is not None:
            levels.addcmul_(self.row_shifts[:, None], self.column_shifts)
        return levels.mul_(self.row_scales[:, None] * self.column_scales).to(dtype)

    def rows(self, first: int, last: int) -> "Band":
        shifts = None if self.row_shifts is None else self.row_shifts[first:last]
        return self._replace(
            integers=self.integers[first:last], row_scales=self.row_scales[first:last], row_shifts=shifts
        )

    def transposed(self) -> "Band":
        return Band(self.integers.t(), self.column_scales, self.row_scales, self.column_shifts, self.row_shifts)


class Levels(NamedTuple):
    """A whole rounded tensor, whose bands are read when they are asked for."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    columns: int
    heights: tuple[int, ...]  # the rows of each band
    band: Callable[[int], Band]  # by its number
    fixed_point: int = 0  # the bits of a "fixed_point" tensor, whose scales are all alike; 0 if calibrated

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.columns

    def bands(self) -> Iterator[Band]:
        return map(self.band, range(len(self.heights)))

    def between(self, first: int, last: int) -> "Levels":
        """Return the levels of rows `first` to `last`."""
        parts = list(Cuts(self.heights).spans(first, last))

        def band(number: int) -> Band:
            own, low, high, _ = parts[number]
            return self.band(own).rows(low, high)

        heights = tuple(high - low for _, low, high, _ in parts)
        return self._replace(shape=(last - first, self.columns), heights=heights, band=band)


class Cuts:
    """Where bands of these sizes lie, one after another."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._starts = list(itertools.accumulate(sizes, initial=0))

    def spans(self, first: int, last: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield each band that the range meets: its number, its own range, and how much of the whole one precedes."""
        number, at = bisect.bisect_right(self._starts, first) - 1, first
        while at < last:
            start, end = self._starts[number], min(self._starts[number + 1], last)
            yield number, at - start, end - start, at - first
            number, at = number + 1, end


def reopening(open_levels: Callable[[], Levels | None]) -> Levels | None:
    """Return levels that call `open_levels` again for each band, since an open blob holds some of its pages."""

    def band(number: int) -> Band:
        levels = open_levels()
        assert levels
        return levels.band(number)

    return found._replace(band=band) if (found := open_levels()) else None


def even_heights(rows: int, height: int) -> tuple[int, ...]:
    return tuple(min(height, rows - first) for first in range(0, rows, height))


def joined(parts: Sequence[Levels | None], shape: tuple[int, ...]) -> Levels | None:
    """Join the levels of a tensor whose elements are those of `parts` in turn, if their rows are alike."""
    found = [part for part in parts if part]
    heights = tuple(height for part in found for height in part.heights)
    if len(found) < len(parts) or len({(part.dtype, part.columns, part.fixed_point) for part in found}) != 1:
        return None

    places = [(part, number) for part in found for number in range(len(part.heights))]

    def band(number: int) -> Band:
        part, own = places[number]
        return part.band(own)

    return found[0]._replace(shape=shape, heights=heights, band=band) if len(heights) <= BANDS else None


def to_words(values: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> np.ndarray:
    """Round values to one of `DTYPES`, and return their bits. The default is that of scales and shifts."""
    integers = values.to(dtype).contiguous().view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    return integers.numpy().view(f"u{dtype.itemsize}")


def from_words(words: np.ndarray, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Undo `to_words`, in float32."""
    return torch.from_numpy(words.copy()).view(dtype).float()


def matrix_columns(shape: Sequence[int]) -> int:
    """Choose the row length for a tensor of unknown use: the last axis, unless it is short like a convolution's."""
    return shape[-1] if shape[-1] >= 32 else math.prod(shape[1:])


def band_rows(rows: int, columns: int, must_divide: bool = False) -> int:
    """Return the height of the fewest equal bands that hold a matrix. In a stack they `must_divide` each matrix."""
    count = -(-rows // max(BAND_ELEMENTS // columns, 1))
    while must_divide and rows % count:
        count += 1
    return -(-rows // count)


def spreads(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a factor for each row and each column, whose product is about the mean magnitude of the levels there."""
    sizes = np.abs(integers, dtype=np.float32)
    sizes += 0.1  # keeps lines of zeros finite, and near lines of a few ones
    # Not through BLAS, whose sums would depend on the number of threads.
    rows = np.einsum("rc,c->r", sizes, 1 / sizes.mean(0)) / sizes.shape[1]
    return rows, np.einsum("rc,r->c", sizes, 1 / rows) / len(rows)
