"""Builds device streams on the CPU, a window at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from ptwm_hf.backends.device_stream import PAIRS, DeviceStream, Grid, Layout, sections_of
from ptwm_hf.codec.kernels import device_jobs
from ptwm_hf.codec.kernels.device_jobs import PACK_TILES, SCRATCH, SLOT, TILE, TILES_PER_ITEM, PackTiles
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER, allocate

WINDOW = 2048 * TILE  # weights that share a base
_SAMPLE = 8192  # weights that a choice is made from
_MOST_LITERALS = (1 << 31) - 2 * PAIRS  # a header counts them in an int32


class TooManyLiterals(Exception):
    """Billions of pairs escape, so the layout cannot hold the tensor, and would save little."""


class _BitsLost(Exception):
    """A float32 has bits below the byte planes."""


def pack_floats(read_into: Callable[[int, int, torch.Tensor], object], dtype: torch.dtype, length: int) -> DeviceStream:
    """The stream of the values that `read_into(start, stop, out)` gives on the CPU."""
    buffer = allocate((min(length, WINDOW),), dtype)

    def read() -> Iterator[np.ndarray]:
        for start, stop in windows(0, length, WINDOW):
            read_into(start, stop, window := buffer[: stop - start])
            yield window.view(SAME_SIZE_INTEGER[dtype.itemsize]).numpy()

    layout = Layout(dtype, 1, 4 if dtype == torch.float16 else 1)
    while True:  # a float32 that was upcast needs fewer planes, and most others show it in their first tile
        try:
            return _pack(read(), layout, length, Grid())
        except _BitsLost:
            layout = layout._replace(byte_planes=layout.byte_planes + 1)


def pack_levels(levels: Levels, layout: Layout | None = None) -> DeviceStream:
    """By default in the layout that makes the stream smallest. The bands must be even."""
    samples, row_factors, column_factors, largest = [], [], [], 0
    for band in levels.bands():
        integers = band.integers.numpy().reshape(-1)
        samples.append(_sample(integers))
        largest = max(largest, int(integers.max()), -int(integers.min()))
        row_factors.append(_factors(band.row_steps, band.row_centres))
        column_factors.append(_factors(band.column_steps, band.column_centres))
    rows, columns = torch.cat(row_factors, 1), torch.stack(column_factors, 1)
    layout = layout or _level_layout(levels.dtype, 2 if rows[1].any() else 1, np.concatenate(samples), largest)
    grid = Grid(levels.rows, levels.columns, levels.heights[0], levels.fixed_point)
    length = levels.rows * levels.columns
    stream = _pack((band.integers.numpy().reshape(-1) for band in levels.bands()), layout, length, grid)
    stream.parts.headers[:, 1] = torch.arange(0, length, TILE, device="cpu") // levels.columns
    stream.parts.row_factors.copy_(rows[: layout.factors])
    stream.parts.column_factors.copy_(columns[: layout.factors])
    return stream


def _factors(steps: torch.Tensor, centres: torch.Tensor | None) -> torch.Tensor:
    return torch.stack([steps, torch.zeros_like(steps) if centres is None else centres])


def _pack(chunks: Iterable[np.ndarray], layout: Layout, length: int, grid: Grid) -> DeviceStream:
    _, (headers_at, headers_size), *_, (literals_at, _) = sections_of(layout, length, grid)
    unit, engine = layout.literal_dtype.itemsize, Engine.default()
    if layout.is_levels:
        variant = device_jobs.WIDE_LEVELS if layout.is_wide else device_jobs.LEVELS
    else:
        variant = device_jobs.FLOAT32S if layout.dtype == torch.float32 else device_jobs.FLOAT16S
    # Room for the most literals costs nothing until it is touched, and is given back below.
    data = np.empty(literals_at + unit * ((length + TILE) // 2 + PAIRS), np.uint8)
    data[headers_at:literals_at] = 0
    headers = data[headers_at : headers_at + headers_size].view(np.uint32).reshape(-1, 2)
    slots = np.empty((-(-min(length, WINDOW) // (TILE * TILES_PER_ITEM)), SLOT), np.uint8)
    done, end = 0, literals_at
    for values in _whole_tiles(chunks):
        counts = np.empty(len(values) // TILE, np.int32)
        base, records = 0 if layout.is_levels else _base(values, layout), address(data) + done * layout.record_size
        tiles = records, layout.record_size, address(counts), address(slots)
        job = PackTiles(address(values), len(counts), layout.byte_planes, layout.bit_planes, base, *tiles)
        items = np.arange(0, len(counts), TILES_PER_ITEM)
        if engine.run(PACK_TILES, variant, job, len(items), SCRATCH):
            raise _BitsLost
        first = (end - literals_at) // unit
        if first + int(counts.sum()) > _MOST_LITERALS:
            raise TooManyLiterals
        headers[done : done + len(counts), 0] = first + counts.cumsum() - counts
        headers[done : done + len(counts), 1] = base * 0x10001
        for slot, size in zip(slots, (unit * np.add.reduceat(counts, items)).tolist(), strict=False):
            data[end : end + size] = slot[:size]
            end += size
        done += len(counts)
    data[end : end + unit * PAIRS] = 0
    del headers
    data.resize(end + unit * PAIRS, refcheck=False)  # no view of it is left
    return DeviceStream(torch.from_numpy(data), layout, length, grid)


def _whole_tiles(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same values in windows of whole tiles. The last tile is filled up with its own values."""
    rest = None
    for chunk in chunks:
        values = chunk if rest is None else np.concatenate([rest, chunk])
        whole = len(values) // TILE * TILE
        yield from (values[start:stop] for start, stop in windows(0, whole, WINDOW))
        rest = values[whole:].copy() if whole < len(values) else None
    if rest is not None:
        yield np.resize(rest, TILE)


def _sample(values: np.ndarray) -> np.ndarray:
    # A prime step, since an even one would visit the same few columns of every row.
    return values if len(values) <= _SAMPLE else values[np.arange(_SAMPLE) * 1_000_003 % len(values)]


def _base(values: np.ndarray, layout: Layout) -> int:
    """The start of the 8 binades that hold the most values, to an eighth of a binade."""
    eighth = 3 + layout.bit_planes  # its bits in a head
    magnitudes = _sample(values) >> 8 * values.itemsize - 16 & 0x7FFF
    below = np.bincount((magnitudes >> eighth) + 1, minlength=(0x8000 >> eighth) + 1).cumsum()
    # The lowest quarter counts a little less: a pair that lies wholly in it has the code 0, and so escapes.
    held = 16 * (below[64:] - below[:-64]) - (below[16:-48] - below[:-64])
    return int(held.argmax()) << eighth


def _level_layout(dtype: torch.dtype, factors: int, sample: np.ndarray, largest: int) -> Layout:
    """The smallest of the layouts whose literals hold the `largest` level. With 16 planes, wide ones hold any."""

    def bits(layout: Layout) -> float:
        escapes = float(np.mean((sample ^ (sample >> 31)) >= 2 << layout.bit_planes))
        return layout.bit_planes + 4 * layout.literal_dtype.itemsize * (1 - (1 - escapes) ** 2)

    layouts = [Layout(dtype, 0, planes, factors, is_wide) for planes in range(17) for is_wide in (False, True)]
    fitting = [each for each in layouts if (largest >> each.bit_planes) + 2 < (1 << 15 if each.is_wide else 1 << 7)]
    return min([*fitting, layouts[-1]], key=bits)
