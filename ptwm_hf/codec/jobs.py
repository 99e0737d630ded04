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
RANKED_SYMBOLS = FITTED_TIERS * ((1 << MAX_WIDTH) - 1)  # the most that its palettes hold
TIER_ENTRY = 32  # bytes per tier in a `code` array: 16 of palette, then the width
STRIP = 2048  # words that the tiered decoder joins at a time, few enough to stay in the first-level cache

# Each thread's scratch memory. Python allocates it, so its layout is here: each offset follows from the one before.
# For the tiered kernels:
SYMBOL_ROOM = TIER_BLOCK + 192  # a block's symbols, and room for vector moves past the last
TIER_STARTS = 0  # int64 [tier, and then the literals]: where it starts in the blob
TIER_COUNTS = TIER_STARTS + 64  # the same for its number of codes
STRIP_SYMBOLS = TIER_COUNTS + 64  # uint8 [STRIP]
STRIP_WORDS = STRIP_SYMBOLS + STRIP  # [STRIP] words of up to 8 bytes
TIER_SYMBOLS = STRIP_WORDS + 8 * STRIP  # two buffers of SYMBOL_ROOM, which successive tiers swap
_TIER_END = TIER_SYMBOLS + 2 * SYMBOL_ROOM + 256  # the last 256 bytes are left to the decoder's callers
TIER_SCRATCH = -(-_TIER_END // 4096) * 4096  # whole pages, so that what callers put after it stays aligned

# For the survey:
SURVEY_COUNTS = 0  # uint32 [symbol]
SURVEY_KEYS = SURVEY_COUNTS + 4 * 256  # uint32 [symbol], to rank them by
SURVEY_REMAINING = SURVEY_KEYS + 4 * 256  # int64 [rank + 1]: how much of the sample the commoner symbols leave
SURVEY_SCRATCH = SURVEY_REMAINING + 8 * (RANKED_SYMBOLS + 1)

# For the rANS kernels:
RANS_STATES = 0  # uint32 [lane]
RANS_INDICES = RANS_STATES + 4 * RANS_LANES  # uint32 [lane]: the table entry that it needs next
RANS_SPARE = RANS_INDICES + 4 * RANS_LANES  # 64 words of up to 8 bytes
RANS_PATCHED = RANS_SPARE + 8 * 64  # a bit for each word
RANS_CONTEXTS = RANS_PATCHED + RANS_BLOCK // 8  # uint8 [word]
RANS_SYMBOLS = RANS_CONTEXTS + RANS_BLOCK  # uint8 [word]
RANS_STREAM = RANS_SYMBOLS + RANS_BLOCK + 64  # at most a uint16 for each word
RANS_STREAM_END = RANS_STREAM + 2 * RANS_BLOCK
RANS_WORDS = RANS_STREAM_END + 128  # a block's raw bits or its words, of up to 8 bytes
RANS_SCRATCH = RANS_WORDS + 8 * RANS_BLOCK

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
    """`nodes.blocks.Fields`, in the form that kernels read."""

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
    """A sample of `runs` runs of words, `step` words apart, and where to put what is found in it."""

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
    origin: int  # the address that the blob would start at
    start: int
    stop: int
    out: int
    streaming: int  # 1: the words may bypass the cache


class WholeBlob(NamedTuple):
    """A blob whose root is a tiered node, to be verified and decoded in one call."""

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
    """A matrix whose symbols are summed along its rows and columns, to choose its contexts."""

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
SCATTER = Kernel(f"{_KERNELS}.common", "scatter", Scatter)
