"""Interleaved rANS: 64 states of 32 bits, renormalised 16 bits at a time, with 12-bit frequencies.

    block:  patch count | patch positions | patch words | raw bits | 64 states | 16-bit words

Each word has a context byte. Its low bits choose the frequency table, and the coded symbol is the
word's symbol minus the context, so one table serves rows and columns of any scale. A word that the
fields cannot hold, or whose symbol has no frequency, is coded as anything and patched afterwards.

Word i belongs to state i % 64. The encoder goes from the last word to the first, and its stream grows downwards.
Tables are read by single loads: gather instructions were slower on AMD's Zen 3 to 5, and NEON has none.

Invariants. Every state is at least 2**16 between words, and exactly that before the encoder's first and after the
decoder's last. The decoder works on a copy of the 16-bit words, in room for the most that any stream can consume, and
refuses a block unless it consumed exactly its own. `jobs` has the layout of the scratch memory.
"""

from typing import Any

from numba import types

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import (
    RANS_BITS,
    RANS_BLOCK,
    RANS_CONTEXTS,
    RANS_INDICES,
    RANS_LANES,
    RANS_PATCHED,
    RANS_SPARE,
    RANS_STATES,
    RANS_STREAM,
    RANS_STREAM_END,
    RANS_SYMBOLS,
    RANS_WORDS,
    Decode,
    RansCount,
    RansEncode,
    RansStream,
    RansTable,
    Scales,
)
from ptwm_hf.codec.kernels import fields
from ptwm_hf.codec.kernels.fields import read_masks
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import (
    fill,
    get8,
    get16,
    get32,
    get64,
    groups_of,
    move,
    popcount,
    put8,
    put16,
    put32,
    put64,
    reader,
    record_reader,
    routine,
    writer,
)
from ptwm_hf.codec.language.vector import below, bits, gather, store, to_bytes, where

_read_stream = record_reader(RansStream)
# The vector kernels take the states a quarter at a time, in turn, so that some work while others wait.
_STEP = RANS_LANES // 4
_load_states, _load_lane_bytes = v.loader(types.uint32, _STEP), v.loader(types.uint8, _STEP)
_load_words, _to_states = v.loader(types.uint16, _STEP), v.resizer(types.uint32)

_SLOT_MASK = (1 << RANS_BITS) - 1
_LOWEST_STATE = 1 << 16
_STATE_BYTES = 4 * RANS_LANES


@routine
def _fill_contexts(s: RansStream, first: int, count: int, out: int) -> None:
    """Write the context bytes of `count` words from `first` on, padded with zeros to whole groups."""
    filled = 0
    if s.contexts:
        move(out, s.contexts + first, count)
        filled = count
    elif s.columns:
        row, column = first // s.columns, first % s.columns
        while filled < count:
            run, shift = min(s.columns - column, count - filled), get8(s.row_contexts, row)
            for i in range(run):
                put8(out + filled, i, get8(s.column_contexts + column, i) + shift)
            row, column, filled = row + 1, 0, filled + run
    fill(out + filled, 0, 64 * groups_of(count) - filled)


@routine
def _lane_offset(i: int) -> int:
    """Return where the lanes of the words from `i` on lie among the states, and their indices."""
    return 4 * (i & (RANS_LANES - 1))


@routine
def _prepare_decoding(s: RansStream, x: Any, i: int, scratch: int) -> None:
    """Note which table entries the words from `i` on will need."""
    context = _to_states(_load_lane_bytes(scratch + RANS_CONTEXTS + i))
    store(scratch + RANS_INDICES + _lane_offset(i), ((context & s.table_mask) << RANS_BITS) | (x & _SLOT_MASK))


