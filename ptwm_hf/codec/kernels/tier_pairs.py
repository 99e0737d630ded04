"""Resolves a tier of width 1 or 2 where the CPU cannot expand bytes under a mask, as with AVX2 and NEON.

The codes of two neighbours make a nibble, so one byte lookup tells something of 64 codes: how many escape,
what their symbols are, or which of the next 16 deeper symbols they take. That is two thirds of the instructions
that `expand` needs. The nibbles get a pass of their own, as the CPU overlaps short chains better than long ones.

    nibble:  plane 1 of the second code | plane 1 of the first | plane 0 of the second | plane 0 of the first
"""

from typing import Any

from numba import types

from ptwm_hf.codec.kernels.fields import PACE
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import get64, opaque, popcount, prefetch, routine
from ptwm_hf.codec.language.vector import constant, load_bytes, lookup_runs, shuffler, store

_NOTHING = 0x80  # an index that gives 0
_FIRST, _SECOND = ([n >> at & 1 | n >> at + 1 & 2 for n in range(16)] for at in (0, 1))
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
    """64 bytes for each two groups, where their symbols will go."""
    moved, twice, nibble = _repeat_word(opaque(0xCC)), _repeat_word(opaque(0x41)), _repeat_word(opaque(0x0F0F))
    for at in range(groups >> 1):
        source = planes + 16 * width * at
        if width == 2:
            zipped = _as_quads(_zip_two(_load32(source), _load32(source)))
        else:
            zipped = _as_quads(_zip_one(_load16(source), _load16(source)))
        words = _as_words(_deal_runs(zipped, zipped))
        words = words ^ ((words >> 6 ^ words) & moved) * twice  # bits 2, 3, 6, 7 change places with 8, 9, 12, 13
        store(out + 128 * at, _zip_nibbles(words & nibble, words >> 4 & nibble))


@routine
def _windows(planes: int, width: int, deeper: int) -> Any:
    """For each run of a group, the 16 deeper symbols from its first; and where the next group's start."""
    escapes = get64(planes, 0) & get64(planes, width - 1)
    low = _join32(_load16(deeper), _load16(deeper + popcount(escapes << 48)))
    high = _join32(_load16(deeper + popcount(escapes << 32)), _load16(deeper + popcount(escapes << 16)))
    return _join64(low, high), deeper + popcount(escapes)


@routine
def resolve_pairs(planes: int, width: int, groups: int, palette: Any, deeper: int, out: int, ahead: int) -> int:
    """As `tier_blocks.resolver`'s routine, for an even number of groups."""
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
        a, b = counts + lookup_runs(first_places, pairs), counts + lookup_runs(second_places, pairs)
        c, d = lookup_runs(first_symbols, pairs), lookup_runs(second_symbols, pairs)
        windows, deeper = _windows(planes + 16 * width * at, width, deeper)
        store(out + 128 * at, lookup_runs(windows, _zip_first(a, b)) | _zip_first(c, d))
        windows, deeper = _windows(planes + 16 * width * at + 8 * width, width, deeper)
        store(out + 128 * at + 64, lookup_runs(windows, _zip_second(a, b)) | _zip_second(c, d))
    return deeper
