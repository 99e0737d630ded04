"""Named by pickles of release 0.1.0."""

import torch

from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.host import parse_copy
from ptwm_hf.tensor.payloads.transfer import moved
from ptwm_hf.tensor.storage import Storage


def restore(blob: torch.Tensor, device: str, casts: tuple[torch.dtype, ...], fused: bool) -> Storage:
    return Storage(moved(forms.of_blob(parse_copy(blob)), torch.device(device)), casts, fused)
