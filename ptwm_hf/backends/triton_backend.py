"""Back end "triton": one program per tile of the tiered stream, walking the tiers top down.

Every load from the blob is masked by its size. The code's shape and the bit fields are run-time
values, so a model needs one compilation of each kernel for each word size, not one for each tensor.
"""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl

from ptwm_hf.backends.device_stream import DeviceStream
from ptwm_hf.codec.fields import signed
from ptwm_hf.codec.jobs import DEVICE_TILE, TIER_BLOCK, TIER_ENTRY

MAX_BATCH = 4
_TILE, _BLOCK, _ENTRY = tl.constexpr(DEVICE_TILE), tl.constexpr(TIER_BLOCK), tl.constexpr(TIER_ENTRY)
_RUN_TIME = ["size", "length", "tiers", "layout", "constant", "start", "stop", "columns", "batch"]


@triton.jit
def _bit_planes(
    base: tl.tensor, room: tl.tensor, group: tl.tensor, lane: tl.tensor, count: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    value = tl.zeros([_TILE], tl.int32)
    for plane in range(count):
        at = group + 8 * plane + (lane >> 3)
        byte = tl.load(base + at, wanted & (at < room), 0).to(tl.int32)
        value |= (byte >> (lane & 7) & 1) << plane
    return value


@triton.jit
def _room(size: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """The bytes of the blob from `offset` on, capped so that places within a block stay 32-bit."""
    return tl.minimum(size - offset, 1 << 30).to(tl.int32)


@triton.jit
def _tile_words(
    blob: tl.tensor, offsets: tl.tensor, starts: tl.tensor, positions: tl.tensor, code: tl.tensor,
    size: tl.tensor, length: tl.tensor, tiers: tl.tensor, layout: tl.tensor, constant: tl.tensor,
    tile: tl.tensor, WORD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The words of one tile, as integers of type WORD. `layout` packs the six shifts and widths."""
    block = tile // (_BLOCK // _TILE)
    place = (tile % (_BLOCK // _TILE)).to(tl.int32) * _TILE + tl.arange(0, _TILE)
    present = place < tl.minimum(length - block * _BLOCK, _BLOCK).to(tl.int32)
    symbols, unresolved, rank = tl.zeros([_TILE], tl.int32), present, place
    for tier in range(tiers):
        width = tl.load(code + tier * _ENTRY + 16).to(tl.int32)
        at = tl.load(starts + block * (tiers + 1) + tier)
        codes = _bit_planes(blob + at, _room(size, at), (rank >> 6) * 8 * width, rank & 63, width, unresolved)
        symbols = tl.where(unresolved, tl.load(code + tier * _ENTRY + codes).to(tl.int32), symbols)
        unresolved = unresolved & (codes == (1 << width) - 1)
        before = tl.load(positions + tile * (tiers + 1) + tier + 1).to(tl.int32)
        rank = before + tl.cumsum(unresolved.to(tl.int32), 0) - 1
    at = tl.load(starts + block * (tiers + 1) + tiers)
    literals = tl.load(blob + at + rank, unresolved & (rank < _room(size, at)), 0)
    symbols = tl.where(unresolved, literals.to(tl.int32), symbols)

    low_shift, low_bits = (layout & 63).to(WORD), (layout >> 6 & 63).to(WORD)
    symbol_shift, symbol_bits = (layout >> 12 & 63).to(WORD), (layout >> 18 & 63).to(tl.int32)
    high_shift, raw_bits = (layout >> 24 & 63).to(WORD), (layout >> 30 & 127).to(tl.int32)
    at = tl.load(offsets + block)
    room, group, lane, byte_planes = _room(size, at), (place >> 6) * 8 * raw_bits, place & 63, raw_bits >> 3
    raw = _bit_planes(blob + at, room, group + 64 * byte_planes, lane, raw_bits & 7, present).to(WORD)
    for plane in range(byte_planes):
        byte = group + 64 * (byte_planes - 1 - plane) + lane
        raw = raw << 8 | tl.load(blob + at + byte, present & (byte < room), 0).to(WORD)
    high = raw >> low_bits
    symbol = (symbols & (1 << symbol_bits) - 1).to(WORD) << symbol_shift
    return ((raw ^ high << low_bits) << low_shift | symbol | high << high_shift) + constant.to(WORD)


@triton.jit(do_not_specialize=_RUN_TIME)
def decode_kernel(
    blob: tl.tensor, offsets: tl.tensor, starts: tl.tensor, positions: tl.tensor, code: tl.tensor,
    size: tl.int64, length: tl.int64, tiers: tl.int32, layout: tl.int64, constant: tl.int64,
    start: tl.int64, stop: tl.int64, out: tl.tensor, WORD: tl.constexpr,
) -> None:  # fmt: skip
    tile = start.to(tl.int64) // _TILE + tl.program_id(0)
    words = _tile_words(blob, offsets, starts, positions, code, size, length, tiers, layout, constant, tile, WORD)
    index = tile * _TILE + tl.arange(0, _TILE)
    tl.store(out + (index - start), words.to(out.dtype.element_ty), (index >= start) & (index < stop))


@triton.jit(do_not_specialize=_RUN_TIME)
def product_kernel(
    blob: tl.tensor, offsets: tl.tensor, starts: tl.tensor, positions: tl.tensor, code: tl.tensor,
    size: tl.int64, length: tl.int64, tiers: tl.int32, layout: tl.int64, constant: tl.int64,
    start: tl.int64, columns: tl.int32, batch: tl.int32, x: tl.tensor, out: tl.tensor, BATCH: tl.constexpr,
) -> None:  # fmt: skip
    """out[b, row] = sum over c of x[b, c] * matrix[row, c], in float32. One program for each row."""
    row = tl.program_id(0)
    first = start + row.to(tl.int64) * columns
    vectors = tl.arange(0, BATCH)
    sums = tl.zeros([BATCH, _TILE], tl.float32)
    for tile in range(first // _TILE, (first + columns - 1) // _TILE + 1):
        words = _tile_words(
            blob, offsets, starts, positions, code, size, length, tiers, layout, constant,
            tl.cast(tile, tl.int64), tl.uint32,
        )  # fmt: skip
        if x.dtype.element_ty == tl.float32:
            weights = words.to(tl.float32, bitcast=True)
        else:
            weights = words.to(tl.uint16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)
        column = (tl.cast(tile, tl.int64) * _TILE - first).to(tl.int32) + tl.arange(0, _TILE)
        inside = (column >= 0) & (column < columns)
        values = tl.load(x + vectors[:, None] * columns + column[None, :], (vectors < batch)[:, None] & inside, 0)
        sums += tl.where(inside, weights, 0.0)[None, :] * values.to(tl.float32)
    tl.store(out + vectors * tl.num_programs(0) + row, tl.sum(sums, 1), vectors < batch)


def decode(stream: DeviceStream, start: int, stop: int, out: torch.Tensor) -> None:
    """Words `start` to `stop`, into the flat integer tensor `out`."""
    word = tl.uint64 if stream.fields.word == 8 else tl.uint32
    with _on(out.device):
        decode_kernel[(-(-stop // DEVICE_TILE) - start // DEVICE_TILE,)](*_arguments(stream), start, stop, out, word)


def product(stream: DeviceStream, start: int, rows: int, x: torch.Tensor) -> torch.Tensor:
    """`x @ matrix.T` in float32, for the matrix of `rows` rows that begins at word `start`."""
    batch, columns = x.shape
    out = torch.empty((batch, rows), dtype=torch.float32, device=x.device)
    with _on(x.device):
        product_kernel[(rows,)](*_arguments(stream), start, columns, batch, x, out, 1 if batch == 1 else MAX_BATCH)
    return out


def is_interpreted() -> bool:
    return not isinstance(decode_kernel, triton.JITFunction)


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _arguments(stream: DeviceStream) -> tuple[Any, ...]:
    f = stream.fields
    # Bit 40 makes the value 64-bit in the interpreter too, which types arguments by their size.
    layout = f.low_shift | f.low_bits << 6 | f.symbol_shift << 12 | f.symbol_bits << 18 | f.high_shift << 24
    layout |= f.raw_bits << 30 | 1 << 40
    return *stream[:5], len(stream.blob), stream.length, len(stream.widths), layout, signed(f.constant)
