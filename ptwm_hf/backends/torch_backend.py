"""Back end "torch": the tiered stream decoded by vectorised torch operations alone, on any device.

It walks the tiers top down. A running count within each tile gives every word that is still
unresolved its place in the next tier. No shape depends on the data, so nothing waits for the host.
"""

import torch

from ptwm_hf.backends.device_stream import DeviceStream
from ptwm_hf.codec.fields import signed
from ptwm_hf.codec.jobs import DEVICE_TILE, TIER_BLOCK
from ptwm_hf.codec.nodes.node import windows

WINDOW = 512 * DEVICE_TILE  # words; about 50 MB of temporaries, whatever the tensor's size


def decode(stream: DeviceStream, start: int, stop: int, out: torch.Tensor) -> None:
    """Words `start` to `stop`, into the flat integer tensor `out`."""
    for low, high in windows(start, stop, WINDOW):
        first = low // DEVICE_TILE
        words = _decode_tiles(stream, torch.arange(first, -(-high // DEVICE_TILE), device=out.device))
        out[low - start : high - start] = words.reshape(-1)[low - first * DEVICE_TILE : high - first * DEVICE_TILE]


def _decode_tiles(stream: DeviceStream, tiles: torch.Tensor) -> torch.Tensor:
    f, blocks = stream.fields, tiles // (TIER_BLOCK // DEVICE_TILE)
    index = tiles[:, None] * DEVICE_TILE + torch.arange(DEVICE_TILE, device=tiles.device)
    place = index % TIER_BLOCK

    def byte_at(offset: torch.Tensor) -> torch.Tensor:
        # Lanes that are past the end, or already resolved, read some byte and ignore it.
        return stream.blob[offset.clamp_(max=len(stream.blob) - 1)].long()

    def bit_planes(group: torch.Tensor, lane: torch.Tensor, count: int) -> torch.Tensor:
        value, byte, bit = torch.zeros_like(lane), group + (lane >> 3), lane & 7
        for plane in range(count):
            value |= (byte_at(byte + 8 * plane) >> bit & 1) << plane
        return value

    starts, positions = stream.starts[blocks], stream.positions[tiles].long()
    symbols, unresolved, rank = torch.zeros_like(index), index < stream.length, place
    for tier, width in enumerate(stream.widths):
        codes = bit_planes(starts[:, tier, None] + (rank >> 6) * (8 * width), rank & 63, width)
        symbols = torch.where(unresolved, stream.code[tier].long()[codes], symbols)
        unresolved = unresolved & (codes == (1 << width) - 1)
        rank = (positions[:, tier + 1, None] + unresolved.cumsum(1) - 1).clamp_(min=0)
    if stream.widths:
        symbols = torch.where(unresolved, byte_at(starts[:, -1, None] + rank), symbols)

    group, byte_planes = stream.offsets[blocks, None] + (place >> 6) * (8 * f.raw_bits), f.raw_bits >> 3
    raw = bit_planes(group + 64 * byte_planes, place & 63, f.raw_bits & 7) << min(8 * byte_planes, 63)
    for plane in range(byte_planes):
        raw |= byte_at(group + 64 * plane + (place & 63)) << 8 * plane
    low = (raw & (1 << f.low_bits) - 1) << f.low_shift
    high = (raw >> f.low_bits & signed((1 << f.high_bits) - 1)) << f.high_shift
    return (low | (symbols & (1 << f.symbol_bits) - 1) << f.symbol_shift | high) + signed(f.constant)
