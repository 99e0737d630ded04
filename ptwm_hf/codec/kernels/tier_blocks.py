"""A prefix code stored tier by tier, so that decoding needs no serial bit reader and no gather.

Tier 0 holds a code of 1 to 4 bits for every word. The all-ones code means "see the next tier", which
holds codes for those words only, and so on. What escapes the last tier is stored as a literal byte.

    block:  raw bits | tier 0 | tier 1 | ... | literals
    tier:   for each group of 64 codes, one 64-bit plane per code bit

The AND of a group's planes is the mask of its escapes. So a block stores no counts that could lie:
the decoder derives them, and refuses a block whose size is not exactly what they add up to.
The price of the fixed tree shape is about 0.1 bit a weight above the exponents' entropy.

A block's bytes may change while it is read, so the counts of `_measure` may differ from those of the pass that
follows. Only the former place a read in the blob. The latter move through scratch, by at most 64 bytes a group,
and each buffer there holds a whole block's symbols.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import TIER_BLOCK, TIER_ENTRY, TierStream
from ptwm_hf.codec.kernels import fields
from ptwm_hf.codec.kernels.fields import PACE, read_masks, turn
from ptwm_hf.codec.kernels.tier_pairs import resolve_pairs
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import (
    get8,
    get64,
    groups_of,
    move,
    popcount,
    prefetch,
    put8,
    put64,
    record_reader,
    routine,
)
from ptwm_hf.codec.language.vector import bits, load_bytes, load_flags, repeat_byte, store, where

read_stream = record_reader(TierStream)
_load_palette, _four_times = v.loader(types.uint8, 16), v.shuffler([*range(16)] * 4)

# Scratch memory. Vector moves may touch 64 bytes past the last symbol, so each symbol buffer has slack.
TILE = 2048  # words joined at a time, few enough to stay in the first-level cache
SYMBOL_ROOM = TIER_BLOCK + 192
STARTS, _COUNTS = 0, 64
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
def _escapes_in(planes: int, width: int, groups: int) -> int:
    # A constant width lets LLVM unroll the loop over planes.
    if width == 1:
        return _count_escapes(planes, 1, groups)
    if width == 2:
        return _count_escapes(planes, 2, groups)
    return _count_escapes(planes, width, groups)


@routine
def _measure(s: TierStream, origin: int, block: int, scratch: int) -> bool:
    """Note in scratch where each tier starts and how many codes it has. False if the block is malformed."""
    count = min(TIER_BLOCK, s.length - block * TIER_BLOCK)
    at = origin + get64(s.offsets, block) + groups_of(count) * 8 * read_masks(s.masks).raw_bits
    end = origin + get64(s.offsets, block + 1)
    for tier in range(s.tiers):
        width, groups = width_of(s.code, tier), groups_of(count)
        if at + 8 * width * groups > end:
            return False
        put64(scratch + STARTS, tier, at)
        put64(scratch + _COUNTS, tier, count)
        count = _escapes_in(at, width, groups)
        at += 8 * width * groups
    literals = count if s.tiers else 0
    put64(scratch + STARTS, s.tiers, at)
    put64(scratch + _COUNTS, s.tiers, literals)
    return at + literals == end


@routine
def load_palette(entry: int, turned: int) -> Any:
    """The palette of an entry in a `code` array, in each run of 16 lanes."""
    palette = _four_times(_load_palette(entry), _load_palette(entry))
    return turn(palette) if turned else palette


@routine
def resolve_group(planes: int, width: int, palette: Any, deeper: int) -> Any:
    """A group's symbols, taking those of escapes from `deeper`; and how far that was read."""
    escapes = load_flags(planes)
    if width == 1:
        symbols = _choice(palette, 0)
    elif width == 2:
        flags = load_flags(planes + 8)
        symbols = where(flags, _choice(palette, 2), where(escapes, _choice(palette, 1), _choice(palette, 0)))
        escapes = escapes & flags
    else:
        codes = where(escapes, 1, repeat_byte(0))
        for plane in range(1, width):
            flags = load_flags(planes + 8 * plane)
            codes, escapes = codes | where(flags, 1 << plane, repeat_byte(0)), escapes & flags
        symbols = v.lookup_runs(palette, codes)
    return v.expand(escapes, deeper, symbols), deeper + popcount(bits(escapes))


@routine
def _choice(palette: Any, code: int) -> Any:
    return v.lookup_runs(palette, repeat_byte(code))


@routine
def _resolve_groups(planes: int, width: int, groups: int, palette: Any, deeper: int, out: int, ahead: int) -> int:
    for g in range(groups):
        prefetch(ahead + PACE * g)
        symbols, deeper = resolve_group(planes + 8 * g * width, width, palette, deeper)
        store(out + 64 * g, symbols)
    return deeper


