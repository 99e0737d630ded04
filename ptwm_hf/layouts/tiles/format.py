"""The bytes of the tile layout. They are no part of any file.

Weights lie in tiles of 1,024, in row-major order. A tile is 4 runs of 32 lanes of 8 weights: a GPU thread takes one
lane of each run, so a warp's loads and stores are contiguous. The thread works on its 16 pairs of neighbours, each in
one 32-bit register. Every field but the literals has a fixed place, so no thread waits for another's length.

A float's head is its upper 16 bits. Subtracting the tile's `base` from a pair of heads, as one 32-bit number, leaves
each with a small `high` part: the bits between the sign and the lowest 8 (11 in float16). Where both fit 2 bits,
which covers 8 binades, they are the pair's code. Otherwise the code is 0, and they are the lane's next literal.

    record    byte planes  uint8 [plane, weight]   the head's low byte, then as much of a float32 as is not all zero
              codes        int32 [2, lane]         pair p: word p // 8, from bit 2 (p & 3) + 4 (p & 4), and 8 above
              bit planes   int32 [plane, lane]     pair p: bits p and 16 + p. The sign, then bits 8 to 10 of a float16
    header    int32 [2]    the tile's first literal; its base in both halves
    literals  two int8, in the order tile, lane, pair
"""

import math
from typing import NamedTuple

import torch

from ptwm_hf.layouts.device.layout import ALIGNMENT
from ptwm_hf.layouts.tiles.jobs import LANES, TILE

PAIRS = TILE // LANES // 2  # of a lane. As many spare literals end the buffer, so one bound serves a lane's loads


class Planes(NamedTuple):
    """All that kernels are compiled for."""

    dtype: torch.dtype
    byte_planes: int
    bit_planes: int

    @property
    def record_size(self) -> int:
        return self.byte_planes * TILE + (2 + self.bit_planes) * 4 * LANES

    def starts(self, length: int) -> tuple[int, int]:
        """Where the headers of `length` weights start, and where their literals do."""
        tiles = -(-length // TILE)
        return tiles * self.record_size, tiles * self.record_size + 8 * tiles + -8 * tiles % ALIGNMENT


class Tiles(NamedTuple):
    planes: Planes
    records: torch.Tensor  # int32 [tile, word]
    headers: torch.Tensor  # int32 [tile, 2]
    literals: torch.Tensor  # int16

    @classmethod
    def within(cls, data: torch.Tensor, planes: Planes, length: int) -> "Tiles":
        headers_at, literals_at = planes.starts(length)
        records = data[:headers_at].view(torch.int32).view(-1, planes.record_size // 4)
        headers = data[headers_at : headers_at + 8 * len(records)].view(torch.int32).view(-1, 2)
        return cls(planes, records, headers, data[literals_at:].view(torch.int16))


def tiles_spanned(start: int, step: int, length: int) -> int:
    """The most tiles that `length` weights touch, if they begin a multiple of `step` after `start`."""
    grain = math.gcd(step, TILE)
    return -(-(TILE - grain + start % grain + length) // TILE)
