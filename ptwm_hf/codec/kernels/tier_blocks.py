"""Decodes a prefix code that is stored tier by tier, which needs no serial bit reader and no gather.

Tier 0 holds a code of 1 to 4 bits for every word. The all-ones code means "see the next tier", which
holds codes for those words only, and so on. What escapes the last tier is stored as a literal byte.

    block:  raw bits | tier 0 | tier 1 | ... | literals
    tier:   for each group of 64 codes, one 64-bit plane per code bit

The AND of a group's planes is the mask of its escapes. So a block stores no counts that could lie:
the decoder derives them, and refuses a block whose size is not exactly what they add up to.
The price of the fixed tree shape is about 0.1 bit a weight above the exponents' entropy.

A block's bytes may change while it is read, so the counts of `_measure` may differ from those of the pass that
follows. Only the former place a read in the blob. The latter move through scratch, by at most 64 bytes a group,
and each buffer there holds a whole block's symbols. `jobs` has the layout of the scratch memory.

To *resolve* a tier is to turn its codes into symbols, taking those of its escapes from the *deeper* tier. A block is
resolved from its last tier up, and tier 0 a strip at a time, as the words are joined.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import (
    STRIP,
    STRIP_SYMBOLS,
    STRIP_WORDS,
    SYMBOL_ROOM,
    TIER_BLOCK,
    TIER_COUNTS,
    TIER_ENTRY,
    TIER_STARTS,
    TIER_SYMBOLS,
    TierStream,
)
from ptwm_hf.codec.kernels import fields
from ptwm_hf.codec.kernels.fields import PACE, read_masks, rotate_right
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import (
    get8,
    get64,
    groups_of,
    move,
    opaque,
    popcount,
    prefetch,
    put8,
    put64,
    record_reader,
    routine,
)
from ptwm_hf.codec.language.vector import (
    bits,
    constant,
    load_bytes,
    load_flags,
    lookup_runs,
    repeat_byte,
    shuffler,
    store,
    where,
)

read_stream = record_reader(TierStream)
_load_palette, _four_times = v.loader(types.uint8, 16), v.shuffler([*range(16)] * 4)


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
    """Note in scratch where each tier starts and how many codes it has. Return whether the block is sound."""
    count = min(TIER_BLOCK, s.length - block * TIER_BLOCK)
    at = origin + get64(s.offsets, block) + groups_of(count) * 8 * read_masks(s.masks).raw_bits
    end = origin + get64(s.offsets, block + 1)
    for tier in range(s.tiers):
        width, groups = width_of(s.code, tier), groups_of(count)
        if at + 8 * width * groups > end:
            return False
        put64(scratch + TIER_STARTS, tier, at)
        put64(scratch + TIER_COUNTS, tier, count)
        count = _escapes_in(at, width, groups)
        at += 8 * width * groups
    literals = count if s.tiers else 0
    put64(scratch + TIER_STARTS, s.tiers, at)
    put64(scratch + TIER_COUNTS, s.tiers, literals)
    return at + literals == end


@routine
def load_palette(entry: int, rotated: int) -> Any:
    """Load the palette of an entry in a `code` array, in each run of 16 lanes."""
    palette = _four_times(_load_palette(entry), _load_palette(entry))
    return rotate_right(palette) if rotated else palette


@routine
def resolve_group(planes: int, width: int, palette: Any, deeper: int) -> Any:
    """Return a group's symbols, taking those of escapes from `deeper`, and how far that was read."""
    escapes = load_flags(planes)
    if width == 1:
        symbols = _palette_entry(palette, 0)
    elif width == 2:
        flags = load_flags(planes + 8)
        symbols = where(
            flags, _palette_entry(palette, 2), where(escapes, _palette_entry(palette, 1), _palette_entry(palette, 0))
        )
        escapes = escapes & flags
    else:
        codes = where(escapes, 1, repeat_byte(0))
        for plane in range(1, width):
            flags = load_flags(planes + 8 * plane)
            codes, escapes = codes | where(flags, 1 << plane, repeat_byte(0)), escapes & flags
        symbols = v.lookup_runs(palette, codes)
    return v.expand(escapes, deeper, symbols), deeper + popcount(bits(escapes))


