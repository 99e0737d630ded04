"""Indexes a tiered stream finely enough for a GPU, where each tile of words decodes on its own."""

from typing import Any

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import DEVICE_TILE, TIER_BLOCK, TierIndex
from ptwm_hf.codec.kernels.tier_blocks import COUNTS, STARTS, count_escapes, measure, read_stream, width_of
from ptwm_hf.codec.language.memory import get16, get64, popcount, put16, put64, routine

_TILES = TIER_BLOCK // DEVICE_TILE


@routine
def index(job: TierIndex, block: int, scratch: int) -> int:
    s = read_stream(job.stream)
    if not measure(s, job.origin, block, scratch):
        return 1
    levels = s.tiers + 1
    for level in range(levels):
        put64(job.starts, block * levels + level, get64(scratch + STARTS, level) - job.origin)
    for tier in range(s.tiers):
        planes, width = get64(scratch + STARTS, tier), width_of(s.code, tier)
        groups = escaped = 0
        for tile in range(_TILES):
            if tile * DEVICE_TILE >= get64(scratch + COUNTS, 0):
                break
            entry = (block * _TILES + tile) * levels + tier
            if tier == 0:
                put16(job.positions, entry, tile * DEVICE_TILE)
            position = get16(job.positions, entry)
            escaped += count_escapes(planes + 8 * width * groups, width, (position >> 6) - groups)
            groups, partial = position >> 6, (1 << (position & 63)) - 1
            if partial:
                for plane in range(width):
                    partial &= get64(planes, groups * width + plane)
            put16(job.positions, entry + 1, escaped + popcount(partial))
    return 0


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    return {jobs.TIER_INDEX: index}
