"""The record of the kernel in `device_tiles`, and the sizes that it shares with `backends.device_stream`."""

from typing import NamedTuple

from ptwm_hf.codec.jobs import Kernel

TILE = 1024  # weights
LANES = 32
TILES_PER_ITEM = 32
SLOT = TILES_PER_ITEM * TILE * 2  # bytes: an item's literals, if every pair escapes
SCRATCH = 8 * TILE
FLOAT16S, FLOAT32S, LEVELS, WIDE_LEVELS = "16", "32", "levels", "wide"  # the variants


class PackTiles(NamedTuple):
    values: int
    tiles: int
    byte_planes: int
    bit_planes: int
    base: int  # floats only
    records: int
    record_size: int
    counts: int  # int32 [tile]: its literals
    slots: int


PACK_TILES = Kernel("device_tiles", "pack", PackTiles)
