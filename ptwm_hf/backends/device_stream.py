"""The layout of a tensor in device memory. It is no part of the file format.

Weights lie in tiles of 1,024, in row-major order. A tile is 4 runs of 32 lanes of 8 weights: a GPU thread takes one
lane of each run, so a warp's loads and stores are contiguous. The thread works on its 16 pairs of neighbours, each in
one 32-bit register. Every field but the literals has a fixed place, so no thread waits for another's length.

A float's head is its upper 16 bits. Subtracting the tile's `base` from a pair of heads, as one 32-bit number, leaves
each with a small `high` part: the bits between the sign and the lowest 8 (11 in float16). Where both fit 2 bits,
which covers 8 binades, they are the pair's code. Otherwise the code is 0, and they are the lane's next literal.
A level is `((high - 2) << bit_planes) + low bits`, with the same codes and literals.

    record    byte planes  uint8 [plane, weight]   the head's low byte, then as much of a float32 as is not all zero
              codes        int32 [2, lane]         pair p: word p // 8, from bit 2 (p & 3) + 4 (p & 4), and 8 above
              bit planes   int32 [plane, lane]     pair p: bits p and 16 + p. The sign, then bits 8 to 10 of a float16;
                                                   or a level's low bits
    header    int32 [2]    the tile's first literal; its base in both halves, or for levels the row of its first weight
    literals  two int8, or in a wide layout two int16, in the order tile, lane, pair
"""

import itertools
import math
from typing import NamedTuple

import torch

from ptwm_hf.codec.kernels.device_jobs import LANES, TILE

PAIRS = TILE // LANES // 2  # of a lane. As many spare literals end the stream, so one bound serves a lane's loads
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Layout(NamedTuple):
    """All that kernels are compiled for."""

    dtype: torch.dtype
    byte_planes: int  # none for levels
    bit_planes: int
    factors: int = 0  # of each row and column of levels: a step, and perhaps a centre
    is_wide: bool = False  # some level's `high` needs more than a byte

    @property
    def is_levels(self) -> bool:
        return self.factors > 0

    @property
    def record_size(self) -> int:
        return self.byte_planes * TILE + (2 + self.bit_planes) * 4 * LANES

    @property
    def literal_dtype(self) -> torch.dtype:
        return torch.int32 if self.is_wide else torch.int16


class Grid(NamedTuple):
    """How levels find their steps, as in `codec.levels.Levels`. Floats have the empty one."""

    rows: int = 0
    columns: int = 0
    band_rows: int = 1
    fixed_point: int = 0

    @property
    def bands(self) -> int:
        return -(-self.rows // self.band_rows)


class Parts(NamedTuple):
    records: torch.Tensor  # int32 [tile, word]
    headers: torch.Tensor  # int32 [tile, 2]
    row_factors: torch.Tensor  # bfloat16 [factor, row]
    column_factors: torch.Tensor  # bfloat16 [factor, band, column]
    literals: torch.Tensor


class DeviceStream:
    """A tensor's parts in one buffer of bytes, so that one copy moves it."""

    def __init__(self, data: torch.Tensor, layout: Layout, length: int, grid: Grid) -> None:
        self.data, self.layout, self.length, self.grid = data, layout, length, grid
        sections = sections_of(layout, length, grid)
        records, headers, rows, columns = (data[start : start + size] for start, size in sections[:-1])
        self.parts = Parts(
            records.view(torch.int32).view(-1, layout.record_size // 4),
            headers.view(torch.int32).view(-1, 2),
            rows.view(torch.bfloat16).view(layout.factors, grid.rows),
            columns.view(torch.bfloat16).view(layout.factors, grid.bands, grid.columns),
            data[sections[-1][0] :].view(layout.literal_dtype),
        )

    def over(self, data: torch.Tensor) -> "DeviceStream":
        """This stream in a copy of its buffer."""
        return DeviceStream(data, self.layout, self.length, self.grid)

    def is_aligned(self, start: int, width: int) -> bool:
        """Whether rows of `width` from `start` hold only whole eights of weights, each with its steps in one row."""
        return not (start | width | self.grid.columns) & 7


def sections_of(layout: Layout, length: int, grid: Grid) -> list[tuple[int, int]]:
    """The start and size of each of `Parts`; the literals take the rest. Kernels need starts in multiples of 16."""
    tiles, rows, columns = -(-length // TILE), grid.rows, grid.bands * grid.columns
    sizes = [tiles * layout.record_size, tiles * 8, 2 * layout.factors * rows, 2 * layout.factors * columns, 0]
    return list(zip(itertools.accumulate(((size + 15) & -16 for size in sizes), initial=0), sizes, strict=False))


def tiles_spanned(start: int, step: int, length: int) -> int:
    """The most tiles that `length` weights touch, if they begin a multiple of `step` after `start`."""
    grain = math.gcd(step, TILE)
    return -(-(TILE - grain + start % grain + length) // TILE)
