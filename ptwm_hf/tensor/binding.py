"""Chooses how a kept matrix is multiplied, once for each kind of input, and keeps that choice as a function.

Unless it is fused, the result is the plain model's, bit for bit. Either our kernel is known to sum as torch's does,
or the weight is decoded into scratch memory, and torch's kernel runs on it with the same strides and alignment.
Our kernel declines if a result is NaN, infinite, -0 or denormal, and torch then computes that call again.
A bound product does not refer to its storage, so a weight's memory is freed with its last tensor.
"""

import functools
import math
import mmap
import threading
from collections.abc import Hashable

import torch

from ptwm_hf.codec.native import heap
from ptwm_hf.layouts.base import Decoder, Layout, Matrix, Product, empty
from ptwm_hf.tensor import probes
from ptwm_hf.tensor.storage import Casts, Storage, cast

_MAX_BOUND_PRODUCTS = 128  # products of one storage; prompts come in every length
_REUSED_SCRATCH = 64 << 20  # bytes; a larger buffer is not worth keeping between products
_MANY_ROWS = 64  # with more rows in x, torch's threads divide those between them, and each reads all the weight
_PAST_CACHE_FROM = 1 << 20  # bytes; a larger weight that all threads read is decoded past the cache
_local = threading.local()
_torch_linear = torch._C._nn.linear


def bind(
    store: Storage, key: Hashable, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, may_fuse: bool = True
) -> Product:
    """Return the product for inputs like `x` and `bias`, and remember it in the storage under `key`.

    `x` is a matrix, or has the strides of a new tensor. A later call with an equal key gets this product unchecked. So
    the key must determine `matrix` and `may_fuse`; the shapes, strides, dtypes and devices of `x` and `bias`; and on
    the CPU, whether `x` is aligned, and `probes.torch_settings()`. Callers share one dictionary, so their keys must
    differ in form.
    """
    products = store.products  # before the layout: see `Storage._set_source`
    product = _from_layout(store, matrix, x, bias, may_fuse) or decoding_product(store, matrix, x, bias)
    if not store.is_lent:
        remember(products, key, product)
    return product


def remember(products: dict[Hashable, Product], key: Hashable, product: Product) -> None:
    """Store a bound product under `key`, and first forget all others if there are too many."""
    if len(products) >= _MAX_BOUND_PRODUCTS:
        products.clear()
    products[key] = product


def decoding_product(store: Storage, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> Product:
    """Return a product that decodes the weight and calls torch's own kernel. It never declines."""
    layout, casts = store.layout()
    align_offset = store.align_offset(matrix.start)
    if width := probes.exact_band_width(x.flatten(0, -2), matrix, bias is not None, align_offset):
        return _product_in_bands(layout, casts, matrix, width, align_offset)
    count, dtype, device, transposed = matrix.inputs * matrix.outputs, store.dtype, store.device, matrix.transposed
    size = (matrix.outputs, matrix.inputs) if transposed else (matrix.inputs, matrix.outputs)
    stride = (size[1], 1)
    all_threads_read = math.prod(x.shape[:-1]) > _MANY_ROWS
    decode = bind_decode(layout, casts, matrix.start, matrix.stop, align_offset, all_threads_read)
    needs_no_scratch = device.type != "cpu" and not align_offset

    def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if needs_no_scratch:
            values = x.new_empty(size)
        else:
            values = scratch(align_offset + count, dtype, device).as_strided(size, stride, align_offset)
        decode(values)
        return _torch_linear(x, values, bias) if transposed else probes.multiply(x, values, bias)

    return product


def bind_decode(
    layout: Layout, casts: Casts, start: int, stop: int, align_offset: int, all_threads_read: bool = False
) -> Decoder:
    """Return the decoder of a range, for memory that begins `align_offset` elements past an aligned address.

    `all_threads_read` says that every thread of torch will read all of that memory.
    """

    def decode_and_cast(out: torch.Tensor) -> None:
        out.view(-1)[: stop - start] = cast(layout.decode(start, stop), casts)

    if casts:
        return decode_and_cast
    if align_offset and layout.device.type != "cpu":
        return functools.partial(layout.decode, start, stop)
    past_cache = all_threads_read and (stop - start) * layout.dtype.itemsize > _PAST_CACHE_FROM
    return layout.bind_decode(start, stop, past_cache)


def scratch(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a flat tensor of at least `count` elements, which is valid until this thread's next call.

    It is reused, because touching fresh memory costs as much as decoding.
    """
    if device.type != "cpu" or count * dtype.itemsize > _REUSED_SCRATCH:
        return empty(count, dtype, device)
    buffer = getattr(_local, "buffer", None)
    if buffer is None or buffer.dtype != dtype:
        with torch.inference_mode(False):
            if buffer is None:
                buffer = _map_scratch()
            _local.buffer = buffer = buffer.view(dtype)
    return buffer


def _map_scratch() -> torch.Tensor:
    """Map a thread's scratch. Pages cost nothing until written, and a buffer that grew by malloc would leave holes."""
    buffer = torch.frombuffer(mmap.mmap(-1, _REUSED_SCRATCH, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    heap.after_allocating(buffer.data_ptr(), _REUSED_SCRATCH)
    return buffer


def _from_layout(
    store: Storage, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, may_fuse: bool
) -> Product | None:
    """Return a product that reads the compressed weight, if there is one: the fused one, or one with torch's bits."""
    if not (layout := store.layout_without_casts()):
        return None
    batch = tuple(x.shape[:-1])
    if may_fuse and store.role.fused and (fused := layout.bind_linear(matrix, batch)):
        if x.is_contiguous() and (bias is None or bias.is_contiguous()):
            return fused
        return lambda x, bias: fused(x.contiguous(), None if bias is None else bias.contiguous())
    order = probes.exact_order(x.flatten(0, -2), matrix, bias, store.align_offset(matrix.start))
    return None if order is None else layout.bind_linear(matrix, batch, order)


def _product_in_bands(layout: Layout, casts: Casts, matrix: Matrix, width: int, align_offset: int) -> Product:
    """Return a CPU product that decodes `width` outputs at a time. Each band of rows has the matrix's own alignment."""
    start, inputs, outputs, transposed = matrix
    dtype = casts[-1] if casts else layout.dtype

    @functools.cache
    def decoder(first: int, last: int) -> Decoder:
        return bind_decode(layout, casts, first, last, align_offset)

    def rows(first: int, last: int, length: int, align_offset: int) -> torch.Tensor:
        values = scratch(align_offset + (last - first) * length, dtype, layout.device)
        values = values.as_strided((last - first, length), (length, 1), align_offset)
        decoder(start + first * length, start + last * length)(values)
        return values

    def band_of_rows(first: int, last: int) -> torch.Tensor:
        return rows(first, last, inputs, align_offset).t()

    def band_of_columns(first: int, last: int) -> torch.Tensor:
        band = empty(inputs * (last - first), dtype, layout.device).view(inputs, -1)
        step = max(probes.BAND_BYTES // (outputs * dtype.itemsize), 1)
        for row in range(0, inputs, step):
            band[row : row + step] = rows(row, min(row + step, inputs), outputs, 0)[:, first:last]
        return band

    def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        band = band_of_rows if transposed else band_of_columns
        result = probes.multiply_in_bands(x.flatten(0, -2), outputs, bias, width, band)
        return result.view(*x.shape[:-1], outputs)

    return product
