"""Splits words into a symbol, which is entropy-coded, and raw bits, which are not; and joins them again.

    bfloat16    s eeeeeeee mmmmmmm        word = constant + (high << high_shift)
             high  symbol    low                 + (symbol << symbol_shift) + (low << low_shift)

The raw value is `low | high << low_bits`. A group of 64 raw values is stored as one 64-byte plane for
each whole byte, then one 64-bit plane for each remaining bit. Everything here works on whole groups.
"""

from typing import Any

from ptwm_hf.codec.jobs import FieldMasks
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import (
    fill,
    get8,
    get64,
    groups_of,
    move,
    opaque,
    prefetch,
    put8,
    put64,
    reader,
    record_reader,
    routine,
    writer,
)
from ptwm_hf.codec.language.vector import bits, differs, load_bytes, load_flags, repeat_byte, store, to_bytes, where

# Bytes prefetched in each round of a decoder's loops. A block takes about 2.3 rounds for each group of 85 bytes,
# and memory is fastest when it is asked at an even pace. Without that, a product from memory takes twice as long.
PACE = 37
_AHEAD = 4096  # how far ahead the input is prefetched, in bytes
read_masks = record_reader(FieldMasks)
interleave = v.shuffler([i // 2 + 64 * (i % 2) for i in range(128)])


def splitter(size: int, vectorised: bool) -> Any:
    """Make `split(masks, words, count, symbols, raw, lost, spare)`.

    Sets a bit in `lost` for each word that the fields cannot hold, and returns non-zero if there was
    one. `spare` has room for one group of words.
    """
    split_groups = _vector_split(size) if vectorised else _scalar_split(size)
    put_word = writer(size)

    @routine
    def split(f: FieldMasks, words: int, count: int, symbols: int, raw: int, lost: int, spare: int) -> int:
        whole, any_lost = count >> 6, 0
        for part in range(1 + groups_of(count) - whole):  # the whole groups, and then any rest, padded in `spare`
            first = part * whole
            if part:
                for i in range(64):
                    put_word(spare, i, f.constant)
                move(spare, words + whole * 64 * size, (count & 63) * size)
            source, groups = (spare, 1) if part else (words, whole)
            any_lost |= split_groups(
                f, source, groups, symbols + 64 * first, raw + 8 * f.raw_bits * first, lost + 8 * first
            )
        return any_lost

    return split


def joiner(size: int, vectorised: bool, rotated: bool = False) -> Any:
    """Make `join(masks, symbols, raw, groups, words, ahead, streaming)`.

    Memory from `ahead` on will be wanted next. With `streaming`, the words may bypass the cache, and the caller
    ends with a `fence`. With `rotated`, bfloat16's symbols come from `rotate_right`.
    """
    return _vector_join(size, rotated) if vectorised else _scalar_join(size)


def _vector_split(size: int) -> Any:
    load_words = v.loader(v.UNSIGNED[size], 64)

    @routine
    def split(f: FieldMasks, words: int, groups: int, symbols: int, raw: int, lost: int) -> int:
        if size == 2 and f.is_bfloat16:
            fill(lost, 0, 8 * groups)
            for g in range(groups):
                prefetch(words + 128 * g + _AHEAD)
                prefetch(words + 128 * g + _AHEAD + 64)
                word = load_words(words + 128 * g)
                store(symbols + 64 * g, to_bytes(word >> 7))
                store(raw + 64 * g, to_bytes((word & 0x7F) | ((word >> 8) & 0x80)))
            return 0
        any_lost, byte_planes = 0, f.raw_bits >> 3
        for g in range(groups):
            word = load_words(words + g * 64 * size) - f.constant
            lost_here = bits(differs(word & f.lost_mask, 0))
            put64(lost, g, lost_here)
            any_lost |= lost_here
            store(symbols + 64 * g, to_bytes(word >> f.symbol_shift) & f.symbol_mask)
            value = ((word >> f.low_shift) & f.low_mask) | (((word >> f.high_shift) & f.high_mask) << f.low_bits)
            for plane in range(byte_planes):
                store(raw, to_bytes(value >> (8 * plane)))
                raw += 64
            if f.raw_bits & 7:
                rest = to_bytes(value >> (8 * byte_planes))
                for plane in range(f.raw_bits & 7):
                    put64(raw, 0, bits(differs(rest & (1 << plane), 0)))
                    raw += 8
        return any_lost

    return split


def _scalar_split(size: int) -> Any:
    get_word = reader(size)

    @routine
    def split(f: FieldMasks, words: int, groups: int, symbols: int, raw: int, lost: int) -> int:
        any_lost, byte_planes = 0, f.raw_bits >> 3
        fill(raw, 0, groups * 8 * f.raw_bits)
        for g in range(groups):
            lost_here, bit_planes = 0, raw + 64 * byte_planes
            for lane in range(64):
                word = get_word(words, 64 * g + lane) - f.constant
                if word & f.lost_mask:
                    lost_here |= 1 << lane
                put8(symbols, 64 * g + lane, (word >> f.symbol_shift) & f.symbol_mask)
                value = ((word >> f.low_shift) & f.low_mask) | (((word >> f.high_shift) & f.high_mask) << f.low_bits)
                for plane in range(byte_planes):
                    put8(raw, 64 * plane + lane, value >> (8 * plane))
                for plane in range(f.raw_bits & 7):
                    bit = (value >> (8 * byte_planes + plane)) & 1
                    put64(bit_planes, plane, get64(bit_planes, plane) | (bit << lane))
            put64(lost, g, lost_here)
            any_lost |= lost_here
            raw += 8 * f.raw_bits
        return any_lost

    return split


@routine
def rotate_right(exponents: Any) -> Any:
    """Rotate each byte right by one bit. Done to a palette, it spares every weight two shifts."""
    return (exponents >> 1) | (exponents << 7)


@routine
def top_bits() -> Any:
    """Return 0x80 in every lane, for `bfloat16_bytes`. Call it before a loop."""
    return repeat_byte(opaque(0x80))


@routine
def bfloat16_bytes(rotated: Any, raw: Any, top: Any) -> Any:
    """Return the low and high bytes of 64 bfloat16 values. The sign and the exponent's last bit change places."""
    unlike = (rotated ^ raw) & top
    return raw ^ unlike, rotated ^ unlike


def _vector_join(size: int, rotated: bool) -> Any:
    widen, repeat_word = v.resizer(v.UNSIGNED[size]), v.repeater(v.UNSIGNED[size], 64)

    @routine
    def put(words: int, group: Any, streaming: bool) -> None:
        if streaming:
            v.store_past_cache(words, group)
        else:
            store(words, group)

    @routine
    def join(f: FieldMasks, symbols: int, raw: int, groups: int, words: int, ahead: int, streaming: int) -> None:
        top, past_cache = top_bits(), streaming != 0 and (words & 63) == 0
        if size == 2 and f.is_bfloat16:
            for g in range(groups):
                prefetch(ahead + PACE * g)
                exponents = load_bytes(symbols + 64 * g)
                low, high = bfloat16_bytes(
                    exponents if rotated else rotate_right(exponents), load_bytes(raw + 64 * g), top
                )
                put(words + 128 * g, interleave(low, high), past_cache)
            return
        byte_planes = f.raw_bits >> 3
        for g in range(groups):
            value = repeat_word(0)
            for plane in range(byte_planes):
                value = value | (widen(load_bytes(raw)) << (8 * plane))
                raw += 64
            if f.raw_bits & 7:
                rest = repeat_byte(0)
                for plane in range((f.raw_bits & 7) - 1, -1, -1):
                    rest = rest + rest - where(load_flags(raw + 8 * plane), 255, repeat_byte(0))
                raw += 8 * (f.raw_bits & 7)
                value = value | (widen(rest) << (8 * byte_planes))
            symbol = widen(load_bytes(symbols + 64 * g) & f.symbol_mask) << f.symbol_shift
            outer = ((value & f.low_mask) << f.low_shift) | ((value >> f.low_bits) << f.high_shift)
            put(words + g * 64 * size, (symbol | outer) + f.constant, past_cache)

    return join


def _scalar_join(size: int) -> Any:
    put_word = writer(size)

    @routine
    def join(f: FieldMasks, symbols: int, raw: int, groups: int, words: int, ahead: int, streaming: int) -> None:
        byte_planes = f.raw_bits >> 3
        for i in range(64 * groups):
            group, lane = raw + (i >> 6) * 8 * f.raw_bits, i & 63
            value = 0
            for plane in range(byte_planes):
                value |= get8(group, 64 * plane + lane) << (8 * plane)
            for plane in range(f.raw_bits & 7):
                value |= ((get64(group + 64 * byte_planes, plane) >> lane) & 1) << (8 * byte_planes + plane)
            symbol = (get8(symbols, i) & f.symbol_mask) << f.symbol_shift
            outer = ((value & f.low_mask) << f.low_shift) | (((value >> f.low_bits) & f.high_mask) << f.high_shift)
            put_word(words, i, (symbol | outer) + f.constant)

    return join
