"""The kernels of the tiered node, for one word size. `tier_blocks` has the code itself."""

from typing import Any

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import (
    MAX_TIERS,
    PAGE,
    TIER_BLOCK,
    TIER_ENTRY,
    TIER_SCRATCH,
    Checksum,
    Decode,
    TierEncode,
    TierStream,
    WholeBlob,
)
from ptwm_hf.codec.kernels import fields, tier_blocks, tier_packing
from ptwm_hf.codec.kernels.common import check_pages
from ptwm_hf.codec.kernels.fields import read_masks
from ptwm_hf.codec.kernels.survey import surveyor
from ptwm_hf.codec.kernels.tier_blocks import SYMBOL_ROOM, SYMBOLS, TILE_WORDS, read_stream, width_of
from ptwm_hf.codec.language.memory import fence, get32, get64, groups_of, move, put8, put32, put64, routine

_TOO_LARGE_TO_CACHE = 1 << 19  # words
_CODE = TIER_SCRATCH - MAX_TIERS * TIER_ENTRY  # in scratch


@routine
def _verify(job: WholeBlob, page: int, end: int) -> int:
    """Check the pages from `page` to at least byte `end`. Returns the next unchecked page, or -1."""
    while page * PAGE < end:
        if check_pages(Checksum(job.blob, job.body, job.blob + job.body, 1), page):
            return -1
        page += 4
    return page


@routine
def _open_whole(job: WholeBlob, first: int, last: int, scratch: int) -> int:
    """Lay out the code, and the offsets of blocks `first` to `last`. Returns the number of tiers, or -1."""
    blocks = (job.length + TIER_BLOCK - 1) // TIER_BLOCK
    at, count, palette = job.sizes + 4 * blocks, 0, job.blob + job.palette
    if at > job.end:
        return -1
    for block in range(blocks):
        if first <= block <= last:
            put64(scratch + TIER_SCRATCH, block - first, at)
        at += get32(job.blob + job.sizes, block)
    if last == blocks:
        put64(scratch + TIER_SCRATCH, last - first, at)
    while job.widths >> 8 * count:
        width, entry = job.widths >> 8 * count & 255, scratch + _CODE + count * TIER_ENTRY
        move(entry, palette, (1 << width) - 1)
        put8(entry, 16, width)
        palette, count = palette + (1 << width) - 1, count + 1
    return count if at == job.end else -1


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size = int(variant)
    split, pack = fields.splitter(size, vectorised), tier_packing.packer(vectorised)
    decode_span = tier_blocks.span_decoder(size, vectorised)

    @routine
    def encode(job: TierEncode, item: int, scratch: int) -> int:
        """Fails if a word has bits that the fields do not hold."""
        f, first = read_masks(job.masks), (job.first_block + item) * TIER_BLOCK
        count, slot = min(TIER_BLOCK, job.length - first), job.slots + item * job.slot_size
        symbols, deeper = scratch + SYMBOLS, scratch + SYMBOLS + SYMBOL_ROOM
        if split(f, job.words + first * size, count, symbols, slot, scratch + TILE_WORDS, scratch):
            return 1
        at = slot + groups_of(count) * 8 * f.raw_bits
        for tier in range(job.tiers):
            width = width_of(job.code, tier)
            escaped = pack(symbols, count, width, job.code + tier * TIER_ENTRY, at, deeper)
            at += 8 * width * groups_of(count)
            symbols, deeper, count = deeper, symbols, escaped
        literals = count if job.tiers else 0
        move(at, symbols, literals)
        put32(job.sizes, item, at + literals - slot)
        return 0

    @routine
    def decode(job: Decode, item: int, scratch: int) -> int:
        block = job.start // TIER_BLOCK + item
        first = block * TIER_BLOCK
        start, stop = max(job.start, first), min(job.stop, first + TIER_BLOCK)
        s, out = read_stream(job.stream), job.out + (start - job.start) * size
        ahead = job.origin + get64(s.offsets, block + 1)
        is_sound = decode_span(s, job.origin, block, start - first, stop - first, out, ahead, job.streaming, scratch)
        if job.streaming:
            fence()
        return 0 if is_sound else 1

    @routine
    def decode_whole(job: WholeBlob, item: int, scratch: int) -> int:
        """Pages are verified just ahead of the decoder. The first item verifies the headers for all."""
        first = item * job.blocks_per_item
        last = min(first + job.blocks_per_item, (job.length + TIER_BLOCK - 1) // TIER_BLOCK)
        count = _open_whole(job, first, last, scratch)
        if count < 0:
            return 1
        s = TierStream(job.masks, scratch + _CODE, count, job.length, scratch + TIER_SCRATCH - 8 * first)
        page, status = get64(s.offsets, first) // PAGE if item else 0, 0
        streaming = read_masks(job.masks).is_bfloat16 if job.length >= _TOO_LARGE_TO_CACHE else 0
        for block in range(first, last):
            end = get64(s.offsets, block + 1)
            page = _verify(job, page, job.body if end == job.end else end)
            words, out = min(TIER_BLOCK, job.length - block * TIER_BLOCK), job.out + block * TIER_BLOCK * size
            if page < 0 or not decode_span(s, job.blob, block, 0, words, out, job.blob + end, streaming, scratch):
                status = 1
                break
        fence()
        return status

    return {
        jobs.SURVEY: surveyor(size),
        jobs.TIER_ENCODE: encode,
        jobs.TIER_DECODE: decode,
        jobs.DECODE_WHOLE: decode_whole,
    }
