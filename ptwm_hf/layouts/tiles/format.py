"""The bytes of the tile layout, and the torch operators that read them on any device. They are no part of any file.

Weights lie in tiles of 1,024, in row-major order. A tile is 4 runs of 32 lanes of 8 weights: a GPU thread takes one
lane of each run, so a warp's loads and stores are contiguous. The thread works on its 16 pairs of neighbours, each in
one 32-bit register. Every field but the literals has a fixed place, so no thread waits for another's length.

A float's head is its upper 16 bits. Subtracting the tile's `base` from a pair of heads, as one 32-bit number, leaves
each with a small `high` part: the bits between the sign and the lowest 8 (11 in float16). Where both fit 2 bits,
which covers 8 binades, they are the pair's code. Otherwise the code is 0, and they are the lane's next literal.
So tiles grow with values that span more than 8 powers of two, and with zeros: bfloat16 takes 0.80 of its size with 10%
zeros, 0.88 with 20%, and all of it from about 40%.

    record    byte planes  uint8 [plane, weight]   the head's low byte, then as much of a float32 as is not all zero
              codes        int32 [2, lane]         pair p: word p // 8, from bit 2 (p & 3) + 4 (p & 4), and 8 above
              bit planes   int32 [plane, lane]     pair p: bits p and 16 + p. The sign, then bits 8 to 10 of a float16
    header    int32 [2]    the tile's first literal; its base in both halves
    literals  two int8, in the order tile, lane, pair
"""

import math
from typing import NamedTuple

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.layouts.base import Table
from ptwm_hf.layouts.device.kernel_layout import REFERENCE_WINDOW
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
        """Return where the headers of `length` weights start, and where their literals do."""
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
    """Return the most tiles that `length` weights touch, if they begin a multiple of `step` after `start`."""
    grain = math.gcd(step, TILE)
    return -(-(TILE - grain + start % grain + length) // TILE)


def decode(tiles: Tiles, start: int, stop: int, out: torch.Tensor) -> None:
    target = out.view(-1).view(SAME_SIZE_INTEGER[out.itemsize])
    for low, high in windows(start, stop, REFERENCE_WINDOW):
        words = _words(tiles, torch.arange(low // TILE, -(-high // TILE), device=out.device))
        target[low - start : high - start] = words.view(-1)[low % TILE : low % TILE + high - low]


def gather(tiles: Tiles, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool) -> None:
    count = table.rows if in_place else len(indices)
    target = out.view(-1)[: count * table.width].view(count, -1).view(SAME_SIZE_INTEGER[out.itemsize])
    rows, last_tile = indices.clamp(0, table.rows - 1), len(tiles.headers) - 1
    for left, right in windows(0, table.width, REFERENCE_WINDOW):
        span = tiles_spanned(table.start + left, table.width, right - left)
        for top, bottom in windows(0, len(rows), max(REFERENCE_WINDOW // (span * TILE), 1)):
            firsts = rows[top:bottom, None] * table.width + (table.start + left)
            numbers = (firsts // TILE + torch.arange(span, device=out.device)).clamp_(max=last_tile)
            words = _words(tiles, numbers.view(-1)).view(bottom - top, -1)
            words = words.gather(1, firsts % TILE + torch.arange(right - left, device=out.device))
            target[rows[top:bottom] if in_place else slice(top, bottom), left:right] = words


def _words(tiles: Tiles, numbers: torch.Tensor) -> torch.Tensor:
    """Return the bits of the weights of those tiles, as integers [tile, weight]."""
    planes, records, headers = tiles.planes, tiles.records[numbers], tiles.headers[numbers]
    high, bits = _pairs(tiles, records, headers)
    low, *tails = records.view(torch.uint8)[:, : planes.byte_planes * TILE].split(TILE, 1)
    heads = ((high << (7 + planes.bit_planes)) | bits | low.short().view(torch.int32)).add_(headers[:, 1:])
    if planes.dtype != torch.float32:
        return heads.view(torch.int16)
    words = heads.view(torch.int16).int() << 16
    for plane, tail in enumerate(tails):
        words |= tail.int() << (8 - 8 * plane)
    return words


def _pairs(tiles: Tiles, records: torch.Tensor, headers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each pair's high parts, and its bits from the bit planes in their places, as int32 [tile, pair]."""
    planes, literals, count = tiles.planes, tiles.literals, len(records)
    words = records[:, planes.byte_planes * TILE // 4 :].view(count, -1, LANES, 1)
    pair = torch.arange(PAIRS, dtype=torch.int32, device=records.device)
    shifts = (2 * (pair & 3) + 4 * (pair & 4))[:8]
    codes = ((words[:, :2].transpose(1, 2) >> shifts) & 0x0303).reshape(count, -1)
    escaped = codes == 0
    places = escaped.cumsum(1, dtype=torch.int32).add_(headers[:, :1] - 1).clamp_(0, len(literals) - 1)
    found = literals.index_select(0, places.view(-1)).view(count, -1)
    high = torch.where(escaped, found, codes.short()).view(torch.int8).short().view(torch.int32)
    bits = high.new_zeros(count, LANES, PAIRS)
    for plane in range(planes.bit_planes):
        bits |= ((words[:, 2 + plane] >> pair) & 0x10001) << (7 + plane if plane else 15)
    high, bits = (part.view(count, LANES, 4, 4).transpose(1, 2).reshape(count, -1) for part in (high, bits))
    return high, bits
