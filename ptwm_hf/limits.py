"""What a file may declare. Each limit is checked before anything of that size is allocated."""

import math
from collections.abc import Sequence

from ptwm_hf.errors import CorruptCheckpointError

HEADER_BYTES = 100_000_000  # safetensors' own limit
TENSORS = 250_000
RANK = 32
JSON_DEPTH = 32
JSON_VALUES = 4_000_000
TENSOR_BYTES = 1 << 37
FILE_BYTES = 1 << 42
NODE_DEPTH = 4
BASE_CHAIN = 8
BANDS = 1 << 16
BAND_ELEMENTS = 1 << 24


def check(what: str, value: int, limit: int) -> None:
    """Refuse a file whose `value` is above the limit."""
    if value > limit:
        raise CorruptCheckpointError(f"{what} is {value:,}, above the limit of {limit:,}")


def element_count(shape: Sequence[int], element_bytes: int) -> int:
    """Return the number of elements in `shape`, once it is known to be within the limits."""
    check("the rank", len(shape), RANK)
    count = math.prod(shape)
    # An empty tensor's other dimensions still have to fit torch's 64-bit strides.
    extent = count or math.prod(max(size, 1) for size in shape)
    check("the decoded size in bytes", extent * element_bytes, TENSOR_BYTES if count else 1 << 62)
    return count
