"""Decodes tiles by torch's operators alone, on any device."""

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.layouts.base import Table
from ptwm_hf.layouts.device.kernel_layout import REFERENCE_WINDOW as WINDOW
from ptwm_hf.layouts.tiles.format import PAIRS, Tiles, tiles_spanned
from ptwm_hf.layouts.tiles.jobs import LANES, TILE


def decode(tiles: Tiles, start: int, stop: int, out: torch.Tensor) -> None:
    target = out.view(-1).view(SAME_SIZE_INTEGER[out.itemsize])
    for low, high in windows(start, stop, WINDOW):
        words = _words(tiles, torch.arange(low // TILE, -(-high // TILE), device=out.device))
        target[low - start : high - start] = words.view(-1)[low % TILE : low % TILE + high - low]


def gather(tiles: Tiles, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool) -> None:
    count = table.rows if in_place else len(indices)
    target = out.view(-1)[: count * table.width].view(count, -1).view(SAME_SIZE_INTEGER[out.itemsize])
    rows, last_tile = indices.clamp(0, table.rows - 1), len(tiles.headers) - 1
    for left, right in windows(0, table.width, WINDOW):
        span = tiles_spanned(table.start + left, table.width, right - left)
        for top, bottom in windows(0, len(rows), max(WINDOW // (span * TILE), 1)):
            firsts = rows[top:bottom, None] * table.width + (table.start + left)
            numbers = (firsts // TILE + torch.arange(span, device=out.device)).clamp_(max=last_tile)
            words = _words(tiles, numbers.view(-1)).view(bottom - top, -1)
            words = words.gather(1, firsts % TILE + torch.arange(right - left, device=out.device))
            target[rows[top:bottom] if in_place else slice(top, bottom), left:right] = words


def _words(tiles: Tiles, numbers: torch.Tensor) -> torch.Tensor:
    """The bits of the weights of those tiles, as integers [tile, weight]."""
    planes, records, headers = tiles.planes, tiles.records[numbers], tiles.headers[numbers]
    high, bits = _pairs(tiles, records, headers)
    low, *tails = records.view(torch.uint8)[:, : planes.byte_planes * TILE].split(TILE, 1)
    heads = (high << (7 + planes.bit_planes) | bits | low.short().view(torch.int32)).add_(headers[:, 1:])
    if planes.dtype != torch.float32:
        return heads.view(torch.int16)
    words = heads.view(torch.int16).int() << 16
    for plane, tail in enumerate(tails):
        words |= tail.int() << (8 - 8 * plane)
    return words


def _pairs(tiles: Tiles, records: torch.Tensor, headers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's high parts, and its bits from the bit planes in their places, as int32 [tile, pair]."""
    planes, literals, count = tiles.planes, tiles.literals, len(records)
    words = records[:, planes.byte_planes * TILE // 4 :].view(count, -1, LANES, 1)
    pair = torch.arange(PAIRS, dtype=torch.int32, device=records.device)
    shifts = (2 * (pair & 3) + 4 * (pair & 4))[:8]
    codes = (words[:, :2].transpose(1, 2) >> shifts & 0x0303).reshape(count, -1)
    escaped = codes == 0
    places = escaped.cumsum(1, dtype=torch.int32).add_(headers[:, :1] - 1).clamp_(0, len(literals) - 1)
    found = literals.index_select(0, places.view(-1)).view(count, -1)
    high = torch.where(escaped, found, codes.short()).view(torch.int8).short().view(torch.int32)
    bits = high.new_zeros(count, LANES, PAIRS)
    for plane in range(planes.bit_planes):
        bits |= (words[:, 2 + plane] >> pair & 0x10001) << (7 + plane if plane else 15)
    high, bits = (part.view(count, LANES, 4, 4).transpose(1, 2).reshape(count, -1) for part in (high, bits))
    return high, bits
