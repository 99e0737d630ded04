"""Lists the weights to round. Each is read from where it lies, a part at a time, onto the device that does the work."""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ptwm_hf import limits, nn
from ptwm_hf.codec.levels import DTYPES, matrix_columns
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import extent
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.layouts.base import Decoder, Layout, Table
from ptwm_hf.layouts.device.layout import decode_to
from ptwm_hf.layouts.joined import join, segments_of
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.storage import Casts, Storage
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import is_kept

_FEWEST_ELEMENTS, _SHORTEST_ROW = 256, 8  # below these, scales cost what rounding saves
_WINDOW = 1 << 22  # elements that a survey reads at a time


class MatrixShape(NamedTuple):
    """A weight's elements as [matrices, rows, columns]. A Linear's inputs are its columns, a Conv1D's its rows."""

    matrices: int
    rows: int
    columns: int
    inputs_first: bool = False

    @property
    def inputs(self) -> int:
        return self.rows if self.inputs_first else self.columns

    @property
    def outputs(self) -> int:
        return self.columns if self.inputs_first else self.rows

    @property
    def is_roundable(self) -> bool:
        fits = self.columns <= limits.BAND_ELEMENTS and self.matrices <= limits.BANDS
        return fits and self.rows > 1 and self.columns >= _SHORTEST_ROW and math.prod(self[:3]) >= _FEWEST_ELEMENTS


class StreamedLayout(Layout):
    """Values that count as on `device`, but stay where they are. Each read sends just what it needs."""

    nbytes = 0

    def __init__(self, values: Layout, device: torch.device) -> None:
        super().__init__(values.dtype, values.shape, device)
        self._values = values

    def decode(self, start: int, stop: int, out: torch.Tensor | None = None) -> torch.Tensor:
        if self._values.device == self.device:
            return self._values.decode(start, stop, out)
        sent = decode_to(self._values, start, stop, self.device)
        if out is None:
            return sent
        out.view(-1)[: stop - start] = sent
        return out

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        return lambda out: self.decode(start, stop, out)

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        return self._values.gather(table, indices.to(self._values.device)).to(self.device)


def streamed(tensor: torch.Tensor, device: torch.device) -> CompressedTensor:
    """Make a contiguous kept tensor on `device` that reads the values of `tensor`. A write does not reach those."""
    casts: Casts = ()
    if is_kept(tensor) and tensor.is_contiguous() and tensor.dtype == tensor.store.dtype:
        (source, casts), start = tensor.store.snapshot(), int(tensor.storage_offset())
        values = join(segments_of(source, start, start + tensor.numel()), tuple(tensor.shape)).values()
    else:
        values = PlainLayout.of(nn.plain(tensor.detach()))
    return CompressedTensor.over(Storage(Source(StreamedLayout(values, device)), casts), tensor.shape)


@dataclass(eq=False)
class Weight:
    """A floating-point parameter, with the places that hold it. `values` is `streamed`, and is never written to."""

    name: str
    values: CompressedTensor
    slots: list[nn.Slot] = field(default_factory=list)
    is_wanted: bool = True  # for rounding
    is_in_range: bool = True
    seen_as: MatrixShape | None = None  # in its first use

    @property
    def shape(self) -> MatrixShape:
        columns = matrix_columns(self.values.shape)
        return self.seen_as or MatrixShape(1, self.values.numel() // columns, columns)

    def read(self, matrix: int, first: int, last: int) -> torch.Tensor:
        """Read outputs `first` to `last` of a matrix, as an ordinary tensor [outputs, inputs]."""
        _, rows, columns, inputs_first = self.shape
        start = matrix * rows * columns
        if inputs_first:
            return self.values.store.read(start, start + rows * columns).view(rows, columns).t()[first:last]
        return self.values.store.read(start + first * columns, start + last * columns).view(-1, columns)

    def in_parts(self, matrix: int) -> Iterator[torch.Tensor]:
        """Yield all outputs of a matrix, in order, a few at a time and as float32."""
        shape = self.shape
        at_once = shape.outputs if shape.inputs_first else max(_WINDOW // shape.inputs, 1)
        for first, last in windows(0, shape.outputs, at_once):
            yield self.read(matrix, first, last).float()

    def mean_squares(self, matrix: int) -> torch.Tensor:
        """Compute the mean square of each output's weights."""
        return torch.cat([part.square().mean(1) for part in self.in_parts(matrix)])


def weights_of(model: torch.nn.Module, excluded: Collection[str] | None, device: torch.device | None) -> list[Weight]:
    """List the floating-point parameters; tied ones are one. Without a `device`, each is read onto its own.

    Non-finite elements of a matrix read as zero, so that the other weights can still be calibrated.
    """
    tied: dict[object, list[nn.Slot]] = {}
    for slot in nn.slots(model):
        tensor = slot.tensor
        if slot.module is not None and tensor.is_meta:
            raise PtwmError(
                f"{slot.name!r} is offloaded or not loaded. For a model larger than memory, use compress_checkpoint"
            )
        is_plain = type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided
        if slot.module is not None and (is_plain or is_kept(tensor)) and tensor.dtype in DTYPES and tensor.numel():
            tied.setdefault((place_of(tensor), tensor.shape, tensor.stride()), []).append(slot)
    adapters, weights = nn.adapter_prefixes(model), []
    for slots in tied.values():
        tensor = slots[0].tensor
        is_spared = any(nn.is_excluded(slot, excluded) or slot.name.startswith(adapters) for slot in slots)
        in_range = tensor.dim() < 2 or is_in_range(tensor)
        finite = tensor if in_range else nn.plain(tensor.detach()).nan_to_num(0, 0, 0)
        values = streamed(finite, device or tensor.device)
        weights.append(Weight(slots[0].name, values, slots, tensor.dim() > 1 and not is_spared, in_range))
    _spare_overlapping(weights)
    return weights


def is_in_range(tensor: torch.Tensor) -> bool:
    """Whether its values are finite, and neither too small nor too large for scales, or to be rounded up."""
    store = streamed(tensor, tensor.device).store
    peaks = [store.read(start, stop).abs().max() for start, stop in windows(0, tensor.numel(), _WINDOW)]
    peak = float(torch.stack(peaks).max())
    return peak == 0 or 2.0**-24 <= peak <= min(2.0**32, torch.finfo(tensor.dtype).max / 4)


def _spare_overlapping(weights: list[Weight]) -> None:
    """Leave different views of one memory exact: they would be rounded apart."""
    furthest: Weight | None = None  # of the weights so far, the one that ends last
    end = ("", 0)
    for weight in sorted(weights, key=lambda weight: place_of(weight.slots[0].tensor)):
        tensor = weight.slots[0].tensor
        (memory, start), size = place_of(tensor), extent(tensor.shape, tensor.stride()) * tensor.itemsize
        if furthest and (memory, start) < end:
            weight.is_wanted = furthest.is_wanted = False
        if (memory, start + size) > end:
            furthest, end = weight, (memory, start + size)


def place_of(tensor: torch.Tensor) -> tuple[str, int]:
    """Name the memory that a tensor lies in, and its first byte there."""
    if is_kept(tensor):
        return f"kept {tensor.store.fake_address}", int(tensor.storage_offset()) * tensor.itemsize
    return str(tensor.device), tensor.data_ptr()


def some_names(weights: Sequence[Weight]) -> str:
    """Name the first few of the weights, for a message."""
    names = ", ".join(repr(weight.name) for weight in weights[:3])
    return f"{names} and {len(weights) - 3} more" if len(weights) > 3 else names


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)
