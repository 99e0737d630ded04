"""What a compressed tensor and all its views share, as ordinary tensors share a storage.

Whatever must write to the values, or hold their memory, borrows them: they are decoded, and stay so for as
long as any ordinary tensor lies in that memory. So writes behave as in torch itself, from several threads
or a collective's background work too. They are encoded again at the first use after the last borrower is gone.
"""

import functools
import itertools
import multiprocessing
import threading
import weakref
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf.codec.native import heap
from ptwm_hf.codec.views import extent
from ptwm_hf.tensor.payloads import transfer
from ptwm_hf.tensor.payloads.base import Payload, empty
from ptwm_hf.tensor.payloads.plain import PlainPayload, cast
from ptwm_hf.tensor.refusals import AbsentMemory, needs_plain

ALIGNMENT = 64  # bytes, of torch's own allocations. BLAS libraries order their sums by an address's remainder
_WORTH_RETURNING = 1 << 17  # elements
_tokens = itertools.count()
_lent: "weakref.WeakValueDictionary[int, Storage]" = weakref.WeakValueDictionary()


class BaseStorage:
    """The part that torch.compile's stand-in has too: `numel` values of `dtype`."""

    is_traced = is_lent = False

    def __init__(self, dtype: torch.dtype, numel: int, device: torch.device) -> None:
        self.dtype, self.numel, self.device = dtype, numel, device
        # Libraries tell tied weights apart by address. This one is unique, and no process can map it,
        # so code that does dereference it faults rather than read wrong weights.
        self.token = (1 << 62) + (next(_tokens) << 38) % (1 << 62)

    @functools.cached_property
    def memory(self) -> AbsentMemory:
        with _disable_current_modes():
            memory = AbsentMemory(self.numel * self.dtype.itemsize, device="meta")
        memory.token = self.token
        return memory

    def decoded(self, size: tuple[int, ...], stride: tuple[int, ...], offset: int) -> torch.Tensor:
        """The values of a view, with its strides: torch picks kernels, and so rounding, by strides."""
        raise NotImplementedError

    def handle(self) -> torch.Tensor:
        """The tensor that stands for this storage in a compiled graph."""
        raise NotImplementedError