@routine
def _palette_entry(palette: Any, code: int) -> Any:
    return v.lookup_runs(palette, repeat_byte(code))


@routine
def _resolve_groups(planes: int, width: int, groups: int, palette: Any, deeper: int, out: int, ahead: int) -> int:
    for g in range(groups):
        prefetch(ahead + PACE * g)
        symbols, deeper = resolve_group(planes + 8 * g * width, width, palette, deeper)
        store(out + 64 * g, symbols)
    return deeper


@routine
def _vector_resolve(planes: int, entry: int, groups: int, rotated: int, deeper: int, out: int, ahead: int) -> int:
    """Turn a tier's codes into symbols. Return how far `deeper` was read. Memory from `ahead` on is wanted soon."""
    width, palette = width_of(entry, 0), load_palette(entry, rotated)
    if width <= 2 and not v.can_expand():
        done = groups & -2
        deeper = _resolve_pairs(planes, width, done, palette, deeper, out, ahead)
        planes, groups, out = planes + 8 * width * done, groups - done, out + 64 * done
    if width == 1:
        return _resolve_groups(planes, 1, groups, palette, deeper, out, ahead)
    if width == 2:
        return _resolve_groups(planes, 2, groups, palette, deeper, out, ahead)
    if width == 3:
        return _resolve_groups(planes, 3, groups, palette, deeper, out, ahead)
    return _resolve_groups(planes, 4, groups, palette, deeper, out, ahead)


@routine
def _scalar_resolve(planes: int, entry: int, groups: int, rotated: int, deeper: int, out: int, ahead: int) -> int:
    width = width_of(entry, 0)
    for i in range(64 * groups):
        code = 0
        for plane in range(width):
            code |= ((get64(planes, (i >> 6) * width + plane) >> (i & 63)) & 1) << plane
        escaped = code == (1 << width) - 1
        put8(out, i, get8(deeper if escaped else entry + code, 0))
        deeper += escaped
    return deeper


def resolver(vectorised: bool) -> Any:
    return _vector_resolve if vectorised else _scalar_resolve


