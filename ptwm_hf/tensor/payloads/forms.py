"""Chooses the form in which a blob is held on the CPU."""

from ptwm_hf import limits
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.lossy import Rowwise
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.payloads.levels import LevelsPayload, RowwisePayload

_SHORTEST_ROW = 16  # a shorter one takes more room packed than plain


def of_blob(blob: Blob) -> Payload:
    """The payload of any blob in memory that needs no base."""
    if levels := blob.levels(Engine.default()):
        return LevelsPayload(levels)
    return RowwisePayload(blob.root) if isinstance(blob.root, Rowwise) and is_quick(blob) else HostPayload(blob)


def is_quick(blob: Blob) -> bool:
    """Whether `of_blob` gives a payload that is quick enough to run a model from. Others are encoded again."""
    if isinstance(blob.root, Rowwise):
        return _SHORTEST_ROW <= blob.shape[-1] <= limits.BAND_ELEMENTS
    return bool(blob.levels(Engine.default())) if blob.is_lossy else blob.method == "huffman" and not blob.needs_base
