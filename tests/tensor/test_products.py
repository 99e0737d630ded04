"""Which way a product takes, and that each way keeps its promise."""

import functools
import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from ptwm_hf import PtwmConfig
from ptwm_hf.codec.native import isa
from ptwm_hf.layouts.base import Matrix
from ptwm_hf.layouts.tiered import layout as tiered
from ptwm_hf.layouts.tiered.layout import TieredLayout
from ptwm_hf.tensor import probes
from ptwm_hf.tensor.subclass import compress
from tests.support import layouts
from tests.support.tensors import same, weights, with_outliers

HALVES = [torch.bfloat16, torch.float16]
VECTOR_ISAS = [name for name in isa.supported() if name != "scalar"]
needs_vectors = pytest.mark.skipif(not VECTOR_ISAS, reason="fused products need vector instructions")
needs_known_order = pytest.mark.skipif(
    platform.machine() != "x86_64" or not VECTOR_ISAS, reason="torch sums in other orders on other CPUs"
)


@pytest.fixture(params=[True, False], ids=["oneDNN", "torch's own"])
def library(request, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_trials():
    yield [probe.cache_clear() for probe in (probes._probe_bands, probes._probe_orders)]
    for probe in (probes._probe_bands, probes._probe_orders):
        probe.cache_clear()


def cancelling(rows, columns, batch, dtype):
    """A matrix and vectors whose exact products are zero, so that any other order of the sums gives other bits."""
    half, x = weights(rows, columns // 2, dtype=dtype) * 64, weights(batch, columns // 2, dtype=dtype, seed=1) * 64
    mixed = torch.randperm(columns, generator=torch.Generator().manual_seed(2))
    return torch.cat([half, -half], 1)[:, mixed].contiguous(), torch.cat([x, x], 1)[:, mixed].contiguous()


def summed(matrix, x, order):
    """The product in one of `tiered.orders`, an addition at a time."""
    terms = x.float().numpy()[:, None] * matrix.float().numpy()  # exact
    columns, running_sum = terms.shape[-1], lambda values, axis: np.cumsum(values, axis).take(-1, axis)
    if order == tiered.LANES:
        sums = running_sum(terms.reshape(*terms.shape[:2], -1, 64), 2)
        while sums.shape[-1] > 1:
            sums = np.add(*np.split(sums, 2, -1))
        return torch.from_numpy(sums[..., 0]).to(x.dtype)
    cuts = sorted({*range(order, columns & -512, order), columns & -512} - {0, columns})
    chains = [running_sum(part, 2) for part in np.split(terms[..., np.arange(columns) ^ 1], cuts, -1)]
    return torch.from_numpy(functools.reduce(np.add, chains)).to(x.dtype)


@pytest.mark.parametrize("instructions", VECTOR_ISAS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("batch", "rows", "columns"), [(1, 333, 576), (1, 40, 2688), (3, 130, 1600), (8, 1100, 64)])
def test_kernels_sum_in_their_stated_order(instructions, dtype, batch, rows, columns, threads, monkeypatch):
    monkeypatch.setattr(isa, "default", lambda: instructions)
    plain, x = cancelling(rows, columns, batch, dtype)
    layout, matrix = TieredLayout.encode(plain), Matrix(3 * columns, columns, rows - 3, True)
    for count in (1, 3):
        threads(count)
        assert same(layouts.product(layout, matrix, x, None), summed(plain[3:], x, tiered.LANES))
        for order in tiered.orders(dtype, instructions):
            assert same(layouts.product(layout, matrix, x, None, order), summed(plain[3:], x, order))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(("batch", "rows", "columns"), [(1, 1001, 576), (1, 64, 8192), (4, 515, 2048), (2, 97, 1600)])
def test_every_row_has_torchs_bits(library, dtype, count, batch, rows, columns, threads):
    threads(count)
    plain, x = cancelling(rows, columns, batch, dtype)
    weight, bias, ordinary = compress(plain), weights(rows, dtype=dtype) * 50, weights(batch, columns, dtype=dtype)
    for vectors, added in ((x, None), (x, bias * 2.0**-20), (ordinary, bias), (ordinary, bias.repeat(2)[::2])):
        assert same(F.linear(vectors, weight, added), F.linear(vectors, plain, added))


@needs_known_order
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_small_exact_product_decodes_nothing(library, dtype, decoded):
    if torch.backends.mkldnn.enabled and (torch.cpu._is_amx_tile_supported() or isa.default() != "avx512"):
        pytest.skip("oneDNN may sum in an order that no kernel of ours has")
    plain, x, bias = weights(512, 1024, dtype=dtype), weights(1, 1024, dtype=dtype), weights(512, dtype=dtype)
    weight = compress(plain)
    assert same(F.linear(x, weight), F.linear(x, plain)) and same(F.linear(x, weight, bias), F.linear(x, plain, bias))
    assert not decoded


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_extreme_values_have_torchs_bits(library, dtype):
    plain, x, info = weights(256, 1024, dtype=dtype), weights(1, 1024, dtype=dtype, seed=1) * 50, torch.finfo(dtype)
    scales = [0.0, -0.0, info.tiny / 8, info.tiny * 8, info.tiny * 512, info.tiny**0.5, info.max / 2]
    vectors = [x * scale for scale in (1, *scales)] + [with_outliers(x), x.abs() * -0.0]
    vectors += [x.index_fill(1, torch.tensor([5]), special) for special in (torch.inf, -torch.nan)]
    for matrix in (plain, with_outliers(plain), plain.abs(), *(plain * scale for scale in scales)):
        weight = compress(matrix)
        for vector in vectors:
            for bias in (None, torch.full((256,), -0.0, dtype=dtype)):
                assert same(F.linear(vector, weight, bias), F.linear(vector, matrix, bias))


def test_a_thread_that_flushes_denormals_is_left_to_torch(library, decoded):
    plain, x = weights(256, 1024), weights(1, 1024, seed=1)
    weight = compress(plain)
    F.linear(x, weight)
    decoded.clear()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        assert same(F.linear(x, weight), F.linear(x, plain)) and decoded
    finally:
        torch.set_flush_denormal(False)


@needs_known_order
@pytest.mark.parametrize("change", ["all rows", "the last row", "the bias", "denormals"])
def test_the_trial_notices_another_arithmetic(change, fresh_trials, monkeypatch):
    def addmm(bias, x, matrix):
        if change == "the bias":
            return torch.mm(x, matrix) + bias
        if change == "denormals":
            return real(bias, x, matrix.t().masked_fill(matrix.t().abs() < torch.finfo(x.dtype).tiny, 0).t())
        result, other = real(bias, x, matrix), real(bias, x.roll(64, 1), matrix.t().roll(64, 1).t())
        return other if change == "all rows" else torch.cat([result[:, :-1], other[:, -1:]], 1)

    real, question = torch.addmm, (weights(1, 2048), Matrix(0, 2048, 3001, True), weights(3001))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert probes.exact_order(*question) == tiered.LANES
    probes._probe_orders.cache_clear()
    monkeypatch.setattr(torch, "addmm", addmm)
    assert probes.exact_order(*question) is None


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_a_weight_that_bypasses_the_cache_has_the_same_bits(dtype):
    plain, x = weights(1100, 520, dtype=dtype), weights(70, 520, dtype=dtype, seed=1)
    weight = compress(plain)
    for first in (0, 1, 8):  # at a block's start; not aligned; aligned, within a tile
        assert same(F.linear(x, weight[first:]), F.linear(x, plain[first:]))


@needs_known_order
def test_a_large_matrix_is_decoded_in_bands(decoded, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # torch's own kernel takes each row alone
    plain, x = weights(9000, 1000), weights(2, 1000, seed=1)
    assert same(F.linear(x, compress(plain)), F.linear(x, plain))
    assert len(decoded) > 1 and sum(decoded) == plain.numel() and 2 * max(decoded) <= probes.BAND_BYTES


@needs_vectors
@pytest.mark.parametrize("batch", [1, 3])
def test_a_frozen_fused_weight_takes_the_last_position_without_decoding(batch, decoded):
    plain, x = weights(300, 128), weights(batch, 5, 128, seed=1)[:, -1:]
    result = F.linear(x, compress(plain, layouts.FUSED))
    assert same(result[:, 0], summed(plain, x[:, 0], tiered.LANES)) and not decoded


@needs_vectors
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_fused_model_decodes_no_matrix(saved, name, decoded):
    token, largest = torch.tensor([[3]]), {}
    for fused in (False, True):
        config = PtwmConfig(keep_compressed=True, fused=fused)
        model = AutoModelForCausalLM.from_pretrained(saved(name), quantization_config=config)
        decoded.clear()
        model(token)
        largest[fused] = max(decoded)
    assert largest[True] == model.config.hidden_size < largest[False]  # the token's row of the embedding
