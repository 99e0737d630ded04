"""Writes the tiers that `tier_blocks` describes and reads."""

from typing import Any

from numba import types

from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get8, get64, groups_of, put8, put64, routine
from ptwm_hf.codec.language.vector import bits, differs, equal, load_bytes, repeat_byte, store, where

_load_palette = v.loader(types.uint8, 16)


@routine
def _put_plane(codes: Any, plane: int, width: int, planes: int) -> int:
    if plane >= width:
        return -1
    mask = bits(differs(codes & 1 << plane, 0))
    put64(planes, plane, mask)
    return mask


@routine
def _pack_groups(symbols: int, groups: int, width: int, palette: int, planes: int, deeper: int) -> int:
    escape, escaped, choices = (1 << width) - 1, 0, _load_palette(palette)
    for g in range(groups):
        group, codes, at = load_bytes(symbols + 64 * g), repeat_byte(escape), planes + 8 * g * width
        for code in range(escape - 1, -1, -1):
            codes = where(equal(group, v.lookup(choices, repeat_byte(code))), code, codes)
        # Written out, because LLVM does not unroll this as a loop for AVX2.
        escapes = _put_plane(codes, 0, width, at) & _put_plane(codes, 1, width, at)
        escapes &= _put_plane(codes, 2, width, at) & _put_plane(codes, 3, width, at)
        escaped += v.compress(escapes, deeper + escaped, group)
    return escaped


@routine
def _vector_pack(symbols: int, count: int, width: int, palette: int, planes: int, deeper: int) -> int:
    """Write one tier's codes, and the symbols that escape it to `deeper`. Returns their number."""
    store(symbols + count, repeat_byte(get8(palette, 0)))  # the padding, as code 0
    groups = groups_of(count)
    if width == 1:
        return _pack_groups(symbols, groups, 1, palette, planes, deeper)
    if width == 2:
        return _pack_groups(symbols, groups, 2, palette, planes, deeper)
    if width == 3:
        return _pack_groups(symbols, groups, 3, palette, planes, deeper)
    return _pack_groups(symbols, groups, 4, palette, planes, deeper)


@routine
def _scalar_pack(symbols: int, count: int, width: int, palette: int, planes: int, deeper: int) -> int:
    escape, escaped = (1 << width) - 1, 0
    fill(planes, 0, 8 * width * groups_of(count))
    for i in range(count):
        symbol, code = get8(symbols, i), escape
        for candidate in range(escape - 1, -1, -1):
            if get8(palette, candidate) == symbol:
                code = candidate
        for plane in range(width):
            at = (i >> 6) * width + plane
            put64(planes, at, get64(planes, at) | (code >> plane & 1) << (i & 63))
        put8(deeper, escaped, symbol)
        escaped += code == escape
    return escaped


def packer(vectorised: bool) -> Any:
    return _vector_pack if vectorised else _scalar_pack
