"""The bytes of packed levels, and the records and scratch memory of their kernels. None of this is in any file.

Entropy-coded levels are too slow to multiply from, so in memory each level gets a *field* of fixed width.

Order. Columns are sorted by the *spread*, or typical size, of their levels, and cut into *groups* of 32; a column's
*position* is its index after sorting. Rows are sorted within *blocks* of 64, and cut into *tiles* of 4. Tiles of like
spread form a *class*. A class has one field width for each group, and a *sequence* in which its groups are stored.

Words. A tile has 4 x 32 = 128 streams of 16-bit words: one for each row, and each column of a group. A stream holds
one field of each group, in the class's sequence, from the lowest bit up. A field may continue in the next word, but the
sequence makes that rare. One word of every stream makes a *tile word* of 256 bytes, as `[run of 2][row][lane of 8]
[half]`, where columns i and i + 16 of a group are the two halves of a 32-bit lane. The first run has columns 0 to 7, in
lanes 0 4 1 5 2 6 3 7, and the second has columns 8 to 15 likewise. Whole words have their top bit flipped, so that a
signed multiplication reads them as unsigned, less a constant.

Tail. The widths of a class add up to a multiple of 4. What does not fill a last word is stored as up to three *planes*
of 64 bytes, each with 4 bits of every stream: a byte for each lane, whose low 4 bits are its first half's.

Example. With five groups of widths 5, 5, 3, 3 and 4, a stream has its first four fields in bits 0-4, 5-9, 10-12 and
13-15 of one word, and the fifth in a plane. So a tile takes 256 + 64 bytes.

Outliers. A field holds its level plus half its range. A level that does not fit is split into one that does, and one
or more of `OUTLIER_VALUES`. A tile's outliers are listed by position, two bytes each: the positions to move on, then
`index into OUTLIER_VALUES * TILE_ROWS + row`. Index 0 adds nothing, and pads each list to whole pairs.

Parts. A *part* is the share of a field that lies in one word. Kernels first write a *part list* for the class to
scratch, so that they never branch on a width. See `tile_kernels`.
"""

from typing import NamedTuple

from ptwm_hf.codec.jobs import Kernel

GROUP_COLUMNS, TILE_ROWS, BLOCK_ROWS = 32, 4, 64
HALF_GROUP = GROUP_COLUMNS // 2
SORTED_COLUMNS = 1 << 16  # columns are sorted within runs of so many, so that a position takes 16 bits
CLASS_BITS = 5
WORD_BITS, PLANE_BITS, WIDEST_FIELD = 16, 4, 31
TILE_WORD_BYTES = TILE_ROWS * GROUP_COLUMNS * WORD_BITS // 8
PLANE_BYTES = TILE_ROWS * GROUP_COLUMNS * PLANE_BITS // 8
DENSE_OUTLIERS = 12  # every size up to this is among the values
_OUTLIER_SIZES = [*range(1, DENSE_OUTLIERS + 1), 24, 48, *(96 * 3**power for power in range(16))]
# Pairs of a size and its negative. The first pair of zeros gives a small size n the index 2n; the last pads to 64.
OUTLIER_VALUES = [0, 0, *(sign * size for size in _OUTLIER_SIZES for sign in (1, -1)), 0, 0]
assert len(OUTLIER_VALUES) * TILE_ROWS == 256  # an outlier's second byte

MAX_BATCH = 8  # rows of input in one matmul
DECLINED = 1  # the status of a matmul whose inputs are out of range
PARTIAL_SUMS = 8  # of a `WEIGHTED_ROWS` matmul; fixed, so that a result does not depend on the number of threads

# The kinds of band, by the value that a level stands for.
SCALED = 0  # level * row scale * column scale
SHIFTED = 1  # (level + row shift * column shift) * row scale * column scale
ROWWISE = 2  # one of `top` + 1 even steps from the row's minimum to its maximum; level 0 is in the middle


class PackedBand(NamedTuple):
    """A band as kernels see it. Each field from `widths` on is an address."""

    rows: int
    columns: int
    groups: int
    kind: int
    top: int  # the number of intervals in a ROWWISE band
    classes: int
    widths: int  # uint8 [class, group]
    sequences: int  # uint32 [class, group]
    positions: int  # uint16 [column]
    row_order: int  # uint8 [tile, row]: which of its block's rows
    tiles: int  # uint32 [tile + 1, 2]: (start in planes << CLASS_BITS) | class; first pair of outliers
    words: int
    outliers: int
    outlier_values: int  # int32, then float32, [outlier's second byte, row]: its value in its row, and else 0
    # These are bfloat16, padded with zeros to whole blocks and groups. The shifts' addresses are 0 in a SCALED band.
    # In a ROWWISE band the first two are the rows' minima and maxima, as float32, and the last two are all ones.
    row_scales: int
    row_shifts: int
    column_scales: int
    column_shifts: int


