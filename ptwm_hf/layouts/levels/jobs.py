"""The layout of levels in the CPU's memory, and the records of its kernels. It is no part of any file.

Entropy-coded levels are too slow to multiply from, so in memory each gets a field of fixed width:

- Columns are sorted by spread, into groups of 32. Rows are sorted within blocks of 64, into tiles of 4, and tiles
  of like spread form a class. A class has one width for each group, and a sequence in which its groups are stored.
- A column's fields follow one another through 16-bit words. A field may continue in the next word, but the sequence
  makes that rare. Columns i and i + 16 of a group are the halves of a 32-bit lane. A word of a tile is
  `[run][row][lane of 8][half]`. Up to three planes follow, with 4 bits of each half of a word that is not full.
  Whole words have their top bit flipped, so that a signed product reads them as unsigned, less a constant.
- A field holds its level plus half its range. From a level that does not fit, the tile's outliers take enough off:
  each is a byte of columns to move on, then a byte with the row and, above it, an index into `EXCESSES`.
"""

from typing import NamedTuple

from ptwm_hf.codec.jobs import Kernel

GROUP, TILE, BLOCK = 32, 4, 64
LANES, WORD_BITS = 16, 16
SORTED_TOGETHER = 1 << 16  # columns, so that a place among them takes 16 bits
CLASS_BITS = 5
WIDEST = 31
MAX_BATCH = 8
DECLINED = 1  # the status of a product whose inputs are out of range
PARTIAL_SUMS = 8  # fixed, so that a result does not depend on the number of threads
_SIZES = [*range(1, 13), 24, 48, *(96 * 3**power for power in range(16))]
EXCESSES = [0, 0, *(sign * size for size in _SIZES for sign in (1, -1)), 0, 0]  # a level may need several
STEPS, CENTRED, ROWWISE = range(3)


class PackedBand(NamedTuple):
    rows: int
    columns: int
    groups: int
    kind: int
    top: int  # the highest level of a ROWWISE band
    classes: int
    widths: int  # uint8 [class, group]
    sequences: int  # uint32 [class, group]
    places: int  # uint16 [column]: where it was sorted to
    order: int  # uint8 [tile, row]: which of its block's rows
    tiles: int  # uint32 [tile + 1, 2]: start in 64 bytes << CLASS_BITS | class; first pair of outliers
    words: int
    outliers: int
    excesses: int  # int32, then float32, [outlier's second byte, row]
    # Padded with zeros to whole blocks and groups. bfloat16 steps and centres; for ROWWISE, float32 minima and maxima.
    row_steps: int
    row_centres: int
    column_steps: int
    column_centres: int


class Pack(NamedTuple):
    band: int
    integers: int
    blocks_per_item: int
    counts: int  # uint32 [tile], to only count the pairs of outliers; else 0


class Unpack(NamedTuple):
    band: int
    first: int  # rows
    last: int
    blocks_per_item: int
    as_integers: int
    past_cache: int  # 1: store past the cache
    out: int


class LevelProduct(NamedTuple):
    band: int
    first: int
    last: int
    blocks_per_item: int
    batch: int
    x: int
    x_stride: int  # in elements, as the next
    out_stride: int
    bias: int  # or 0
    out: int


class ExactProduct(NamedTuple):
    band: int
    first: int
    last: int
    blocks_per_item: int
    batch: int
    done: int  # the matrix's rows before `first`
    rows: int  # of the whole matrix
    strict: int  # always 1; see `tiered.jobs.TierProduct`, whose way to finish a row this shares
    x: int
    bias: int  # or 0
    out: int


def scratch_size(groups: int, classes: int, batch: int) -> int:
    """What any of the kernels needs for so many vectors; see `kernels.tiles`."""
    return 8192 + (groups + 1) * (48 * classes + 512 + (192 * classes + 512) * batch)


PACK = Kernel("ptwm_hf.layouts.levels.kernels.packing", "pack", Pack)
UNPACK = Kernel("ptwm_hf.layouts.levels.kernels.values", "unpack", Unpack)
LEVEL_DOT = Kernel("ptwm_hf.layouts.levels.kernels.products", "dot", LevelProduct)
EXACT_DOT = Kernel("ptwm_hf.layouts.levels.kernels.exact", "dot", ExactProduct)
LEVEL_ROWS = Kernel("ptwm_hf.layouts.levels.kernels.products", "weighted_rows", LevelProduct)
