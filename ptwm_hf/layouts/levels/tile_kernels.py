"""Writes a tile's levels as bytes, and has the routines that all kernels read them back with. `jobs` has the bytes.

Data in scratch:

- A class's part list is written when the class is first met. Its head has three uint32: the number of parts in whole
  words, that of all parts, and the bits of a stream. Each part is four uint32: the offset of its tile word; its mask
  in a word; its lowest bit's place in the word and in the field, a byte each; and its group.
- An unpacked tile is int32 `[position][row]`, so that one load or one addition serves a whole column.

Invariants: every group has at least one part, even at a width of 0. A field's parts are listed from its lowest bits
up, and parts in whole words come before those in the tail.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get8, get16, get32, popcount, put8, put16, put32, record_reader, routine
from ptwm_hf.codec.language.vector import store
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import BLOCK_ROWS, HALF_GROUP, PART_BYTES, TILE_ROWS, WORD_BITS, Pack, PackedBand

for _size in (jobs.part_list_bytes, jobs.large_arrays_at, jobs.tile_bytes):
    routine(_size)  # so that kernels can call it

TOP_BIT = 1 << (WORD_BITS - 1)
BOTH_HALVES = (1 << WORD_BITS) | 1  # a word times this is in both halves of a lane
COLUMN_BYTES = 4 * TILE_ROWS  # of an unpacked tile, as the next
HALF_GROUP_BYTES = HALF_GROUP * COLUMN_BYTES
WORD_PARTS, ALL_PARTS, STREAM_BITS = range(3)  # the head of a part list
OFFSET, MASK, LOW_BITS, GROUP = range(4)  # a part

read_band = record_reader(PackedBand)
load64, _repeat64 = v.loader(types.uint32, 64), v.repeater(types.uint32, 64)
load_column, _widen = v.loader(types.uint32, TILE_ROWS), v.resizer(types.uint32)
# The lane of each column of half a group. In this order, `_by_column` stays within 128 bits, where shuffles are cheap.
LANE_OF = [8 * (column // 8) + (column % 8) // 2 + 4 * (column % 2) for column in range(HALF_GROUP)]
# Between a tile word's [run][row][lane of 8] and an unpacked tile's [column][row].
_IN_WORD = [32 * (lane // 8) + 8 * row + lane % 8 for lane in LANE_OF for row in range(TILE_ROWS)]
_by_column, _by_row = v.shuffler(_IN_WORD), v.shuffler([_IN_WORD.index(i) for i in range(64)])

# Reading a tile


@routine
def open_scratch(band: PackedBand, scratch: int) -> int:
    """Mark all part lists as unwritten, and return where the kernel's large arrays start."""
    fill(scratch, 0, 1 << jobs.CLASS_BITS)
    return scratch + jobs.large_arrays_at(band.groups, band.classes)


@routine
def item_rows(job: Any, band: PackedBand, item: int) -> tuple[int, int]:
    """The item's range of rows. It is in whole blocks, since a block's rows are in another order in its tiles."""
    start = (job.first & -BLOCK_ROWS) + item * job.blocks_per_item * BLOCK_ROWS
    end_of_job = (job.last + BLOCK_ROWS - 1) & -BLOCK_ROWS
    return start, min(start + job.blocks_per_item * BLOCK_ROWS, end_of_job, band.rows)


@routine
def tiles_in(rows: int) -> int:
    return (rows + TILE_ROWS - 1) // TILE_ROWS


@routine
def class_of(band: PackedBand, tile: int) -> int:
    return get32(band.tiles, 2 * tile) & ((1 << jobs.CLASS_BITS) - 1)


@routine
def words_of(band: PackedBand, tile: int) -> int:
    return band.words + jobs.PLANE_BYTES * (get32(band.tiles, 2 * tile) >> jobs.CLASS_BITS)


@routine
def outliers_of(band: PackedBand, tile: int) -> int:
    """The address of the tile's outliers. They end where the next tile's begin."""
    return band.outliers + 4 * get32(band.tiles, 2 * tile + 1)


@routine
def row_of(band: PackedBand, tile: int, slot: int) -> int:
    return ((TILE_ROWS * tile) & -BLOCK_ROWS) + get8(band.row_order, TILE_ROWS * tile + slot)


@routine
def position_of(band: PackedBand, column: int) -> int:
    return (column & -jobs.SORTED_COLUMNS) + get16(band.positions, column)


@routine
def width_of(band: PackedBand, tile_class: int, group: int) -> int:
    return get8(band.widths, tile_class * band.groups + group)


@routine
def part_at(parts: int, index: int) -> int:
    return parts + jobs.LIST_HEAD_BYTES + PART_BYTES * index


