"""Holds the values that a kept tensor and all its views share, as ordinary tensors share a storage.

Usually a storage is compressed: its `source` holds the values, and never changes. When something must write to the
values, or hold their memory, the storage *lends* them: they are plain for as long as any ordinary tensor lies in that
memory. So writes behave as in torch itself, from several threads or a collective's background work too. At the first
use after the last such tensor is gone, `recompress` encodes them again.

    state                   entered by                           `recompress` then
    compressed              `__init__`, `recompress`             does nothing
    lent                    `lend`                               encodes, or restores the old source if unchanged
    lent from the start     `over_memory`, for `.data = tensor`  encodes; with no old source, `discard` undoes nothing
    lent for good           the same, if NumPy or another        does nothing
                            process may write to that memory
"""

import itertools
import math
import multiprocessing
import weakref
from collections.abc import Callable, Hashable
from typing import NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf import forks
from ptwm_hf.codec.levels import DTYPES, Levels
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import extent
from ptwm_hf.errors import PtwmError
from ptwm_hf.layouts.base import EXACT, Layout, Product, Role, empty
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.levels.layout import LevelsLayout
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.source import Source
from ptwm_hf.layouts.tiered.layout import TieredLayout


def needs_plain(action: str) -> PtwmError:
    """Return the error for what a kept weight cannot do, with the remedy."""
    return PtwmError(f"{action} needs an ordinary weight, but this one is compressed; call decompress_model(model)")


def _refuse_access(*args: object, **kwargs: object) -> NoReturn:
    raise needs_plain("Access to a weight's storage")


class AbsentMemory(torch.UntypedStorage):
    """The result of a kept tensor's `untyped_storage()`: a size and an address to find ties by, but no bytes.

    It lies on the meta device, so that torch's C++ side, too, refuses to put it under a tensor.
    """

    fake_address: int

    def data_ptr(self) -> int:
        return self.fake_address

    def __repr__(self) -> str:
        return f"AbsentMemory(nbytes={self.nbytes()})"

    # Every other method that reaches for the bytes goes through one of these.
    __getitem__ = __setitem__ = __iter__ = __reduce__ = _refuse_access
    clone = copy_ = fill_ = resize_ = byteswap = share_memory_ = _refuse_access
    cpu = cuda = to = type = pin_memory = _to = _write_file = _refuse_access


Casts = tuple[torch.dtype, ...]  # conversions that are put off until the values are read, in their order

ALIGNMENT = 64  # bytes, of torch's own allocations. BLAS libraries order their sums by an address's remainder
_TRIM_FROM = 1 << 17  # elements; once so many are encoded again, the freed memory goes back to the system
_COMPARE_WINDOW = 1 << 20  # elements at a time
_UNMAPPABLE = 1 << 62  # no process has addresses from here on
_ADDRESS_SPACING = 1 << 38  # bytes between two storages' fake addresses, which is more than any tensor has
_storage_numbers = itertools.count()
_lent_storages: "weakref.WeakValueDictionary[int, Storage]" = weakref.WeakValueDictionary()


class BaseStorage:
    """The base of `Storage` and of torch.compile's `TracedStorage`: `numel` values of `dtype` on a device."""

    is_traced = is_lent = False

    def __init__(self, dtype: torch.dtype, numel: int, device: torch.device) -> None:
        self.dtype, self.numel, self.device = dtype, numel, device
        # Libraries tell tied weights apart by address. This one is unique, and no process can map it,
        # so code that does dereference it faults rather than read wrong weights.
        self.fake_address = _UNMAPPABLE + (next(_storage_numbers) * _ADDRESS_SPACING) % _UNMAPPABLE

    @forks.cached_property
    def memory(self) -> AbsentMemory:
        with _disable_current_modes():
            memory = AbsentMemory(self.numel * self.dtype.itemsize, device="meta")
        memory.fake_address = self.fake_address
        return memory

    def decoded(self, size: tuple[int, ...], stride: tuple[int, ...], offset: int) -> torch.Tensor:
        """Decode a view, with its strides: torch picks kernels, and so rounding, by strides."""
        raise NotImplementedError

    def handle(self) -> torch.Tensor:
        """Return the one-byte tensor that stands for this storage in a compiled graph."""
        raise NotImplementedError


