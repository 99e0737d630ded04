"""Chooses the order and the field widths for a band's levels, and packs them (see `jobs`)."""

import functools
from array import array
from collections.abc import Sequence

import numpy as np

from ptwm_hf.codec.levels import spreads
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import (
    BLOCK,
    CLASS_BITS,
    EXCESSES,
    GROUP,
    SORTED_TOGETHER,
    TILE,
    WIDEST,
    Pack,
    PackedBand,
)

_CLASSES_PER_OCTAVE = 4
_SURVEYED = 48  # tiles of each class, from which its widths are chosen
_LONG_ROW = 64  # groups. With so many, a row's steps and index take little memory, and some is spent on speed
# An outlier takes 16 bits, and as much time as 20 fields. So it is priced higher, where there is memory to spare:
# narrow fields have none, as they lose the most against entropy coding.
_OUTLIER_BITS, _PRICE_PER_BIT, _DEAREST, _DEAREST_IF_LONG = 16, 7, 20, 32


class Packed:
    """A band in one buffer. `factors` are its row steps, row centres, column steps and column centres, as stored."""

    def __init__(
        self, integers: np.ndarray, factors: Sequence[np.ndarray], kind: int, top: int, engine: Engine
    ) -> None:
        self.rows, self.columns = integers.shape
        self.fits_16_bits = bool(integers.min() >= -(1 << 15) and integers.max() < 1 << 15)
        groups, tiles = -(-self.columns // GROUP), -(-self.rows // TILE)
        row_spreads, column_spreads = spreads(integers)
        rows, columns = _sorted_within(row_spreads, BLOCK, TILE), _sorted_within(column_spreads, SORTED_TOGETHER, GROUP)
        classes = _classes(row_spreads[rows.clip(max=self.rows - 1)].reshape(tiles, TILE))
        widths = _widths(integers, rows.reshape(tiles, TILE), columns, classes)
        index = np.zeros((tiles + 1, 2), np.uint32)
        index[1:, 0] = np.cumsum(widths.sum(1, dtype=np.int64)[classes] // 4) << CLASS_BITS
        index[:-1, 0] |= classes
        lengths = [self.rows + -self.rows % BLOCK] * 2 + [self.columns + -self.columns % GROUP] * 2
        padded = [
            np.pad(part, (0, length - len(part))) if len(part) else part
            for part, length in zip(factors, lengths, strict=True)
        ]
        small = [
            widths,
            np.stack(list(map(_sequence, widths))),
            columns.argsort().astype(np.uint16),
            (rows % BLOCK).astype(np.uint8),
            index,
        ]

        head = (self.rows, self.columns, groups, kind, top, len(widths))
        self.record = array(
            "q", PackedBand._make((*head, *map(address, small), 0, 0, address(_excesses()), 0, 0, 0, 0))
        )
        self.scratch = functools.partial(jobs.scratch_size, groups, len(widths))  # for a batch
        counts = np.empty(tiles, np.uint32)
        self._pack(integers, address(counts), engine)
        index[1:, 1] = np.cumsum(counts)

        arrays = [*small, *padded]
        sizes = [int(index[-1, 0]) >> CLASS_BITS << 6, 4 * int(index[-1, 1]), *(part.nbytes for part in arrays)]
        self.memory = heap.lasting_copy(np.zeros(sum(sizes), np.uint8))
        words, _, *places = np.split(self.memory, np.cumsum(sizes[:-1]))
        for place, part in zip(places, arrays, strict=True):
            place[:] = part.reshape(-1).view(np.uint8)
        self.factors = [place.view(part.dtype)[: len(part)] for place, part in zip(places[5:], factors, strict=True)]
        starts = [address(place) if len(place) else 0 for place in places]
        middle = (address(self.memory), address(self.memory) + len(words), address(_excesses()))
        self.record = array("q", PackedBand._make((*head, *starts[:5], *middle, *starts[5:])))
        self._pack(integers, 0, engine)

    @property
    def address(self) -> int:
        return self.record.buffer_info()[0]

    def shares(self, first: int, last: int, items: int) -> tuple[int, int]:
        """Blocks in each of at most `items` items that cover these rows, and how many items that makes."""
        blocks = -(-last // BLOCK) - first // BLOCK
        per_item = -(-blocks // items)
        return per_item, -(-blocks // per_item)

    def _pack(self, integers: np.ndarray, counts: int, engine: Engine) -> None:
        per_item, items = self.shares(0, self.rows, engine.threads)
        engine.run(jobs.PACK, 0, Pack(self.address, address(integers), per_item, counts), items, self.scratch(0))


def _sorted_within(spreads: np.ndarray, together: int, multiple: int) -> np.ndarray:
    """Indices from the widest spread down, within runs of `together`; padding continues to count."""
    padded = np.pad(spreads, (0, -len(spreads) % multiple))
    return np.lexsort((-padded, np.arange(len(padded)) // together))


def _classes(tiles: np.ndarray) -> np.ndarray:
    octaves = np.log2(np.square(tiles, dtype=np.float64).mean(1)) / 2
    half = 1 << CLASS_BITS - 1
    steps = np.rint((octaves - np.median(octaves)) * _CLASSES_PER_OCTAVE).clip(2 - half, half + 1)
    return np.unique(steps, return_inverse=True)[1].astype(np.uint32)


def _widths(integers: np.ndarray, tiles: np.ndarray, columns: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each class and group, the width that costs least, outliers included. A class's fill whole planes."""
    groups, lengths = len(columns) // GROUP, np.arange(33)
    group_of = columns.argsort()[: integers.shape[1]] // GROUP * len(lengths)
    shares = []  # [class, group, length]: the levels that need a field of that length
    for number in range(int(classes.max()) + 1):
        members = tiles[classes == number]
        rows = members[:: -(-len(members) // _SURVEYED)].reshape(-1)
        seen = integers[rows[rows < len(integers)]]
        # A signed n is as long as the magnitude of 2n + 1; but 0 needs no field at all.
        needed = np.frexp(seen.astype(np.float32) * 2 + (seen != 0))[1].clip(max=32)
        counts = np.bincount((group_of + needed).reshape(-1), minlength=groups * len(lengths))
        shares.append(counts.reshape(groups, -1) / (GROUP * len(rows)))
    needed, width = lengths[:, None], lengths[: WIDEST + 1]
    entries = (needed > width) * (1 + (needed - np.maximum(width + 1.5, 5)).clip(0) / 2)
    outliers = np.einsum("cgl,lw->cgw", np.stack(shares), entries)
    smallest = (width + _OUTLIER_BITS * outliers).argmin(2, keepdims=True)
    prices = (_PRICE_PER_BIT * smallest).clip(_OUTLIER_BITS, _DEAREST_IF_LONG if groups >= _LONG_ROW else _DEAREST)
    costs = width + prices * outliers
    return np.stack([_in_whole_planes(part) for part in costs]).astype(np.uint8)


def _in_whole_planes(costs: np.ndarray) -> np.ndarray:
    """From the cheapest widths, go up or down to whole planes, a bit at a time where it costs least.

    A long row goes on to whole words, which are quicker, as that costs next to nothing for each weight.
    """
    multiple = jobs.WORD_BITS if len(costs) >= _LONG_ROW else 4
    groups, best = np.arange(len(costs)), costs.argmin(1)
    fenced, options = np.pad(costs, ((0, 0), (1, 1)), constant_values=1e9), []
    for direction in (1, -1):
        widths, total = best.copy(), 0.0
        for _ in range(-direction * int(best.sum()) % multiple):
            rises = fenced[groups, widths + 1 + direction] - fenced[groups, widths + 1]
            total += rises.min()
            if total > 1e8:
                break
            widths[rises.argmin()] += direction
        options.append((total, direction, widths))
    return min(options)[2]


def _sequence(widths: np.ndarray) -> np.ndarray:
    """The groups in an order in which few fields cross the end of a word: each that does is multiplied twice."""
    left, (fillings, needs) = np.bincount(widths, minlength=WIDEST + 1), _fillings()
    wanted: list[int] = []
    while (times := np.where(needs, left // needs.clip(1), len(widths)).min(1)).any():
        best = times.argmax()
        wanted += fillings[best] * times[best]
        left -= needs[best] * times[best]
    wanted += np.arange(WIDEST + 1).repeat(left)[::-1].tolist()
    return widths.argsort(stable=True)[np.argsort(wanted, stable=True).argsort()].astype(np.uint32)


@functools.cache
def _fillings() -> tuple[list[list[int]], np.ndarray]:
    """The sets of widths that fill a word, and how many of each width they take."""

    def splits(bits: int, widest: int) -> list[list[int]]:
        return [[w, *rest] for w in range(min(bits, widest), 0, -1) for rest in splits(bits - w, w)] if bits else [[]]

    found = splits(jobs.WORD_BITS, WIDEST)
    return found, np.stack([np.bincount(widths, minlength=WIDEST + 1) for widths in found])


@functools.cache
def _excesses() -> np.ndarray:
    table = np.einsum("e,rs->ers", EXCESSES, np.eye(TILE, dtype=np.int64))
    return np.stack([table.astype(np.int32), table.astype(np.float32).view(np.int32)])
