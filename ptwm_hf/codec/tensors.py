"""Between torch tensors and the bytes that the codec works on."""

import math
import sys
from collections.abc import Sequence

import numpy as np
import torch

from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.native import huge_pages
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.dtypes import BY_NAME, ElementType
from ptwm_hf.errors import PtwmError, UnsupportedFormatError

_ELEMENTS = {getattr(torch, name): element for name, element in BY_NAME.items() if hasattr(torch, name)}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}
SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = torch.device("cpu")

if sys.byteorder != "little":
    raise ImportError("ptwm_hf needs a little-endian machine")


def element_of(dtype: torch.dtype) -> ElementType:
    if dtype not in _ELEMENTS:
        raise TypeError(f"{dtype} is not a dense dtype that ptwm_hf can store")
    return _ELEMENTS[dtype]


def dtype_of(element: ElementType) -> torch.dtype:
    if element not in _DTYPES:
        raise UnsupportedFormatError(f"torch {torch.__version__} has no dtype {element.name}; upgrade torch")
    return _DTYPES[element]


def check_dense(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ValueError("only dense tensors that hold data can be stored; this one is sparse, nested or meta")


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's bytes in row-major order: a view of it where they already lie so on the CPU.

    Not through `numpy()`, after which torch refuses ever to resize the caller's storage.
    """
    check_dense(tensor)
    element = element_of(tensor.dtype)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_row_major(tensor):
        return memory_at(tensor.data_ptr(), tensor.nbytes, owner=tensor.untyped_storage())
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        tensor = tensor.clone()  # a subclass may hold its values in another form
    if not tensor.numel():
        return np.empty(0, np.uint8)
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    # Copying as integers keeps every bit, and works for dtypes that torch has no copy for.
    words = tensor.view(SAME_SIZE_INTEGER[element.word]).cpu().contiguous()
    if not is_row_major(words):
        raise ValueError("the tensor's storage is smaller than its shape needs")
    return bytes_of(words)


def is_row_major(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes > 0


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor in torch's own memory."""
    size = math.prod(shape) * dtype.itemsize
    huge_pages.before_allocating(size)
    try:
        tensor = torch.empty(shape, dtype=dtype, device=CPU)
    except RuntimeError as error:
        raise PtwmError(f"not enough memory for a {dtype} tensor of shape {list(shape)}") from error
    if type(tensor) is not torch.Tensor or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        raise PtwmError("weights cannot be decoded under a fake or tracing mode; decode or decompress_model before it")
    huge_pages.after_allocating(tensor.data_ptr(), size)
    return tensor


def read_tensor(blob: Blob, engine: Engine) -> torch.Tensor:
    tensor = allocate(blob.shape, dtype_of(blob.element))
    blob.read(0, blob.size, tensor.data_ptr(), engine)
    return tensor
