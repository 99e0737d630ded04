"""`encode` and `decode`: one tensor to a blob and back."""

from typing import TYPE_CHECKING

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ptwm_hf.codec.blob import encode_bytes, parse_bytes
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import bytes_of, decode_in_one_call, dtype_of, element_of, is_row_major, read_tensor
from ptwm_hf.layouts.device import backends

if TYPE_CHECKING:
    from ptwm_hf.layouts.base import Layout

_device_layouts = WeakTensorKeyDictionary()  # a caller's device blob -> (its version, back end, layout)
_BACKENDS = ("simd", "scalar", "torch", "triton")


def encode(tensor: torch.Tensor, method: str = "huffman", threads: int | None = None) -> torch.Tensor:
    """Compress `tensor` losslessly into a self-describing, checksummed 1-D uint8 tensor on the CPU.

    `method` is "huffman" (fastest) or "rans" (smallest). `threads` defaults to torch's number, and
    never changes the result.
    """
    recipe, data = Recipe(method), bytes_of(tensor)
    blob = encode_bytes(data, element_of(tensor.dtype), tuple(tensor.shape), recipe, Engine.default(threads))
    return torch.from_numpy(blob)


def decode(
    blob: torch.Tensor, out: torch.Tensor | None = None, backend: str | None = None, threads: int | None = None
) -> torch.Tensor:
    """Return the tensor that `blob` holds, bit for bit, on the blob's device or in `out`.

    `out` must have the tensor's dtype and shape; after an error its contents are undefined. `backend`
    is "simd" or "scalar" (on the CPU), or "torch" or "triton" (on the blob's device); by default,
    "triton" where it runs, and otherwise the CPU. Devices decode bfloat16, float16 and float32; other
    dtypes are decoded on the CPU.

    The first decode of a blob on a device verifies it on the CPU. Its device layout then stays in device memory for as
    long as the blob does.
    """
    if backend is not None and backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, _BACKENDS))} or None, not {backend!r}")
    engine = Engine.named(backend, threads)
    if not isinstance(blob, torch.Tensor) or blob.dtype != torch.uint8 or blob.dim() != 1:
        raise TypeError("a blob is a 1-D uint8 tensor, as `encode` returns")
    if out is None and backend not in ("torch", "triton") and type(blob) is torch.Tensor and is_row_major(blob):
        result = decode_in_one_call(blob.data_ptr(), blob.nbytes, engine)
        if result is not None:
            return result
    if backend is None and backends.fastest(blob.device.type) == backends.TRITON:
        backend = backends.TRITON
    if backend in (backends.TORCH, backends.TRITON):
        layout = _device_layout(blob, backend)
        _check_out(out, layout.dtype, layout.shape)
        if out is not None and _can_decode_into(out, blob, blob.device):
            layout.decode(0, layout.numel, out.detach())
            torch.autograd.graph.increment_version(out)
            return out
        result = layout.decode(0, layout.numel).view(layout.shape)
    else:
        parsed = parse_bytes(bytes_of(blob), engine)
        if out is None:
            result = read_tensor(parsed, engine)
            return result if blob.is_cpu else result.to(blob.device)
        _check_out(out, dtype_of(parsed.element), parsed.shape)
        if _can_decode_into(out, blob, torch.device("cpu")):
            parsed.read(0, parsed.size, out.data_ptr(), engine)
            torch.autograd.graph.increment_version(out)
            return out
        result = read_tensor(parsed, engine)
    if out is None:
        return result
    with torch.no_grad():
        return out.copy_(result)


def _device_layout(blob: torch.Tensor, backend: str) -> "Layout":
    """Return the blob's layout for its device. It is made once, so later decodes do not wait for the host."""
    from ptwm_hf.layouts import choice
    from ptwm_hf.layouts.base import EXACT
    from ptwm_hf.layouts.device import upload
    from ptwm_hf.layouts.tiered.layout import TieredLayout

    if backend == backends.TRITON:
        backends.require_triton(blob.device.type)
    # A CPU blob can change without torch noticing, and an inference tensor has no version.
    version = None if blob.is_cpu or blob.is_inference() else blob._version
    known = _device_layouts.get(blob)
    if known and known[:2] == (version, backend):
        return known[2]
    values = TieredLayout(parse_bytes(bytes_of(blob), Engine.default()))
    layout = choice.for_device(values, EXACT, blob.device).to(blob.device)
    layout.backend = backend
    upload.wait(blob.device)
    if version is not None:
        _device_layouts[blob] = (version, backend, layout)
    return layout


def _check_out(out: torch.Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if out is not None and (not isinstance(out, torch.Tensor) or (out.dtype, out.shape) != (dtype, shape)):
        raise ValueError(f"out must be a {dtype} tensor of shape {list(shape)}, as the blob holds")


def _can_decode_into(out: torch.Tensor, blob: torch.Tensor, device: torch.device) -> bool:
    """Tell whether a decoder may write straight to the memory of `out`."""
    if type(out) not in (torch.Tensor, torch.nn.Parameter) or out.device != device or out.layout != torch.strided:
        return False
    storage, blob_storage = out.untyped_storage(), blob.untyped_storage()
    is_after_blob = storage.data_ptr() >= blob_storage.data_ptr() + blob_storage.nbytes()
    is_before_blob = out.data_ptr() + out.nbytes <= blob_storage.data_ptr()
    has_memory = storage.nbytes() >= out.storage_offset() * out.element_size() + out.nbytes
    is_plain = out.is_contiguous() and not out.is_conj() and not out.is_neg()
    return (is_after_blob or is_before_blob) and has_memory and is_plain
