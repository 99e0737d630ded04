"""Replaces a torch module's parameters with kept tensors and back, and decides which of them are kept."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch

from ptwm_hf.codec.native import heap
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.codec.tensors import extent
from ptwm_hf.errors import PtwmError
from ptwm_hf.layouts.base import EXACT, Layout, Role
from ptwm_hf.layouts.joined import join, parts_of, segments_of
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.source import Source
from ptwm_hf.tensor.conversions import storage_of
from ptwm_hf.tensor.storage import ALIGNMENT, Storage, recompress_all
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import ORDINARY_TYPES, is_dense, is_kept

_EXCLUDED = "_ptwm_hf_excluded"  # a module's attribute: the keys of its parameters that stay plain
_FUSED = "_ptwm_hf_fused"  # a module's attribute: its kept weights were fused, so new ones are to be too


class Slot(NamedTuple):
    """A place that holds a tensor: a parameter, a buffer, or a weight that Accelerate has offloaded to the CPU."""

    name: str
    table: dict[str, torch.Tensor]  # the dictionary that holds it, under `key`
    key: str
    module: torch.nn.Module | None  # if it is a parameter that can be replaced

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.key]


def adopt(source: Source, role: Role = EXACT) -> CompressedTensor:
    """Return a kept tensor that holds all the values of `source`, without encoding anything."""
    return CompressedTensor.over(Storage(source, role=role), source.shape)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` decoded if it is kept, and otherwise as it is."""
    return tensor.decoded() if is_kept(tensor) else tensor


def own_layout(tensor: torch.Tensor) -> Layout | None:
    """Return a layout that holds exactly `tensor`, if that takes no encoding."""
    if not is_kept(tensor) or not tensor.is_contiguous() or not tensor.numel():
        return None
    store = tensor.store
    store.recompress()
    source, casts = store.source, store.casts
    if store.is_lent or casts or source.dtype != tensor.dtype:
        return None
    start = int(tensor.storage_offset())
    return join(segments_of(source, start, start + tensor.numel()), tuple(tensor.shape)).values()


def kept_if_smaller(tensor: torch.Tensor, role: Role = EXACT, steps: StepBook | None = None) -> torch.Tensor:
    """Return `tensor` contiguous and with a storage of its own: compressed, or plain if that is no larger."""
    if is_kept(tensor) and tensor.is_contiguous() and tensor.dtype == tensor.store.dtype and tensor.is_cpu:
        source, casts = tensor.store.snapshot()
        start = int(tensor.storage_offset())
        part = join(segments_of(source, start, start + tensor.numel()), tuple(tensor.shape))
        return CompressedTensor.over(Storage(part, casts, role), tensor.shape)
    if is_kept(tensor) and tensor.is_whole() and tensor.is_contiguous():
        tensor.store.set_role(role)
        return tensor
    if tensor.is_meta:
        return tensor
    tensor = plain(tensor).contiguous()
    store = storage_of(tensor, role, steps)
    return CompressedTensor.over(store, tensor.shape) if store.source.held.nbytes < tensor.nbytes else tensor


def role_of(tied: Iterable[Slot], fused: bool) -> Role:
    """Return the role of the weight that these places hold.

    transformers' `Conv1D` has its inputs first, and so do experts that say `is_transposed`. A weight that lies in
    memory column by column is the other way round.
    """

    def has_inputs_first(slot: Slot) -> bool:
        as_indexed = type(slot.module).__name__ == "Conv1D" or getattr(slot.module, "is_transposed", None) is True
        weight = slot.tensor
        lies_by_columns = weight.dim() in (2, 3) and weight.stride(-2) == 1 and weight.stride(-1) > 1
        return as_indexed != lies_by_columns

    return Role(fused, all(map(has_inputs_first, tied)))


def is_matrix(tensor: torch.Tensor) -> bool:
    """Say whether `tensor` holds floats on two or more axes. Vectors are too small to matter."""
    return tensor.dim() > 1 and tensor.is_floating_point() and tensor.numel() > 0


def is_named(name: str, parts: Iterable[str] | None) -> bool:
    """Tell whether a dotted `name` contains one of `parts`, as whole dotted parts."""
    path = f".{name}.".replace("._orig_mod.", ".")  # which torch.compile puts in
    return any(f".{part}." in path for part in parts or ())


def slots(model: torch.nn.Module) -> list[Slot]:
    """List every place in `model` that holds a tensor. A tied weight has several."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        owner = None if isinstance(module, torch.jit.ScriptModule) else module
        for table, holder in ((module._parameters, owner), (module._buffers, None)):
            found += [Slot(prefix + key, table, key, holder) for key, tensor in table.items() if tensor is not None]
        found += _offloaded_slots(module, prefix)
    return found


def _offloaded_slots(module: torch.nn.Module, prefix: str) -> list[Slot]:
    """List the places where Accelerate holds the module's own tensors on the CPU."""
    weights_map = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
    if weights_map is None:
        return []
    dataset = getattr(weights_map, "dataset", None)
    table = getattr(dataset, "state_dict", dataset) or {}
    table_keys = {key: getattr(weights_map, "prefix", "") + key for key in (*module._parameters, *module._buffers)}
    return [Slot(prefix + key, table, table_key, None) for key, table_key in table_keys.items() if table_key in table]


