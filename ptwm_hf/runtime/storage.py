"""Named by pickles of release 0.1.0."""

import torch

from ptwm_hf.codec.blob import parse_bytes
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.tensors import bytes_of
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.storage import Storage


def restore(blob: torch.Tensor, device: str, casts: tuple[torch.dtype, ...], fused: bool) -> Storage:
    parsed = parse_bytes(bytes_of(blob).copy(), Engine.default())  # a copy cannot change once it is verified
    return Storage(Source(choice.of_blob(parsed)).to(torch.device(device), Role(fused)), casts, Role(fused))
