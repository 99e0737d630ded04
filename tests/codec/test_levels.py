"""Format 2 holds levels and scales exactly, at close to their entropy."""

import struct
import tracemalloc

import numpy as np
import pytest
import torch

import ptwm_hf
from ptwm_hf import CorruptCheckpointError, UnsupportedFormatError
from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import DTYPES, Band, Levels, joined
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe
from tests.support import reference
from tests.support import tensors as t

ENGINE = Engine.default()


def one_band(integers, *vectors, dtype=torch.float32):
    band = Band(integers, *(vectors or (torch.ones(length) for length in integers.shape)))
    return Levels(dtype, tuple(integers.shape), integers.shape[1], (len(integers),), lambda number: band)


def contents(levels):
    return [[part if part is None else t.raw(part) for part in band] for band in levels.bands()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("band_rows", "spread", "shifted"), [(None, 4, False), (30, 0.3, True), (1, 300, True)])
def test_levels_come_back_and_the_reference_decoder_agrees(dtype, band_rows, spread, shifted):
    levels = t.levels(70, 131, dtype, band_rows, spread, shifted)
    blob, values = encode_levels(levels, ENGINE), t.values_of(levels)
    assert reference.decode_blob(blob.tobytes()) == ([70, 131], t.raw(values))
    assert contents(t.parse(blob).levels(ENGINE)) == contents(levels)
    for instructions in isa.supported():
        assert np.array_equal(encode_levels(levels, Engine(instructions, 2)), blob)
        assert t.same(t.decode(blob, engine=Engine(instructions, 1)), values)
    for start, stop in [(0, 1), (130, 132), (3000, 8001), (9169, 9170)]:
        out = torch.empty(stop - start, dtype=dtype)
        t.parse(blob).read(start * dtype.itemsize, stop * dtype.itemsize, out.data_ptr(), ENGINE)
        assert t.same(out, values.view(-1)[start:stop])