def adapter_prefixes(model: torch.nn.Module) -> tuple[str, ...]:
    """Return what the names of PEFT's own parameters start with."""
    return tuple(
        f"{path}.{name}.".lstrip(".")
        for path, module in model.named_modules()
        for name in getattr(module, "adapter_layer_names", ())
    )


def is_excluded(slot: Slot, names: Collection[str] | None) -> bool:
    """Tell whether `names`, a `modules_to_not_convert`, name the parameter. If None, whether earlier ones did."""
    if names is None:
        return slot.key in getattr(slot.module, _EXCLUDED, ())
    return is_named(slot.name, names)


def exclude(model: torch.nn.Module, names: Collection[str], besides_earlier: bool = False) -> None:
    """Record on each module which of its parameters `names` exclude. That survives copies, pickles and wrapping."""
    keys: dict[torch.nn.Module, set[str]] = {}
    for slot in slots(model):
        if slot.module is not None:
            own = keys.setdefault(slot.module, set())
            if is_named(slot.name, names) or (besides_earlier and is_excluded(slot, None)):
                own.add(slot.key)
    for module, own in keys.items():
        vars(module).pop(_EXCLUDED, None)
        if own:
            vars(module)[_EXCLUDED] = sorted(own)


def is_fused(places: Iterable[Slot]) -> bool:
    """Say whether any of these weights is fused, or has replaced one that was."""
    return any(
        (is_kept(slot.tensor) and slot.tensor.store.role.fused) or getattr(slot.module, _FUSED, False)
        for slot in places
    )


def note_fused(places: Iterable[Slot], fused: bool) -> None:
    """Record `fused` on the modules of these places, so that it outlasts a weight that is replaced."""
    for slot in places:
        if slot.module is None:
            continue
        if fused:
            vars(slot.module)[_FUSED] = True
        else:
            vars(slot.module).pop(_FUSED, None)


@torch.inference_mode(False)
def keep_weights(
    model: torch.nn.Module,
    fused: bool | None = None,
    excluded: Collection[str] | None = None,
    steps: StepBook | None = None,
    only: Collection[str] | None = None,
) -> None:
    """Compress each floating-point matrix among the parameters, or `only` those named, one at a time.

    Where `fused` or `excluded` is None, the model keeps what it was told before. Buffers and PEFT's adapters stay
    plain, because they change; so does whatever shares memory with a plain tensor. Calibrated weights whose `steps`
    are known get their levels back.
    """
    adapters, everything = adapter_prefixes(model), slots(model)
    if excluded is not None:
        exclude(model, excluded)
    if fused is not None:
        note_fused(everything, fused)

    def is_wanted(slot: Slot) -> bool:
        is_parameter = slot.module is not None and type(slot.tensor) is torch.nn.Parameter
        is_spared = is_excluded(slot, None) or slot.name.startswith(adapters)
        return is_parameter and is_matrix(slot.tensor) and not is_spared and (only is None or slot.name in only)

    for store, tied in _by_storage(everything).items():
        if any(is_excluded(slot, None) for slot in tied):
            make_plain(tied)
        elif store.role != (role := role_of(tied, is_fused(tied) if fused is None else fused)):
            store.set_role(role)
    fused = is_fused(everything) if fused is None else fused
    for tied in _by_memory(everything):
        if all(map(is_wanted, tied)):
            _keep_together(tied, role_of(tied, fused), steps)
    heap.trim()


@torch.inference_mode(False)
def make_plain(places: Iterable[Slot]) -> None:
    """Make the kept tensors in `places` ordinary, one storage at a time. Views of one storage stay so."""
    groups = list(_by_storage(places).values())  # without the storages, each of which is freed in its turn
    for tied in groups:
        replace(tied, lambda old: old.borrowed())  # type: ignore[attr-defined]
    heap.trim()


