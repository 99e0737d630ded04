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
from ptwm_hf.codec.views import extent
from ptwm_hf.errors import CorruptCheckpointError, located
from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.deferred import DeferredPayload, MappedPayload
from ptwm_hf.tensor.payloads.joined import JoinedPayload, Run
from ptwm_hf.tensor.payloads.transfer import moved
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import Geometry

Casts = tuple[torch.dtype, ...]
Reduced = tuple[Callable[..., object], tuple[object, ...]]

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
    """`contents` is the blob's dtype and shape, the casts and `fused`. `place` is empty, and on the tensor's device.

    Everything is checked, so `torch.load` may call this with weights_only=True. The blob is parsed at its first
    use, because torch's older file format fills it in only after this has returned.
    """
    dtype, shape, casts, fused = contents
    if place.is_meta:
        return torch.empty_strided(geometry[0], geometry[1], dtype=geometry[3], device="meta")
    if (store := _storages.get(vars(blob).get("token", 0))) is None:
        limits.element_count(shape, dtype.itemsize)
        parse = functools.partial(_parse, blob.detach())
        payload = DeferredPayload(dtype, tuple(shape), blob.nbytes, parse, located("a pickled weight"))
        store = Storage(moved(payload, place.device), tuple(casts), bool(fused))
        vars(blob)["token"], _storages[store.token] = store.token, store
    return view_of(store, Geometry(*geometry), requires_grad, attributes)


def view_of(store: Storage, view: Geometry, requires_grad: bool, attributes: dict[str, object]) -> CompressedTensor:
    span = extent(view.size, view.stride)
    is_inside = not span or (view.offset + span) * view.dtype.itemsize <= store.numel * store.dtype.itemsize
    if min(*view.size, *view.stride, view.offset, 0) < 0 or not is_inside:
        raise CorruptCheckpointError("a pickled weight lies outside its blob")
    return CompressedTensor.assemble(store, view, requires_grad, attributes)


def _parse(blob: torch.Tensor) -> Blob:
    return parse_bytes(bytes_of(blob), Engine.default())


def _reduce(tensor: CompressedTensor) -> Reduced:
    store = tensor.store
    payload, casts = store.snapshot()
    if (blob := _blobs.get(key := (store.token, store.writes))) is None:
        blob = _blobs[key] = torch.from_numpy(payload.blob())
    contents, place = (payload.dtype, payload.shape, casts, store.fused), torch.empty(0, device=tensor.device)
    return rebuild, (blob, contents, place, tuple(Geometry.of(tensor)), tensor.requires_grad, tensor.attributes())


def _send_tensor(tensor: CompressedTensor) -> Reduced:
    return view_of, (tensor.store, Geometry.of(tensor), tensor.requires_grad, tensor.attributes())


def _send_storage(store: Storage) -> Reduced:
    payload, casts = store.snapshot()
    store.is_sent = True
    return _received_storage, (_sendable(payload), store.device, casts, store.fused)


def _sendable(payload: Payload) -> object:
    """What unpickles as `payload`: its place in a mapped file, or else its bytes."""
    if isinstance(payload, JoinedPayload):
        parts = {part: _sendable(part) for part in payload.parts()}
        runs = [_Call(Run, parts[run.payload], run.start, run.length) for run in payload.runs]
        return _Call(JoinedPayload, runs, payload.shape)
    return payload if isinstance(payload, MappedPayload) else _Call(_received_blob, payload.blob())


class _Call:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


def _received_blob(data: np.ndarray) -> Payload:
    return forms.of_blob(Blob(MemoryPages(data, Engine.default())))


def _received_storage(payload: Payload, device: torch.device, casts: Casts, fused: bool) -> Storage:
    store = Storage(moved(payload, device), casts, fused)
    store.is_sent = True
    return store


copyreg.pickle(CompressedTensor, _reduce)  # type: ignore[arg-type]
ForkingPickler.register(CompressedTensor, _send_tensor)
ForkingPickler.register(Storage, _send_storage)
