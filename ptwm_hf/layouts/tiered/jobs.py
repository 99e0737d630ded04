"""The record of the kernels that multiply straight from a tiered blob, and the sizes that both sides rely on."""

from typing import NamedTuple

from ptwm_hf.codec.jobs import Kernel

MAX_BATCH = 8
CHAIN_ROWS = 32  # summed side by side
CHAIN_STEP = 512  # columns past the last multiple of this form a chain of their own
MALFORMED, DOUBTFUL = 1, 2  # statuses of a product


class TierProduct(NamedTuple):
    start: int  # the matrix's first word
    rows: int
    columns: int
    rows_per_item: int
    batch: int
    strict: int  # 1: answer DOUBTFUL where the result could depend on more than the order of the sums
    chain: int  # columns in a chain; for CHAINED_DOT only
    # The rest differ between products of one shape.
    stream: int
    origin: int
    x: int
    bias: int  # or 0
    out: int


_PACKAGE = "ptwm_hf.layouts.tiered"
DOT = Kernel(f"{_PACKAGE}.kernels", "dot", TierProduct)
CHAINED_DOT = Kernel(f"{_PACKAGE}.chain_kernels", "dot", TierProduct)
WEIGHTED_ROWS = Kernel(f"{_PACKAGE}.kernels", "weighted_rows", TierProduct)
