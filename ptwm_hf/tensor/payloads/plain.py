"""Values that are not compressed for now, because something may write to them."""

import numpy as np
import torch

from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload

_COMPARED = 1 << 20  # elements at a time


class PlainPayload(Payload):
    """The one payload that changes, so only its storage may hold on to it. `values` is flat."""

    def __init__(self, values: torch.Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(values.dtype, shape, values.device)
        self.values = values

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        out.view(-1)[: stop - start] = self.values[start:stop]

    def blob(self) -> np.ndarray:
        return self.encoded().blob()

    def encoded(self) -> HostPayload:
        return HostPayload.encode(self.values.view(self.shape))

    def is_aliased(self) -> bool:
        """Whether any other tensor lies in this memory. The two users that remain are `values` and the storage."""
        storage = self.values.untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) > 2

    def equals(self, other: Payload, casts: tuple[torch.dtype, ...]) -> bool:
        for start in range(0, self.numel, _COMPARED):
            stop = min(start + _COMPARED, self.numel)
            theirs = cast(other.read(start, stop), casts)
            if not torch.equal(self.values[start:stop].view(torch.uint8), theirs.view(torch.uint8)):
                return False
        return True


def cast(values: torch.Tensor, casts: tuple[torch.dtype, ...]) -> torch.Tensor:
    for dtype in casts:
        values = values.to(dtype)
    return values
