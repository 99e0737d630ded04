"""A second device for machines that have none. Importing this registers it, for the rest of the process.

Its memory is the CPU's and it computes with the CPU's kernels. But as on a GPU, its tensors do not mix with the
CPU's, and a value reaches the host only by a copy. `bus` lists those copies.
"""

from typing import NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CPU = torch._C.DispatchKey.CPU
_TAKE_HOST_INDICES = (aten.index, aten.index_put_, aten._index_put_impl_)
_WAIT_FOR_THE_HOST = (
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten._unique2,
    aten.masked_select,
    aten.bincount,
)


class Copy(NamedTuple):
    to_device: bool
    size: int
    non_blocking: bool


class _Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


bus: list[Copy] = []
_setup_privateuseone_for_python_backend("pretend", _Module())
DEVICE = torch.device("pretend", 0)


def _alias(tensor, device):
    """`tensor`'s memory, as a tensor on `device`."""
    source = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(source.data_ptr(), device, source.nbytes())
    storage.owner = source
    if device.type == "cpu":
        result = torch.empty(0, dtype=tensor.dtype, device=device)
    else:
        result = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _set(result, storage, tensor)


def _set(tensor, storage, like):
    geometry = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(_CPU, tensor, storage, *geometry)


def _is_ours(x):
    return isinstance(x, torch.Tensor) and x.device.type == DEVICE.type


def on_cpu(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return _alias(x, torch.device("cpu")) if _is_ours(x) else x


def _compute(func, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if any(x.dim() and not _is_ours(x) for x in tensors) and func.overloadpacket not in _TAKE_HOST_INDICES:
        raise RuntimeError(f"{func}: expected all tensors to be on the same device")
    if func.overloadpacket in _WAIT_FOR_THE_HOST:
        bus.append(Copy(False, 8, False))
    originals = {}

    def enter(x):
        if _is_ours(x):
            alias = on_cpu(x) if x.numel() else torch.empty(x.shape, dtype=x.dtype, device="cpu")  # which can grow
            originals[id(alias)] = x
            return alias
        return on_cpu(x)

    def leave(x):
        if not isinstance(x, torch.Tensor):
            return x
        if (original := originals.get(id(x))) is None:
            return _alias(x, DEVICE)
        return original if original.shape == x.shape else _set(original, _alias(x, DEVICE).untyped_storage(), x)

    args, kwargs = tree_map(enter, (args, kwargs))
    return tree_map(leave, func.overloadpacket(*args, **kwargs))  # the packet, since a number may stand for a tensor


def _copy(target, source, non_blocking=False):
    if _is_ours(target) != _is_ours(source):
        bus.append(Copy(_is_ours(target), source.nbytes, non_blocking))
    bits = torch.uint8 if target.dtype == source.dtype and target.itemsize == 1 else None  # a bus takes any byte
    on_cpu(target).view(bits or target.dtype).copy_(on_cpu(source).view(bits or source.dtype))
    return target


def _converted(x, dtype=None, device=None, non_blocking=False, memory_format=None, **options):
    """torch's own asks for pinned memory, of which there is none."""
    return _copy(torch.empty_like(x, dtype=dtype, device=device, memory_format=memory_format), x, non_blocking)


def _restore_storage(storage, location):
    """For torch.load."""
    if location.startswith(DEVICE.type):
        return _alias(torch.empty(0, dtype=torch.uint8).set_(storage), DEVICE).untyped_storage()


def use_triton(patch):
    """Has this device run Triton's kernels, in the interpreter. `patch` is a pytest MonkeyPatch."""
    from triton.runtime.interpreter import GridExecutor

    from ptwm_hf.layouts.device import backends
    from tests.support import quick_interpreter  # noqa: F401

    patch.setattr(backends, "fastest", lambda device_type: "triton" if device_type == DEVICE.type else "torch")
    patch.setattr(GridExecutor, "_init_args_hst", lambda _, args, kwargs: (list(map(on_cpu, args)), kwargs))
    patch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)


def _operators():
    """Every operator that the CPU has a kernel of its own for."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


_library = torch.library.Library("aten", "IMPL")
for _func in {*_operators(), aten._grouped_mm.default} - {aten.copy_.default, aten.histc.default}:
    if _func.is_view or _func.overloadpacket is aten.set_:  # these touch no memory
        _library.impl(_func, lambda *args, _func=_func, **kwargs: _func._op_dk(_CPU, *args, **kwargs), "PrivateUse1")
    else:
        _library.impl(_func, lambda *args, _func=_func, **kwargs: _compute(_func, *args, **kwargs), "PrivateUse1")
_library.impl("_to_copy", _converted, "PrivateUse1")
_library.impl("histc", lambda x, *args: _compute(aten.histc.default, x.float(), *args).to(x.dtype), "PrivateUse1")
_library.impl("convolution_overrideable", lambda *args: _compute(aten.convolution.default, *args), "PrivateUse1")
_library.impl(
    "convolution_backward_overrideable",
    lambda gradient, x, w, *rest: _compute(aten.convolution_backward.default, gradient, x, w, [len(w)], *rest),
    "PrivateUse1",
)
torch.accelerator.empty_cache = lambda: None
torch.serialization.register_package(0, lambda storage: None, _restore_storage)
_library.impl("copy_", _copy, "PrivateUse1")

if transformers.__version__.startswith("5.0."):  # it takes fractional sizes only for CUDA and XPU
    transformers.modeling_utils.caching_allocator_warmup = lambda *_: None
