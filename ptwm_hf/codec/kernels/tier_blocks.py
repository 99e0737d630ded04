"""A prefix code stored tier by tier, so that decoding needs no serial bit reader and no gather.

Tier 0 holds a code of 1 to 4 bits for every word. The all-ones code means "see the next tier", which
holds codes for those words only, and so on. What escapes the last tier is stored as a literal byte.

    block:  raw bits | tier 0 | tier 1 | ... | literals
    tier:   for each group of 64 codes, one 64-bit plane per code bit

The AND of a group's planes is the mask of its escapes. So a block stores no counts that could lie:
the decoder derives them, and refuses a block whose size is not exactly what they add up to.
The price of the fixed tree shape is about 0.1 bit a weight above the exponents' entropy.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import TIER_BLOCK, TIER_ENTRY, TierStream
from ptwm_hf.codec.kernels import fields
from ptwm_hf.codec.kernels.fields import read_masks
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import (
    fill,
    get8,
    get64,
    groups_of,
    move,
    popcount,
    put8,
    put64,
    record_reader,
    routine,
)
from ptwm_hf.codec.language.vector import bits, differs, equal, load_bytes, load_flags, repeat_byte, store, where

read_stream = record_reader(TierStream)
_load_palette = v.loader(types.uint8, 16)

# Scratch memory. Vector moves may touch 64 bytes past the last symbol, so each symbol buffer has slack.
TILE = 2048  # words joined at a time, few enough to stay in the first-level cache
SYMBOL_ROOM = TIER_BLOCK + 192
STARTS, COUNTS = 0, 64
TILE_SYMBOLS = 128
TILE_WORDS = TILE_SYMBOLS + TILE
SYMBOLS = TILE_WORDS + 8 * TILE


@routine
def width_of(code: int, tier: int) -> int:
    return get8(code, tier * TIER_ENTRY + 16)


@routine
def _count_escapes(planes: int, width: int, groups: int) -> int:
    count = 0
    for g in range(groups):
        escapes = -1
        for plane in range(width):
            escapes &= get64(planes, g * width + plane)
        count += popcount(escapes)
    return count


@routine
def count_escapes(planes: int, width: int, groups: int) -> int:
    # A constant width lets LLVM unroll the loop over planes.
    if width == 1:
        return _count_escapes(planes, 1, groups)
    if width == 2:
        return _count_escapes(planes, 2, groups)
    return _count_escapes(planes, width, groups)


@routine
def measure(s: TierStream, origin: int, block: int, scratch: int) -> bool:
    """Note in scratch where each tier starts and how many codes it has. False if the block is malformed."""
    count = min(TIER_BLOCK, s.length - block * TIER_BLOCK)
    at = origin + get64(s.offsets, block) + groups_of(count) * 8 * read_masks(s.masks).raw_bits
    end = origin + get64(s.offsets, block + 1)
    for tier in range(s.tiers):
        width, groups = width_of(s.code, tier), groups_of(count)
        if at + 8 * width * groups > end:
            return False
        put64(scratch + STARTS, tier, at)
        put64(scratch + COUNTS, tier, count)
        count = count_escapes(at, width, groups)
        at += 8 * width * groups
    literals = count if s.tiers else 0
    put64(scratch + STARTS, s.tiers, at)
    put64(scratch + COUNTS, s.tiers, literals)
    return at + literals == end


@routine
def _resolve_groups(planes: int, width: int, groups: int, palette: int, deeper: int, out: int) -> int:
    symbols = _load_palette(palette)
    for g in range(groups):
        escapes = load_flags(planes + 8 * g * width)
        codes = where(escapes, 1, repeat_byte(0))
        for plane in range(1, width):
            flags = load_flags(planes + 8 * (g * width + plane))
            codes, escapes = codes | where(flags, 1 << plane, repeat_byte(0)), escapes & flags
        store(out + 64 * g, v.expand(escapes, deeper, v.lookup(symbols, codes)))
        deeper += popcount(bits(escapes))
    return deeper


@routine
def _vector_resolve(planes: int, width: int, groups: int, palette: int, deeper: int, out: int) -> int:
    """Turn codes into symbols, taking those of escapes from `deeper`. Returns how far `deeper` was read."""
    if width == 1:
        return _resolve_groups(planes, 1, groups, palette, deeper, out)
    if width == 2:
        return _resolve_groups(planes, 2, groups, palette, deeper, out)
    if width == 3:
        return _resolve_groups(planes, 3, groups, palette, deeper, out)
    return _resolve_groups(planes, 4, groups, palette, deeper, out)


@routine
def _scalar_resolve(planes: int, width: int, groups: int, palette: int, deeper: int, out: int) -> int:
    for i in range(64 * groups):
        code = 0
        for plane in range(width):
            code |= (get64(planes, (i >> 6) * width + plane) >> (i & 63) & 1) << plane
        escaped = code == (1 << width) - 1
        put8(out, i, get8(deeper if escaped else palette + code, 0))
        deeper += escaped
    return deeper


@routine
def _put_plane(codes: Any, plane: int, width: int, planes: int) -> int:
    if plane >= width:
        return -1
    mask = bits(differs(codes & 1 << plane, 0))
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
    """Write one tier's codes, and the symbols that escape it to `deeper`. Returns their number."""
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
            put64(planes, at, get64(planes, at) | (code >> plane & 1) << (i & 63))
        put8(deeper, escaped, symbol)
        escaped += code == escape
    return escaped


