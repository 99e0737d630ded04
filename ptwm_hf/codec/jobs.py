"""The records that Python hands to kernels, and the sizes that both sides rely on.

Every field is a 64-bit integer. Fields named for an array hold its address.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

# Fixed by the format.
PAGE = 32768  # bytes under one checksum
TIER_BLOCK = 32768  # words
MAX_TIERS = 6
MAX_WIDTH = 4  # bits of a code in one tier
RANS_BLOCK = 131072  # words
RANS_BITS = 12
RANS_LANES = 64
SPARSE_SEGMENT = 65536  # words

FITTED_TIERS = 4  # the most that the encoder uses
TIER_ENTRY = 32  # bytes per tier in a `code` array: 16 of palette, then the width
TIER_SCRATCH = 3 * TIER_BLOCK
RANS_SCRATCH = 16 * RANS_BLOCK

Job = TypeVar("Job", bound=tuple[int, ...])


@dataclass(frozen=True, eq=False)
class Kernel(Generic[Job]):
    """Ties a function of the module `library` to its record, for its callers and for the compiler."""

    library: str
    name: str
    job: type[Job]


class Control(NamedTuple):
    """Precedes every job in memory, and is shared by its threads."""

    next_share: int
    next_worker: int
    status: int
    items: int
    shares: int
    scratch: int
    scratch_size: int
    team_rank: int  # omp_get_thread_num and omp_get_num_threads, or 0 outside OpenMP
    team_size: int


class FieldMasks(NamedTuple):
    low_shift: int
    low_bits: int
    low_mask: int
    symbol_shift: int
    symbol_mask: int
    high_shift: int
    high_mask: int
    raw_bits: int
    lost_mask: int  # the bits that no field holds
    constant: int
    is_bfloat16: int  # the usual split of bfloat16, which has a shortcut


class Checksum(NamedTuple):
    data: int
    size: int
    sums: int
    verify: int  # 1: compare with `sums`; 0: fill them in


class Concatenate(NamedTuple):
    slots: int
    slot_size: int
    offsets: int
    out: int


class Read(NamedTuple):
    pread: int
    descriptor: int
    offset: int
    size: int
    per_item: int
    out: int


class Survey(NamedTuple):
    words: int
    runs: int
    step: int
    run_length: int
    constant: int
    symbol_shift: int
    symbol_mask: int
    findings: int
    palette: int


class Findings(NamedTuple):
    varying: int  # bits
    always: int  # bits that are set in every word
    zeros: int
    repeats: int  # words equal to the one before
    bits: int  # that the sample's symbols take in the fitted code
    widths: int  # a byte each


class TierEncode(NamedTuple):
    masks: int
    code: int
    tiers: int
    words: int
    length: int
    first_block: int
    slots: int
    slot_size: int
    sizes: int


class TierStream(NamedTuple):
    masks: int
    code: int
    tiers: int
    length: int  # words in the whole stream
    offsets: int  # block k lies from origin + offsets[k] to origin + offsets[k + 1]


class Decode(NamedTuple):
    stream: int  # a TierStream or RansStream
    origin: int
    start: int
    stop: int
    out: int
    streaming: int  # 1: the words may bypass the cache


class WholeBlob(NamedTuple):
    masks: int
    widths: int  # a byte each
    length: int
    palette: int  # this and the next are offsets in the blob
    sizes: int
    blob: int
    body: int  # its size
    end: int  # of the node
    blocks_per_item: int
    out: int


class RansStream(NamedTuple):
    masks: int
    table: int
    table_mask: int
    length: int
    offsets: int
    # A word's context is row_contexts[row] + column_contexts[column], or contexts[word], or 0.
    columns: int
    row_contexts: int
    column_contexts: int
    contexts: int


class RansEncode(NamedTuple):
    stream: int
    words: int
    first_block: int
    slots: int
    slot_size: int
    sizes: int


class RansCount(NamedTuple):
    stream: int
    words: int
    blocks_per_item: int
    most: int  # words counted in each block
    counts: int  # int64 [item, table, symbol]


class RansTable(NamedTuple):
    low: int  # uint8 [table, symbol]: the two bytes of each frequency
    high: int
    out: int


class Scales(NamedTuple):
    masks: int
    words: int
    rows: int
    columns: int
    rows_per_item: int
    floor: int
    row_sums: int  # int64 [row]
    column_sums: int  # uint32 [item, column]


class Scatter(NamedTuple):
    kinds: int
    length: int
    values: int
    firsts: int  # int64 [segment + 1]: each segment's first value
    out: int


_KERNELS = "ptwm_hf.codec.kernels"
CHECKSUM = Kernel(f"{_KERNELS}.common", "checksum", Checksum)
CONCATENATE = Kernel(f"{_KERNELS}.common", "concatenate", Concatenate)
READ = Kernel(f"{_KERNELS}.common", "read", Read)
SURVEY = Kernel(f"{_KERNELS}.tiered", "survey", Survey)
TIER_ENCODE = Kernel(f"{_KERNELS}.tiered", "encode", TierEncode)
TIER_DECODE = Kernel(f"{_KERNELS}.tiered", "decode", Decode)
DECODE_WHOLE = Kernel(f"{_KERNELS}.tiered", "decode_whole", WholeBlob)
RANS_COUNT = Kernel(f"{_KERNELS}.rans", "count", RansCount)
RANS_ENCODE = Kernel(f"{_KERNELS}.rans", "encode", RansEncode)
RANS_DECODE = Kernel(f"{_KERNELS}.rans", "decode", Decode)
RANS_TABLE = Kernel(f"{_KERNELS}.rans", "table", RansTable)
SCALES = Kernel(f"{_KERNELS}.rans", "scales", Scales)
SCATTER = Kernel(f"{_KERNELS}.sparse", "scatter", Scatter)
