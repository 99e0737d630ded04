"""Compressed values in a device's memory."""

from types import ModuleType

import numpy as np
import torch

from ptwm_hf.backends import choice
from ptwm_hf.backends.device_stream import DeviceStream
from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER, bytes_of
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload


class DevicePayload(Payload):
    def __init__(self, stream: DeviceStream, dtype: torch.dtype, shape: tuple[int, ...], backend: ModuleType) -> None:
        super().__init__(dtype, shape, stream.blob.device)
        self.stream, self.backend = stream, backend

    @classmethod
    def upload(cls, payload: Payload, device: torch.device, backend: str | None = None) -> "DevicePayload":
        stream = (payload.stream if isinstance(payload, DevicePayload) else stream_of(payload)).to(device)
        return cls(stream, payload.dtype, payload.shape, choice.for_device(stream.blob.device, backend))

    @property
    def nbytes(self) -> int:
        return self.stream.nbytes

    def blob(self) -> np.ndarray:
        return bytes_of(self.stream.blob)

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside a tensor of {self.numel}")
        if stop > start:
            word = self.stream.fields.word
            per_element = self.dtype.itemsize // word
            words = out.view(-1).view(SAME_SIZE_INTEGER[word])
            self.backend.decode(self.stream, start * per_element, stop * per_element, words)

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        if not matrix.transposed or len(x) > getattr(self.backend, "MAX_BATCH", 0):
            return None
        if self.dtype not in (torch.bfloat16, torch.float16, torch.float32) or self.stream.fields.word != x.itemsize:
            return None
        sums = self.backend.product(self.stream, matrix.start, matrix.outputs, x.contiguous())
        return (sums if bias is None else sums + bias).to(x.dtype)


def stream_of(payload: Payload) -> DeviceStream:
    if not (isinstance(payload, HostPayload) and payload.stream):
        payload = HostPayload.encode(payload.read(0, payload.numel).view(payload.shape), for_device=True)
    assert payload.stream
    return DeviceStream.build(torch.from_numpy(payload.data), payload.stream.node, Engine.default())