class Pack(NamedTuple):
    band: int
    integers: int  # int32 [row, column]
    blocks_per_item: int
    counts: int  # uint32 [tile], to only count the pairs of outliers; else 0


class Unpack(NamedTuple):
    band: int
    first: int  # rows
    last: int
    blocks_per_item: int
    as_integers: int  # 1: write int32 levels, and not values
    past_cache: int  # 1: store past the cache
    out: int = 0  # given with each launch


class FusedMatmul(NamedTuple):
    band: int
    first: int  # rows
    last: int
    blocks_per_item: int
    batch: int
    # These are given with each launch.
    x: int = 0
    x_stride: int = 0  # in elements, as the next
    out_stride: int = 0
    bias: int = 0  # 0 for none
    out: int = 0


class ExactMatmul(NamedTuple):
    """It finishes a row as the tiered layout's kernels do, so the fields from `batch` on have the names of theirs."""

    band: int
    first: int  # rows
    last: int
    blocks_per_item: int
    batch: int
    done: int  # the matrix's rows before `first`
    rows: int  # of the whole matrix
    strict: int = 1  # decline a result in whose bits torch might differ
    # These are given with each launch.
    x: int = 0
    bias: int = 0  # 0 for none
    out: int = 0


_PACKAGE = "ptwm_hf.layouts.levels"
PACK = Kernel(f"{_PACKAGE}.tile_kernels", "pack", Pack)
PACK_VARIANT = "int32"  # that of every other kernel is the dtype of its floats
UNPACK = Kernel(f"{_PACKAGE}.decode_kernels", "unpack", Unpack)
LEVEL_DOT = Kernel(f"{_PACKAGE}.fused_kernels", "dot", FusedMatmul)
WEIGHTED_ROWS = Kernel(f"{_PACKAGE}.fused_kernels", "weighted_rows", FusedMatmul)
EXACT_DOT = Kernel(f"{_PACKAGE}.exact_kernels", "dot", ExactMatmul)

# A thread's scratch memory holds, in this order: a byte for each class, which says whether its part list is written;
# the current tile's tail, as a tile word; the kernel's small arrays; a part list for each class; its large arrays.
# The kernels find their places with the functions below, so sizes and addresses cannot disagree.
TAIL_AT, SMALL_ARRAYS_AT, PART_LISTS_AT = 64, 512, 8192
LIST_HEAD_BYTES, PART_BYTES = 32, 16
MOST_PARTS = 3  # of a field, since 31 bits can touch three words
LIMBS, LIMB_NOTE_BYTES = 2, 8  # see `fused_kernels`


def part_list_bytes(groups: int) -> int:
    return LIST_HEAD_BYTES + MOST_PARTS * PART_BYTES * groups


def large_arrays_at(groups: int, classes: int) -> int:
    return (PART_LISTS_AT + classes * part_list_bytes(groups) + 63) & -64


def tile_bytes(groups: int) -> int:
    """The size of a tile's levels as int32, or of a float32 for each."""
    return 4 * TILE_ROWS * GROUP_COLUMNS * groups


def term_list_bytes(groups: int) -> int:
    return LIST_HEAD_BYTES + LIMBS * MOST_PARTS * PART_BYTES * groups


def term_lists_at(groups: int) -> int:
    """Where a prepared input's term lists start: after its floats, and the integers and notes of its limbs."""
    return groups * (4 * GROUP_COLUMNS + LIMBS * (2 * GROUP_COLUMNS + LIMB_NOTE_BYTES))


def prepared_input_bytes(groups: int, classes: int) -> int:
    """The size of one row of input for `LEVEL_DOT`. Each class has a term list, and as much again for its extras."""
    return (term_lists_at(groups) + classes * 2 * term_list_bytes(groups) + 63) & -64


def scratch_bytes(kernel: Kernel, groups: int, classes: int, batch: int = 0) -> int:
    """The scratch memory that one thread of `kernel` needs, for `batch` rows of input."""
    if kernel is LEVEL_DOT:
        large_arrays = batch * prepared_input_bytes(groups, classes)
    elif kernel is WEIGHTED_ROWS:  # a tile, and its sums for each input
        large_arrays = (1 + batch) * tile_bytes(groups)
    elif kernel is EXACT_DOT:  # a tile as int16; and four bytes a column for offsets, scales, shifts and each input
        large_arrays = tile_bytes(groups) // 2 + (3 + batch) * 4 * GROUP_COLUMNS * groups
    else:
        large_arrays = tile_bytes(groups)
    return large_arrays_at(groups, classes) + large_arrays