def test_room_for_a_blob_is_reserved_a_band_at_a_time():
    levels = t.levels(4096, 256, band_rows=64)
    encode_levels(levels.between(0, 64), ENGINE)  # which loads the kernels
    tracemalloc.start()
    blob = encode_levels(levels, ENGINE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 4096 * 256 and contents(t.parse(blob).levels(ENGINE)) == contents(levels)
    noise = joined([one_band(t.noise(rows * 64, torch.int32).view(rows, 64)) for rows in (1, 64, 9)], (74, 64))
    assert contents(t.parse(encode_levels(noise, ENGINE)).levels(ENGINE)) == contents(noise)


def test_any_integer_is_held():
    integers = t.noise(64 * 64, torch.int32).view(64, 64)
    integers[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    assert torch.equal(next(t.parse(encode_levels(one_band(integers), ENGINE)).levels(ENGINE).bands())[0], integers)


@pytest.mark.parametrize("spread", [1.0, 4.0, 60.0])
def test_the_size_is_close_to_the_entropy(spread):
    generator = torch.Generator().manual_seed(0)
    deviations = spread * 2 ** (2 * torch.rand(576, 1, generator=generator) + torch.rand(576, generator=generator))
    integers = (torch.randn(576, 576, generator=generator) * deviations).round().int()
    entropy = float((2 * torch.pi * torch.e * (deviations.square() + 1 / 12)).log2().mean() / 2)
    assert entropy < 8 * len(encode_levels(one_band(integers), ENGINE)) / integers.numel() < entropy + 0.07


@pytest.mark.parametrize(
    ("which", "value"), [(0, 0.0), (0, -1.0), (1, 2.0**41), (1, torch.nan), (2, 2.0**-17), (3, torch.inf)]
)
def test_factors_that_back_ends_could_disagree_on_are_refused(which, value):
    vectors = [torch.ones(8) for _ in range(4)]
    vectors[which][3] = value
    with pytest.raises(CorruptCheckpointError, match="out of range"):
        t.decode(encode_levels(one_band(torch.ones(8, 8, dtype=torch.int32), *vectors), ENGINE))


@pytest.mark.parametrize(("rows", "band_rows", "cause"), [(1 << 20, 1, "bands"), (1 << 22, 1 << 22, "in a band")])
def test_limits(rows, band_rows, cause):
    blob = encode_levels(t.levels(8, 8), ENGINE)
    struct.pack_into("<Q", blob, 8, rows)
    struct.pack_into("<I", blob, 37, band_rows)
    with pytest.raises(CorruptCheckpointError, match=f"{cause}.*limit"):
        t.parse(t.resealed(blob))


def test_format_1_has_no_such_node():
    blob = encode_levels(t.levels(8, 8), ENGINE)
    blob[4] = 1
    with pytest.raises(UnsupportedFormatError):
        ptwm_hf.decode(torch.from_numpy(t.resealed(blob)))


def test_bands_may_have_any_heights():
    """As when a library joins the weights of queries, keys and values to save them."""
    parts = [t.levels(6, 400, band_rows=4), t.levels(40, 400, shifted=True, seed=1), t.levels(3, 400, seed=2)]
    levels, values = joined(parts, (49, 400)), torch.cat(list(map(t.values_of, parts)))
    blob = encode_levels(levels, ENGINE)
    assert t.same(t.decode(blob), values) and reference.decode_blob(blob.tobytes()) == ([49, 400], t.raw(values))
    assert contents(t.parse(blob).levels(ENGINE)) == contents(levels)
    for first, last in [(0, 49), (3, 7), (6, 46), (45, 47)]:
        out = torch.empty(last - first, 400, dtype=values.dtype)
        t.parse(blob).read(800 * first, 800 * last, out.data_ptr(), ENGINE)
        assert t.same(out, values[first:last]) and t.same(t.values_of(levels.between(first, last)), out)
    again = t.encode(values, t.calibrated(levels)[1])
    assert t.parse(again).levels(ENGINE).heights == (4, 2, 40, 3) and t.same(t.decode(again), values)
    assert not joined([parts[0], None], (7, 400)) and not joined([parts[0], t.levels(5, 80)], (7, 400))


@pytest.mark.parametrize("content", [b"\2\0\0\0\0", b"\2\x09\0\0\0", b"\6\2\0\0\0"])
def test_a_band_that_is_empty_or_too_high_or_has_unknown_flags_is_refused(content):
    blob = encode_levels(joined([t.levels(2, 8), t.levels(8, 8)], (10, 8)), ENGINE)
    assert blob[41:46].tobytes() == b"\2\2\0\0\0"
    blob[41:46] = list(content)
    with pytest.raises(CorruptCheckpointError, match="invalid band"):
        t.parse(t.resealed(blob))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("band_rows", "spread"), [(32, 4), (32, 700), (8, 0.2)])
def test_known_steps_give_the_levels_back(dtype, band_rows, spread):
    levels = t.levels(96, 100, dtype, band_rows, spread, shifted=True)
    values, recipe, _ = t.calibrated(levels._replace(band=lambda number: tamed(levels.band(number))))
    stack = values.view(-1, band_rows, 100)
    for piece in (values, stack, stack[1], stack.flip(0), stack.mT.contiguous(), values[:64].view(64, 25, 2, 2)):
        blob = t.encode(piece, recipe)
        assert blob[4] == 2 and t.same(t.decode(blob), piece)


def tamed(band):
    return band._replace(integers=band.integers.clamp(-(1 << 17), 1 << 17))  # float16 holds no more


def test_changed_values_are_stored_exactly():
    values, recipe, _ = t.calibrated(t.levels(64, 100, band_rows=32))
    values[-1, -1] = 1e-7
    blob = t.encode(values, recipe)
    assert blob[4] == 1 and t.same(t.decode(blob), values)


@pytest.mark.parametrize("bits", [1.99, 8.01, float("nan"), "4", True])
def test_bits_are_checked(bits):
    with pytest.raises(ValueError, match="from 2 to 8"):
        Recipe(lossy="calibrated", lossy_bits=bits)
