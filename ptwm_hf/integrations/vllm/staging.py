"""Packs each weight as soon as vLLM has loaded all of it. Nothing here imports vLLM.

A model's own code cuts, joins, reorders and casts a checkpoint's tensors, and only it knows how. So it loads plain
values as always, but into host pages that cost nothing until they are written. We watch its copies, to learn when a
weight is complete, and which rows of a calibrated tensor went where. The packed weight is then compared with what
was loaded, bit for bit. So a wrong guess about levels costs memory, and never changes a value.
"""

import collections
import functools
import gc
import math
import mmap
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
import xxhash
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ptwm_hf.codec.levels import Band, Levels
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.integrations.vllm.weights import PackedParameter, PackedWeight, direct_use_error
from ptwm_hf.layouts.base import Layout, Role
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.source import Source
from ptwm_hf.layouts.tiered.layout import TieredLayout

_TARGET = "ptwm_hf_target"  # the attribute of a staged parameter
_SOURCE = "ptwm_hf_source"  # the attribute of a checkpoint's calibrated tensor
_COMPARED = 1 << 22  # elements at a time


class Target(NamedTuple):
    """Where a staged weight is to go."""

    device: torch.device
    shape: torch.Size
    is_embedding: bool  # or a head. Models load those twice, read them and scale them, so they are packed last


def stage(weight: torch.nn.Parameter, is_embedding: bool = False) -> None:
    """Give a new, uninitialised parameter untouched pages of the host in place of its memory."""
    if weight.numel() and not weight.is_meta:
        setattr(weight, _TARGET, Target(weight.device, weight.shape, is_embedding))
        pages = mmap.mmap(-1, weight.nbytes, access=mmap.ACCESS_COPY)
        weight.data = torch.frombuffer(pages, dtype=weight.dtype).view(weight.shape)


def is_staged(weight: torch.Tensor) -> bool:
    return _TARGET in vars(weight)


def unstage(weight: torch.nn.Parameter) -> None:
    """Make a staged parameter an ordinary one on its device."""
    weight.data = weight.data.to(vars(weight).pop(_TARGET).device, copy=True)


class Rows(NamedTuple):
    """Some rows of a calibrated tensor's band, or of that band's transpose."""

    levels: Levels
    band: int
    is_transposed: bool
    columns: slice
    numbers: list[int]

    def cut_from(self, band: Band) -> Band:
        band, rows, columns = band.transposed() if self.is_transposed else band, self.numbers, self.columns
        cut = Band(band.integers[:, columns][rows], band.row_scales[rows], band.column_scales[columns])
        if band.row_shifts is None or band.column_shifts is None:
            return cut
        return cut._replace(row_shifts=band.row_shifts[rows], column_shifts=band.column_shifts[columns])


class Calibrated:
    """A calibrated tensor of the checkpoint. It recognises its rows by their bits, in whatever order they come."""

    def __init__(self, values: torch.Tensor, levels: Levels) -> None:
        self._values, self._levels = values, levels
        self._indexes: dict[tuple[int, torch.dtype, bool], dict[int, tuple[Rows, dict[int, int]]]] = {}

    def find(self, rows: torch.Tensor) -> list[Rows] | None:
        """Where the rows of this matrix come from, in their order. None unless all are known."""
        keys = _row_keys(rows)
        for is_transposed in (False, True):
            index = self._index(rows.shape[1], rows.dtype, is_transposed)
            if not all(key in index for key in keys):
                continue
            found: list[Rows] = []
            number_of: dict[int, int] = {}
            for key in keys:
                if key not in number_of:  # a row of zeros is in many bands, so stay with the present one if we can
                    place, number_of = index[key]
                    found.append(place._replace(numbers=[]))
                found[-1].numbers.append(number_of[key])
            return found
        return None

    def _index(self, width: int, dtype: torch.dtype, is_transposed: bool) -> dict[int, tuple[Rows, dict[int, int]]]:
        """For the key of each row of that width: its band and columns, and the number of each key's row there."""
        if (kind := (width, dtype, is_transposed)) not in self._indexes:
            index = self._indexes[kind] = {}
            for band, values in enumerate(self._values.view(-1, self._levels.columns).split(self._levels.heights)):
                matrix = values.t() if is_transposed else values
                for first in range(0, matrix.shape[1] - width + 1, width):  # each rank's columns
                    place = Rows(self._levels, band, is_transposed, slice(first, first + width), [])
                    keys = _row_keys(matrix[:, place.columns].to(dtype))
                    index |= dict.fromkeys(keys, (place, {key: number for number, key in enumerate(keys)}))
        return self._indexes[kind]