class Storage(BaseStorage):
    """The values are the payload's, converted to each of `casts` in turn.

    `skew` is how many elements past an aligned address the plain values began.
    """

    # Other processes hold the same values, and would not see a write.
    is_shared = False  # by `share_memory_`, with any process
    is_sent = False  # to or from a process that multiprocessing knows
    writes = 0  # how often the values have been lent, and so may have changed
    is_part = False  # of a checkpoint that is being loaded, whose tensors may be joined into one weight
    is_foreign = False  # lent memory that something other than a tensor may write to, so it is never taken back
    _before: tuple[Payload, tuple[torch.dtype, ...]] | None = None  # the payload and casts that were lent
    _handle: Callable[[], torch.Tensor | None] = staticmethod(lambda: None)

    def __init__(
        self, payload: Payload, casts: tuple[torch.dtype, ...] = (), fused: bool = False, skew: int = 0
    ) -> None:
        super().__init__(casts[-1] if casts else payload.dtype, payload.numel, payload.device)
        self.payload, self.casts, self.fused, self.skew = payload, casts, fused, skew
        self._lock = threading.RLock()

    @classmethod
    def borrowed_from(cls, tensor: torch.Tensor, shape: tuple[int, ...] | None, fused: bool) -> "Storage":
        """A storage in all the memory that `tensor` lies in. `shape` is how to encode that memory, if not flat."""
        settle_all()
        memory = tensor.untyped_storage()
        with torch.inference_mode(False):
            values = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(memory)
        store = cls(PlainPayload(values, shape or (len(values),)), fused=fused)
        store.is_lent, store.is_foreign = True, not memory.resizable() or (tensor.is_cpu and memory.is_shared())
        _lent[store.token] = store
        return store

    def read(self, start: int, stop: int) -> torch.Tensor:
        with self._lock:
            payload, casts = self.payload, self.casts
        return cast(payload.read(start, stop), casts)

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        with self._lock:
            payload, casts = self.payload, self.casts
        if casts:
            out[: stop - start] = cast(payload.read(start, stop), casts)
        else:
            payload.read_into(start, stop, out)

    def decoded(
        self,
        size: tuple[int, ...],
        stride: tuple[int, ...],
        offset: int,
        allocate: Callable[[int, torch.dtype, torch.device], torch.Tensor] = empty,
    ) -> torch.Tensor:
        span, lead = extent(size, stride), (offset + self.skew) % (ALIGNMENT // self.dtype.itemsize)
        buffer = allocate(lead + span, self.dtype, self.device)
        if span:
            self.read_into(offset, offset + span, buffer[lead:] if lead else buffer)
        return buffer.as_strided(size, stride, lead)

    def snapshot(self) -> tuple[Payload, tuple[torch.dtype, ...]]:
        """A payload and casts that hold the present values, and never change."""
        with self._lock, _disable_current_modes():
            self.settle()
            if isinstance(self.payload, PlainPayload):
                return transfer.moved(self.payload.encoded(), self.device), ()
            return self.payload, self.casts

    def leaving_for(self, device: torch.device) -> tuple[Payload, tuple[torch.dtype, ...]]:
        """As `snapshot`. A weight that keeps going to a device takes that device's layout here, too."""
        with self._lock:
            if not self.is_lent:
                self.payload = transfer.parked(self.payload, device)
            return self.snapshot()

    def own_values(self) -> Payload | None:
        """The payload, if its values are this storage's with no conversion."""
        with self._lock:
            return None if self.casts or self.is_lent else self.payload

    def lend(self) -> torch.Tensor:
        """All the values, flat and writable."""
        with self._lock, _disable_current_modes(), torch.inference_mode(False):
            self.writes += 1
            if not isinstance(self.payload, PlainPayload):
                values = self.read(0, self.numel)
                self._before, self.is_lent, _lent[self.token] = (self.payload, self.casts), True, self
                self.payload, self.casts = PlainPayload(values, self.payload.shape), ()
            # Not a view of the payload's tensor, whose autograd history and version it would share.
            values = self.payload.values
            return values.new_empty(0).set_(values.untyped_storage())

    def settle(self, discard: bool = False) -> None:
        """Compress the values again, if nothing else holds them. With `discard`, as they were before they were lent."""
        with self._lock, _disable_current_modes():
            plain, before = self.payload, self._before
            if not isinstance(plain, PlainPayload) or self.is_foreign or (plain.is_aliased() and not discard):
                return
            if before and (discard or plain.equals(*before)):  # so a mapped or quantized payload stays one
                self.payload, self.casts = before
            elif plain.is_aliased():
                return
            else:
                self.payload = transfer.moved(plain.encoded(), self.device)
            self._before, self.is_lent = None, False
            _lent.pop(self.token, None)
            del plain, before
            if self.numel >= _WORTH_RETURNING:
                heap.trim()

    def has_peers(self) -> bool:
        return self.is_shared or (
            self.is_sent and bool(multiprocessing.parent_process() or multiprocessing.active_children())
        )

    def written(self) -> None:
        """Called after each write."""
        with self._lock:
            plain, before = self.payload, self._before
            is_captured = bool(before and transfer.is_captured(before[0]))
            readers = "other processes have" if self.has_peers() else "a CUDA graph has" if is_captured else None
            if readers and isinstance(plain, PlainPayload) and not (before and plain.equals(*before)):
                self.settle(discard=True)
                raise needs_plain(f"A write that {readers} to see")
        if (handle := self._handle()) is not None:
            torch.autograd.graph.increment_version(handle)  # a compiled graph has saved it for backward

    def handle(self) -> torch.Tensor:
        """Its shape is always the same, so like layers share a graph. Its memory carries the way back here."""
        with self._lock, _disable_current_modes(), torch.inference_mode(False):
            if (handle := self._handle()) is None:
                handle = torch.empty(1, dtype=torch.uint8, device=self.device)
                vars(handle.untyped_storage())["kept"], self._handle = self, weakref.ref(handle)
            return handle

    @staticmethod
    def of_handle(handle: torch.Tensor) -> "Storage":
        if (store := vars(handle.untyped_storage()).get("kept")) is None:
            raise needs_plain("A graph that was copied or stored")
        return store


def settle_all() -> None:
    for reference in _lent.valuerefs():
        if store := reference():
            store.settle()
