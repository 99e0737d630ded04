"""Packs a band's integers into tiles (see `jobs`), once Python has chosen the order and the widths."""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get32, popcount, put16, put32, routine
from ptwm_hf.codec.language.vector import store
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import BLOCK, EXCESSES, LANES, TILE, WORD_BITS, Pack, PackedBand
from ptwm_hf.layouts.levels.kernels import tiles
from ptwm_hf.layouts.levels.kernels.tiles import BOTH, HALF, PART, PARTS, TOP, WORD, load_words, repeat_word

_LAST_SIZE = len(EXCESSES) - 4


@routine
def _signed(address: int, index: int) -> int:
    return types.int64(types.int32(get32(address, index)))


@routine
def _emit(out: int, count: int, move: int, code: int) -> int:
    if out:
        put16(out, count, code << 8 | move)
    return count + 1


@routine
def _nearest(band: PackedBand, size: int) -> int:
    """The even index of the positive excess that is nearest to `size`."""
    index, stride = 2 * min(size, 12), TILE * TILE
    while index < _LAST_SIZE:
        if 2 * size <= get32(band.excesses, stride * index) + get32(band.excesses, stride * (index + 2)):
            break
        index += 2
    return index


@routine
def _fit(band: PackedBand, number: int, levels: int, out: int) -> int:
    """Turn levels into fields, and list what does not fit at `out`, if any. Returns the number of pairs listed."""
    count = column = 0
    for run in range(2 * band.groups):
        width, fields = tiles.width_of(band, number, run // 2), levels + HALF * run
        half = 1 << width >> 1
        outside = v.bits(v.differs(load_words(fields) + half >> width, 0))
        while outside:
            lane = popcount(~outside & outside - 1)
            outside &= outside - 1
            level, move = _signed(fields, lane), LANES * run + lane // TILE - column
            column += move
            while move > 255:
                count, move = _emit(out, count, 255, 0), move - 255
            while level + half >> width:
                index = _nearest(band, abs(level)) + (level < 0)
                level -= _signed(band.excesses, TILE * TILE * index)
                count, move = _emit(out, count, move, TILE * index + lane % TILE), 0
            put32(fields, lane, level)
        store(fields, load_words(fields) + half)
    return (_emit(out, count, 0, 0) if count & 1 else count) // 2


@routine
def _write_words(band: PackedBand, tile: int, fields: int, scratch: int) -> None:
    number, words = tiles.class_of(band, tile), tiles.words_of(band, tile)
    program = tiles.program_at(band, number, scratch)
    if tiles.is_new(number, scratch):
        tiles.write_program(band, tile, program)
    whole, tail = tiles.whole_words(program), scratch + tiles.TAIL
    store(tail, repeat_word(0))
    for at in range(0, whole, WORD):
        store(words + at, repeat_word(TOP * BOTH))
    for index in range(get32(program, tiles.IN_ALL)):
        part = program + PARTS + PART * index
        word = words + get32(part, 0) if get32(part, 0) < whole else tail
        (shift, done), low = tiles.places_of(part), fields + 2 * HALF * get32(part, 3)
        bits = (load_words(low) >> done & 0xFFFF | load_words(low + HALF) >> done << WORD_BITS) << shift
        store(word, load_words(word) ^ tiles.by_row(bits, bits) & get32(part, 1) * BOTH)
    for plane in range(get32(program, tiles.BITS) >> 2 & 3):
        nibbles = load_words(tail) >> 4 * plane & 15 * BOTH
        store(words + whole + 64 * plane, v.to_bytes(nibbles | nibbles >> 12))


@routine
def pack(job: Pack, item: int, scratch: int) -> int:
    band, per_item = tiles.read_band(job.band), job.blocks_per_item * (BLOCK // TILE)
    levels = tiles.begin(band, scratch)
    for tile in range(item * per_item, min((item + 1) * per_item, (band.rows + TILE - 1) // TILE)):
        fill(levels, 0, 2 * HALF * band.groups)
        for slot in range(min(TILE, band.rows - TILE * tile)):
            row = job.integers + 4 * band.columns * tiles.row_of(band, tile, slot)
            for column in range(band.columns):
                put32(levels, TILE * tiles.place_of(band, column) + slot, get32(row, column))
        number = tiles.class_of(band, tile)
        pairs = _fit(band, number, levels, 0 if job.counts else band.outliers + 4 * get32(band.tiles, 2 * tile + 1))
        if job.counts:
            put32(job.counts, tile, pairs)
        else:
            _write_words(band, tile, levels, scratch)
    return 0


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    return {jobs.PACK: pack}