class Storage(BaseStorage):
    """The shared values of kept tensors: those of `source`, converted to each of `casts` in turn.

    `first_align_offset` is how many elements past an aligned address the plain values began. `products` holds the
    functions that `binding` has chosen for the present values.
    """

    # Other processes hold the same values, and would not see a write.
    is_shared = False  # by `share_memory_`, with any process
    is_sent = False  # to or from a process that multiprocessing knows
    times_lent = 0  # each time, the values may have changed
    is_checkpoint_part = False  # of a checkpoint that is being loaded, whose tensors may be joined into one weight
    is_lent_for_good = False  # something other than a tensor may write to the lent memory
    _before_lending: tuple[Source, Casts] | None = None  # what it held when the values were lent
    _weak_handle: Callable[[], torch.Tensor | None] = staticmethod(lambda: None)  # until there is a handle

    def __init__(self, source: Source, casts: Casts = (), role: Role = EXACT, first_align_offset: int = 0) -> None:
        super().__init__(casts[-1] if casts else source.dtype, math.prod(source.shape), source.device)
        self.role, self.first_align_offset = role, first_align_offset
        self._set_source(source, casts)

    def _set_source(self, source: Source, casts: Casts) -> None:
        """Take `source` as the values, and drop the bound products. Every change of values or layout comes this way."""
        self.source, self.casts = source, casts
        # A new dictionary: a thread that is still binding to the old values files its product in the old one.
        self.products: dict[Hashable, Product] = {}

    @classmethod
    def over_memory(cls, tensor: torch.Tensor, shape: tuple[int, ...] | None, role: Role) -> "Storage":
        """Make a storage that is lent from the start, over all the memory that `tensor` lies in.

        `shape` is how to encode it later, if not flat.
        """
        recompress_all()
        memory = tensor.untyped_storage()
        store = cls(_plain_source(tensor, shape or (memory.nbytes() // tensor.itemsize,)), role=role)
        store.is_lent = True
        store.is_lent_for_good = not memory.resizable() or (tensor.is_cpu and memory.is_shared())
        _lent_storages[store.fake_address] = store
        return store

    def layout(self) -> tuple[Layout, Casts]:
        """Return the present layout, and the casts that follow it. While the values are lent, do not keep it."""
        with forks.LOCK:
            source, casts = self.source, self.casts
        return source.layout(self.role), casts

    def layout_without_casts(self) -> Layout | None:
        """Return the layout, if its values are this storage's with no conversion, and never change."""
        with forks.LOCK:
            source = None if self.casts or self.is_lent else self.source
        return source.layout(self.role) if source else None

    def read(self, start: int, stop: int, out: torch.Tensor | None = None) -> torch.Tensor:
        """Decode these elements, into new memory or to the start of the flat tensor `out`."""
        layout, casts = self.layout()
        if not casts or out is None:
            return cast(layout.decode(start, stop, out), casts)
        out[: stop - start] = cast(layout.decode(start, stop), casts)
        return out

    def decoded(self, size: tuple[int, ...], stride: tuple[int, ...], offset: int) -> torch.Tensor:
        span, align_offset = extent(size, stride), self.align_offset(offset)
        buffer = empty(align_offset + span, self.dtype, self.device)
        if span:
            self.read(offset, offset + span, buffer[align_offset:] if align_offset else buffer)
        return buffer.as_strided(size, stride, align_offset)

    def align_offset(self, offset: int) -> int:
        """Return how many elements past an aligned address the plain value at `offset` would lie."""
        return (offset + self.first_align_offset) % (ALIGNMENT // self.dtype.itemsize)

    def snapshot(self) -> tuple[Source, Casts]:
        """Return a source and casts that hold the present values, and never change."""
        with forks.LOCK, _disable_current_modes():
            self.recompress()
            if self.is_lent:
                return encode_source(self._lent_values(), self.role), ()
            return self.source, self.casts

    def snapshot_for_move(self) -> tuple[Source, Casts]:
        """Take a `snapshot`, and drop the bound products: they would keep alive a layout that the move replaces."""
        self.products = {}
        return self.snapshot()

    def set_role(self, role: Role) -> None:
        """Change the role. On a device, this packs the values again if the new role needs another layout."""
        with forks.LOCK:
            source, self.role = self.source, role
            if source.device.type != "cpu" and not self.is_lent and not source.is_captured:
                source = Source(source.held, source.device)
                source.layout(role)
            self._set_source(source, self.casts)

    def apply_casts_if_fused(self) -> None:
        """Encode the values again if casts keep them from being fused: a kernel multiplies in the dtype that is held.

        Levels would grow and a mapped weight would become private, so those stay as they are.
        """
        with forks.LOCK:
            source = self.source
            if not (self.role.fused and self.casts and self.dtype in DTYPES and source.dtype in DTYPES):
                return
            if any(part.is_mapped for part in parts_of(source)) or source.values().levels():
                return
            self._set_source(encode_source(self.read(0, self.numel).view(source.shape), self.role), ())

    def lend(self) -> torch.Tensor:
        """Decode all the values into lasting memory, and return them flat and writable."""
        with forks.LOCK, _disable_current_modes(), torch.inference_mode(False):
            self.times_lent += 1
            if not self.is_lent:
                source = _plain_source(self.read(0, self.numel), self.source.shape)
                self._before_lending = self.source, self.casts
                self.is_lent = True
                _lent_storages[self.fake_address] = self
                self._set_source(source, ())
            return self._lent_values(flat=True)

    def recompress(self, discard: bool = False) -> None:
        """Compress the values again, if nothing else holds them. With `discard`, as they were before they were lent."""
        with forks.LOCK, _disable_current_modes():
            if not self.is_lent or self.is_lent_for_good or (self._has_other_users() and not discard):
                return
            if self._before_lending and (discard or self._is_unchanged()):  # so a mapped or quantized weight stays one
                self._set_source(*self._before_lending)
            elif self._has_other_users():
                return
            else:
                self._set_source(encode_source(self._lent_values(), self.role), ())
            self._before_lending, self.is_lent = None, False
            _lent_storages.pop(self.fake_address, None)
            if self.numel >= _TRIM_FROM:
                heap.trim()

    def is_seen_by_other_processes(self) -> bool:
        """Tell whether another process may be using these values, and would miss a write."""
        return self.is_shared or (
            self.is_sent and bool(multiprocessing.parent_process() or multiprocessing.active_children())
        )

    def after_write(self) -> None:
        """Undo and refuse a write that other processes or a CUDA graph would miss, and tell autograd of any other."""
        with forks.LOCK:
            readers = None
            if self.is_seen_by_other_processes():
                readers = "other processes have"
            elif self._before_lending and self._before_lending[0].is_captured:
                readers = "a CUDA graph has"
            if readers and self.is_lent and not self._is_unchanged():
                self.recompress(discard=True)
                raise needs_plain(f"A write that {readers} to see")
        if (handle := self._weak_handle()) is not None:
            torch.autograd.graph.increment_version(handle)  # a compiled graph has saved it for backward

    def handle(self) -> torch.Tensor:
        """Return the one-byte tensor for compiled graphs. All handles are alike, so like layers share a graph.

        A kept tensor or a graph holds the handle, whose own memory holds this storage as its attribute "kept". The
        storage refers back only weakly, so there is no cycle.
        """
        with forks.LOCK, _disable_current_modes(), torch.inference_mode(False):
            if (handle := self._weak_handle()) is None:
                handle = torch.empty(1, dtype=torch.uint8, device=self.device)
                vars(handle.untyped_storage())["kept"] = self
                self._weak_handle = weakref.ref(handle)
            return handle

    @staticmethod
    def of_handle(handle: torch.Tensor) -> "Storage":
        """Return the storage that a compiled graph's handle stands for."""
        if (store := vars(handle.untyped_storage()).get("kept")) is None:
            raise needs_plain("A graph that was copied or stored")
        return store

    def _lent_bytes(self) -> torch.Tensor:
        assert isinstance(self.source.held, PlainLayout)
        return self.source.held.data

    def _lent_values(self, flat: bool = False) -> torch.Tensor:
        """Return the lent values as a new tensor. A view would share our tensor's autograd history and version."""
        data = self._lent_bytes()
        values = data.new_empty(0, dtype=self.dtype).set_(data.untyped_storage())
        return values if flat else values.view(self.source.shape)

    def _has_other_users(self) -> bool:
        """Tell whether any other tensor lies in the lent memory. Our own tensor and its storage are two users."""
        memory = self._lent_bytes().untyped_storage()
        return torch._C._storage_Use_Count(memory._cdata) > 2

    def _is_unchanged(self) -> bool:
        """Tell whether the lent values still have the bits that they had before they were lent."""
        if not self._before_lending:
            return False
        source, casts = self._before_lending
        return have_same_bits(self.source.layout(), source.layout(self.role), casts)


def encode_source(values: torch.Tensor, role: Role, levels: Levels | None = None) -> Source:
    """Encode the contiguous `values`, or their `levels` if they have such, into a source on their device."""
    if levels:
        return Source(LevelsLayout(levels)).to(values.device, role)
    if values.is_cpu:
        return Source(TieredLayout.encode(values))
    source = Source(PlainLayout.of(values), values.device)
    source.layout(role)  # now, while the values are still these
    return source


def cast(values: torch.Tensor, casts: Casts) -> torch.Tensor:
    for dtype in casts:
        values = values.to(dtype)
    return values


def have_same_bits(layout: Layout, other: Layout, casts: Casts) -> bool:
    """Tell whether the values of `layout` are those of `other` after `casts`."""
    for start, stop in windows(0, layout.numel, _COMPARE_WINDOW):
        theirs = cast(other.decode(start, stop), casts)
        if not torch.equal(layout.decode(start, stop).view(torch.uint8), theirs.view(torch.uint8)):
            return False
    return True


def recompress_all() -> None:
    """Compress every lent storage again whose memory no tensor uses any more."""
    for reference in _lent_storages.valuerefs():
        if store := reference():
            store.recompress()


def _plain_source(tensor: torch.Tensor, shape: tuple[int, ...]) -> Source:
    """Return a source over all the memory that `tensor` lies in. It is the one kind whose values change."""
    with torch.inference_mode(False):
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return Source(PlainLayout(data, tensor.dtype, shape))
