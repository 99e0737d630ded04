"""Packing weights while a model loads them, and computing with those. None of this needs vLLM."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from ptwm_hf import PtwmError
from ptwm_hf.integrations.vllm import staging, weights
from tests.support import tensors as t
from tests.support.packing import assert_experts_agree, load, model_of, packed
from tests.support.tensors import same, values_of


def test_each_weight_is_packed_before_the_next_arrives():
    model, seen = model_of(a=(96, 64), b=(96, 64)), []
    pages = weakref.ref(model.a.weight.untyped_storage())

    def put(name, tensor):
        seen.append(pages() is None)
        model.get_submodule(name[0]).weight.data[48 * int(name[1]) :][:48] = tensor

    load(model, dict.fromkeys(["a0", "a1", "b0", "b1"], t.weights(48, 64)), put)
    assert seen == [False, False, True, True]


CUTS = {
    "a rank's rows": lambda tensor: tensor[32:96],
    "a rank's columns": lambda tensor: tensor[:, 64:],
    "reordered": lambda tensor: tensor.view(2, 4, 16, 128).transpose(1, 2).reshape(128, 128),
    "a stack": lambda tensor: tensor.view(2, 64, 128),
}


@pytest.mark.parametrize("cut", CUTS)
def test_levels_survive(cut):
    weight, expected = packed(t.levels(128, 128, band_rows=64), change=CUTS[cut])
    assert weight.packed.layout.levels() and same(weight.packed.decoded(), expected)


def test_levels_survive_a_transpose():
    weight, expected = packed(t.levels(128, 96), change=lambda tensor: tensor.t()[:48, 64:])
    assert weight.packed.layout.levels() and same(weight.packed.decoded(), expected)


def test_joined_projections_keep_their_own_scales_and_padding_is_zero():
    parts = {"k": t.levels(32, 64, seed=1), "q": t.levels(64, 64, seed=2)}
    model, starts = model_of(layer=(100, 64)), {"q": 0, "k": 64}

    def put(name, tensor):
        model.layer.weight.data[starts[name] :][: len(tensor)].copy_(tensor)
        model.layer.weight.data[96:].fill_(0)

    load(model, parts, put)
    expected = torch.cat([values_of(parts["q"]), values_of(parts["k"]), torch.zeros(4, 64).bfloat16()])
    weight = model.layer.weight.packed
    assert weight.layout.levels().heights == (64, 32, 4) and same(weight.decoded(), expected)


@pytest.mark.parametrize(("stored", "served"), [(torch.bfloat16, torch.float16), (torch.float32, torch.bfloat16)])
def test_a_cast_gives_the_plain_models_bits(stored, served):
    weight, expected = packed(t.levels(64, 64, dtype=stored), served)
    x = torch.randn(1, 64).to(served)
    assert weight.packed.layout.levels() and same(weight.packed.decoded(), expected)
    assert same(weights.embedding(torch.tensor([5]), weight), expected[5:6])
    assert weights.linear(x, weight, None).dtype == served


def test_a_weight_that_changes_after_its_copy_keeps_the_change():
    model, levels = model_of(layer=(64, 64)), t.levels(64, 64)
    packer = load(model, {"w": levels}, lambda name, tensor: model.layer.weight.data.copy_(tensor).mul_(3))
    assert same(model.layer.weight.packed.decoded(), values_of(levels) * 3)
    assert packer.without_levels == ["layer.weight"]


@pytest.mark.parametrize("source", [lambda: t.weights(200, 64), lambda: t.levels(200, 64)])
@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 3), (13,), (70,)])
@pytest.mark.parametrize("has_matmul", [False, True])
def test_products(source, batch, has_matmul, monkeypatch):
    monkeypatch.setattr(weights, "_CPU_BAND", 1)
    monkeypatch.setattr(weights, "_has_cpu_matmul", lambda dtype: has_matmul)
    weight, plain = packed(source())
    x, bias = torch.randn(*batch, 128).bfloat16()[..., ::2], (torch.randn(200) * plain.float().std()).bfloat16()
    exact = F.linear(x.double(), plain.double(), bias.double())
    allowed = 2**-7 * F.linear(x.double().abs(), plain.double().abs(), bias.double().abs())
    found = weights.linear(x, weight, bias)
    assert found.shape == exact.shape and ((found - exact).abs() <= allowed).all()


@pytest.mark.parametrize("has_levels", [False, True])
def test_experts(has_levels):
    assert_experts_agree(has_levels, "cpu")


@pytest.mark.parametrize("x", [torch.ones(1, 64), torch.ones(1, 32).bfloat16()], ids=["dtype", "width"])
def test_inputs_that_do_not_fit_never_reach_a_kernel(x):
    with pytest.raises(RuntimeError):
        weights.linear(x, packed(t.levels(64, 64))[0], None)


def test_a_compiled_graph_serves_any_weight_of_its_shape():
    graphs, x = [], torch.randn(2, 64).bfloat16()
    layer = torch.compile(weights.linear, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for seed in (1, 2):
        weight, _ = packed(t.levels(64, 64, seed=seed))
        assert same(layer(x, weight, None), weights.linear(x, weight, None))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight[3],
        lambda weight: weight.__setitem__(3, 0),
        lambda weight: weight.data_ptr(),
        lambda weight: torch.cat([torch.ones(1, 64), weight]),
        lambda weight: F.linear(torch.ones(64), weight=weight),
    ],
)
def test_direct_use_is_refused_by_name(use):
    weight, _ = packed(t.levels(64, 64))
    assert (weight.dtype, weight.device.type) == (torch.bfloat16, "cpu")
    with pytest.raises(PtwmError, match=r'"modules_to_not_convert": \["layer"\]'):
        use(weight)
    with pytest.raises(PtwmError, match=r"cannot load layer\.weight again"):
        weight.weight_loader(weight, torch.ones(64, 64))


def test_a_weight_that_is_tied_to_a_plain_layer_stays_plain():
    model, values = model_of(embedding=(64, 64)), t.weights(64, 64)
    model.head = torch.nn.Linear(64, 64, bias=False)
    model.head.weight = model.embedding.weight
    load(model, {"w": values}, lambda _, w: model.embedding.weight.data.copy_(w), lambda name, _: name != "head")
    assert same(model.head.weight.data, values) and not staging.is_staged(model.head.weight)


def test_levels_survive_a_model_that_reads_everything_first():
    model, levels = model_of(a=(64, 64), b=(64, 64)), {"a": t.levels(64, 64), "b": t.levels(64, 64, seed=1)}
    with staging.Packer(model, lambda *_: True) as packer:
        for name, tensor in list(packer.watch(((name, values_of(levels[name])) for name in levels), levels.get)):
            model.get_submodule(name).weight.data.copy_(tensor)
    packer.finish()
    assert model.a.weight.packed.layout.levels() and model.b.weight.packed.layout.levels()


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_view_that_the_model_keeps_is_refused(is_packed):
    model = model_of(layer=(64, 64))
    model.half_of_it = model.layer.weight.data[:32]
    with pytest.raises(PtwmError, match="weight of layer, because"):
        load(model, {"w": t.weights(64, 64)}, lambda _, w: model.layer.weight.data.copy_(w), lambda *_: is_packed)


def test_weights_that_share_memory_are_refused():
    model = model_of(a=(64, 64), b=(64, 64))
    model.a.weight.data = model.b.weight.data
    with pytest.raises(PtwmError, match="weight of a, because"):
        load(model, {}, None, lambda *_: False)


def test_one_exclusion_serves_every_block():
    assert '["mlp.experts"]' in str(weights.direct_use_error("model.layers.12.mlp.experts.routed_experts.w2_weight"))


@pytest.mark.parametrize("parts", ["", "q"])
def test_a_missing_weight_or_projection_is_refused(parts):
    model = model_of(layer=(64, 64))
    with pytest.raises(PtwmError, match=r"no values for layer\.weight"):
        load(model, dict.fromkeys(parts, t.weights(32, 64)), lambda _, w: model.layer.weight.data[:32].copy_(w))
