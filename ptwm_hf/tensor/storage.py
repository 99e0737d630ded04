"""What a compressed tensor and all its views share, as ordinary tensors share a storage."""

import itertools
from typing import Any

import torch

from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload, parse_copy
from ptwm_hf.tensor.payloads.transfer import moved

_tokens = itertools.count()


class Storage:
    """The values are the payload's, converted to each of `casts` in turn. A write swaps the payload."""

    def __init__(self, payload: Payload, casts: tuple[torch.dtype, ...] = (), fused: bool = False) -> None:
        self.payload, self.casts, self.fused = payload, casts, fused
        self.dtype = casts[-1] if casts else payload.dtype
        # Libraries tell tied weights apart by address. This one is unique, and no process can map it,
        # so code that does dereference it crashes rather than read wrong weights.
        self.token = (1 << 62) + (next(_tokens) << 38) % (1 << 62)

    @property
    def is_traced(self) -> bool:
        return False

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = self.payload.read(start, stop)
        for dtype in self.casts:
            values = values.to(dtype)
        return values

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if self.casts:
            out[: stop - start] = self.read(start, stop)
        else:
            self.payload.read_into(start, stop, out)

    def write(self, values: torch.Tensor) -> None:
        self.payload, self.casts = moved(HostPayload.encode(values.view(self.payload.shape)), self.payload.device), ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A new tensor over the bytes, because torch.multiprocessing moves a pickled tensor's memory.
        blob = torch.from_numpy(self.payload.blob())
        return restore, (blob, str(self.payload.device), self.casts, self.fused)


def restore(blob: torch.Tensor, device: str, casts: tuple[torch.dtype, ...], fused: bool) -> Storage:
    return Storage(moved(forms.of_blob(parse_copy(blob)), torch.device(device)), casts, fused)
