"""Reads a file's tensors to a device."""

import torch

from ptwm_hf.container.stored import CodedTensor, StoredTensor


def read_to(stored: StoredTensor, device: torch.device) -> torch.Tensor:
    """Where the device can decode the tensor, only compressed bytes are sent."""
    if device.type not in ("cpu", "meta") and isinstance(stored, CodedTensor):
        from ptwm_hf.tensor.payloads import forms, transfer

        blob = stored.load_blob()
        if forms.is_quick(blob):
            with stored.located:
                payload = transfer.moved(forms.of_blob(blob), device)
            return payload.read(0, payload.numel).view(payload.shape)
    return stored.tensor().to(device)
