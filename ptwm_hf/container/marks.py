"""Tells, without parsing it or importing torch, that a file is certainly plain safetensors."""

import os
import re

from ptwm_hf import limits
from ptwm_hf.errors import is_shortage

# Our format's three keys, and the marks of the ptwm and ZipNN packages.
_MARK = re.compile(rb'"(ptwm_hf_|ptwm_compressed_vectors"|znn_compressed_vectors"|__ptwm_payload__"|ptwm-shell")')
_PEEK = 512  # our keys come first, so they are found even if the header's length is damaged


def is_marked(path: str | os.PathLike[str]) -> bool:
    """Whether a file may be compressed, by us or by another package. One that cannot be read is not."""
    try:
        with open(os.fspath(path), "rb") as file:
            head = file.read(_PEEK)
            rest = min(_header_end(head), os.fstat(file.fileno()).st_size) - len(head)
            return has_mark(head) or has_mark(head + file.read(rest))
    except (OSError, TypeError, ValueError) as error:
        if is_shortage(error):
            raise
        return False  # safetensors reports these in its own way


def has_mark(data: bytes) -> bool:
    """As `is_marked`, for a file's bytes or their start."""
    head = data[: _header_end(data)]
    if head.startswith(b"\x89PTWM"):
        return True
    may_have_mark = b"ptwm" in head or b"znn_" in head  # far quicker than the pattern
    return may_have_mark and bool(_MARK.search(head))


def _header_end(head: bytes) -> int:
    end = 8 + int.from_bytes(head[:8], "little")
    return max(end, _PEEK) if end <= 8 + limits.HEADER_BYTES else _PEEK
