"""The bytes of rows of levels, and the torch operators that read them. They are no part of any file.

A level is a field that holds it plus half the field's range. Rows differ in spread, so those of a band are sorted into
*slots*, and each block of up to 64 slots has one width. A row is cut into sixteenths. Word j of its first plane begins
with level j of the first sixteenth, then comes that of the second, and so on. A row has as many planes as its width.
A level that does not fit is an outlier: its field holds a zero level, and a list holds it.

    words           int16 [plane, columns / 16]     in the order block, slot, plane
    blocks          int32 [matrix, block, 6]        see `Block`. Each matrix has as many; the spare ones are empty
    places          int32 [row]                     64 times its block, plus its place there
    offsets         int16 [slot]                    its row, counted from its block's `first_row`
    row_factors     bfloat16 [factor, slot]         the scale, and perhaps the shift
    column_factors  bfloat16 [band, factor, column]
    starts          int32 [slot + 1]                its first outlier
    outliers        int64 [word]                    an entry for each, end to end: the level above the column, each in
                                                    as few bits as the tensor needs. A spare entry and word follow
"""

from typing import Generic, NamedTuple, TypeVar

import torch

from ptwm_hf.layouts.device.layout import split_sections
from ptwm_hf.layouts.device.rows import GROUP, Stack, with_entries

BLOCK, FIELDS = 64, 16
WIDTHS = 8  # that a kernel has code for
NARROWEST = (1, 5, 9)  # the choices for the first of them
Number = TypeVar("Number", int, torch.Tensor)


class Block(NamedTuple, Generic[Number]):
    first_slot: Number
    height: Number
    width: Number
    band: Number
    first_plane: Number
    first_row: Number  # within its matrix


class Variant(NamedTuple):
    """All that kernels are compiled for."""

    dtype: torch.dtype
    narrowest: int
    factors: int  # of each row and column: a scale, and perhaps a shift
    load: int  # words that a thread can load at once: 8 if planes are aligned to 16 bytes, or else 2


class Sizes(NamedTuple):
    planes: int
    matrix_blocks: int
    bands: int
    outliers: int
    most_in_a_row: int
    entry_bits: int  # of an outlier


class LevelRows(NamedTuple):
    """bfloat16 numbers are held as their bits."""

    words: torch.Tensor
    blocks: torch.Tensor
    places: torch.Tensor
    offsets: torch.Tensor
    row_factors: torch.Tensor
    column_factors: torch.Tensor
    starts: torch.Tensor
    outliers: torch.Tensor

    @classmethod
    def within(cls, data: torch.Tensor, stack: Stack, kind: Variant, counts: Sizes) -> "LevelRows":
        rows, columns = stack.matrices * stack.rows, stack.groups * GROUP
        sections = [
            (torch.int16, (counts.planes, columns // FIELDS)),
            (torch.int32, (stack.matrices * counts.matrix_blocks, len(Block._fields))),
            (torch.int32, (rows,)),
            (torch.int16, (rows,)),
            (torch.int16, (kind.factors, rows)),
            (torch.int16, (counts.bands, kind.factors, columns)),
            (torch.int32, (rows + 1,)),
            (torch.int64, (outlier_words(counts.outliers, counts.entry_bits),)),
        ]
        return cls(*split_sections(data, sections))


def column_bits(stack: Stack) -> int:
    return (stack.columns - 1).bit_length()


def outlier_words(count: int, entry_bits: int) -> int:
    return count * entry_bits // 64 + 2


def levels_of(sections: LevelRows, stack: Stack, counts: Sizes, rows: torch.Tensor) -> torch.Tensor:
    """Return the levels of those rows, as int32 [row, column]."""
    block, position = _find(sections, rows)
    width, slot, bits = block.width[:, None], block.first_slot + position, column_bits(stack)
    first_bits = width * torch.arange(FIELDS, dtype=torch.int32, device=rows.device)
    planes = (block.first_plane + position * block.width)[:, None]
    low, high = (sections.words[planes + bit // 16].int() for bit in (first_bits, first_bits + width - 1))
    fields = (high << 16).bitwise_or_(low & 0xFFFF) >> (first_bits % 16)[:, :, None]
    levels = (fields.flatten(1) & ((1 << width) - 1)).sub_(1 << (width - 1))

    def outliers(numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        first_bit = numbers * counts.entry_bits
        word, shift, unused = first_bit // 64, first_bit % 64, 64 - counts.entry_bits
        above = torch.full_like(shift, -2) << (63 - shift)  # the bits that come from the next word
        entries = ((sections.outliers[word] >> shift) & ~above) | ((sections.outliers[word + 1] << 1) << (63 - shift))
        entries = (entries << unused) >> unused  # extends the sign
        return entries & ((1 << bits) - 1), entries >> bits

    starts, stops = sections.starts[slot], sections.starts[slot + 1]
    return with_entries(levels, starts, stops, counts.most_in_a_row, outliers)[:, : stack.columns]


def factors_of(
    sections: LevelRows, stack: Stack, rows: torch.Tensor, band: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return those rows' factors as [factor, row], and their columns' as [factor, row, column], in float32.

    If all the rows are of one `band`, the latter are just [factor, column].
    """
    block, position = _find(sections, rows)
    of_rows = sections.row_factors[:, block.first_slot + position]
    of_columns = sections.column_factors[block.band if band is None else band].movedim(-2, 0)[..., : stack.columns]
    return of_rows.view(torch.bfloat16).float(), of_columns.view(torch.bfloat16).float()


def _find(sections: LevelRows, rows: torch.Tensor) -> tuple[Block[torch.Tensor], torch.Tensor]:
    """Return each row's block, and its place there."""
    place = sections.places[rows].long()
    return Block(*sections.blocks[place // BLOCK].unbind(1)), place % BLOCK
