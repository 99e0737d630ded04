"""torch.compile keeps the savings."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.codec.native import isa
from tests.support.models import TOKENS, build
from tests.support.tensors import same, weights

BACKENDS = ["aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def block(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128, False)).bfloat16()


def test_like_blocks_share_a_graph():
    graphs, x = [], weights(2, 128)
    forward = torch.compile(lambda m, x: m(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for seed in range(24):
        assert same(forward(ptwm_hf.compress_model(block(seed)), x), block(seed)(x))
    assert len(graphs) == 1


def test_two_parameters_on_one_storage():
    model, plain, x = ptwm_hf.compress_model(block()), block(), weights(2, 128)
    for each in (model, plain):
        each[0].weight.data = each[2].weight.data
    assert same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), plain(x))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block = torch.nn.Embedding(4000, 128, dtype=torch.bfloat16), block()
        self.convolution = torch.nn.Conv1d(128, 128, 1, dtype=torch.bfloat16)

    def forward(self, tokens, shift):
        return self.convolution(self.block(self.table(tokens) + shift).transpose(1, 2))


@pytest.mark.parametrize(("backend", "autocast"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)])
def test_backward_saves_no_weight_and_lookups_stay_lazy(backend, autocast, decoded):
    plain = Mixed().requires_grad_(False).to(torch.float32 if autocast else torch.bfloat16)
    model, gradients, saved = ptwm_hf.compress_model(copy.deepcopy(plain)), [], []
    for each in (plain, model):
        shift = weights(128, dtype=plain.table.weight.dtype).requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            (compiled := torch.compile(each, backend=backend, fullgraph=True))(TOKENS, shift)
            saved.clear()
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
                output = compiled(TOKENS, shift)
        gradients.append(torch.autograd.grad(output.sum(), shift)[0])
    assert 0 < max(saved) < 128 * 128 and 0 < max(decoded) <= 128 * 128
    torch.testing.assert_close(*gradients, **({} if backend == "inductor" else {"atol": 0, "rtol": 0}))


@pytest.mark.skipif(isa.default() == "scalar", reason="fused products need vector instructions")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.usefixtures("exact_products_decode")
def test_fused(backend, decoded):
    model, x = ptwm_hf.compress_model(block(), PtwmConfig(keep_compressed=True, fused=True)), weights(1, 128)
    with torch.no_grad():
        assert same(torch.compile(model, backend=backend, fullgraph=True)(x), model(x)) and not decoded


def test_a_write_reaches_the_compiled_graph_and_spoils_its_backward():
    model, plain, x = ptwm_hf.compress_model(block()), block(), weights(2, 128).requires_grad_()
    output = (compiled := torch.compile(model, backend="aot_eager"))(x)
    with torch.no_grad():
        for each in (model, plain):
            each[2].weight.mul_(2)
            each[0].weight.data = weights(128, 128, seed=3)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()
    assert same(compiled(x), plain(x))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_experts_stay_lazy(saved, implementation, decoded):
    options = {"quantization_config": PtwmConfig(keep_compressed=True), "experts_implementation": implementation}
    experts = Auto.from_pretrained(saved("moe"), **options).model.layers[0].mlp.experts
    arguments = weights(1, 64), torch.tensor([[6, 1]]), torch.ones(1, 2)
    with torch.no_grad():
        output, count = torch.compile(experts, backend="aot_eager", fullgraph=True)(*arguments), sum(decoded)
        assert same(output, experts(*arguments)) and count == 2 * 3 * 64 * 128


def test_a_whole_model_with_dynamic_shapes():
    plain = build("gpt2")
    compiled = torch.compile(ptwm_hf.compress_model(build("gpt2")), backend="aot_eager", dynamic=True, fullgraph=True)
    with torch.no_grad():
        assert all(same(compiled(TOKENS[:, :n]).logits, plain(TOKENS[:, :n]).logits) for n in (5, 6))
