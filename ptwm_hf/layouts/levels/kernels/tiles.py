"""What the kernels of packed levels share: a class's program, and a tile as integers (see `jobs`).

A program lists the parts of a column's fields, so that no kernel branches on a width. Each is four 32-bit values:
the word's offset, the part's mask, its lowest bit's place in the word and in the field (a byte each), and its group.
Programs are written to scratch when their class is first met.
"""

from numba import types

from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get8, get16, get32, put8, put32, record_reader, routine
from ptwm_hf.codec.language.vector import store
from ptwm_hf.layouts.levels.jobs import BLOCK, CLASS_BITS, LANES, SORTED_TOGETHER, TILE, WORD_BITS, PackedBand

read_band = record_reader(PackedBand)
load_words, repeat_word = v.loader(types.uint32, 64), v.repeater(types.uint32, 64)
load_column, _widen = v.loader(types.uint32, TILE), v.resizer(types.uint32)
# The lane of each column of half a group. In this order, `by_column` stays within 128 bits, where shuffles are cheap.
LANE_OF = [column // 8 * 8 + column % 8 // 2 + column % 2 * 4 for column in range(LANES)]
# Between [run][row][lane of 8], in which words lie, and [column][row], in which one move or add serves a whole column.
_PLACES = [lane // 8 * 32 + row * 8 + lane % 8 for lane in LANE_OF for row in range(TILE)]
by_column, by_row = v.shuffler(_PLACES), v.shuffler([_PLACES.index(i) for i in range(64)])

TOP = 1 << WORD_BITS - 1
BOTH = 1 << WORD_BITS | 1  # times a word, gives it in both halves of a lane
PART, WORD, HALF = 16, 256, 256  # bytes; the last is of half a group's levels in a tile
# Scratch: a flag for each class, the tile's last word, room for the kernel, the programs, then its large arrays.
TAIL, OWN, _PROGRAMS = 64, 512, 8192
# A program: the counts of parts in whole words, of all parts, and of bits; then the parts.
IN_WORDS, IN_ALL, BITS = range(3)
PARTS, MOST_PARTS = 32, 3  # where they start; and of one field


@routine
def begin(band: PackedBand, scratch: int) -> int:
    """Forget all programs, and return where the kernel's large arrays start."""
    fill(scratch, 0, 1 << CLASS_BITS)
    return program_at(band, band.classes, scratch) + 63 & -64


@routine
def program_at(band: PackedBand, number: int, scratch: int) -> int:
    return scratch + _PROGRAMS + number * (PARTS + MOST_PARTS * PART * band.groups)


@routine
def class_of(band: PackedBand, tile: int) -> int:
    return get32(band.tiles, 2 * tile) & (1 << CLASS_BITS) - 1


@routine
def words_of(band: PackedBand, tile: int) -> int:
    return band.words + (get32(band.tiles, 2 * tile) >> CLASS_BITS << 6)


@routine
def row_of(band: PackedBand, tile: int, slot: int) -> int:
    return (TILE * tile & -BLOCK) + get8(band.order, TILE * tile + slot)


@routine
def place_of(band: PackedBand, column: int) -> int:
    return (column & -SORTED_TOGETHER) + get16(band.places, column)


@routine
def width_of(band: PackedBand, number: int, group: int) -> int:
    return get8(band.widths, number * band.groups + group)


@routine
def write_program(band: PackedBand, tile: int, program: int) -> None:
    """That of the tile's class."""
    number, total = class_of(band, tile), (words_of(band, tile + 1) - words_of(band, tile)) * WORD_BITS // WORD
    at = count = in_words = 0
    for index in range(band.groups):
        group = get32(band.sequences, number * band.groups + index)
        width, done = width_of(band, number, group), 0
        while True:  # once even for a width of 0, so that every group has a part
            shift, part = at & WORD_BITS - 1, program + PARTS + PART * count
            taken = min(width - done, WORD_BITS - shift)
            put32(part, 0, WORD // WORD_BITS * (at - shift))
            put32(part, 1, (1 << taken) - 1 << shift)
            put32(part, 2, done << 8 | shift)
            put32(part, 3, group)
            count += 1
            if at < total & -WORD_BITS:
                in_words = count
            at, done = at + taken, done + taken
            if done == width:
                break
    put32(program, IN_WORDS, in_words)
    put32(program, IN_ALL, count)
    put32(program, BITS, total)


@routine
def is_new(number: int, scratch: int) -> bool:
    """Whether this class is met for the first time."""
    was_met = get8(scratch, number)
    put8(scratch, number, 1)
    return not was_met


@routine
def places_of(part: int) -> tuple[int, int]:
    """In its word, and in its field."""
    return get8(part, 8), get8(part, 9)


@routine
def whole_words(program: int) -> int:
    """The bytes of a tile before its tail."""
    return WORD // WORD_BITS * (get32(program, BITS) & -WORD_BITS)


@routine
def open_tail(program: int, words: int, scratch: int) -> int:
    """Join the tile's planes into a word. Returns what its parts' offsets count from."""
    whole, tail = whole_words(program), repeat_word(TOP * BOTH)
    for plane in range(get32(program, BITS) >> 2 & 3):
        nibbles = _widen(v.load_bytes(words + whole + 64 * plane))
        tail = tail | ((nibbles | nibbles << 12) & 15 * BOTH) << 4 * plane
    store(scratch + TAIL, tail)
    return scratch + TAIL - whole


@routine
def unpack_tile(band: PackedBand, tile: int, out: int, scratch: int) -> None:
    """The tile's levels as int32 [sorted column][row]."""
    number, words = class_of(band, tile), words_of(band, tile)
    program = program_at(band, number, scratch)
    if is_new(number, scratch):
        write_program(band, tile, program)
    tail, in_words = open_tail(program, words, scratch), get32(program, IN_WORDS)
    for index in range(get32(program, IN_ALL)):
        part = program + PARTS + PART * index
        (shift, done), group = places_of(part), get32(part, 3)
        word = load_words((words if index < in_words else tail) + get32(part, 0)) ^ TOP * BOTH
        bits, low = (by_column(word, word) & get32(part, 1) * BOTH) >> shift, out + 2 * HALF * group
        if done:
            store(low, load_words(low) + ((bits & 0xFFFF) << done))
            store(low + HALF, load_words(low + HALF) + (bits >> WORD_BITS << done))
        else:
            half_range = 1 << width_of(band, number, group) >> 1
            store(low, (bits & 0xFFFF) - half_range)
            store(low + HALF, (bits >> WORD_BITS) - half_range)
    for entry in range(2 * get32(band.tiles, 2 * tile + 1), 2 * get32(band.tiles, 2 * tile + 3)):
        out += 4 * TILE * get8(band.outliers, 2 * entry)
        store(out, load_column(out) + load_column(band.excesses + 4 * TILE * get8(band.outliers, 2 * entry + 1)))
