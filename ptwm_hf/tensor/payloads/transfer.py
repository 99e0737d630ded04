"""Moves payloads between devices."""

import torch

from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.device import DevicePayload
from ptwm_hf.tensor.payloads.host import parse_copy


def moved(payload: Payload, device: torch.device, non_blocking: bool = False) -> Payload:
    if device == payload.device:
        return payload
    if device.type == "cpu":
        return forms.of_blob(parse_copy(torch.from_numpy(payload.blob())))
    return DevicePayload.upload(payload, device)
