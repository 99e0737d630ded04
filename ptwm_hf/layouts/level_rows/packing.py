"""Chooses the order and the widths of rows of levels, and packs them with torch's operators, on any device."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from ptwm_hf.codec.levels import Band
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.layouts.device import upload
from ptwm_hf.layouts.device.layout import join_sections
from ptwm_hf.layouts.device.rows import GROUP, Stack
from ptwm_hf.layouts.level_rows.format import (
    BLOCK,
    FIELDS,
    NARROWEST,
    WIDTHS,
    Block,
    Sizes,
    Variant,
    column_bits,
    outlier_words,
)

WINDOW = 1 << 21  # levels worked on at once
_SORTED_TOGETHER = 1 << 15  # rows, so that an offset among them takes 16 bits
_SURVEYED = 256  # rows, from which the range of widths is chosen
_OUTLIER_BITS = 32  # its price. It takes about 20, and far more time than a field


class Packer:
    """Takes the bands of a stack in turn. Without `narrowest`, the first band decides that."""

    def __init__(self, stack: Stack, dtype: torch.dtype, device: torch.device, narrowest: int | None = None) -> None:
        self._stack, self._dtype, self._device, self._narrowest = stack, dtype, device, narrowest
        self._blocks: list[list[Block[int]]] = [[] for _ in range(stack.matrices)]
        self._slots = self._planes = 0
        self._words: list[torch.Tensor] = []
        self._places: list[tuple[int, torch.Tensor]] = []  # a matrix, and places among its own blocks
        self._offsets: list[torch.Tensor] = []
        self._row_factors: list[torch.Tensor] = []
        self._column_factors: list[torch.Tensor] = []
        self._outlier_counts: list[torch.Tensor] = []
        self._outliers: list[torch.Tensor] = []

    def pack(self, bands: Iterable[Band]) -> tuple[torch.Tensor, Variant, Sizes]:
        for band in bands:
            columns = _factors(band.column_scales, band.column_shifts)
            self._column_factors.append(torch.constant_pad_nd(columns, (0, self._stack.padding)))
            first = self._slots
            for top, bottom in windows(first, first + len(band.integers), self._stack.rows):
                for low, high in windows(0, bottom - top, _SORTED_TOGETHER):
                    self._add(band.rows(top - first + low, top - first + high))
        return self._finish()

    def _add(self, band: Band) -> None:
        """Add rows of one band and one matrix."""
        integers = upload.copy_to(band.integers.contiguous(), self._device)
        self._narrowest = self._narrowest or _best_narrowest(integers)
        order, widths = _order_and_widths(integers, self._narrowest)
        matrix, first_row = divmod(self._slots, self._stack.rows)
        self._places.append((matrix, BLOCK * len(self._blocks[matrix]) + order.argsort()))
        self._offsets.append(order.short())
        self._row_factors.append(_factors(band.row_scales, band.row_shifts)[:, order])
        for (low, high), width in zip(windows(0, len(order), BLOCK), widths, strict=True):
            band_number = len(self._column_factors) - 1
            self._blocks[matrix].append(Block(self._slots, high - low, width, band_number, self._planes, first_row))
            self._slots, self._planes = self._slots + high - low, self._planes + (high - low) * width
        for width, rows in _runs(order.to(self._device), widths, max(WINDOW // integers.shape[1], 1)):
            self._add_rows(torch.constant_pad_nd(integers[rows], (0, self._stack.padding)), width)

    def _add_rows(self, integers: torch.Tensor, width: int) -> None:
        half = 1 << (width - 1)
        is_outlier = (integers < -half) | (integers >= half)
        rows, columns = is_outlier.nonzero().unbind(1)
        self._outliers.append((integers[rows, columns].long() << column_bits(self._stack)) | columns)
        self._outlier_counts.append(is_outlier.sum(1))
        fields = (integers.masked_fill(is_outlier, 0) + half).view(len(integers), FIELDS, -1)
        words = fields.new_zeros(len(integers), width, fields.shape[2])
        for number in range(FIELDS):
            plane, offset = divmod(width * number, 16)
            words[:, plane] |= fields[:, number] << offset
            if offset + width > 16:
                words[:, plane + 1] |= fields[:, number] >> (16 - offset)
        self._words.append(words.short())

    def _finish(self) -> tuple[torch.Tensor, Variant, Sizes]:
        assert self._narrowest
        matrix_blocks, spare = max(map(len, self._blocks)), Block(0, 0, self._narrowest, 0, 0, 0)
        blocks = [own + [spare._replace(band=own[0].band)] * (matrix_blocks - len(own)) for own in self._blocks]
        places = torch.cat([BLOCK * matrix_blocks * matrix + own for matrix, own in self._places])
        row_factors, counts = torch.cat(self._row_factors, 1), torch.cat(self._outlier_counts).cpu()
        factors = 2 if row_factors[1].any() else 1
        outliers, entry_bits = _end_to_end(torch.cat(self._outliers), column_bits(self._stack))
        small = [
            torch.tensor(blocks, dtype=torch.int32, device=CPU),
            places.int(),
            torch.cat(self._offsets),
            row_factors[:factors],
            torch.stack(self._column_factors)[:, :factors],
            torch.constant_pad_nd(counts.cumsum(0), (1, 0)).int(),
        ]
        data = join_sections([self._words, [join_sections([[part] for part in small]).to(self._device)], [outliers]])
        load = 8 if self._stack.groups * GROUP % (8 * FIELDS) == 0 else 2
        sizes = self._planes, matrix_blocks, len(self._column_factors), int(counts.sum()), int(counts.max()), entry_bits
        return data, Variant(self._dtype, self._narrowest, factors, load), Sizes(*sizes)


def _factors(scales: torch.Tensor, shifts: torch.Tensor | None) -> torch.Tensor:
    return torch.stack([scales, torch.zeros_like(scales) if shifts is None else shifts]).bfloat16().view(torch.int16)


def _end_to_end(entries: torch.Tensor, fewest_bits: int) -> tuple[torch.Tensor, int]:
    """Return words that hold the signed `entries` without gaps, and the bits of each entry."""
    largest = int((entries ^ (entries >> 63)).max()) if len(entries) else 0
    bits = max(largest.bit_length(), fewest_bits) + 1
    first_bits, entries = bits * torch.arange(len(entries), device=entries.device), entries & ((1 << bits) - 1)
    words, places, shifts = entries.new_zeros(outlier_words(len(entries), bits)), first_bits // 64, first_bits % 64
    words.index_add_(0, places, entries << shifts)  # no two have a bit in common
    return words.index_add_(0, places + 1, (entries >> 1) >> (63 - shifts)), bits


def _costs(integers: torch.Tensor, widths: range) -> torch.Tensor:
    """Return the bits that each row would take with each of the widths, as [row, width] on the CPU."""
    parts = []
    for rows in integers.split(max(WINDOW // integers.shape[1], 1)):
        sizes = rows ^ (rows >> 31)
        parts.append(torch.stack([(sizes >= 1 << (width - 1)).sum(1) for width in widths], 1))
    return _OUTLIER_BITS * torch.cat(parts).cpu() + integers.shape[1] * torch.tensor(widths, device=CPU)


def _best_narrowest(integers: torch.Tensor) -> int:
    """Choose the first of the range of widths for these rows. Each range takes kernels of its own, so it must pay."""
    costs = _costs(integers[:: -(-len(integers) // _SURVEYED)], range(1, NARROWEST[-1] + WIDTHS))
    totals = {first: int(costs[:, first - 1 : first - 1 + WIDTHS].amin(1).sum()) for first in NARROWEST}
    return next(first for first, total in totals.items() if total <= 1.02 * min(totals.values()))


def _order_and_widths(integers: torch.Tensor, narrowest: int) -> tuple[torch.Tensor, list[int]]:
    """Sort the rows by their best width and then by their outliers, and choose a width for each block of them."""
    costs = _costs(integers, range(narrowest, narrowest + WIDTHS))
    least, best = costs.min(1)
    order = (best * (int(least.max()) + 1) + least).argsort(stable=True)
    blocks = torch.constant_pad_nd(costs[order], (0, 0, 0, -len(order) % BLOCK)).view(-1, BLOCK, WIDTHS)
    return order, (narrowest + blocks.sum(1).argmin(1)).tolist()


def _runs(order: torch.Tensor, widths: list[int], most: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each width in turn, with at `most` so many of the rows that have it."""
    first = 0
    for width, blocks in itertools.groupby(widths):
        last = first + BLOCK * len(list(blocks))
        yield from ((width, rows) for rows in order[first:last].split(most))
        first = last
