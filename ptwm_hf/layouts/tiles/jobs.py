"""The record of the kernel that packs tiles, and the sizes that it shares with `format`."""

from typing import NamedTuple

from ptwm_hf.codec.jobs import Kernel

TILE = 1024  # weights
LANES = 32
WARPS = 4  # of a Triton program, which takes a tile with each
TILES_PER_ITEM = 32
SLOT = TILES_PER_ITEM * TILE  # bytes: an item's literals, if every pair escapes
SCRATCH = 4 * (4 * TILE // 2)  # bytes: four arrays with room for an int32 for each pair of a tile


class PackTiles(NamedTuple):
    values: int
    tiles: int
    byte_planes: int
    bit_planes: int
    base: int
    records: int
    record_size: int
    counts: int  # int32 [tile]: its literals
    slots: int


PACK_TILES = Kernel("ptwm_hf.layouts.tiles.packing_kernels", "pack", PackTiles)