@routine
def low_bits_of(part: int) -> tuple[int, int]:
    """The place of the part's lowest bit in its word, and in its field."""
    return get8(part, 4 * LOW_BITS), get8(part, 4 * LOW_BITS + 1)


@routine
def part_list(band: PackedBand, tile: int, scratch: int) -> tuple[int, bool]:
    """The part list of the tile's class, and whether it was written just now."""
    tile_class = class_of(band, tile)
    parts = scratch + jobs.PART_LISTS_AT + tile_class * jobs.part_list_bytes(band.groups)
    is_new = not get8(scratch, tile_class)
    if is_new:
        put8(scratch, tile_class, 1)
        _write_part_list(band, tile, parts)
    return parts, is_new


@routine
def _write_part_list(band: PackedBand, tile: int, parts: int) -> None:
    tile_class = class_of(band, tile)
    stream_bits = (words_of(band, tile + 1) - words_of(band, tile)) * WORD_BITS // jobs.TILE_WORD_BYTES
    bit = count = word_parts = 0
    for index in range(band.groups):
        group = get32(band.sequences, tile_class * band.groups + index)
        width, in_field = width_of(band, tile_class, group), 0
        while True:  # once even for a width of 0
            part, in_word = part_at(parts, count), bit & (WORD_BITS - 1)
            length = min(width - in_field, WORD_BITS - in_word)
            put32(part, OFFSET, jobs.TILE_WORD_BYTES * (bit // WORD_BITS))
            put32(part, MASK, ((1 << length) - 1) << in_word)
            put32(part, LOW_BITS, (in_field << 8) | in_word)
            put32(part, GROUP, group)
            count += 1
            if bit < (stream_bits & -WORD_BITS):
                word_parts = count
            bit, in_field = bit + length, in_field + length
            if in_field == width:
                break
    put32(parts, WORD_PARTS, word_parts)
    put32(parts, ALL_PARTS, count)
    put32(parts, STREAM_BITS, stream_bits)


@routine
def _tail_of(parts: int) -> tuple[int, int]:
    """The offset of a tile's tail, and its number of planes."""
    bits = get32(parts, STREAM_BITS)
    return jobs.TILE_WORD_BYTES * (bits // WORD_BITS), (bits % WORD_BITS) // jobs.PLANE_BITS


@routine
def open_tail(parts: int, words: int, scratch: int) -> int:
    """Join the tile's planes into a tile word in scratch. Returns the address that its parts' offsets count from."""
    (offset, planes), tail = _tail_of(parts), _repeat64(TOP_BIT * BOTH_HALVES)
    for plane in range(planes):
        nibbles = _widen(v.load_bytes(words + offset + jobs.PLANE_BYTES * plane))
        in_halves = (nibbles | (nibbles << 12)) & (15 * BOTH_HALVES)
        tail = tail | (in_halves << (jobs.PLANE_BITS * plane))
    store(scratch + jobs.TAIL_AT, tail)
    return scratch + jobs.TAIL_AT - offset


@routine
def unpack_tile(band: PackedBand, tile: int, out: int, scratch: int) -> None:
    """Write the tile's levels to `out`, as int32 [position][row]."""
    tile_class, words, parts = class_of(band, tile), words_of(band, tile), part_list(band, tile, scratch)[0]
    tail, word_parts = open_tail(parts, words, scratch), get32(parts, WORD_PARTS)
    for index in range(get32(parts, ALL_PARTS)):
        part = part_at(parts, index)
        (in_word, in_field), group = low_bits_of(part), get32(part, GROUP)
        word = load64((words if index < word_parts else tail) + get32(part, OFFSET)) ^ (TOP_BIT * BOTH_HALVES)
        bits = (_by_column(word, word) & (get32(part, MASK) * BOTH_HALVES)) >> in_word
        low = out + 2 * HALF_GROUP_BYTES * group
        high = low + HALF_GROUP_BYTES
        if in_field:
            store(low, load64(low) + ((bits & 0xFFFF) << in_field))
            store(high, load64(high) + ((bits >> WORD_BITS) << in_field))
        else:
            half_range = (1 << width_of(band, tile_class, group)) >> 1
            store(low, (bits & 0xFFFF) - half_range)
            store(high, (bits >> WORD_BITS) - half_range)
    for outlier in range(outliers_of(band, tile), outliers_of(band, tile + 1), 2):
        out += COLUMN_BYTES * get8(outlier, 0)
        store(out, load_column(out) + load_column(band.outlier_values + COLUMN_BYTES * get8(outlier, 1)))


# Packing

_LARGEST_OUTLIER = len(jobs.OUTLIER_VALUES) - 4  # its index; the negative one and two zeros follow


@routine
def _get_signed(address: int, index: int) -> int:
    return types.int64(types.int32(get32(address, index)))


@routine
def _outlier_value(band: PackedBand, index: int) -> int:
    return _get_signed(band.outlier_values, TILE_ROWS * TILE_ROWS * index)


@routine
def _nearest_outlier(band: PackedBand, level: int) -> int:
    """The index of the outlier value that is nearest to `level`. Positive values have the even indices."""
    size = abs(level)
    index = 2 * min(size, jobs.DENSE_OUTLIERS)
    while index < _LARGEST_OUTLIER and 2 * size > _outlier_value(band, index) + _outlier_value(band, index + 2):
        index += 2
    return index + (level < 0)


@routine
def _append_outlier(out: int, count: int, distance: int, code: int) -> int:
    if out:
        put16(out, count, (code << 8) | distance)
    return count + 1


@routine
def _to_fields(band: PackedBand, tile_class: int, levels: int, out: int) -> int:
    """Turn an unpacked tile into fields, and list its outliers at `out`, unless that is 0. Returns their pairs."""
    count = position = 0
    for half_group in range(2 * band.groups):
        width, fields = width_of(band, tile_class, half_group // 2), levels + HALF_GROUP_BYTES * half_group
        half_range = (1 << width) >> 1
        misfits = v.bits(v.differs((load64(fields) + half_range) >> width, 0))
        while misfits:
            lane = popcount(~misfits & (misfits - 1))  # the lowest bit that is set
            misfits &= misfits - 1
            level, distance = _get_signed(fields, lane), HALF_GROUP * half_group + lane // TILE_ROWS - position
            position += distance
            while distance > 255:
                count, distance = _append_outlier(out, count, 255, 0), distance - 255
            while (level + half_range) >> width:
                index = _nearest_outlier(band, level)
                level -= _outlier_value(band, index)
                count, distance = _append_outlier(out, count, distance, TILE_ROWS * index + lane % TILE_ROWS), 0
            put32(fields, lane, level)
        store(fields, load64(fields) + half_range)
    if count % 2:
        count = _append_outlier(out, count, 0, 0)
    return count // 2


@routine
def _write_words(band: PackedBand, tile: int, fields: int, scratch: int) -> None:
    words, parts = words_of(band, tile), part_list(band, tile, scratch)[0]
    (tail_offset, planes), tail = _tail_of(parts), scratch + jobs.TAIL_AT
    store(tail, _repeat64(0))
    for offset in range(0, tail_offset, jobs.TILE_WORD_BYTES):
        store(words + offset, _repeat64(TOP_BIT * BOTH_HALVES))
    for index in range(get32(parts, ALL_PARTS)):
        part = part_at(parts, index)
        word = words + get32(part, OFFSET) if get32(part, OFFSET) < tail_offset else tail
        (in_word, in_field), own = low_bits_of(part), fields + 2 * HALF_GROUP_BYTES * get32(part, GROUP)
        low, high = load64(own) >> in_field, load64(own + HALF_GROUP_BYTES) >> in_field
        bits = ((low & 0xFFFF) | (high << WORD_BITS)) << in_word
        store(word, load64(word) ^ (_by_row(bits, bits) & (get32(part, MASK) * BOTH_HALVES)))
    for plane in range(planes):
        in_halves = (load64(tail) >> (jobs.PLANE_BITS * plane)) & (15 * BOTH_HALVES)
        store(words + tail_offset + jobs.PLANE_BYTES * plane, v.to_bytes(in_halves | (in_halves >> 12)))


@routine
def pack(job: Pack, item: int, scratch: int) -> int:
    """Pack the item's tiles; or with `job.counts`, only count their outliers, for which there is no room yet."""
    band, tiles_per_item = read_band(job.band), job.blocks_per_item * (BLOCK_ROWS // TILE_ROWS)
    levels = open_scratch(band, scratch)
    for tile in range(item * tiles_per_item, min((item + 1) * tiles_per_item, tiles_in(band.rows))):
        fill(levels, 0, jobs.tile_bytes(band.groups))
        for slot in range(min(TILE_ROWS, band.rows - TILE_ROWS * tile)):
            row = job.integers + 4 * band.columns * row_of(band, tile, slot)
            for column in range(band.columns):
                put32(levels, TILE_ROWS * position_of(band, column) + slot, get32(row, column))
        pairs = _to_fields(band, class_of(band, tile), levels, 0 if job.counts else outliers_of(band, tile))
        if job.counts:
            put32(job.counts, tile, pairs)
        else:
            _write_words(band, tile, levels, scratch)
    return 0


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    return {jobs.PACK: pack}