# A decoding entry is (frequency - 1) << 20 | (slot - start) << 8 | symbol.
@routine
def _vector_decode(s: RansStream, count: int, scratch: int) -> int:
    """Decode `count` symbols, updating the states. Return how far the stream was read."""
    at = scratch + RANS_STREAM
    for i in range(0, RANS_LANES, _STEP):
        _prepare_decoding(s, _load_states(scratch + RANS_STATES + 4 * i), i, scratch)
    for i in range(0, count, _STEP):
        x, entry = (
            _load_states(scratch + RANS_STATES + _lane_offset(i)),
            gather(s.table, scratch + RANS_INDICES + _lane_offset(i)),
        )
        store(scratch + RANS_SYMBOLS + i, to_bytes(entry) + _load_lane_bytes(scratch + RANS_CONTEXTS + i))
        x = ((entry >> 20) + 1) * (x >> RANS_BITS) + ((entry >> 8) & _SLOT_MASK)
        at = v.refill(x, at, scratch + RANS_STATES + _lane_offset(i))
        _prepare_decoding(s, _load_states(scratch + RANS_STATES + _lane_offset(i)), i + RANS_LANES, scratch)
    return at


@routine
def _scalar_decode(s: RansStream, count: int, scratch: int) -> int:
    at = scratch + RANS_STREAM
    for i in range(count):
        x, context = get32(scratch + RANS_STATES, i % RANS_LANES), get8(scratch + RANS_CONTEXTS, i)
        entry = get32(s.table, ((context & s.table_mask) << RANS_BITS) | (x & _SLOT_MASK))
        put8(scratch + RANS_SYMBOLS, i, entry + context)
        x = ((entry >> 20) + 1) * (x >> RANS_BITS) + ((entry >> 8) & _SLOT_MASK)
        if x < _LOWEST_STATE:
            x = (x << 16) | get16(at, 0)
            at += 2
        put32(scratch + RANS_STATES, i % RANS_LANES, x)
    return at


@routine
def _prepare_encoding(s: RansStream, i: int, scratch: int) -> None:
    """Note which table entries the words from `i` on will need."""
    context = _load_lane_bytes(scratch + RANS_CONTEXTS + i)
    symbol = _to_states(_load_lane_bytes(scratch + RANS_SYMBOLS + i) - context)
    store(scratch + RANS_INDICES + _lane_offset(i), ((_to_states(context) & s.table_mask) << 8) | symbol)


# An encoding entry is needs_patch << 31 | frequency << 16 | start.
@routine
def _vector_encode(s: RansStream, count: int, scratch: int) -> int:
    """Encode `count` symbols, last first, and mark those to patch. Return where the stream starts."""
    at = scratch + RANS_STREAM_END
    for i in range(count - RANS_LANES, count, _STEP):
        _prepare_encoding(s, i, scratch)
    for i in range(count - _STEP, -1, -_STEP):
        x, entry = (
            _load_states(scratch + RANS_STATES + _lane_offset(i)),
            gather(s.table, scratch + RANS_INDICES + _lane_offset(i)),
        )
        _prepare_encoding(s, i - RANS_LANES, scratch)
        put16(scratch + RANS_PATCHED, i >> 4, get16(scratch + RANS_PATCHED, i >> 4) | bits(v.differs(entry >> 31, 0)))
        frequency = (entry >> 16) & 0x1FFF
        fits = below(x >> 20, frequency)
        mask = bits(fits) ^ 0xFFFF
        # The stream grows downwards, so what the store spills past the new words has to be put back.
        later = _load_words(at)
        v.compress16(mask, at - 2 * popcount(mask), x)
        store(at, later)
        at -= 2 * popcount(mask)
        x = where(fits, x, x >> 16)
        quotient = v.rough_quotient(x, frequency)
        remainder = x - quotient * frequency  # its sign, and that of its excess, say which way the quotient is off
        quotient = quotient + 1 - (remainder >> 31) - ((remainder - frequency) >> 31)
        x = x + (quotient << RANS_BITS) - quotient * frequency + (entry & _SLOT_MASK)
        store(scratch + RANS_STATES + _lane_offset(i), x)
    return at


