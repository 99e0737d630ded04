"""Pickles of kept tensors: for files, and for other processes.

A file's pickle is a stored format. It names `rebuild`, so that function keeps its name, its place and its
parameters for good.
"""

import copyreg
import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec.blob import Blob, parse_bytes
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.tensors import bytes_of
from ptwm_hf.errors import CorruptCheckpointError, located
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.joined import JoinedLayout, Segment
from ptwm_hf.layouts.source import Source, UnparsedBlob
from ptwm_hf.tensor.storage import Casts, Storage
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import Geometry

Reduced = tuple[Callable[..., object], tuple[object, ...]]

# This part of the role goes among the attributes, so that earlier releases can read the pickle too.
_INPUTS_FIRST = "_ptwm_hf_inputs_first"
# Views of one storage name one blob tensor, which a pickle holds once. Both entries last as long as the pickler.
_blobs: "weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]" = weakref.WeakValueDictionary()
_storages: "weakref.WeakValueDictionary[int, Storage]" = weakref.WeakValueDictionary()


def rebuild(
    blob: torch.Tensor,
    contents: tuple[torch.dtype, tuple[int, ...], Casts, bool],
    place: torch.Tensor,
    geometry: tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype],
    requires_grad: bool,
    attributes: dict[str, object],
) -> torch.Tensor:
    """Rebuild a pickled kept tensor.

    `contents` is the blob's dtype and shape, the casts and `fused`. `place` is empty, and on the tensor's device.
    Everything is checked, so `torch.load` may call this with weights_only=True. The blob is parsed at its first
    use, because torch's older file format fills it in only after this has returned.
    """
    dtype, shape, casts, fused = contents
    attributes = dict(attributes)
    role = Role(bool(fused), bool(attributes.pop(_INPUTS_FIRST, False)))
    if place.is_meta:
        return torch.empty_strided(geometry[0], geometry[1], dtype=geometry[3], device="meta")
    if (store := _storages.get(vars(blob).get("fake_address", 0))) is None:
        limits.element_count(shape, dtype.itemsize)
        parse = functools.partial(_parse, blob.detach())
        source = Source(UnparsedBlob(dtype, tuple(shape), blob.nbytes, parse, located("a pickled weight")))
        store = Storage(source.to(place.device, role), tuple(casts), role)
        vars(blob)["fake_address"] = store.fake_address  # so that other views of this blob find the storage
        _storages[store.fake_address] = store
    return view_of(store, Geometry(*geometry), requires_grad, attributes)


def view_of(store: Storage, view: Geometry, requires_grad: bool, attributes: dict[str, object]) -> CompressedTensor:
    """Make a kept tensor over `store` from a pickle's geometry, after checking that."""
    if not view.ends_within(store) or any(number < 0 for number in (*view.size, *view.stride, view.offset)):
        raise CorruptCheckpointError("a pickled weight lies outside its blob")
    return CompressedTensor.assemble(store, view, requires_grad, attributes)


def _parse(blob: torch.Tensor) -> Blob:
    return parse_bytes(bytes_of(blob), Engine.default())


def _reduce(tensor: CompressedTensor) -> Reduced:
    """Pickle a kept tensor for a file: as a call of `rebuild` on its blob."""
    store = tensor.store
    source, casts = store.snapshot()
    key = (store.fake_address, store.times_lent)
    if (blob := _blobs.get(key)) is None:
        blob = _blobs[key] = torch.from_numpy(source.values().blob())
    contents = (source.dtype, source.shape, casts, store.role.fused)
    place = torch.empty(0, device=tensor.device)
    attributes = tensor.attributes() | ({_INPUTS_FIRST: True} if store.role.inputs_first else {})
    return rebuild, (blob, contents, place, tuple(Geometry.of(tensor)), tensor.requires_grad, attributes)


def _send_tensor(tensor: CompressedTensor) -> Reduced:
    """Pickle a kept tensor for another process. Its views share the storage there too."""
    return view_of, (tensor.store, Geometry.of(tensor), tensor.requires_grad, tensor.attributes())


def _send_storage(store: Storage) -> Reduced:
    """Pickle a storage for another process, and note that writes to it would now be missed."""
    source, casts = store.snapshot()
    store.is_sent = True
    return _received_storage, (_sendable(source), store.device, casts, store.role)


def _sendable(source: Source) -> "_Call":
    """Return what unpickles as those values on the CPU: their place in a mapped file, or else their bytes."""
    if isinstance(held := source.held, JoinedLayout):
        parts = {part: _sendable(part) for part in {segment.source for segment in held.segments}}
        segments = [_Call(Segment, parts[segment.source], segment.start, segment.length) for segment in held.segments]
        return _Call(Source, _Call(JoinedLayout, segments, held.shape))
    if source.mapped:
        return _Call(Source, source.mapped)
    return _Call(_received_blob, source.values().blob())


class _Call:
    """An object that unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


def _received_blob(data: np.ndarray) -> Source:
    return Source(choice.of_blob(Blob(MemoryPages(data, Engine.default()))))


def _received_storage(source: Source, device: torch.device, casts: Casts, role: Role) -> Storage:
    store = Storage(source.to(device, role), casts, role)
    store.is_sent = True
    return store


copyreg.pickle(CompressedTensor, _reduce)  # type: ignore[arg-type]
ForkingPickler.register(CompressedTensor, _send_tensor)
ForkingPickler.register(Storage, _send_storage)
