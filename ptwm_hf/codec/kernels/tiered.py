"""The kernels of the tiered node, for one word size. `tier_blocks` describes its bytes, and decodes them.

survey        fits a code to a sample of a tensor, in one call, as Python would be too slow for each tensor
encode        packs one block into a slot: its raw bits, and then each tier from the symbols that escaped the last
decode        decodes a range of words, whose pages Python has verified
decode_whole  verifies and decodes a whole blob, and trusts only the headers that Python has checked

`jobs` has the layout of the scratch memory. `decode_whole` puts its blocks' offsets after that.
"""

from typing import Any

from numba import types

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import (
    FITTED_TIERS,
    MAX_TIERS,
    MAX_WIDTH,
    PAGE,
    RANKED_SYMBOLS,
    STRIP_WORDS,
    SURVEY_COUNTS,
    SURVEY_KEYS,
    SURVEY_REMAINING,
    SYMBOL_ROOM,
    TIER_BLOCK,
    TIER_ENTRY,
    TIER_SCRATCH,
    TIER_SYMBOLS,
    Checksum,
    Decode,
    Findings,
    Survey,
    TierEncode,
    TierStream,
    WholeBlob,
)
from ptwm_hf.codec.kernels import fields, tier_blocks
from ptwm_hf.codec.kernels.common import check_pages
from ptwm_hf.codec.kernels.fields import read_masks
from ptwm_hf.codec.kernels.tier_blocks import read_stream, width_of
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import (
    fence,
    fill,
    get8,
    get32,
    get64,
    groups_of,
    move,
    prefetch,
    put8,
    put32,
    put64,
    reader,
    routine,
)
from ptwm_hf.codec.language.vector import bits, differs, equal, load_bytes, repeat_byte, store, where

_VARYING, _ALWAYS, _ZEROS, _REPEATS, _BITS, _WIDTHS = range(len(Findings._fields))
_TIER_COST = 16  # symbols' worth, for a tier's palette and padding
_load_palette = v.loader(types.uint8, 16)
_TOO_LARGE_TO_CACHE = 1 << 19  # words
_CODE = TIER_SCRATCH - MAX_TIERS * TIER_ENTRY  # in scratch


@routine
def _rank(count: int, palette: int, scratch: int) -> None:
    """List the commonest symbols, and how many of the sample remain after each. Ties go to the nearest."""
    mode = 0
    for symbol in range(256):
        if get32(scratch + SURVEY_COUNTS, symbol) > get32(scratch + SURVEY_COUNTS, mode):
            mode = symbol
    for symbol in range(256):
        seen = get32(scratch + SURVEY_COUNTS, symbol)
        put32(scratch + SURVEY_KEYS, symbol, (min(seen, 0xFFFF) << 16) | ((255 - abs(symbol - mode)) << 8) | symbol)
    for rank in range(RANKED_SYMBOLS):
        best = 0
        for symbol in range(256):
            best = max(best, get32(scratch + SURVEY_KEYS, symbol))
        put32(scratch + SURVEY_KEYS, best & 255, 0)
        put8(palette, rank, best)
        put64(scratch + SURVEY_REMAINING, rank, count + _TIER_COST)
        count -= get32(scratch + SURVEY_COUNTS, best & 255)
    put64(scratch + SURVEY_REMAINING, RANKED_SYMBOLS, count + _TIER_COST)


@routine
def _choose_widths(findings: int, scratch: int) -> None:
    """Find the cheapest widths, by trying every shape of tree. They are packed a byte each, tier 0 lowest."""
    best = 1 << 62
    for shape in range(MAX_WIDTH**FITTED_TIERS):
        bits = ahead = widths = 0
        for tier in range(FITTED_TIERS):
            width = shape % MAX_WIDTH + 1
            bits += width * get64(scratch + SURVEY_REMAINING, ahead)
            shape, ahead, widths = shape // MAX_WIDTH, ahead + (1 << width) - 1, widths | (width << (8 * tier))
            total = bits + 8 * get64(scratch + SURVEY_REMAINING, ahead)
            if total < best:
                best = total
                put64(findings, _BITS, total)
                put64(findings, _WIDTHS, widths)


def _surveyor(size: int) -> Any:
    get_word, magnitude = reader(size), (1 << (8 * size - 1)) - 1

    @routine
    def survey(job: Survey, item: int, scratch: int) -> int:
        fill(scratch + SURVEY_COUNTS, 0, 1024)
        ever, always, zeros, repeats = 0, -1, 0, 0
        for run in range(job.runs):
            words = job.words + run * job.step * size
            prefetch(words + 8 * job.step * size)
            prefetch(words + 8 * job.step * size + 64)
            previous = -1
            for i in range(job.run_length):
                word = get_word(words, i)
                ever, always = ever | word, always & word
                zeros, repeats, previous = zeros + ((word & magnitude) == 0), repeats + (word == previous), word
                symbol = ((word - job.constant) >> job.symbol_shift) & job.symbol_mask
                put32(scratch + SURVEY_COUNTS, symbol, get32(scratch + SURVEY_COUNTS, symbol) + 1)
        put64(job.findings, _VARYING, ever ^ always)
        put64(job.findings, _ALWAYS, always)
        put64(job.findings, _ZEROS, zeros)
        put64(job.findings, _REPEATS, repeats)
        _rank(job.runs * job.run_length, job.palette, scratch)
        _choose_widths(job.findings, scratch)
        return 0

    return survey


