"""What the kernels of packed levels share: a class's program, and a tile as integers (see `level_jobs`).

A program lists the parts of a lane's fields, so that no kernel branches on a width. Each is four 32-bit values:
the word's offset, the part's mask, the float that scales the masked word to its place in the field, and the
group's offset in a row of float32. Programs are written to scratch when their class is first met.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import call, fill, get8, get16, get32, put32, record_reader, routine
from ptwm_hf.codec.language.vector import store
from ptwm_hf.codec.level_jobs import BLOCK, CLASS_BITS, GROUP, MAX_BATCH, SORTED_TOGETHER, TILE, PackedBand

read_band = record_reader(PackedBand)
load_words, repeat_word = v.loader(types.uint32, 64), v.repeater(types.uint32, 64)
load_column, _widen = v.loader(types.uint32, TILE), v.resizer(types.uint32)
# Between [row][lane], in which words lie, and [lane][row], in which one move or add serves a whole column.
by_column = v.shuffler([i % TILE * GROUP + i // TILE for i in range(64)])
by_row = v.shuffler([i % GROUP * TILE + i // GROUP for i in range(64)])

TOP = 1 << 31
PART = 16  # bytes
# Scratch: a flag for each class, the tile's last word, room for the kernel, the programs, then its large arrays.
TAIL, OWN, _PROGRAMS = 64, 512, 8192
# A program: the counts of parts in whole words, of all parts, and of bits; a vector for each of a batch; the parts.
IN_WORDS, IN_ALL, BITS = range(3)
CONSTANTS, PARTS = 64, 64 + 64 * MAX_BATCH


@routine
def begin(band: PackedBand, scratch: int) -> int:
    """Forget all programs, and return where the kernel's large arrays start."""
    fill(scratch, 0, 1 << CLASS_BITS)
    return program_at(band, band.classes, scratch) + 63 & -64


@routine
def program_at(band: PackedBand, number: int, scratch: int) -> int:
    return scratch + _PROGRAMS + number * (PARTS + (2 * PART * band.groups + 63 & -64))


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
def write_program(band: PackedBand, number: int, program: int) -> None:
    widths, total = band.widths + number * band.groups, 0
    for group in range(band.groups):
        total += get8(widths, group)
    at = count = in_words = 0
    for group in range(band.groups):
        width, done = get8(widths, group), 0
        while True:  # once even for a width of 0, so that every group has a part
            shift, part = at & 31, program + PARTS + PART * count
            taken = min(width - done, 32 - shift)
            put32(part, 0, 8 * (at - shift))
            put32(part, 1, (1 << taken) - 1 << shift)
            put32(part, 2, 127 + done - shift << 23)
            put32(part, 3, 4 * GROUP * group)
            count += 1
            if at < total & -32:
                in_words = count
            at, done = at + taken, done + taken
            if done == width:
                break
    put32(program, IN_WORDS, in_words)
    put32(program, IN_ALL, count)
    put32(program, BITS, total)


@routine
def half_range(band: PackedBand, number: int, part: int) -> int:
    return 1 << get8(band.widths + number * band.groups, get32(part, 3) // (4 * GROUP)) >> 1


@intrinsic
def _rotated(_: Any, x: Any, counts: Any) -> Any:
    return x(x, counts), lambda c, b, s, a: call(b, "llvm.fshl.v64i32", a[0].type, a[0], a[0], a[1])


@routine
def rotated(x: Any, count: int) -> Any:
    return _rotated(x, repeat_word(count))


@routine
def distance(part: int) -> int:
    """How far left a part moves from its word to its field."""
    return (get32(part, 2) >> 23) - 127


@routine
def open_tail(program: int, words: int, scratch: int) -> int:
    """Join the tile's byte planes into a word. Returns what its parts' offsets count from."""
    whole, tail = 8 * (get32(program, BITS) & -32), repeat_word(TOP)
    for plane in range(get32(program, BITS) >> 3 & 3):
        tail = tail | _widen(v.load_bytes(words + whole + 64 * plane)) << 8 * plane
    store(scratch + TAIL, tail)
    return scratch + TAIL - whole


@routine
def unpack_tile(band: PackedBand, tile: int, out: int, scratch: int) -> None:
    """The tile's levels as int32 [sorted column][row]."""
    number, words = class_of(band, tile), words_of(band, tile)
    program = program_at(band, number, scratch)
    if not get8(scratch, number):
        fill(scratch + number, 1, 1)
        write_program(band, number, program)
    tail, in_words = open_tail(program, words, scratch), get32(program, IN_WORDS)
    levels, group = repeat_word(0), -1
    for index in range(get32(program, IN_ALL)):
        part = program + PARTS + PART * index
        word = load_words((words if index < in_words else tail) + get32(part, 0))
        keep = -1 if get32(part, 3) == group else 0
        levels = (levels & keep) + rotated((word ^ TOP) & get32(part, 1), distance(part))
        group = get32(part, 3)
        centred = levels - half_range(band, number, part)
        store(out + TILE * group, by_column(centred, centred))
    for entry in range(2 * get32(band.tiles, 2 * tile + 1), 2 * get32(band.tiles, 2 * tile + 3)):
        out += 4 * TILE * get8(band.outliers, 2 * entry)
        store(out, load_column(out) + load_column(band.excesses + 4 * TILE * get8(band.outliers, 2 * entry + 1)))
