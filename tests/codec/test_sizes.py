"""What each kind of tensor compresses to, and how far the lossy modes may move a value."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ptwm_hf
from ptwm_hf.codec.recipe import Recipe
from tests.support import tensors as t
from tests.support.tensors import METHODS, raw, same, weights

NORMAL = weights(1024, 1024, dtype=torch.float32) * 50
NIBBLES = (NORMAL * 2.5).round().clamp(-8, 7).to(torch.int8).view(torch.uint8) & 15
PACKED = NIBBLES[:, ::2] | NIBBLES[:, 1::2] << 4


def ratio(tensor, method="huffman"):
    return len(ptwm_hf.encode(tensor, method)) / tensor.nbytes


def test_weights():
    assert ratio(weights(1024, 1024)) < 0.668
    assert ratio(weights(1024, 1024).float()) < 0.335
    assert ratio(weights(1024, 1024, dtype=torch.float16)) < 0.86
    assert ratio(torch.ones(1024, 1024, dtype=torch.bool).tril()) < 0.01


def test_row_and_column_scales_cost_rans_almost_nothing():
    assert ratio(t.scaled(1024, 1024), "rans") < 0.665 < 0.69 < ratio(t.scaled(1024, 1024))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("kept", "most"), [(0.5, 0.45), (0.1, 0.21)])
def test_zeros_of_either_sign_cost_little(method, kept, most):
    mask = torch.rand(1024, 1024, generator=torch.Generator().manual_seed(1)) < kept
    assert ratio(weights(1024, 1024) * mask, method) < most
    assert ratio(weights(1024, 1024).masked_fill(~mask, 0), method) < most - 0.04


@pytest.mark.parametrize(
    "tensor",
    [
        (NORMAL * 25).round().clamp(-127, 127).to(torch.int8),
        PACKED,
        PACKED.view(torch.int32),
        PACKED.view(torch.float4_e2m1fn_x2),
        (NORMAL * 80).to(torch.float8_e4m3fn),
        NORMAL.to(torch.float8_e5m2),
        (NORMAL * 0.7 + 120).round().to(torch.uint8).view(torch.float8_e8m0fnu),
    ],
    ids=lambda tensor: str(tensor.dtype),
)
def test_rans_is_within_a_percent_of_the_entropy(tensor):
    counts = np.bincount(np.frombuffer(raw(tensor), np.uint8))
    shares = counts[counts > 0] / counts.sum()
    assert ratio(tensor, "rans") <= 1.01 * -(shares @ np.log2(shares)) / 8


@given(name=st.sampled_from(sorted(t.specimens())), rows=st.integers(2, 200))
def test_rans_is_never_larger(name, rows):
    tensor = t.specimens(rows)[name][0]
    assert ratio(tensor, "rans") <= ratio(tensor)


def test_differences():
    base = weights(512, 512)
    assert len(t.encode(base, base=base)) < 100
    assert len(t.encode(t.tuned(base), Recipe("rans"), base)) < 0.35 * base.nbytes
    unrelated = weights(512, 512, seed=5)
    assert not t.parse(t.encode(unrelated, base=base)).needs_base


@given(dtype=st.sampled_from([*t.FLOATS, torch.float64, torch.int32, torch.complex64]), seed=st.integers(0, 99))
def test_differences_are_exact_for_any_bits(dtype, seed):
    base = t.with_outliers(weights(6000, dtype=dtype), seed)
    tensor = t.with_outliers(base.flip(0) if dtype.itemsize > 1 and seed == 0 else base, seed + 1)
    assert same(t.decode(t.encode(tensor, Recipe(METHODS[seed % 2]), base), base), tensor)


matrices = st.builds(
    lambda dtype, scale, shift, seed: (weights(24, 200, dtype=torch.float32, seed=seed) * scale + shift).to(dtype),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([1e-4, 1, 50, 1e4]),
    st.sampled_from([0, 1, -300]),
    st.integers(0, 999),
)


def rounding(tensor):
    """Half a unit in the last place, at most."""
    info = torch.finfo(tensor.dtype)
    return tensor.double().abs().clamp(min=info.tiny) * info.eps / 2 * (1 + 2**-10)


@given(matrices, st.integers(1, 30), st.sampled_from(METHODS))
def test_fixed_point_bound(tensor, bits, method):
    recipe = Recipe(method, "fixed_point", bits)
    once = t.decode(t.encode(tensor, recipe))
    assert ((once.double() - tensor.double()).abs() <= 2.0**-bits).all()
    assert same(t.decode(t.encode(once, recipe)), once)


@given(matrices, st.integers(2, 8), st.sampled_from(METHODS))
def test_rowwise_bound(tensor, bits, method):
    recipe, wide = Recipe(method, "rowwise", bits), tensor.double()
    once = t.decode(t.encode(tensor, recipe))
    step = (wide.amax(1, True) - wide.amin(1, True)) / (2**bits - 1)
    assert ((once.double() - wide).abs() <= step / 2 + rounding(once)).all()
    assert same(t.decode(t.encode(once, recipe)), once)


@pytest.mark.parametrize("mode", ["rowwise", "fixed_point"])
def test_what_stays_lossless(mode):
    recipe, matrix = Recipe("huffman", mode, 6), weights(64, 256)
    assert len(t.encode(matrix, recipe)) < 0.5 * matrix.nbytes
    infinite, undefined = matrix.clone(), matrix.clone()
    infinite[3, 3], undefined[60, 0] = torch.inf, torch.nan
    exact = [weights(9000), weights(1, 1, 9000), weights(64, 256, dtype=torch.int32), infinite, undefined]
    for tensor in exact + [matrix * 1e12] * (mode == "fixed_point"):
        assert same(t.decode(t.encode(tensor, recipe)), tensor)
