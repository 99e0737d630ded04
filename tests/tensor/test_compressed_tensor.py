"""Operations on one compressed tensor: views, writes, lookups and products."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import ptwm_hf
from ptwm_hf.codec.native import isa
from ptwm_hf.layouts.base import Matrix
from ptwm_hf.tensor import probes
from ptwm_hf.tensor.subclass import CompressedTensor, compress
from tests.support import layouts
from tests.support.tensors import same, weights

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
VECTOR_ISAS = [name for name in isa.supported() if name != "scalar"]


VIEWS = [
    lambda w: w.t(),
    lambda w: w[3:40:2, 5],
    lambda w: w.view(4, 16, 96).permute(2, 0, 1)[7],
    lambda w: w.chunk(3, 1)[1],
    lambda w: w.view(torch.int16)[2],
    lambda w: w.view(torch.float32)[1:, ::2],
    lambda w: w.data.diagonal(),
    lambda w: w[:0],
]


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_lazy_and_writes_through_them_take_effect(view, decoded):
    plain = weights(64, 96)
    weight = compress(plain)
    earlier = weight.t()
    assert isinstance(view(weight), CompressedTensor) and not decoded
    assert same(view(weight), view(plain))
    for each in (weight, plain):
        view(each).fill_(3)
    assert same(weight, plain) and same(earlier, plain.t())


WRITES = [
    lambda w: w.mul_(2),
    lambda w: w.t_().unsqueeze_(0),
    lambda w: w.set_(weights(9, 90)),
    lambda w: weights(9).set_(w)[3].zero_(),
    lambda w: (setattr(other := weights(9), "data", w[2:]), other.zero_()),
    lambda w: w.__setitem__(torch.tensor([1, 5]), 0),
    lambda w: torch.add(weights(64, 96, seed=1), 1, out=w),
    lambda w: torch._foreach_add_([w], 1.0),
    lambda w: w[0].copy_(w[1]),
    lambda w: torch.nn.init.normal_(w, generator=torch.Generator().manual_seed(0)),
    lambda w: setattr(w, "data", weights(10, 90, dtype=torch.float32)),
    lambda w: F.embedding(torch.tensor([2]), w, max_norm=0.01),
    lambda w: ptwm_hf.decode(ptwm_hf.encode(weights(64, 96, seed=4)), out=w),
    lambda w: (w.float().zero_(), w.clone().zero_(), w.to(copy=True).zero_(), w.add_(1)),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes(write, mode):
    plain = weights(64, 96)
    weight = compress(plain)
    with mode():
        write(weight)
        write(plain)
    assert same(weight, plain) and not same(plain, weights(64, 96))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.resize_(9),
        lambda w: torch.add(weights(9), 1, out=w),
        lambda w: w.untyped_storage().share_memory_(),
        lambda w: w.untyped_storage()[0],
    ],
)
def test_what_cannot_take_effect_names_decompress_model(write):
    weight = compress(weights(64, 96))
    with pytest.raises(ptwm_hf.PtwmError, match="decompress_model"):
        write(weight)
    assert same(weight, weights(64, 96))


def test_other_libraries_get_the_values(tmp_path):
    plain = weights(64, 96, dtype=torch.float32)
    weight = compress(plain)
    safetensors.torch.save_file({"w": weight}, tmp_path / "w")
    assert same(safetensors.torch.load_file(tmp_path / "w")["w"], plain) and weight.tolist() == plain.tolist()
    assert same(ptwm_hf.decode(ptwm_hf.encode(weight.t())), plain.t()) and (weight.numpy() == plain.numpy()).all()


def test_lookups_decode_only_their_rows(decoded):
    plain, rows = weights(5000, 256), torch.tensor([[4999, 7, 9], [7, 2500, 0]])
    weight = compress(plain)
    lookups = [lambda w: F.embedding(rows, w), lambda w: w[rows], lambda w: w.index_select(0, rows[0])]
    lookups += [lambda w, m=mode: F.embedding_bag(rows, w, mode=m, padding_idx=7) for mode in ("sum", "mean", "max")]
    for lookup in lookups:
        decoded.clear()
        assert same(lookup(weight), lookup(plain)) and sum(decoded) <= 12 * 256
        leaves = [torch.nn.Parameter(each) for each in (weight, plain)]
        assert same(*(torch.autograd.grad(lookup(leaf).sum(), leaf)[0] for leaf in leaves))
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([5000]), weight)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("batch", [1, 3, 40])
def test_large_products_are_bit_identical(dtype, batch):
    plain, x, bias = (
        weights(4099, 1280, dtype=dtype),
        weights(batch, 1280, dtype=dtype, seed=1),
        weights(4099, dtype=dtype),
    )
    weight = compress(plain)
    assert same(F.linear(x, weight), F.linear(x, plain)) and same(F.linear(x, weight, bias), F.linear(x, plain, bias))


def test_banding_notices_another_order_of_summation(monkeypatch):
    multiply = torch.mm

    def by_shape(x, matrix):
        return multiply(x.flip(1), matrix.t().flip(1).t()) if matrix.shape[1] == 9000 else multiply(x, matrix)

    monkeypatch.setattr(torch, "mm", by_shape)
    assert not probes.exact_band_width(weights(1, 1000), Matrix(0, 1000, 9000, True), False)


@pytest.mark.parametrize("instructions", VECTOR_ISAS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("batch", "rows", "columns"), [(1, 700, 576), (1, 301, 333), (5, 90, 1536), (2, 3, 70_001)])
def test_fused_error_is_bounded_by_torchs_own(instructions, dtype, batch, rows, columns, decoded, monkeypatch):
    monkeypatch.setattr(isa, "default", lambda: instructions)
    plain = weights(2, rows, columns, dtype=dtype)
    weight = compress(plain, layouts.FUSED)
    for pick in (lambda w: w[0].t(), lambda w: w[1].t(), lambda w: w[1]):
        x, bias = weights(batch, len(pick(plain)), dtype=dtype, seed=1) * 50, weights(pick(plain).shape[1], dtype=dtype)
        exact = torch.addmm(bias.double(), x.double(), pick(plain).double())
        ours, torchs = ((torch.addmm(bias, x, pick(w)).double() - exact).norm() for w in (weight, plain))
        # Both round once to the dtype. In float32 the order of the sums shows, and ours is not always the luckier.
        assert ours <= torchs * (1.01 if dtype.itemsize == 2 else 4)
    assert not decoded


def test_fused_leaves_large_batches_to_torch_and_keeps_nan_in_its_row():
    plain, x = weights(100, 70), weights(64, 70, seed=1)
    plain[50, 0] = torch.nan
    weight = compress(plain, layouts.FUSED)
    assert same(F.linear(x, weight), F.linear(x, plain))
    assert F.linear(x[0], weight).isnan().nonzero().tolist() == [[50]]