@routine
def _vector_resolve(planes: int, entry: int, groups: int, turned: int, deeper: int, out: int, ahead: int) -> int:
    """Turn a tier's codes into symbols. Returns how far `deeper` was read. Memory from `ahead` on is wanted soon."""
    width, palette = width_of(entry, 0), load_palette(entry, turned)
    if width <= 2 and not v.can_expand():
        done = groups & -2
        deeper = resolve_pairs(planes, width, done, palette, deeper, out, ahead)
        planes, groups, out = planes + 8 * width * done, groups - done, out + 64 * done
    if width == 1:
        return _resolve_groups(planes, 1, groups, palette, deeper, out, ahead)
    if width == 2:
        return _resolve_groups(planes, 2, groups, palette, deeper, out, ahead)
    if width == 3:
        return _resolve_groups(planes, 3, groups, palette, deeper, out, ahead)
    return _resolve_groups(planes, 4, groups, palette, deeper, out, ahead)


@routine
def _scalar_resolve(planes: int, entry: int, groups: int, turned: int, deeper: int, out: int, ahead: int) -> int:
    width = width_of(entry, 0)
    for i in range(64 * groups):
        code = 0
        for plane in range(width):
            code |= (get64(planes, (i >> 6) * width + plane) >> (i & 63) & 1) << plane
        escaped = code == (1 << width) - 1
        put8(out, i, get8(deeper if escaped else entry + code, 0))
        deeper += escaped
    return deeper


def resolver(vectorised: bool) -> Any:
    return _vector_resolve if vectorised else _scalar_resolve


def block_opener(vectorised: bool) -> Any:
    """`open_block(stream, origin, block, first, ahead, scratch)`: the symbols that escape tier 0; 0 if malformed.

    They are those from word `first` on, a multiple of 64. For vectors, bfloat16's symbols are turned.
    `ahead` is where the next block starts. Its end is prefetched here, and the rest is left to the tiles.
    """
    resolve = resolver(vectorised)

    @routine
    def open_block(s: TierStream, origin: int, block: int, first: int, ahead: int, scratch: int) -> int:
        if not _measure(s, origin, block, scratch):
            return 0
        deeper, other = scratch + SYMBOLS, scratch + SYMBOLS + SYMBOL_ROOM
        literals, turned = get64(scratch + _COUNTS, s.tiers), read_masks(s.masks).is_bfloat16
        move(deeper, get64(scratch + STARTS, s.tiers), literals)
        if vectorised and turned:
            for g in range(groups_of(literals)):
                store(deeper + 64 * g, turn(load_bytes(deeper + 64 * g)))
        ahead += 2 * PACE * (TIER_BLOCK // 64)
        for tier in range(s.tiers - 1, 0, -1):
            planes, groups = get64(scratch + STARTS, tier), groups_of(get64(scratch + _COUNTS, tier))
            resolve(planes, s.code + tier * TIER_ENTRY, groups, turned, deeper, other, ahead)
            deeper, other, ahead = other, deeper, ahead + PACE * groups
        if first and s.tiers:
            deeper += _escapes_in(get64(scratch + STARTS, 0), width_of(s.code, 0), first >> 6)
        return deeper

    return open_block


def span_decoder(size: int, vectorised: bool) -> Any:
    """`decode_span(stream, origin, block, start, stop, out, ahead, streaming, scratch)`: some words of one block.

    `ahead` and `streaming` are as for `fields.joiner`.
    """
    open_block, resolve = block_opener(vectorised), resolver(vectorised)
    join = fields.joiner(size, vectorised, turned=True)

    @routine
    def decode_span(
        s: TierStream,
        origin: int,
        block: int,
        start: int,
        stop: int,
        out: int,
        ahead: int,
        streaming: int,
        scratch: int,
    ) -> bool:
        f, raw = read_masks(s.masks), origin + get64(s.offsets, block)
        deeper = open_block(s, origin, block, start & -TILE, ahead, scratch)
        if not deeper:
            return False
        symbols, spare = scratch + TILE_SYMBOLS, scratch + TILE_WORDS
        for first in range(start & -TILE, stop, TILE):
            last = min(first + TILE, stop)
            groups, passed = groups_of(last - first), PACE * (first >> 5)
            if s.tiers:
                planes = get64(scratch + STARTS, 0) + (first >> 3) * width_of(s.code, 0)
                deeper = resolve(planes, s.code, groups, f.is_bfloat16, deeper, symbols, ahead + passed)
            direct = first >= start and last & 63 == 0
            target = out + (first - start) * size if direct else spare
            soon = ahead + passed + PACE * groups
            join(f, symbols, raw + (first >> 3) * f.raw_bits, groups, target, soon, streaming & direct)
            if not direct:
                wanted = max(first, start)
                move(out + (wanted - start) * size, spare + (wanted - first) * size, (last - wanted) * size)
        return True

    return decode_span
