"""Back end "triton": launches the kernels, as operators that torch can trace, profile and capture."""

import contextlib
import math

import torch
import triton
from torch.library import triton_op, wrap_triton

from ptwm_hf.backends.device_stream import PAIRS, DeviceStream, Parts, tiles_spanned
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.backends.triton_kernels import dot_kernel, rows_kernel, weighted_rows_kernel
from ptwm_hf.backends.triton_tiles import WARPS
from ptwm_hf.codec.kernels.device_jobs import TILE

_WARPS = WARPS.value
_OPTIONS = {"num_warps": _WARPS, "num_stages": 1, "enable_fp_fusion": True}
_ROWS_PER_PHASE, _MOST_PHASES = 32, 128  # more phases give more warps, and more partial sums to add up


def decode(stream: DeviceStream, start: int, stop: int, out: torch.Tensor) -> None:
    _read(stream, Table(start, 1, stop - start), None, out.view(-1)[: stop - start], False)


def gather(
    stream: DeviceStream, table: Table, indices: torch.Tensor, out: torch.Tensor, in_place: bool = False
) -> None:
    _read(stream, table, indices.long().contiguous(), out, in_place)


def product(
    stream: DeviceStream,
    matrix: Matrix,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    experts: torch.Tensor | None = None,
) -> torch.Tensor | None:
    width = matrix.inputs if matrix.transposed else matrix.outputs
    group = _group(stream, matrix.start, width)
    if group == 1 and not matrix.transposed:
        return None  # its partial sums would be as large as the matrix
    x = x.contiguous()
    x = x.clone() if x.data_ptr() % 16 else x
    bias = None if bias is None else bias.contiguous()
    operator = _dot if matrix.transposed else _weighted_rows
    with _on(x.device):
        return operator(*_described(stream), group, matrix.start, matrix.outputs, x, bias, experts)


def is_interpreted() -> bool:
    return not isinstance(rows_kernel, triton.JITFunction)


def _read(stream: DeviceStream, table: Table, indices: torch.Tensor | None, out: torch.Tensor, in_place: bool) -> None:
    target = out.clone() if out.data_ptr() % 16 else out  # Triton would compile another kernel for such an address
    with _on(out.device):
        _rows(*_described(stream), _group(stream, table.start, table.width), *table, indices, in_place, target)
    if target is not out:
        out.copy_(target)


@triton_op("ptwm_hf::tile_rows", mutates_args=["out"])
def _rows(
    parts: list[torch.Tensor], planes: list[int], band_rows: int, group: int, start: int, height: int, width: int,
    indices: torch.Tensor | None, in_place: bool, out: torch.Tensor,
) -> None:  # fmt: skip
    span = tiles_spanned(start, 0 if indices is None else width, width)
    units = span if indices is None else span * len(indices)
    wrap_triton(rows_kernel)[(triton.cdiv(units, _WARPS),)](
        *_arguments(parts, band_rows), start, width, height, span, units, int(in_place), indices, out,
        *planes, group, **_OPTIONS,
    )  # fmt: skip


@triton_op("ptwm_hf::tile_dot", mutates_args=[])
def _dot(
    parts: list[torch.Tensor], planes: list[int], band_rows: int, group: int, start: int, outputs: int,
    x: torch.Tensor, bias: torch.Tensor | None, experts: torch.Tensor | None,
) -> torch.Tensor:  # fmt: skip
    (batch, inputs), out = x.shape, x.new_empty(len(x), outputs)
    block = 1 if experts is not None else triton.next_power_of_2(batch)
    wrap_triton(dot_kernel)[(triton.cdiv(outputs, _WARPS), triton.cdiv(batch, block))](
        *_arguments(parts, band_rows), start, inputs, outputs, tiles_spanned(start, inputs, inputs),
        batch, experts, x, bias, out, *planes, group, block, **_OPTIONS,
    )  # fmt: skip
    return out


@triton_op("ptwm_hf::tile_weighted_rows", mutates_args=[])
def _weighted_rows(
    parts: list[torch.Tensor], planes: list[int], band_rows: int, group: int, start: int, outputs: int,
    x: torch.Tensor, bias: torch.Tensor | None, experts: torch.Tensor | None,
) -> torch.Tensor:  # fmt: skip
    (batch, inputs), span, period = x.shape, tiles_spanned(start, outputs, outputs), TILE // math.gcd(outputs, TILE)
    phases = min(max(min(inputs // _ROWS_PER_PHASE, _MOST_PHASES) // period, 1) * period, inputs)
    block = 1 if experts is not None or batch == 1 else 4  # each vector takes 32 registers
    partial = x.new_empty(batch, phases, outputs, dtype=torch.float32)
    wrap_triton(weighted_rows_kernel)[(triton.cdiv(phases * span, _WARPS), triton.cdiv(batch, block))](
        *_arguments(parts, band_rows), start, outputs, inputs, span, batch, phases, experts, x,
        partial, *planes, group, block, **_OPTIONS,
    )  # fmt: skip
    return (partial.sum(1) if bias is None else partial.sum(1) + bias).to(x.dtype)


def _described(stream: DeviceStream) -> tuple[list[torch.Tensor], list[int], int]:
    layout = stream.layout
    return list(stream.parts), [layout.byte_planes, layout.bit_planes, layout.factors], stream.grid.band_rows


def _arguments(tensors: list[torch.Tensor], band_rows: int) -> tuple[torch.Tensor | int, ...]:
    """Bounds are taken from the tensors themselves."""
    parts = Parts(*tensors)
    tiles = parts.records, parts.headers, parts.literals, len(parts.headers), len(parts.literals) - PAIRS
    (_, rows), (_, bands, columns) = parts.row_factors.shape, parts.column_factors.shape
    return *tiles, parts.row_factors, parts.column_factors, rows, columns, bands, band_rows


def _group(stream: DeviceStream, start: int, width: int) -> int:
    return 8 if stream.is_aligned(start, width) else 1


def _on(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
