"""Back end "torch": device streams decoded by torch operations alone, on any device.

No shape depends on the data, so nothing waits for the host.
"""

from collections.abc import Callable

import torch

from ptwm_hf.backends.device_stream import PAIRS, DeviceStream, tiles_spanned
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec.kernels.device_jobs import LANES, TILE
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER

WINDOW = 2048 * TILE  # weights decoded at once, whatever the tensor's size
SCRATCH = 48  # bytes that each of them takes meanwhile, at most


def decode(stream: DeviceStream, start: int, stop: int, out: torch.Tensor) -> None:
    _read(stream, start, stop, out.view(-1).view(SAME_SIZE_INTEGER[out.itemsize]), _words)


def gather(
    stream: DeviceStream, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool = False
) -> None:
    target = out.view(-1, table.width).view(SAME_SIZE_INTEGER[out.itemsize])
    rows, last_tile = indices.long().clamp(0, table.rows - 1), len(stream.parts.headers) - 1
    for left, right in windows(0, table.width, WINDOW):
        span = tiles_spanned(table.start + left, table.width, right - left)
        for top, bottom in windows(0, len(rows), max(WINDOW // (span * TILE), 1)):
            firsts = rows[top:bottom, None] * table.width + (table.start + left)
            tiles = (firsts // TILE + torch.arange(span, device=out.device)).clamp_(max=last_tile)
            words = _words(stream, tiles.view(-1)).view(bottom - top, -1)
            words = words.gather(1, firsts % TILE + torch.arange(right - left, device=out.device))
            target[rows[top:bottom] if in_place else slice(top, bottom), left:right] = words


def product(
    stream: DeviceStream,
    matrix: Matrix,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    experts: torch.Tensor | None = None,
) -> None:
    """Without a kernel of its own, a fused product has nothing to gain."""


def levels(stream: DeviceStream, start: int, stop: int) -> torch.Tensor:
    """The integers of a stream of levels."""
    out = torch.empty(stop - start, dtype=torch.int32, device=stream.data.device)
    _read(stream, start, stop, out, _integers)
    return out


def _read(
    stream: DeviceStream,
    start: int,
    stop: int,
    out: torch.Tensor,
    of_tiles: Callable[[DeviceStream, torch.Tensor], torch.Tensor],
) -> None:
    for low, high in windows(start, stop, WINDOW):
        words = of_tiles(stream, torch.arange(low // TILE, -(-high // TILE), device=out.device))
        out[low - start : high - start] = words.view(-1)[low % TILE : low % TILE + high - low]


def _integers(stream: DeviceStream, tiles: torch.Tensor) -> torch.Tensor:
    high, low = _pairs(stream, stream.parts.records[tiles], stream.parts.headers[tiles])
    return ((high.view(torch.int16).int() - 2) << stream.layout.bit_planes) | (low.view(torch.int16).int() & 0xFFFF)


def _words(stream: DeviceStream, tiles: torch.Tensor) -> torch.Tensor:
    """The bits of the weights of `tiles`, as integers [tile, weight]."""
    layout, parts = stream.layout, stream.parts
    if layout.is_levels:
        return _level_values(stream, tiles).view(SAME_SIZE_INTEGER[layout.dtype.itemsize])
    records, headers = parts.records[tiles], parts.headers[tiles]
    high, planes = _pairs(stream, records, headers)
    low, *tails = records.view(torch.uint8)[:, : layout.byte_planes * TILE].split(TILE, 1)
    heads = (high << (7 + layout.bit_planes) | planes | low.short().view(torch.int32)).add_(headers[:, 1:])
    if layout.dtype != torch.float32:
        return heads.view(torch.int16)
    words = heads.view(torch.int16).int() << 16
    for plane, tail in enumerate(tails):
        words |= tail.int() << (8 - 8 * plane)
    return words


def _level_values(stream: DeviceStream, tiles: torch.Tensor) -> torch.Tensor:
    values, grid, parts = _integers(stream, tiles).float(), stream.grid, stream.parts
    places = (tiles[:, None] * TILE + torch.arange(TILE, device=tiles.device)).clamp_(max=stream.length - 1)
    rows, columns = places // grid.columns, places.remainder_(grid.columns)
    steps, *centres = parts.column_factors[:, rows // grid.band_rows, columns].float().mul_(parts.row_factors[:, rows])
    return (values.add_(*centres) if centres else values).mul_(steps).to(stream.layout.dtype)


def _pairs(stream: DeviceStream, records: torch.Tensor, headers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's high parts, and its bits from the bit planes in their places, as int32 [tile, pair]."""
    layout, literals, count = stream.layout, stream.parts.literals, len(records)
    words = records[:, layout.byte_planes * TILE // 4 :].view(count, -1, LANES, 1)
    pair = torch.arange(PAIRS, dtype=torch.int32, device=records.device)
    shifts = (2 * (pair & 3) + 4 * (pair & 4))[:8]
    codes = (words[:, :2].transpose(1, 2) >> shifts & 0x0303).reshape(count, -1)
    escaped = codes == 0
    places = escaped.cumsum(1, dtype=torch.int32).add_(headers[:, :1] - 1).clamp_(0, len(literals) - 1)
    found = literals.index_select(0, places.view(-1)).view(count, -1)
    if layout.is_wide:
        high = torch.where(escaped, found, (codes | codes << 8) & 0x30003)
    else:
        high = torch.where(escaped, found, codes.short()).view(torch.int8).short().view(torch.int32)
    planes = high.new_zeros(count, LANES, PAIRS)
    for plane in range(layout.bit_planes):
        bit = plane if layout.is_levels else 7 + plane if plane else 15
        planes |= (words[:, 2 + plane] >> pair & 0x10001) << bit
    high, planes = (part.view(count, LANES, 4, 4).transpose(1, 2).reshape(count, -1) for part in (high, planes))
    return high, planes
