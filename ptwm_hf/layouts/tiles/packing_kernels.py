"""The numba kernel that packs weights into tiles on the CPU. `format` describes the tiles.

A vector lane holds a pair of weights, in its two halves. Each tile is first split into scratch, as one int32 for each
pair: its raw bits, its code, and its high parts. The bit planes are then gathered from there. A work item writes its
literals into a slot of its own, which has room even if every pair escapes, and `packing` joins the slots.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language.memory import get32, popcount, put16, put32, routine
from ptwm_hf.codec.language.vector import bits, differs, equal, loader, resizer, shuffler, store, viewer, where
from ptwm_hf.layouts.tiles.jobs import LANES, PACK_TILES, SLOT, TILE, TILES_PER_ITEM, PackTiles

_load16, _load32, _load64 = (loader(types.uint32, lanes) for lanes in (16, 32, 64))
_to_bytes, _to_halves = resizer(types.uint8), resizer(types.uint16)
_as_halves, _as_pairs = viewer(types.uint16), viewer(types.uint32)
_first, _second, _third, _fourth = (shuffler(list(range(start, 64, 4))) for start in range(4))

# In scratch: each pair's bits for the planes, its code, and its high parts; then each lane's flags of escapes.
_RAW, _CODES, _HIGH, _FLAGS = 0, 2 * TILE, 4 * TILE, 6 * TILE
_BOTH, _ESCAPED, _RUN = 0x10001, 1 << 31, TILE // 2


@routine
def _run_word(at: int, shift: int, mask: int, step: int) -> Any:
    """For 16 lanes, gather one field of their four pairs in a run, `step` bits apart."""
    x = (_load64(at) >> shift) & mask
    return _first(x, x) | (_second(x, x) << step) | (_third(x, x) << (2 * step)) | (_fourth(x, x) << (3 * step))


@routine
def _plane(at: int, bit: int, mask: int) -> Any:
    early = _run_word(at, bit, mask, 1) | (_run_word(at + _RUN, bit, mask, 1) << 4)
    return early | (_run_word(at + 2 * _RUN, bit, mask, 1) << 8) | (_run_word(at + 3 * _RUN, bit, mask, 1) << 12)


@routine
def _stage(at: int, raw: Any, high: Any) -> None:
    code = where(differs(high & 0xFFFCFFFC, 0), 0, (high | (high >> 8)) & 0x0303)
    store(at + _RAW, raw)
    store(at + _CODES, where(equal(code, 0), _ESCAPED, code))
    store(at + _HIGH, high)


@routine
def _split_heads(job: PackTiles, heads: Any, record: int, at: int, scratch: int) -> None:
    raw, mantissa_planes = heads - job.base * _BOTH, job.bit_planes - 1
    high = (raw >> (8 + mantissa_planes)) & ((0x7F >> mantissa_planes) * _BOTH)
    store(record + at, _to_bytes(_as_halves(raw)))
    _stage(scratch + 2 * at, raw, high)


@routine
def _split_float16s(job: PackTiles, first: int, record: int, at: int, scratch: int) -> bool:
    _split_heads(job, _load16(job.values + 2 * (first + at)), record, at, scratch)
    return True


@routine
def _split_float32s(job: PackTiles, first: int, record: int, at: int, scratch: int) -> bool:
    words = _load32(job.values + 4 * (first + at))
    _split_heads(job, _as_pairs(_to_halves(words >> 16)), record, at, scratch)
    for plane in range(1, job.byte_planes):
        store(record + plane * TILE + at, _to_bytes(words >> (16 - 8 * plane)))
    return bits(differs(words & (0xFFFF >> (8 * (job.byte_planes - 1))), 0)) == 0


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    """`variant` is the size of a weight in bytes."""
    split = _split_float32s if variant == "4" else _split_float16s

    @routine
    def pack(job: PackTiles, item: int, scratch: int) -> int:
        """Fails if a float32 has bits below its byte planes."""
        literals = 0
        for tile in range(item * TILES_PER_ITEM, min((item + 1) * TILES_PER_ITEM, job.tiles)):
            record, before = job.records + tile * job.record_size, literals
            for at in range(0, TILE, 32):
                if not split(job, tile * TILE, record, at, scratch):
                    return 1
            for lane in range(0, LANES, 16):
                out, pairs = record + job.byte_planes * TILE + 4 * lane, scratch + 16 * lane
                for word in range(2):
                    codes = pairs + _CODES + 2 * word * _RUN
                    both = _run_word(codes, 0, 0x0303, 2) | (_run_word(codes + _RUN, 0, 0x0303, 2) << 16)
                    store(out + 4 * LANES * word, both)
                for plane in range(job.bit_planes):
                    bit = 7 + plane if plane else 15
                    store(out + 4 * LANES * (2 + plane), _plane(pairs + _RAW, bit, _BOTH))
                store(scratch + _FLAGS + 2 * lane, _to_halves(_plane(pairs + _CODES, 31, 1)))
            for two_lanes in range(LANES // 2):
                flags = get32(scratch + _FLAGS, two_lanes)
                while flags:
                    bit = popcount(~flags & (flags - 1))
                    pair = ((bit >> 2) & 3) * (4 * LANES) + 4 * (2 * two_lanes + (bit >> 4)) + (bit & 3)
                    high = get32(scratch + _HIGH, pair)
                    put16(job.slots + item * SLOT, literals, (high & 0xFF) | ((high >> 16) << 8))
                    flags, literals = flags & (flags - 1), literals + 1
            put32(job.counts, tile, literals - before)
        return 0

    return {PACK_TILES: pack}
