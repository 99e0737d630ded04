"""Chooses the order and the field widths for a band's levels, and packs them. `jobs` has the bytes."""

import functools
import itertools
from array import array
from typing import NamedTuple

import numpy as np

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.levels import spreads
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels.jobs import BLOCK_ROWS, CLASS_BITS, GROUP_COLUMNS, PLANE_BITS, TILE_ROWS, WIDEST_FIELD

_CLASSES_PER_OCTAVE = 4
_SURVEYED_TILES = 48  # of each class, from which its widths are chosen
_LONG_ROW = 64  # groups. With so many, a row's scales and index take little memory, and some is spent on speed
# An outlier takes 16 bits, and as much time as 20 fields. So it is priced higher, where there is memory to spare:
# narrow fields have none, as they lose the most against entropy coding. Prices are in bits.
_OUTLIER_BITS, _PRICE_PER_FIELD_BIT, _HIGHEST_PRICE, _HIGHEST_PRICE_IF_LONG = 16, 7, 20, 32


class Factors(NamedTuple):
    """A band's scales and shifts, as `jobs.PackedBand` describes them. Those that it lacks are empty."""

    row_scales: np.ndarray
    row_shifts: np.ndarray
    column_scales: np.ndarray
    column_shifts: np.ndarray


class BandBuffer:
    """A packed band in one buffer, and the `jobs.PackedBand` record that points into it."""

    def __init__(self, integers: np.ndarray, factors: Factors, kind: int, top: int, engine: Engine) -> None:
        self.rows, self.columns = integers.shape
        self.fits_16_bits = bool(integers.min() >= -(1 << 15) and integers.max() < (1 << 15))
        tables = _tables(integers)
        self._classes, self._groups = tables["widths"].shape
        self._header = {"rows": self.rows, "columns": self.columns, "groups": self._groups, "classes": self._classes}
        self._header |= {"kind": kind, "top": top}

        # A first pass counts each tile's outliers, which the buffer's size depends on.
        tile_index = tables["tiles"]
        outlier_pairs = np.empty(len(tile_index) - 1, np.uint32)
        self._point_to({name: address(table) for name, table in tables.items()})
        self._pack(integers, address(outlier_pairs), engine)
        tile_index[1:, 1] = np.cumsum(outlier_pairs)

        for name, values in factors._asdict().items():
            count, multiple = (self.rows, BLOCK_ROWS) if name.startswith("row") else (self.columns, GROUP_COLUMNS)
            tables[name] = np.pad(values, (0, -count % multiple)) if len(values) else values
        sizes = {"words": jobs.PLANE_BYTES * (int(tile_index[-1, 0]) >> CLASS_BITS)}
        sizes["outliers"] = 4 * int(tile_index[-1, 1])
        sizes |= {name: table.nbytes for name, table in tables.items()}
        self.memory = heap.lasting_copy(np.zeros(sum(sizes.values()), np.uint8))
        starts = list(itertools.accumulate(sizes.values(), initial=0))
        regions = dict(zip(sizes, np.split(self.memory, starts[1:-1]), strict=True))
        for name, table in tables.items():
            regions[name][:] = table.reshape(-1).view(np.uint8)
        self.factors = Factors(
            *(regions[name].view(values.dtype)[: len(values)] for name, values in factors._asdict().items())
        )
        addresses = {name: address(self.memory) + start for name, start in zip(sizes, starts, strict=False)}
        self._point_to({name: addresses[name] for name in sizes if sizes[name] or name not in Factors._fields})
        self._pack(integers, 0, engine)

    @property
    def address(self) -> int:
        """The address of the record."""
        return self._record.buffer_info()[0]

    def scratch_bytes(self, kernel: Kernel, batch: int = 0) -> int:
        return jobs.scratch_bytes(kernel, self._groups, self._classes, batch)

    def split(self, first: int, last: int, most_items: int) -> tuple[int, int]:
        """Divide these rows among at most so many items of work. Returns the blocks in each, and their number."""
        blocks = -(-last // BLOCK_ROWS) - first // BLOCK_ROWS
        blocks_per_item = -(-blocks // most_items)
        return blocks_per_item, -(-blocks // blocks_per_item)

    def _point_to(self, addresses: dict[str, int]) -> None:
        """Write the record. The arrays that are not named get the address 0."""
        fields = self._header | addresses | {"outlier_values": address(_outlier_values())}
        self._record = array("q", (fields.get(name, 0) for name in jobs.PackedBand._fields))

    def _pack(self, integers: np.ndarray, counts: int, engine: Engine) -> None:
        blocks_per_item, items = self.split(0, self.rows, engine.threads)
        job = jobs.Pack(self.address, address(integers), blocks_per_item, counts)
        engine.run(jobs.PACK, jobs.PACK_VARIANT, job, items, self.scratch_bytes(jobs.PACK))


def _tables(integers: np.ndarray) -> dict[str, np.ndarray]:
    """Choose the arrays of `jobs.PackedBand` that say where each field lies. The tiles have no outliers yet."""
    row_spreads, column_spreads = spreads(integers)
    tiles = _sorted_within(row_spreads, BLOCK_ROWS, TILE_ROWS).reshape(-1, TILE_ROWS)  # the rows of each
    positions = _sorted_within(column_spreads, jobs.SORTED_COLUMNS, GROUP_COLUMNS).argsort()
    classes = _classes(row_spreads[tiles.clip(max=len(integers) - 1)])
    widths = _widths(integers, tiles, positions, classes)
    planes = widths.sum(1, dtype=np.int64)[classes] // PLANE_BITS
    tile_index = np.zeros((len(tiles) + 1, 2), np.uint32)
    tile_index[1:, 0] = np.cumsum(planes) << CLASS_BITS
    tile_index[:-1, 0] |= classes
    return {
        "widths": widths,
        "sequences": np.stack([_sequence(class_widths) for class_widths in widths]),
        "positions": positions.astype(np.uint16),
        "row_order": (tiles % BLOCK_ROWS).astype(np.uint8),
        "tiles": tile_index,
    }


def _sorted_within(spreads: np.ndarray, run: int, multiple: int) -> np.ndarray:
    """Sort indices from the widest spread down, within each `run`. Further indices pad them to a `multiple`."""
    padded = np.pad(spreads, (0, -len(spreads) % multiple))
    return np.lexsort((-padded, np.arange(len(padded)) // run))


def _classes(row_spreads: np.ndarray) -> np.ndarray:
    """Give each tile a class, by the spreads of its rows."""
    octaves = np.log2(np.square(row_spreads, dtype=np.float64).mean(1)) / 2
    half = 1 << (CLASS_BITS - 1)  # the range below has as many grades as there can be classes
    grades = np.rint((octaves - np.median(octaves)) * _CLASSES_PER_OCTAVE).clip(2 - half, half + 1)
    return np.unique(grades, return_inverse=True)[1].astype(np.uint32)


def _widths(integers: np.ndarray, tiles: np.ndarray, positions: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Choose for each class and group the width that costs least, outliers included."""
    groups, lengths = len(positions) // GROUP_COLUMNS, np.arange(33)  # a level needs from 0 to 32 bits
    first_bins = len(lengths) * (positions[: integers.shape[1]] // GROUP_COLUMNS)
    shares = []  # [class, group, length]: the share of the levels that need a field of that length
    for tile_class in range(int(classes.max()) + 1):
        members = tiles[classes == tile_class]
        stride = -(-len(members) // _SURVEYED_TILES)
        rows = members[::stride].reshape(-1)
        sample = integers[rows[rows < len(integers)]]
        # A signed n is as long as the magnitude of 2n + 1; but 0 needs no field at all.
        needed = np.frexp(sample.astype(np.float32) * 2 + (sample != 0))[1].clip(max=32)
        counts = np.bincount((first_bins + needed).reshape(-1), minlength=groups * len(lengths))
        shares.append(counts.reshape(groups, -1) / (GROUP_COLUMNS * len(rows)))
    length, width = lengths[:, None], lengths[: WIDEST_FIELD + 1]
    # [length, width]: a level that is too long takes one outlier, and about one more for each two further bits.
    outliers_per_level = (length > width) * (1 + (length - np.maximum(width + 1.5, 5)).clip(0) / 2)
    outliers = np.einsum("cgl,lw->cgw", np.stack(shares), outliers_per_level)
    smallest_widths = (width + _OUTLIER_BITS * outliers).argmin(2, keepdims=True)
    highest_price = _HIGHEST_PRICE_IF_LONG if groups >= _LONG_ROW else _HIGHEST_PRICE
    prices = (_PRICE_PER_FIELD_BIT * smallest_widths).clip(_OUTLIER_BITS, highest_price)
    return np.stack([_in_whole_planes(costs) for costs in width + prices * outliers]).astype(np.uint8)


def _in_whole_planes(costs: np.ndarray) -> np.ndarray:
    """Choose widths that add up to whole planes, by their `costs`, which are [group, width].

    From the cheapest widths, this goes up or down a bit at a time, where that costs least. A long row goes on to
    whole words, which are quicker, as that costs next to nothing for each weight.
    """
    multiple = jobs.WORD_BITS if len(costs) >= _LONG_ROW else PLANE_BITS
    groups, cheapest = np.arange(len(costs)), costs.argmin(1)
    impossible = 1e9
    fenced, options = np.pad(costs, ((0, 0), (1, 1)), constant_values=impossible), []
    for direction in (-1, 1):  # on a tie, the narrower
        widths, added_cost = cheapest.copy(), 0.0
        for _ in range((-direction * int(cheapest.sum())) % multiple):
            rises = fenced[groups, widths + 1 + direction] - fenced[groups, widths + 1]
            added_cost += rises.min()
            if added_cost > impossible / 10:
                break
            widths[rises.argmin()] += direction
        options.append((added_cost, widths))
    return min(options, key=lambda option: option[0])[1]


def _sequence(widths: np.ndarray) -> np.ndarray:
    """Order the groups so that few fields cross the end of a word: each that does is multiplied twice."""
    left, (fillings, needs) = np.bincount(widths, minlength=WIDEST_FIELD + 1), _word_fillings()
    ordered_widths: list[int] = []
    while True:  # take the filling that can be repeated most often
        repeats = np.where(needs, left // needs.clip(1), len(widths)).min(1)
        best = repeats.argmax()
        if not repeats[best]:
            break
        ordered_widths += fillings[best] * repeats[best]
        left -= needs[best] * repeats[best]
    ordered_widths += np.arange(WIDEST_FIELD + 1).repeat(left)[::-1].tolist()
    # The n-th place in the sequence that wants a width gets the n-th group that has it.
    groups_by_width, ranks = widths.argsort(stable=True), np.argsort(ordered_widths, stable=True).argsort()
    return groups_by_width[ranks].astype(np.uint32)


@functools.cache
def _word_fillings() -> tuple[list[list[int]], np.ndarray]:
    """List the sets of widths that fill a word, and how many of each width they take."""

    def splits(bits: int, widest: int) -> list[list[int]]:
        if not bits:
            return [[]]
        return [[width, *rest] for width in range(min(bits, widest), 0, -1) for rest in splits(bits - width, width)]

    fillings = splits(jobs.WORD_BITS, WIDEST_FIELD)
    return fillings, np.stack([np.bincount(widths, minlength=WIDEST_FIELD + 1) for widths in fillings])


@functools.cache
def _outlier_values() -> np.ndarray:
    """The table that `jobs.PackedBand.outlier_values` points to."""
    table = np.einsum("e,rs->ers", jobs.OUTLIER_VALUES, np.eye(TILE_ROWS, dtype=np.int64))
    return np.stack([table.astype(np.int32), table.astype(np.float32).view(np.int32)])
