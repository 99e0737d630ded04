"""Holds 8-bit copies of a model's matrices on a GPU, while the model writes its own text.

Each token reads every weight, and sending them all each time would take longer than the rest of calibration. A text
that is drawn at random is as good from 8 bits.
"""

from collections.abc import Sequence

import torch

from ptwm_hf import nn
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.source import Source
from ptwm_hf.quantize.weights import Weight

_RESERVE = 3 << 30  # bytes of a GPU that are left for the work
_WINDOW = 1 << 24  # elements converted at a time


class EightBitLayout(Layout):
    """A weight as int8, with a scale for each row."""

    def __init__(self, weight: Weight) -> None:
        values, self._columns = weight.values, weight.values.shape[-1]
        super().__init__(values.dtype, tuple(values.shape), values.device)
        rows = self.numel // self._columns
        self._levels = torch.empty((rows, self._columns), dtype=torch.int8, device=self.device)
        self._scales = torch.empty((rows, 1), dtype=self.dtype, device=self.device)
        for first, last in windows(0, rows, max(_WINDOW // self._columns, 1)):
            part = values.store.read(first * self._columns, last * self._columns).view(-1, self._columns).float()
            self._scales[first:last] = part.abs().amax(1, keepdim=True) / 127
            self._levels[first:last] = (part / self._scales[first:last]).nan_to_num_(0).round_().clamp_(-127, 127)

    @property
    def nbytes(self) -> int:
        return self._levels.nbytes + self._scales.nbytes

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        rows, skipped = slice(start // self._columns, -(-stop // self._columns)), start % self._columns

        def decode(out: torch.Tensor) -> None:
            values = self._levels[rows] * self._scales[rows]
            out.view(-1)[: stop - start] = values.view(-1)[skipped : skipped + stop - start]

        return decode


def values_for_writing(weights: Sequence[Weight]) -> dict[Weight, torch.Tensor]:
    """The values of each weight. Those that would be sent from the host get a copy, for as long as there is room."""
    room = free_memory(weights[0].values.device) - _RESERVE
    values: dict[Weight, torch.Tensor] = {weight: weight.values for weight in weights}
    for weight in weights:
        is_sent = weight.slots[0].tensor.is_cpu and weight.is_wanted and weight.shape.is_roundable
        if is_sent and weight.values.numel() <= room:
            copy = EightBitLayout(weight)
            values[weight], room = nn.adopt(Source(copy)), room - copy.nbytes
    return values


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