@routine
def _put_plane(codes: Any, plane: int, width: int, planes: int) -> int:
    """Store one bit plane of a group's codes, and return it. Past the width, return all ones."""
    if plane >= width:
        return -1
    mask = bits(differs(codes & (1 << plane), 0))
    put64(planes, plane, mask)
    return mask


@routine
def _pack_groups(symbols: int, groups: int, width: int, palette: int, planes: int, deeper: int) -> int:
    escape, escaped, choices = (1 << width) - 1, 0, _load_palette(palette)
    for g in range(groups):
        group, codes, at = load_bytes(symbols + 64 * g), repeat_byte(escape), planes + 8 * g * width
        for code in range(escape - 1, -1, -1):
            codes = where(equal(group, v.lookup(choices, repeat_byte(code))), code, codes)
        # Written out, because LLVM does not unroll this as a loop for AVX2.
        escapes = _put_plane(codes, 0, width, at) & _put_plane(codes, 1, width, at)
        escapes &= _put_plane(codes, 2, width, at) & _put_plane(codes, 3, width, at)
        escaped += v.compress(escapes, deeper + escaped, group)
    return escaped


@routine
def _vector_pack(symbols: int, count: int, width: int, palette: int, planes: int, deeper: int) -> int:
    """Write one tier's codes, and the symbols that escape it to `deeper`. Return their number."""
    store(symbols + count, repeat_byte(get8(palette, 0)))  # the padding, as code 0
    groups = groups_of(count)
    if width == 1:
        return _pack_groups(symbols, groups, 1, palette, planes, deeper)
    if width == 2:
        return _pack_groups(symbols, groups, 2, palette, planes, deeper)
    if width == 3:
        return _pack_groups(symbols, groups, 3, palette, planes, deeper)
    return _pack_groups(symbols, groups, 4, palette, planes, deeper)


@routine
def _scalar_pack(symbols: int, count: int, width: int, palette: int, planes: int, deeper: int) -> int:
    escape, escaped = (1 << width) - 1, 0
    fill(planes, 0, 8 * width * groups_of(count))
    for i in range(count):
        symbol, code = get8(symbols, i), escape
        for candidate in range(escape - 1, -1, -1):
            if get8(palette, candidate) == symbol:
                code = candidate
        for plane in range(width):
            at = (i >> 6) * width + plane
            put64(planes, at, get64(planes, at) | (((code >> plane) & 1) << (i & 63)))
        put8(deeper, escaped, symbol)
        escaped += code == escape
    return escaped


@routine
def _verify(job: WholeBlob, page: int, end: int) -> int:
    """Check the pages from `page` to at least byte `end`. Return the next unchecked page, or -1."""
    while page * PAGE < end:
        if check_pages(Checksum(job.blob, job.body, job.blob + job.body, 1), page):
            return -1
        page += 4
    return page


@routine
def _open_whole(job: WholeBlob, first: int, last: int, scratch: int) -> int:
    """Lay out the code, and the offsets of blocks `first` to `last`. Return the number of tiers, or -1."""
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
    while job.widths >> (8 * count):
        width, entry = (job.widths >> (8 * count)) & 255, scratch + _CODE + count * TIER_ENTRY
        move(entry, palette, (1 << width) - 1)
        put8(entry, 16, width)
        palette, count = palette + (1 << width) - 1, count + 1
    return count if at == job.end else -1


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size = int(variant)
    split = fields.splitter(size, vectorised)
    pack = _vector_pack if vectorised else _scalar_pack
    decode_span = tier_blocks.span_decoder(size, vectorised)

    @routine
    def encode(job: TierEncode, item: int, scratch: int) -> int:
        """Pack one block. It fails if a word has bits that the fields do not hold."""
        f, first = read_masks(job.masks), (job.first_block + item) * TIER_BLOCK
        count, slot = min(TIER_BLOCK, job.length - first), job.slots + item * job.slot_size
        symbols, deeper = scratch + TIER_SYMBOLS, scratch + TIER_SYMBOLS + SYMBOL_ROOM
        if split(f, job.words + first * size, count, symbols, slot, scratch + STRIP_WORDS, scratch):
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
        """Decode some blocks, verifying pages just ahead. The first item verifies the headers for all."""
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
        jobs.SURVEY: _surveyor(size),
        jobs.TIER_ENCODE: encode,
        jobs.TIER_DECODE: decode,
        jobs.DECODE_WHOLE: decode_whole,
    }
