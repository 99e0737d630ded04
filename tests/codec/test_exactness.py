"""Every tensor comes back bit for bit, from the same bytes whatever encodes it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ptwm_hf
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import Sink
from ptwm_hf.codec.nodes.rans import Rans
from ptwm_hf.codec.recipe import Recipe
from tests.support import reference
from tests.support import tensors as t
from tests.support.tensors import DTYPES, FLOATS, METHODS, noise, raw, same, weights, with_outliers


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype, method):
    for tensor in (weights(70, 101, dtype=dtype), with_outliers(weights(9001, dtype=dtype)), noise(3001, dtype)):
        before = raw(tensor)
        blob = ptwm_hf.encode(tensor, method)
        assert same(ptwm_hf.decode(blob), tensor)
        assert raw(tensor) == before
        assert reference.decode_blob(raw(blob)) == (list(tensor.shape), before)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64, torch.complex64, torch.int16, torch.int64], ids=str)
def test_rans_itself_in_every_word_size(dtype, monkeypatch):
    monkeypatch.setattr(Sink, "write_smallest", lambda sink, writers, below: writers[0](sink) or True)  # no rivals
    scale = 1 if dtype.is_floating_point and dtype.itemsize > 1 else 2000
    values = t.scaled(400, 402, torch.float32) * scale
    tensor = with_outliers(values.view(dtype) if dtype.is_complex else values.to(dtype))
    blob = t.encode(tensor, Recipe("rans"))
    assert isinstance(t.parse(blob).root, Rans) and same(t.decode(blob), tensor)
    assert reference.decode_blob(blob.tobytes())[1] == raw(tensor)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_pattern_among_weights(dtype, method):
    tensor = torch.cat([weights(500_000, dtype=dtype), torch.arange(65536).to(torch.int16).view(dtype)])
    blob = ptwm_hf.encode(tensor, method)
    assert len(blob) < tensor.nbytes and same(ptwm_hf.decode(blob), tensor)


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 2047, 2049, 32767, 32768, 32769, 131071, 131073, 2_200_001])
@pytest.mark.parametrize("method", METHODS)
def test_lengths_around_every_boundary(length, method):
    tensor = weights(length)
    blob = ptwm_hf.encode(tensor, method)
    assert same(ptwm_hf.decode(blob), tensor)
    assert same(ptwm_hf.decode(blob, out=torch.empty_like(tensor)), tensor)


def test_unusual_layouts():
    matrix, complex_ = weights(90, 70), weights(40, 50, dtype=torch.complex64)
    layouts = [matrix.t(), matrix[::3, 1::2], matrix[0, 0], matrix[:0], matrix[:1].expand(9, 70), matrix[5:6, 3]]
    layouts += [complex_.conj(), complex_.conj().imag, torch.nn.Parameter(matrix), torch.zeros(3, 0, 5)]
    for tensor in layouts:
        assert same(ptwm_hf.decode(ptwm_hf.encode(tensor)), tensor)


def test_a_bit_that_the_sample_misses_is_kept():
    tensor = weights(1_000_000).float().abs()
    tensor.view(torch.int32)[777_777] |= 1
    tensor[555_555] *= -1
    for method in METHODS:
        assert same(ptwm_hf.decode(ptwm_hf.encode(tensor, method)), tensor)


def test_more_than_2_to_the_31_elements():
    tensor = weights(1 << 20, dtype=torch.float8_e5m2).view(torch.uint8).repeat(2049)
    tensor[-3:] = torch.tensor([1, 2, 3])
    blob = ptwm_hf.encode(tensor.view(torch.float8_e5m2))
    assert len(blob) < 0.85 * len(tensor)
    assert torch.equal(ptwm_hf.decode(blob).view(torch.int64), tensor.view(torch.int64))


@pytest.mark.parametrize("size", [(129, 256), (270, 131), (270, 520)])
def test_the_specimens_are_what_they_claim(size):
    roots = [type(t.parse(t.encode(*sample)).root).__name__ for sample in t.specimens(*size).values()]
    lossless = "Verbatim Constant Zstd Tiered Tiered Rans Rans Sparse Unchanged Delta Delta"
    assert " ".join(roots) == f"{lossless} FixedPoint Rowwise Calibrated Calibrated"


@pytest.mark.parametrize("name", t.specimens())
def test_instruction_sets_and_threads_agree(name):
    tensor, recipe, base = t.specimens(270, 520)[name]
    blob = t.encode(tensor, recipe, base)
    _, expected = reference.decode_blob(blob.tobytes(), None if base is None else raw(base))
    assert expected == raw(tensor) or recipe.lossy
    for engine in (Engine(name, count) for name in isa.supported() for count in (1, 3)):
        assert np.array_equal(t.encode(tensor, recipe, base, engine), blob)
        assert raw(t.decode(blob, base, engine)) == expected


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=str)
def test_back_ends_by_name(dtype):
    tensor = with_outliers(weights(70_001, dtype=dtype))
    blob = ptwm_hf.encode(tensor)
    for backend in ["scalar", "torch"] + ["simd"] * (isa.supported()[0] != "scalar"):
        assert same(ptwm_hf.decode(blob, backend=backend), tensor)


def test_the_plain_thread_pool(monkeypatch):
    monkeypatch.setattr("ptwm_hf.codec.native.engine.team_functions", lambda: (0, 0))
    tensor = weights(1_000_001)
    blob = ptwm_hf.encode(tensor, threads=4)
    assert same(blob, ptwm_hf.encode(tensor, threads=1)) and same(ptwm_hf.decode(blob, threads=4), tensor)


@given(
    dtype=st.sampled_from([*FLOATS, torch.float64, torch.int16, torch.int32]),
    length=st.integers(1, 9000),
    masks=st.tuples(st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1)),
    zeros=st.sampled_from([0, 0.02, 0.5, 0.999]),
    method=st.sampled_from(METHODS),
)
def test_any_pattern_of_constant_bits(dtype, length, masks, zeros, method):
    random = np.random.default_rng(length)
    words = random.integers(2**63, size=length) & masks[0] & masks[1] | masks[2] & ~masks[0]
    words[random.random(length) < zeros] = 0
    tensor = torch.from_numpy(words.astype(f"i{dtype.itemsize}")).view(dtype)
    assert same(ptwm_hf.decode(ptwm_hf.encode(tensor, method)), tensor)


@pytest.mark.parametrize("name", t.specimens())
def test_any_range_decodes(name):
    tensor, recipe, base = t.specimens(270, 520)[name]
    blob = t.encode(tensor, recipe, base)
    parsed, whole = t.parse(blob, base), raw(t.decode(blob, base))
    for bounds in np.sort(np.random.default_rng(0).integers(tensor.numel() + 1, size=(12, 2))) * tensor.itemsize:
        start, stop = bounds.tolist()
        out = np.zeros(stop - start + 1, np.uint8)
        parsed.read(start, stop, out.ctypes.data, Engine.default())
        assert out.tobytes() == whole[start:stop] + b"\0"


def test_out_may_be_strided_but_must_match():
    tensor = weights(64, 80)
    blob, out = ptwm_hf.encode(tensor), torch.zeros(80, 64, dtype=tensor.dtype).t()
    assert ptwm_hf.decode(blob, out=out) is out and same(out, tensor)
    for wrong in (torch.zeros(64, 80), torch.zeros(64, 81, dtype=tensor.dtype)):
        with pytest.raises(ValueError, match="out must be"):
            ptwm_hf.decode(blob, out=wrong)


def test_storage_stays_resizable_as_fsdp_needs():
    tensor = weights(2048, 2048)
    for owner in (ptwm_hf.decode(ptwm_hf.encode(tensor)), tensor):
        assert owner.untyped_storage().resize_(0).nbytes() == 0
    with pytest.raises(ValueError, match="storage is smaller"):
        ptwm_hf.encode(tensor)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ptwm_hf.encode(torch.ones(3), "lz4"),
        lambda: ptwm_hf.encode(torch.ones(3), threads=0),
        lambda: ptwm_hf.encode(torch.ones(3, device="meta")),
        lambda: ptwm_hf.encode(torch.ones(3).to_sparse()),
        lambda: ptwm_hf.encode([1.0]),
        lambda: ptwm_hf.decode(torch.ones(99)),
        lambda: ptwm_hf.decode(ptwm_hf.encode(torch.ones(3)), backend="cuda"),
    ],
)
def test_bad_arguments(call):
    with pytest.raises((ValueError, TypeError)):
        call()
