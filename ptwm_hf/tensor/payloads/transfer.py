"""Moves payloads between devices."""

import numpy as np
import torch

from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.device import DevicePayload
from ptwm_hf.tensor.payloads.host import HostPayload, parse_copy


def moved(payload: Payload, device: torch.device, non_blocking: bool = False) -> Payload:
    if device == payload.device:
        return payload
    if device.type == "cpu":
        return forms.of_blob(parse_copy(torch.from_numpy(payload.blob())))
    return DevicePayload.upload(payload, device)


def pinned(payload: Payload) -> Payload:
    """The values of a payload on the CPU, in page-locked memory, from which a move need not block."""
    if is_pinned(payload):
        return payload
    return forms.of_blob(Blob(MemoryPages(_pinned_copy(payload.blob()), Engine.default(), verified=True)))


def is_pinned(payload: Payload) -> bool:
    return (
        isinstance(payload, HostPayload) and payload.data.flags.writeable and torch.from_numpy(payload.data).is_pinned()
    )


def _pinned_copy(data: np.ndarray) -> np.ndarray:
    return torch.from_numpy(data.copy()).pin_memory().numpy()
