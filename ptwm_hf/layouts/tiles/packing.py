"""Packs floats into tiles on the CPU, a window at a time."""

import numpy as np
import torch

from ptwm_hf.codec.jobs import CONCATENATE, Concatenate
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.node import running_total, windows
from ptwm_hf.codec.tensors import SAME_SIZE_INTEGER, allocate
from ptwm_hf.layouts.base import Layout
from ptwm_hf.layouts.tiles.format import PAIRS, Planes
from ptwm_hf.layouts.tiles.jobs import PACK_TILES, SCRATCH, SLOT, TILE, TILES_PER_ITEM, PackTiles

WINDOW = 2048 * TILE  # weights that share a base
_SAMPLE = 8192  # weights that a base is chosen from
_SAMPLED = np.arange(_SAMPLE) * 1_000_003  # a prime, since an even step would visit the same few columns of every row
_MOST_LITERALS = (1 << 31) - 2 * PAIRS  # a header counts them in an int32


class TooManyLiterals(Exception):
    """Billions of pairs escape, so the layout cannot hold the tensor, and would save little."""


def pack(values: Layout) -> tuple[torch.Tensor, Planes]:
    """Pack floats from any layout, and return the buffer and its planes."""
    planes = Planes(values.dtype, 1, 4 if values.dtype == torch.float16 else 1)
    # A float32 that was upcast needs fewer planes, and most others show it in their first tile.
    while (data := _pack(values, planes)) is None:
        planes = planes._replace(byte_planes=planes.byte_planes + 1)
    return torch.from_numpy(data), planes


def _pack(values: Layout, planes: Planes) -> np.ndarray | None:
    """Return the buffer, or None if a float32 has bits below the byte planes."""
    length, engine = values.numel, Engine.default()
    headers_at, literals_at = planes.starts(length)
    # Room for the most literals costs nothing until it is touched, and is given back below.
    data = np.empty(literals_at + length + TILE + 2 * PAIRS, np.uint8)
    data[headers_at:literals_at] = 0
    headers = data[headers_at:literals_at].view(np.uint32).reshape(-1, 2)
    buffer = allocate((min(length + -length % TILE, WINDOW),), values.dtype)
    slots = np.empty((-(-len(buffer) // (TILE * TILES_PER_ITEM)), SLOT), np.uint8)
    literals = 0
    for start, stop in windows(0, length, WINDOW):
        words = _whole_tiles(values.decode(start, stop, buffer), stop - start)
        counts, base, done = np.empty(len(words) // TILE, np.int32), _base(words, planes), start // TILE
        tiles = address(data) + done * planes.record_size, planes.record_size, address(counts), address(slots)
        job = PackTiles(address(words), len(counts), planes.byte_planes, planes.bit_planes, base, *tiles)
        items = -(-len(counts) // TILES_PER_ITEM)
        if engine.run(PACK_TILES, values.dtype.itemsize, job, items, SCRATCH):
            return None
        firsts = running_total(counts)
        if literals + int(firsts[-1]) > _MOST_LITERALS:
            raise TooManyLiterals
        headers[done : done + len(counts), 0] = literals + firsts[:-1]
        headers[done : done + len(counts), 1] = base * 0x10001
        offsets = 2 * np.append(firsts[:-1:TILES_PER_ITEM], firsts[-1])
        out = address(data) + literals_at + 2 * literals
        engine.run(CONCATENATE, 0, Concatenate(address(slots), SLOT, address(offsets), out), items)
        literals += int(firsts[-1])
    end = literals_at + 2 * literals
    data[end : end + 2 * PAIRS] = 0
    del headers
    data.resize(end + 2 * PAIRS, refcheck=False)  # no view of it is left
    return data


def _whole_tiles(buffer: torch.Tensor, count: int) -> np.ndarray:
    """Return the bits of the buffer's first `count` values. The last tile is filled up with its own values."""
    words, rest = buffer.view(SAME_SIZE_INTEGER[buffer.itemsize]).numpy()[: count + -count % TILE], count % TILE
    if rest:
        words[-TILE:] = np.resize(words[count - rest : count], TILE)
    return words


def _base(values: np.ndarray, planes: Planes) -> int:
    """Find the start of the 8 binades that hold the most values, to an eighth of a binade."""
    eighth = 3 + planes.bit_planes  # its bits in a head
    sample = values if len(values) <= _SAMPLE else values[_SAMPLED % len(values)]
    magnitudes = (sample >> (8 * values.itemsize - 16)) & 0x7FFF
    below = np.bincount((magnitudes >> eighth) + 1, minlength=(0x8000 >> eighth) + 1).cumsum()
    # The lowest quarter counts a little less: a pair that lies wholly in it has the code 0, and so escapes.
    held = 16 * (below[64:] - below[:-64]) - (below[16:-48] - below[:-64])
    return int(held.argmax()) << eighth