def packer(vectorised: bool) -> Any:
    return _vector_pack if vectorised else _scalar_pack


def resolver(vectorised: bool) -> Any:
    return _vector_resolve if vectorised else _scalar_resolve


def block_opener(vectorised: bool) -> Any:
    """`open_block(stream, origin, block, scratch)`: the symbols that escape tier 0; 0 if malformed."""
    resolve = resolver(vectorised)

    @routine
    def open_block(s: TierStream, origin: int, block: int, scratch: int) -> int:
        if not measure(s, origin, block, scratch):
            return 0
        deeper, other = scratch + SYMBOLS, scratch + SYMBOLS + SYMBOL_ROOM
        move(deeper, get64(scratch + STARTS, s.tiers), get64(scratch + COUNTS, s.tiers))
        for tier in range(s.tiers - 1, 0, -1):
            planes, groups = get64(scratch + STARTS, tier), groups_of(get64(scratch + COUNTS, tier))
            resolve(planes, width_of(s.code, tier), groups, s.code + tier * TIER_ENTRY, deeper, other)
            deeper, other = other, deeper
        return deeper

    return open_block


def span_decoder(size: int, vectorised: bool) -> Any:
    """`decode_span(stream, origin, block, start, stop, out, ahead, scratch)`: some words of one block.

    `ahead` is as for `fields.joiner`.
    """
    open_block, resolve, join = block_opener(vectorised), resolver(vectorised), fields.joiner(size, vectorised)

    @routine
    def decode_span(
        s: TierStream, origin: int, block: int, start: int, stop: int, out: int, ahead: int, scratch: int
    ) -> bool:
        deeper = open_block(s, origin, block, scratch)
        if not deeper:
            return False
        f, raw = read_masks(s.masks), origin + get64(s.offsets, block)
        symbols, spare = scratch + TILE_SYMBOLS, scratch + TILE_WORDS
        for first in range(0, stop, TILE):
            last = min(first + TILE, stop)
            groups = groups_of(last - first)
            if s.tiers:
                width = width_of(s.code, 0)
                planes = get64(scratch + STARTS, 0) + (first >> 3) * width
                deeper = resolve(planes, width, groups, s.code, deeper, symbols)
            if last > start:
                direct = first >= start and last & 63 == 0
                target = out + (first - start) * size if direct else spare
                join(f, symbols, raw + (first >> 3) * f.raw_bits, groups, target, ahead + first + (first >> 1))
                if not direct:
                    wanted = max(first, start)
                    move(out + (wanted - start) * size, spare + (wanted - first) * size, (last - wanted) * size)
        return True

    return decode_span