@routine
def _scalar_encode(s: RansStream, count: int, scratch: int) -> int:
    at = scratch + RANS_STREAM_END
    for i in range(count - 1, -1, -1):
        x, context = get32(scratch + RANS_STATES, i % RANS_LANES), get8(scratch + RANS_CONTEXTS, i)
        entry = get32(s.table, ((context & s.table_mask) << 8) | ((get8(scratch + RANS_SYMBOLS, i) - context) & 255))
        put32(scratch + RANS_PATCHED, i >> 5, get32(scratch + RANS_PATCHED, i >> 5) | ((entry >> 31) << (i & 31)))
        frequency = (entry >> 16) & 0x1FFF
        if (x >> 20) >= frequency:
            at -= 2
            put16(at, 0, x)
            x >>= 16
        x = ((x // frequency) << RANS_BITS) + x % frequency + (entry & _SLOT_MASK)
        put32(scratch + RANS_STATES, i % RANS_LANES, x)
    return at


@routine
def _build_table(job: RansTable, item: int, scratch: int) -> int:
    """Build one decoding table. It fails unless the frequencies fill its slots exactly."""
    table, start = job.out + ((4 * item) << RANS_BITS), 0
    for symbol in range(256):
        frequency = get8(job.low, 256 * item + symbol) | (get8(job.high, 256 * item + symbol) << 8)
        if start + frequency > _SLOT_MASK + 1:
            return 1
        for i in range(frequency):
            put32(table + 4 * start, i, ((frequency - 1) << 20) | (i << 8) | symbol)
        start += frequency
    return 0 if start == _SLOT_MASK + 1 else 1


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size = int(variant)
    split, join = fields.splitter(size, vectorised), fields.joiner(size, vectorised)
    decode_symbols, encode_symbols = (
        (_vector_decode, _vector_encode) if vectorised else (_scalar_decode, _scalar_encode)
    )
    get_word, put_word = reader(size), writer(size)

    @routine
    def prepare(s: RansStream, words: int, block: int, most: int, scratch: int) -> int:
        """Put a block's symbols, raw bits and contexts in scratch. Return its number of words."""
        first = block * RANS_BLOCK
        count, source = min(most, s.length - first), words + first * size
        f = read_masks(s.masks)
        split(
            f, source, count, scratch + RANS_SYMBOLS, scratch + RANS_WORDS, scratch + RANS_PATCHED, scratch + RANS_SPARE
        )
        _fill_contexts(s, first, count, scratch + RANS_CONTEXTS)
        return count

    @routine
    def count_symbols(job: RansCount, item: int, scratch: int) -> int:
        s = _read_stream(job.stream)
        counts, first = job.counts + item * (s.table_mask + 1) * 256 * 8, item * job.blocks_per_item
        for block in range(first, min(first + job.blocks_per_item, (s.length + RANS_BLOCK - 1) // RANS_BLOCK)):
            count = prepare(s, job.words, block, job.most, scratch)
            for i in range(count):  # apart from the counting, so that this loop is vectorised
                context = get8(scratch + RANS_CONTEXTS, i)
                symbol = (get8(scratch + RANS_SYMBOLS, i) - context) & 255
                put16(scratch + RANS_STREAM, i, ((context & s.table_mask) << 8) | symbol)
            for i in range(count):
                entry = get16(scratch + RANS_STREAM, i)
                put64(counts, entry, get64(counts, entry) + 1)
        return 0

    @routine
    def encode(job: RansEncode, item: int, scratch: int) -> int:
        s, block, slot = _read_stream(job.stream), job.first_block + item, job.slots + item * job.slot_size
        count = prepare(s, job.words, block, RANS_BLOCK, scratch)
        groups, patches = groups_of(count), 0
        for lane in range(RANS_LANES):
            put32(scratch + RANS_STATES, lane, _LOWEST_STATE)
        stream = encode_symbols(s, 64 * groups, scratch)
        for g in range(groups):
            if get64(scratch + RANS_PATCHED, g):
                for i in range(64 * g, min(64 * g + 64, count)):
                    if (get64(scratch + RANS_PATCHED, g) >> (i & 63)) & 1:
                        put32(slot + 4, patches, i)
                        patches += 1
        put32(slot, 0, patches)
        at = slot + 4 + 4 * patches
        for i in range(patches):
            put_word(at, i, get_word(job.words, block * RANS_BLOCK + get32(slot + 4, i)))
        at += size * patches
        raw_size, stream_size = groups * 8 * read_masks(s.masks).raw_bits, scratch + RANS_STREAM_END - stream
        move(at, scratch + RANS_WORDS, raw_size)
        move(at + raw_size, scratch + RANS_STATES, _STATE_BYTES)
        move(at + raw_size + _STATE_BYTES, stream, stream_size)
        put32(job.sizes, item, at + raw_size + _STATE_BYTES + stream_size - slot)
        return 0

    @routine
    def decode(job: Decode, item: int, scratch: int) -> int:
        s, block = _read_stream(job.stream), job.start // RANS_BLOCK + item
        f, first = read_masks(s.masks), block * RANS_BLOCK
        count = min(RANS_BLOCK, s.length - first)
        at, end = job.origin + get64(s.offsets, block), job.origin + get64(s.offsets, block + 1)
        if end - at < 4:
            return 1
        groups, patches = groups_of(count), get32(at, 0)
        raw = at + 4 + (4 + size) * patches
        states = raw + groups * 8 * f.raw_bits
        stream_size = end - states - _STATE_BYTES
        if stream_size < 0 or stream_size > 128 * groups:
            return 1
        move(scratch + RANS_STATES, states, _STATE_BYTES)
        move(scratch + RANS_STREAM, states + _STATE_BYTES, stream_size)
        _fill_contexts(s, first, count, scratch + RANS_CONTEXTS)
        if decode_symbols(s, 64 * groups, scratch) != scratch + RANS_STREAM + stream_size:
            return 1
        for lane in range(RANS_LANES):
            if get32(scratch + RANS_STATES, lane) != _LOWEST_STATE:
                return 1
        start, stop = max(job.start, first), min(job.stop, first + count)
        out, direct = job.out + (start - job.start) * size, stop - start == 64 * groups
        words = out if direct else scratch + RANS_WORDS
        join(f, scratch + RANS_SYMBOLS, raw, groups, words, end, 0)
        for i in range(patches):
            position = get32(at + 4, i)
            if position >= count:
                return 1
            put_word(words, position, get_word(at + 4 + 4 * patches, i))
        if not direct:
            move(out, words + (start - first) * size, (stop - start) * size)
        return 0

    @routine
    def sum_scales(job: Scales, item: int, scratch: int) -> int:
        """Sum the symbols of each row and column. They are logarithms, so tiny ones are raised to a floor."""
        f, first = read_masks(job.masks), item * job.rows_per_item
        sums, magnitude = job.column_sums + 4 * item * job.columns, (1 << (8 * size - 1)) - 1
        # The masks and casts let LLVM work in 32-bit lanes.
        shift = f.symbol_shift & (8 * size - 1)
        lowest, floor = types.int32((f.constant & magnitude) >> shift), types.int32(job.floor)
        for row in range(first, min(first + job.rows_per_item, job.rows)):
            words, total = job.words + row * job.columns * size, types.uint32(0)
            for i in range(job.columns):
                symbol = types.int32(((get_word(words, i) & magnitude) >> shift) - lowest)
                symbol = min(max(symbol, floor), types.int32(255))
                put32(sums, i, get32(sums, i) + symbol)
                total = types.uint32(total + symbol)
            put64(job.row_sums, row, total)
        return 0

    return {
        jobs.RANS_COUNT: count_symbols,
        jobs.RANS_ENCODE: encode,
        jobs.RANS_DECODE: decode,
        jobs.RANS_TABLE: _build_table,
        jobs.SCALES: sum_scales,
    }