def _by_storage(places: Iterable[Slot]) -> dict[Storage, list[Slot]]:
    """Group the kept tensors by their storage."""
    groups: dict[Storage, list[Slot]] = {}
    for slot in places:
        if is_kept(slot.tensor):
            groups.setdefault(slot.tensor.store, []).append(slot)
    return groups


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return the memory of `tensors`, with what they share counted once."""
    recompress_all()
    places = [Slot("", {"": tensor}, "", None) for tensor in tensors]
    parts = {part for slot in places if is_kept(slot.tensor) for part in parts_of(slot.tensor.store.source)}
    # Weights that were given views of one plain tensor each hold all of its memory.
    plain_parts = {part.data.data_ptr(): part for part in parts if isinstance(part, PlainLayout)}
    kept_bytes = sum(part.nbytes for part in plain_parts.values())
    kept_bytes += sum(part.nbytes for part in parts if not isinstance(part, PlainLayout))
    plain_bytes = sum(stop - start for start, stop in map(_address_range, _by_memory(places)))
    # Other subclasses and layouts keep their memory in their own way.
    others = {
        slot.tensor
        for slot in places
        if not (is_kept(slot.tensor) or _has_plain_memory(slot.tensor) or slot.tensor.is_meta)
    }
    return kept_bytes + plain_bytes + sum(map(_nominal_bytes, others))


def _nominal_bytes(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def _has_plain_memory(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) in ORDINARY_TYPES and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def _address_range(tied: list[Slot]) -> tuple[int, int]:
    """Return the addresses that the tensors lie between."""
    tensors = [slot.tensor for slot in tied]
    ends = (x.data_ptr() + extent(x.shape, x.stride()) * x.itemsize for x in tensors)
    return min(x.data_ptr() for x in tensors), max(ends)


def _by_memory(places: list[Slot]) -> list[list[Slot]]:
    """Group the ordinary tensors whose memory overlaps."""
    groups: list[list[Slot]] = []
    end = ("", 0)  # of the last group: its device, and the address behind it
    ordinary = [slot for slot in places if _has_plain_memory(slot.tensor)]
    for slot in sorted(ordinary, key=lambda slot: (str(slot.tensor.device), slot.tensor.data_ptr())):
        device, (start, stop) = str(slot.tensor.device), _address_range([slot])
        if (device, start) >= end:
            groups.append([])
        groups[-1].append(slot)
        end = max(end, (device, stop))
    return groups


def _keep_together(tied: list[Slot], role: Role, steps: StepBook | None) -> None:
    """Replace parameters whose memory overlaps by views of one compressed storage, if that is smaller."""
    start, stop = _address_range(tied)
    first = tied[0].tensor.detach()
    if any(slot.tensor.dtype != first.dtype for slot in tied) or (first.is_cpu and first.is_shared()):
        return
    count = (stop - start) // first.itemsize
    if not (is_dense(first) and first.numel() == count):  # the first tensor alone does not cover them all
        if first.storage_offset() * first.itemsize + stop - start > first.untyped_storage().nbytes():
            return  # nor does its storage
        first = first.as_strided((count,), (1,))
    store = storage_of(first, role, steps)
    store.first_align_offset = start % ALIGNMENT // first.itemsize

    def same_view(old: torch.Tensor) -> torch.Tensor:
        offset = (old.data_ptr() - start) // old.itemsize
        return CompressedTensor.over(store, old.shape, old.stride(), offset)

    if store.source.held.nbytes < stop - start:
        replace(tied, same_view)


def replace(tied: list[Slot], convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Put `convert(tensor)` in place of each tensor. Parameters remain the same objects, and ties hold."""
    torch.clear_autocast_cache()  # it refers to parameters in a way that forbids swapping them
    for old, places in _by_identity(tied).items():
        new = convert(old)
        if isinstance(old, torch.nn.Parameter):
            new = _swap_contents(old, torch.nn.Parameter(new, old.requires_grad))
        for slot in places:
            slot.table[slot.key] = new


def _by_identity(places: list[Slot]) -> dict[torch.Tensor, list[Slot]]:
    """Group the places that hold the very same tensor."""
    groups: dict[torch.Tensor, list[Slot]] = {}
    for slot in places:
        groups.setdefault(slot.tensor, []).append(slot)
    return groups


def _swap_contents(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Give `old` the contents of `new`. It stays the object that optimizers hold, with its gradient and hooks."""
    notes = old.attributes() if isinstance(old, CompressedTensor) else dict(vars(old))
    notes.pop("_is_param", None)
    vars(new).update(notes)
    grad, hooks, late_hooks = old.grad, old._backward_hooks, old._post_accumulate_grad_hooks
    if old.requires_grad and old._use_count() > 1:  # type: ignore[attr-defined]
        with torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(old).node.register_prehook(_refuse_backward)
    # As torch.utils.swap_tensors does. But that gives up at any view, graph or weak reference.
    torch._C._swap_tensor_impl(old, new)
    old.__class__, new.__class__ = new.__class__, old.__class__
    old.__dict__, new.__dict__ = new.__dict__, old.__dict__
    old.grad = grad
    if hooks:
        old._backward_hooks = hooks
    if late_hooks:
        old._post_accumulate_grad_hooks = late_hooks
    return old


def _refuse_backward(gradients: object) -> None:
    raise PtwmError("this graph is from before compress_model or decompress_model, so its gradients would be lost")
