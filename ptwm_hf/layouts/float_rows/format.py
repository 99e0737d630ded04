"""The bytes of rows of 12-bit floats, and the torch operators that make and read them. They are no part of any file.

A weight is a small float times its row's scale, which is a power of two. The small float is a bfloat16 number with an
exponent of 1 to 15, or a zero, so its bits 11 to 14 are free. A row is cut into quarters, and the free bits of the
first three hold the fourth. A weight that does not fit is an exception: its place holds a zero, and a list holds it.

    words    int16 [row, 3, columns / 4]   the fourth quarter's bits 0 to 3; 4 to 7; and 8 to 10 with its sign
    scales   bfloat16 [row]
    starts   int32 [row + 1]               each row's first exception
    places   int32 [exception + 1]         its column
    values   bfloat16 [exception + 1]
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.layouts.base import Layout
from ptwm_hf.layouts.device.layout import decode_to, join_sections, split_sections
from ptwm_hf.layouts.device.rows import GROUP, Stack, with_entries

WINDOW = 1 << 22  # weights packed at once
_SMALL_BITS = 0x87FF - 0x10000  # as an int16
_ONE, _TOO_LARGE = 1 << 7, 16 << 7  # magnitudes of a small float: the least but for zero, and past the greatest
_LARGEST_SHIFT = 127  # so that the scale is finite


class ExceptionCounts(NamedTuple):
    exceptions: int
    most_in_a_row: int


class FloatRows(NamedTuple):
    """bfloat16 numbers are held as their bits."""

    words: torch.Tensor
    scales: torch.Tensor
    starts: torch.Tensor
    places: torch.Tensor
    values: torch.Tensor

    @classmethod
    def within(cls, data: torch.Tensor, stack: Stack, counts: ExceptionCounts) -> "FloatRows":
        rows, listed = stack.matrices * stack.rows, (counts.exceptions + 1,)
        dense = [(torch.int16, (rows, 3, stack.groups * GROUP // 4)), (torch.int16, (rows,))]
        return cls(
            *split_sections(data, [*dense, (torch.int32, (rows + 1,)), (torch.int32, listed), (torch.int16, listed)])
        )


def pack(
    values: Layout, stack: Stack, device: torch.device, share: float
) -> tuple[torch.Tensor, ExceptionCounts] | None:
    """Build the buffer on `device`. Return None if more than that `share` of any window's weights are exceptions.

    It waits for the device only once all windows are queued, so the CPU decodes one while the device packs another.
    """
    packed = [_pack_rows(bits, stack.padding, int(share * bits.numel()) + 1) for bits in _rows(values, stack, device)]
    words, scales, counts, places, exceptions = zip(*packed, strict=True)
    *totals, most = torch.stack([*(part.sum() for part in counts), torch.cat(counts).max()]).tolist()
    if any(total > len(room) for total, room in zip(totals, places, strict=True)) or sum(totals) >= 1 << 31:
        return None
    starts = torch.constant_pad_nd(torch.cat(counts).cumsum(0), (1, 0)).int()
    data = join_sections([words, scales, [starts], _listed(places, totals), _listed(exceptions, totals)])
    return data, ExceptionCounts(sum(totals), most)


def unpack(sections: FloatRows, counts: ExceptionCounts, rows: torch.Tensor) -> torch.Tensor:
    """Return the bits of those rows, with their padding."""
    a, b, c = sections.words[rows].unbind(1)
    fourth = ((a >> 11) & 0xF) | ((b >> 7) & 0xF0) | ((c >> 3) & 0x700) | ((c >> 14) << 15)
    small = torch.cat([a, b, c, fourth], 1) & _SMALL_BITS
    shifts = sections.scales[rows, None] - (127 << 7)
    bits = torch.where((small & 0x7FFF) == 0, small, small + shifts)
    listed = sections.starts[rows], sections.starts[rows + 1], counts.most_in_a_row
    return with_entries(bits, *listed, lambda numbers: (sections.places[numbers], sections.values[numbers]))


def _rows(values: Layout, stack: Stack, device: torch.device) -> Iterator[torch.Tensor]:
    """Yield the bits of the stack's rows, a window at a time."""
    height = max(WINDOW // stack.columns, 1)
    if stack.inputs_first:
        for start, stop in windows(0, values.numel, stack.size):
            matrix = decode_to(values, start, stop, device).view(torch.int16).view(stack.columns, stack.rows).t()
            yield from (rows.contiguous() for rows in matrix.split(height))
    else:
        for start, stop in windows(0, values.numel, height * stack.columns):
            yield decode_to(values, start, stop, device).view(torch.int16).view(-1, stack.columns)


def _pack_rows(bits: torch.Tensor, padding: int, room: int) -> tuple[torch.Tensor, ...]:
    """Return the words, the scales, each row's number of exceptions, and the places and values of the first `room`."""
    bits = torch.constant_pad_nd(bits, (0, padding)) if padding else bits
    magnitudes = bits & 0x7FFF
    is_zero = magnitudes == 0
    largest = magnitudes.masked_fill(magnitudes >= (_LARGEST_SHIFT << 7) + _TOO_LARGE, 0).amax(1, keepdim=True)
    shifts = ((largest >> 7) - 15).clamp_(min=0) << 7
    magnitudes -= shifts
    fits = (magnitudes >= _ONE) & (magnitudes < _TOO_LARGE)
    a, b, c, d = torch.where(fits, bits - shifts, bits * is_zero).view(len(bits), 4, -1).unbind(1)
    a = a | ((d & 0xF) << 11)
    b = b | ((d & 0xF0) << 7)
    c = c | ((d & 0x700) << 3) | ((d >> 1) & 0x4000)
    words = torch.stack([a, b, c], 1)
    is_exception = ~(fits | is_zero)
    found = torch.nonzero_static(is_exception.view(-1), size=room, fill_value=0)[:, 0]
    places = (found % bits.shape[1]).int()
    return words, shifts[:, 0] + (127 << 7), is_exception.sum(1), places, bits.view(-1)[found]


def _listed(parts: Iterable[torch.Tensor], totals: Iterable[int]) -> list[torch.Tensor]:
    pieces = [part[:total] for part, total in zip(parts, totals, strict=True)]
    return [*pieces, pieces[0].new_zeros(1)]
