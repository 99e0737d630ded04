"""The weights to round, and what stands in for them while the model is calibrated."""

import contextlib
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ptwm_hf import limits, nn
from ptwm_hf.codec.levels import DTYPES, matrix_columns
from ptwm_hf.codec.views import extent
from ptwm_hf.errors import PtwmError
from ptwm_hf.tensor.view import is_kept

_FEWEST, _SHORTEST_ROW = 256, 8  # below these, steps cost what rounding saves


class Layout(NamedTuple):
    """A weight's elements as [matrices, rows, columns]. A Linear's inputs are its columns, a Conv1D's its rows."""

    matrices: int
    rows: int
    columns: int
    takes_rows: bool = False

    @property
    def inputs(self) -> int:
        return self.rows if self.takes_rows else self.columns

    @property
    def outputs(self) -> int:
        return self.columns if self.takes_rows else self.rows

    @property
    def is_roundable(self) -> bool:
        fits = self.columns <= limits.BAND_ELEMENTS and self.matrices <= limits.BANDS
        return fits and self.rows > 1 and self.columns >= _SHORTEST_ROW and math.prod(self[:3]) >= _FEWEST


@dataclass(eq=False)
class Weight:
    """A floating-point parameter, with the places that hold it. `values` is an ordinary contiguous tensor."""

    name: str
    values: torch.Tensor
    slots: list[nn.Slot] = field(default_factory=list)
    is_wanted: bool = True  # for rounding
    is_in_range: bool = True
    seen_as: Layout | None = None

    @property
    def layout(self) -> Layout:
        columns = matrix_columns(self.values.shape)
        return self.seen_as or Layout(1, self.values.numel() // columns, columns)

    def matrix(self, number: int) -> torch.Tensor:
        """As [outputs, inputs]."""
        stored = self.values.detach().view(self.layout[:3])[number]
        return stored.t() if self.layout.takes_rows else stored


def weights_of(model: torch.nn.Module, excluded: Collection[str] | None) -> list[Weight]:
    """One for each floating-point parameter; tied ones are one. Non-finite elements of a matrix read as zero."""
    tied: dict[object, list[nn.Slot]] = {}
    for slot in nn.slots(model):
        tensor = slot.tensor
        if slot.module is not None and tensor.is_meta:
            raise PtwmError(f"{slot.name!r} is offloaded or not loaded; calibration needs the whole model in memory")
        is_plain = type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided
        if slot.module is not None and (is_plain or is_kept(tensor)) and tensor.dtype in DTYPES and tensor.numel():
            start = (tensor.store.token, tensor.storage_offset()) if is_kept(tensor) else tensor.data_ptr()
            tied.setdefault((tensor.device, start, tensor.shape, tensor.stride()), []).append(slot)
    adapters, weights = nn.adapter_prefixes(model), []
    for slots in tied.values():
        values = nn.plain(slots[0].tensor.detach()).contiguous()
        is_spared = any(nn.is_excluded(slot, excluded) or slot.name.startswith(adapters) for slot in slots)
        is_in_range = values.dim() < 2 or has_range(values)
        values = values if is_in_range else values.nan_to_num(0, 0, 0)
        values = values.clone() if values.is_inference() else values
        weights.append(Weight(slots[0].name, values, slots, values.dim() > 1 and not is_spared, is_in_range))
    _spare_overlapping(weights)
    return weights


def has_range(values: torch.Tensor) -> bool:
    """Whether they are finite, and neither too small nor too large for steps, or to be rounded up."""
    low, high = map(float, values.aminmax())
    return low == high == 0 or 2.0**-24 <= max(high, -low) <= min(2.0**32, torch.finfo(values.dtype).max / 4)


def _spare_overlapping(weights: list[Weight]) -> None:
    """Different views of one memory would be rounded apart."""
    reach: tuple[str, int, Weight | None] = ("", 0, None)
    for weight in sorted(weights, key=lambda weight: place_of(weight.slots[0].tensor)):
        tensor = weight.slots[0].tensor
        (device, start), size = place_of(tensor), extent(tensor.shape, tensor.stride()) * tensor.itemsize
        if reach[2] and (device, start) < reach[:2]:
            weight.is_wanted = reach[2].is_wanted = False
        if (device, start + size) > reach[:2]:
            reach = (device, start + size, weight)


def place_of(tensor: torch.Tensor) -> tuple[str, int]:
    if is_kept(tensor):
        return f"kept {tensor.store.token}", int(tensor.storage_offset()) * tensor.itemsize
    return str(tensor.device), tensor.data_ptr()


@contextlib.contextmanager
def standing_in(model: torch.nn.Module, weights: list[Weight]) -> Iterator[None]:
    """The model in evaluation mode, with parameters of our own, which take part in autograd and get no gradients."""
    modes = {module: module.training for module in model.modules()}
    originals = [(slot, slot.tensor) for weight in weights for slot in weight.slots]
    try:
        model.eval()
        for weight in weights:
            stand_in = torch.nn.Parameter(weight.values, requires_grad=weight.values.dim() > 1)
            for slot in weight.slots:
                slot.table[slot.key] = stand_in
        yield
    finally:
        for slot, original in originals:
            slot.table[slot.key] = original
        for module, is_training in modes.items():
            module.training = is_training