class Arrival:
    """What has been copied into one staged weight so far."""

    def __init__(self, name: str, weight: torch.nn.Parameter) -> None:
        self.name, self.weight, self.target = name, weight, getattr(weight, _TARGET)
        self.width = weight.shape[-1]
        self.is_written = torch.zeros(weight.numel() // self.width, dtype=torch.bool, device="cpu")
        self.origins: dict[int, Rows] = {}  # by their first row here
        self.is_calibrated = False
        self.is_followed = True  # every write so far has been a copy of whole rows

    def note_copy(self, target: torch.Tensor, values: torch.Tensor, source: Calibrated | None) -> None:
        if target.dim() > 2:
            for matrix, its_values in zip(target, values, strict=True):
                self.note_copy(matrix, its_values, source)
            return
        self.is_calibrated |= bool(source)
        first, offset = divmod(int(target.storage_offset()), self.width)
        if offset or target.shape[1:] != (self.width,) or not target.is_contiguous():
            self.is_followed = False
            return
        self.is_written[first : first + len(target)] = True
        for rows in (source and source.find(values.cpu())) or ():
            self.origins[first] = rows
            first += len(rows.numbers)

    def lacks_values(self) -> bool:
        """Whether the checkpoint has left the weight empty, or a projection or an expert that is joined in it."""
        values = self.weight.data.view(-1, self.width)
        if not self.is_written.any():
            return not values.any()
        if self.target.is_embedding or not self.is_followed or self.is_written.all():
            return False
        return not values[~self.is_written].any()

    def levels(self) -> Levels | None:
        """The levels that the weight should have, if its rows all come from levels or are padding."""
        values, first = self.weight.data.view(-1, self.width), 0
        parts: list[Rows | int] = []  # a number stands for so many rows of zeros
        for start, rows in sorted(self.origins.items()):
            if start < first or values[first:start].any():
                return None
            parts += [start - first, rows] if start > first else [rows]
            first = start + len(rows.numbers)
        dtypes = {rows.levels.dtype for rows in self.origins.values()}
        if len(dtypes) != 1 or values[first:].any():
            return None
        parts += [len(values) - first] if first < len(values) else []
        read_band = functools.lru_cache(maxsize=1)(lambda read, number: read(number))

        def band(number: int) -> Band:
            if isinstance(part := parts[number], Rows):
                return part.cut_from(read_band(part.levels.band, part.band))
            return Band(torch.zeros(part, self.width, dtype=torch.int32), torch.ones(part), torch.ones(self.width))

        # Levels are defined in float32, so from there they give any dtype. A 16-bit one must be passed through.
        dtype = self.weight.dtype if dtypes == {torch.float32} else dtypes.pop()
        heights = tuple(len(part.numbers) if isinstance(part, Rows) else part for part in parts)
        return Levels(dtype, tuple(self.weight.shape), self.width, heights, band)


class Packer(TorchDispatchMode):
    """Packs a model's staged weights. The model loads inside it, from `watch`, and `finish` comes last."""

    def __init__(self, model: torch.nn.Module, is_packing: Callable[[str, torch.nn.Module], bool]) -> None:
        """Leave plain each weight that the model has reshaped, or that any layer holds for which not `is_packing`."""
        super().__init__()
        staged = {name: weight for name, weight in model.named_parameters() if is_staged(weight)}
        _refuse_shared_memory(staged)
        self._pages = {name: StorageWeakRef(weight.untyped_storage()) for name, weight in staged.items()}
        for name, module in model.named_modules(remove_duplicate=False):
            for weight in filter(is_staged, module.parameters(recurse=False)):
                is_reshaped = weight.shape != getattr(weight, _TARGET).shape or not weight.is_contiguous()
                if is_reshaped or not is_packing(name, module):
                    unstage(weight)
        self._arriving = {_address(each): Arrival(name, each) for name, each in staged.items() if is_staged(each)}
        self._touched: set[int] = set()
        self._latest: Calibrated | None = None  # the tensor that the model is loading now
        self._held: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # by address
        self.packed: list[PackedWeight] = []
        self.without_levels: list[str] = []  # calibrated weights that are held as their exact values

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: Collection[type],
        args: tuple[torch.Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        is_write = func._schema.is_mutable and args and isinstance(args[0], torch.Tensor)
        if not is_write or (address := _address(args[0])) not in self._arriving:
            return result
        if func is torch.ops.aten.copy_.default:
            target, values = args[:2]
            # Some models read all of the checkpoint before they load any of it.
            source = getattr(self._held.get(_address(values)), _SOURCE, self._latest)
            self._arriving[address].note_copy(target, values.expand_as(target), source)
            self._touched.add(address)
        else:
            self._arriving[address].is_followed = False
        return result

    def watch(
        self, tensors: Iterable[tuple[str, torch.Tensor]], levels_of: Callable[[str], Levels | None]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Pass on a checkpoint's tensors. Before each is read, pack the weights that are complete."""
        for name, tensor in tensors:
            if levels := levels_of(name):
                self._latest = Calibrated(tensor.data, levels)
                setattr(tensor, _SOURCE, self._latest)
                self._held[_address(tensor)] = tensor
            yield name, tensor
            self._latest = None
            del tensor
            while self._touched:
                arrival = self._arriving[address := self._touched.pop()]
                if arrival.is_written.all() and not arrival.target.is_embedding:
                    self._pack(self._arriving.pop(address))

    def finish(self) -> None:
        """Pack what is left: embeddings, padded weights, and those whose loading we could not follow."""
        while self._arriving:
            arrival = self._arriving.popitem()[1]
            if arrival.lacks_values():
                raise PtwmError(
                    f"the checkpoint has no values for {printable(arrival.name)}, or for a part of it. If that part is "
                    "only padding, name the layer in modules_to_not_convert"
                )
            self._pack(arrival)
        self._refuse_views()
        heap.trim()

    def _refuse_views(self) -> None:
        """Raise if the model has kept a view of staged pages. It would miss later writes, or write past the weight."""
        if not all(pages.expired() for pages in self._pages.values()):
            gc.collect()
        for name, pages in self._pages.items():
            if not pages.expired():
                raise direct_use_error(name)

    def _pack(self, arrival: Arrival) -> None:
        weight, default_dtype = arrival.weight, torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # vLLM loads with the model's
        try:
            packed = _pack(weight.data, arrival.levels(), arrival.target.device)
            if not packed:
                raise PtwmError(f"{printable(arrival.name)} differs once it is packed; serve without --quantization")
            if arrival.target.device.type != "cpu":
                packed.check_kernels(arrival.target.is_embedding)
        finally:
            torch.set_default_dtype(default_dtype)
        if arrival.is_calibrated and not packed.layout.levels():
            self.without_levels.append(arrival.name)
        self.packed.append(packed)
        delattr(weight, _TARGET)
        PackedParameter.convert(weight, arrival.name, packed)


def _refuse_shared_memory(staged: dict[str, torch.nn.Parameter]) -> None:
    """Raise if the model has put a weight in another's memory. Moving either would part them."""
    owners = collections.Counter(map(_address, staged.values()))
    for name, weight in staged.items():
        if owners[_address(weight)] > 1 or weight.nbytes != weight.untyped_storage().nbytes():
            raise direct_use_error(name)


class _WithLevels(PlainLayout):
    """Plain values whose levels are known."""

    known: Levels

    def levels(self) -> Levels:
        return self.known


def _pack(values: torch.Tensor, levels: Levels | None, device: torch.device) -> PackedWeight | None:
    """`values` as `device` holds them, as `levels` if those give their very bits. None if no layout does."""
    if levels:
        source = _WithLevels.of(values.to(levels.dtype))
        source.known = levels
        if _holds(layout := Source(source, device).layout(Role(fused=True)), values):
            return PackedWeight(layout, values.dtype)
    plain = TieredLayout.encode(values) if device.type == "cpu" else PlainLayout.of(values)
    layout = Source(plain, device).layout(Role(fused=True))
    return PackedWeight(layout, values.dtype) if _holds(layout, values) else None


def _holds(layout: Layout, values: torch.Tensor) -> bool:
    bits, step = SAME_SIZE_INTEGER[values.itemsize], math.ceil(_COMPARED / values.shape[-1]) * values.shape[-1]
    return all(
        torch.equal(
            layout.decode(start, stop).to(values.dtype).view(bits).cpu(), values.view(-1)[start:stop].view(bits)
        )
        for start, stop in windows(0, values.numel(), step)
    )


def _row_keys(matrix: torch.Tensor) -> list[int]:
    return list(map(xxhash.xxh3_64_intdigest, matrix.contiguous().view(torch.uint8).numpy()))


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
