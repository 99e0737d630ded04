"""Reads a file's tensors to a device."""

import torch

from ptwm_hf.backends import choice
from ptwm_hf.container.stored import CodedTensor, StoredTensor

_SMALLEST_SENT = 1 << 20  # bytes; less is copied in the time that a kernel takes to launch


def read_to(stored: StoredTensor, device: torch.device) -> torch.Tensor:
    """Where the device decodes quickly, only compressed bytes are sent. Elsewhere the CPU decodes."""
    if isinstance(stored, CodedTensor) and stored.size >= _SMALLEST_SENT and choice.decodes_quickly(device):
        from ptwm_hf.tensor.payloads import forms, transfer

        blob = stored.load_blob()
        if not blob.needs_base:
            with stored.located:
                payload = transfer.sent(forms.of_blob(blob), device)
            return payload.read(0, payload.numel).view(payload.shape)
    return stored.tensor().to(device)
