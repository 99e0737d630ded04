"""Chooses the form in which a blob is held on the CPU."""

from ptwm_hf.codec.blob import Blob
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload


def of_blob(blob: Blob) -> Payload:
    """The payload of any blob in memory that needs no base."""
    return HostPayload(blob)


def is_quick(blob: Blob) -> bool:
    """Whether `of_blob` gives a payload that is quick enough to run a model from. Others are encoded again."""
    return blob.method == "huffman" and not blob.needs_base and not blob.is_lossy