def block_opener(vectorised: bool) -> Any:
    """Make `open_block(stream, origin, block, first, ahead, scratch)`, which resolves all tiers but the first.

    It returns where the symbols lie that escape tier 0 from word `first` on, a multiple of 64; or 0 if the block is
    malformed. For vectors, bfloat16's symbols are rotated.
    `ahead` is where the next block starts. Its end is prefetched here, and the rest is left to the strips.
    """
    resolve = resolver(vectorised)

    @routine
    def open_block(s: TierStream, origin: int, block: int, first: int, ahead: int, scratch: int) -> int:
        if not _measure(s, origin, block, scratch):
            return 0
        deeper, other = scratch + TIER_SYMBOLS, scratch + TIER_SYMBOLS + SYMBOL_ROOM
        literals, rotated = get64(scratch + TIER_COUNTS, s.tiers), read_masks(s.masks).is_bfloat16
        move(deeper, get64(scratch + TIER_STARTS, s.tiers), literals)
        if vectorised and rotated:
            for g in range(groups_of(literals)):
                store(deeper + 64 * g, rotate_right(load_bytes(deeper + 64 * g)))
        ahead += 2 * PACE * (TIER_BLOCK // 64)
        for tier in range(s.tiers - 1, 0, -1):
            planes, groups = get64(scratch + TIER_STARTS, tier), groups_of(get64(scratch + TIER_COUNTS, tier))
            resolve(planes, s.code + tier * TIER_ENTRY, groups, rotated, deeper, other, ahead)
            deeper, other, ahead = other, deeper, ahead + PACE * groups
        if first and s.tiers:
            deeper += _escapes_in(get64(scratch + TIER_STARTS, 0), width_of(s.code, 0), first >> 6)
        return deeper

    return open_block


def span_decoder(size: int, vectorised: bool) -> Any:
    """Make `decode_span`, which decodes words `start` to `stop` of one block, and returns False if it is malformed.

    `ahead` and `streaming` are as for `fields.joiner`.
    """
    open_block, resolve = block_opener(vectorised), resolver(vectorised)
    join = fields.joiner(size, vectorised, rotated=True)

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
        deeper = open_block(s, origin, block, start & -STRIP, ahead, scratch)
        if not deeper:
            return False
        symbols, spare = scratch + STRIP_SYMBOLS, scratch + STRIP_WORDS
        for first in range(start & -STRIP, stop, STRIP):
            last = min(first + STRIP, stop)
            groups, passed = groups_of(last - first), PACE * (first >> 5)
            if s.tiers:
                planes = get64(scratch + TIER_STARTS, 0) + (first >> 3) * width_of(s.code, 0)
                deeper = resolve(planes, s.code, groups, f.is_bfloat16, deeper, symbols, ahead + passed)
            direct = first >= start and (last & 63) == 0
            target = out + (first - start) * size if direct else spare
            soon = ahead + passed + PACE * groups
            join(f, symbols, raw + (first >> 3) * f.raw_bits, groups, target, soon, streaming & direct)
            if not direct:
                wanted = max(first, start)
                move(out + (wanted - start) * size, spare + (wanted - first) * size, (last - wanted) * size)
        return True

    return decode_span


# The rest resolves a tier of width 1 or 2 where the CPU cannot expand bytes under a mask, as with AVX2 and NEON.
#
#     nibble:  plane 1 of the second code | plane 1 of the first | plane 0 of the second | plane 0 of the first
#
# The codes of two neighbours make a nibble, so one byte lookup tells something of 64 codes: how many escape, what
# their symbols are, or which of the next 16 deeper symbols they take. That is two thirds of the instructions that
# `expand` needs. The nibbles get a pass of their own, as the CPU overlaps short chains better than long ones.
# Tables of shuffles and `pdep` were no faster, and `pdep` is slow on older AMD CPUs.

_NOTHING = 0x80  # an index that gives 0
_FIRST, _SECOND = ([((n >> at) & 1) | ((n >> (at + 1)) & 2) for n in range(16)] for at in (0, 1))
_ESCAPES = [(first == 3) + (second == 3) for first, second in zip(_FIRST, _SECOND, strict=True)]
_escape_counts = constant(_ESCAPES)
_first_codes, _second_codes = (constant([_NOTHING if c == 3 else c for c in codes]) for codes in (_FIRST, _SECOND))
# Added to the count of a run's escapes up to and including the pair, these give the place of each of the two.
_first_places = constant([-count if code == 3 else _NOTHING for code, count in zip(_FIRST, _ESCAPES, strict=True)])
_second_places = constant([-1 if code == 3 else _NOTHING for code in _SECOND])
_carries = constant([i // 4 * 4 - 1 if i & 4 else _NOTHING for i in range(16)])

_load16, _load32 = v.loader(types.uint8, 16), v.loader(types.uint8, 32)
_as_bytes, _as_words, _as_quads = v.viewer(types.uint8), v.viewer(types.uint16), v.viewer(types.uint32)
_repeat_word, _repeat_quad = v.repeater(types.uint16, 16), v.repeater(types.uint32, 16)
_join32, _join64 = shuffler(list(range(32))), shuffler(list(range(64)))
# The two planes' bytes side by side, for two groups. A single plane serves as both, so its codes are 0 and 3.
_zip_two = shuffler([i // 16 * 16 + i % 16 // 2 + i % 2 * 8 for i in range(32)])
_zip_one = shuffler([i // 2 for i in range(32)])
# x86 interleaves within each 16 bytes. With runs of 16 codes in the order 0, 2, 1, 3, the symbols end up in order.
_deal_runs = shuffler([0, 2, 4, 6, 1, 3, 5, 7])
_zip_nibbles = shuffler([i // 16 * 4 + i // 8 % 2 * 8 + i % 8 // 2 + i % 2 * 16 for i in range(32)])
_zip_first, _zip_second = (
    shuffler([at + i // 32 * 8 + i // 16 % 2 * 16 + i % 16 // 2 + i % 2 * 64 for i in range(64)]) for at in (0, 32)
)


@routine
def _nibbles(planes: int, width: int, groups: int, out: int) -> None:
    """Write 64 nibbles for each two groups, a byte each, where their symbols will go."""
    moved, twice, nibble = _repeat_word(opaque(0xCC)), _repeat_word(opaque(0x41)), _repeat_word(opaque(0x0F0F))
    for at in range(groups >> 1):
        source = planes + 16 * width * at
        if width == 2:
            zipped = _as_quads(_zip_two(_load32(source), _load32(source)))
        else:
            zipped = _as_quads(_zip_one(_load16(source), _load16(source)))
        words = _as_words(_deal_runs(zipped, zipped))
        words = words ^ ((((words >> 6) ^ words) & moved) * twice)  # bits 2, 3, 6, 7 change places with 8, 9, 12, 13
        store(out + 128 * at, _zip_nibbles(words & nibble, (words >> 4) & nibble))


@routine
def _deeper_symbols(planes: int, width: int, deeper: int) -> Any:
    """Load, for each 16 codes of a group, the 16 deeper symbols from their first on. Also return the next group's."""
    escapes = get64(planes, 0) & get64(planes, width - 1)
    low = _join32(_load16(deeper), _load16(deeper + popcount(escapes << 48)))
    high = _join32(_load16(deeper + popcount(escapes << 32)), _load16(deeper + popcount(escapes << 16)))
    return _join64(low, high), deeper + popcount(escapes)


@routine
def _resolve_pairs(planes: int, width: int, groups: int, palette: Any, deeper: int, out: int, ahead: int) -> int:
    """Do as `_vector_resolve`, for an even number of groups."""
    if width == 2:
        _nibbles(planes, 2, groups, out)
    else:
        _nibbles(planes, 1, groups, out)
    first_symbols, second_symbols = lookup_runs(palette, _first_codes()), lookup_runs(palette, _second_codes())
    first_places, second_places, carries = _first_places(), _second_places(), _carries()
    escape_counts, ones = _escape_counts(), _repeat_quad(opaque(0x01010101))
    for at in range(groups >> 1):
        prefetch(ahead + 2 * PACE * at)
        prefetch(ahead + 2 * PACE * at + PACE)
        pairs = load_bytes(out + 128 * at)
        counts = _as_bytes(_as_quads(lookup_runs(escape_counts, pairs)) * ones)
        counts = counts + lookup_runs(counts, carries)
        first_index, second_index = (
            counts + lookup_runs(first_places, pairs),
            counts + lookup_runs(second_places, pairs),
        )
        first_own, second_own = lookup_runs(first_symbols, pairs), lookup_runs(second_symbols, pairs)
        candidates, deeper = _deeper_symbols(planes + 16 * width * at, width, deeper)
        store(
            out + 128 * at,
            lookup_runs(candidates, _zip_first(first_index, second_index)) | _zip_first(first_own, second_own),
        )
        candidates, deeper = _deeper_symbols(planes + 16 * width * at + 8 * width, width, deeper)
        store(
            out + 128 * at + 64,
            lookup_runs(candidates, _zip_second(first_index, second_index)) | _zip_second(first_own, second_own),
        )
    return deeper
