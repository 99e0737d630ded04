"""A layer's product is bound once, is never stale, and leaves everything that torch does around `F.linear` alone."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.tensor import binding
from ptwm_hf.tensor.subclass import compress
from tests.support.tensors import same, weights

X = weights(2, 1, 512, seed=1) * 50


@pytest.fixture
def pair():
    """A kept layer that has bound its product for X, and a plain one."""
    torch.manual_seed(0)
    plain = torch.nn.Linear(512, 512).bfloat16()
    kept = ptwm_hf.compress_model(copy.deepcopy(plain))
    with torch.no_grad():
        assert same(kept(X), plain(X)) and kept.weight.store.products
    return kept, plain


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64), (torch.bfloat16, 512), (torch.float32, 512)])
def test_a_call_takes_few_python_calls(mode, fused, dtype, size):
    layer = torch.nn.Linear(size, size, dtype=dtype).requires_grad_(mode is not torch.enable_grad)
    ptwm_hf.compress_model(layer, PtwmConfig(keep_compressed=True, fused=fused))
    x, calls = weights(1, 1, size, dtype=dtype), []
    with mode():
        layer(x)
        sys.setprofile(lambda frame, event, argument: calls.append(frame.f_code.co_name) if event == "call" else None)
        try:
            layer.forward(x)
        finally:
            sys.setprofile(None)
    assert "_launch" in calls and len(calls) <= 12, calls


def set_data(layer):
    layer.weight.data = weights(512, 512, seed=5)


def set_kept_data(layer):
    layer.weight.data = compress(weights(512, 512, seed=5))[:]


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through a view": lambda layer: layer.weight[3].zero_(),
    "through NumPy": lambda layer: layer.weight.detach().view(torch.int16).numpy().fill(15000),
    "data": set_data,
    "kept data": set_kept_data,
    "transposed": lambda layer: layer.weight.t_(),
    "a slice": lambda layer: setattr(layer.weight, "data", layer.weight.data.as_strided((512, 512), (511, 1), 3)),
    "a state dict": lambda layer: layer.load_state_dict({"weight": weights(512, 512), "bias": weights(512)}),
    "a cast": lambda layer: layer.to(torch.float8_e4m3fn).bfloat16(),
    "the bias": lambda layer: layer.bias.add_(1),
    "a strided bias": lambda layer: setattr(layer.bias, "data", weights(1024)[::2]),
    "no bias": lambda layer: setattr(layer, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_never_multiplied_as_it_was(pair, change):
    before = pair[1](X)
    for layer in pair:
        CHANGES[change](layer)
    assert same(pair[0](X), pair[1](X)) and same(pair[0](X), pair[1](X)) and not same(pair[0](X), before)


@torch.no_grad()
def test_each_write_to_lent_memory_is_seen(pair):
    aliases = [layer.weight.view(torch.int16).numpy() for layer in pair]
    for value in (15000, 15100):
        for alias in aliases:
            alias[7] = value
        assert same(pair[0](X), pair[1](X))


def test_a_write_while_another_thread_binds_drops_that_product(pair, monkeypatch):
    (kept, plain), bind = pair, binding._from_layout

    def bind_and_be_overtaken(*arguments):
        product = bind(*arguments)
        monkeypatch.undo()
        kept.weight.mul_(2)
        return product

    monkeypatch.setattr(binding, "_from_layout", bind_and_be_overtaken)
    with torch.no_grad():
        kept(X[:1])
        assert same(kept(X[:1]), F.linear(X[:1], plain.weight * 2, plain.bias))


def dual(layer):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(X, X.flip(0)))).tangent


def flops(layer):
    with FlopCounterMode(display=False) as counter:
        layer(X)
    return torch.tensor(counter.get_total_flops())


def autocast(layer):
    with torch.autocast("cpu", torch.float16):
        return layer(X)


@torch.enable_grad()
def gradient(layer):
    return torch.autograd.grad(layer.requires_grad_(False)(x := X.clone().requires_grad_()).sum(), x)[0]


@torch.enable_grad()
def bias_gradient(layer):
    layer.weight.requires_grad_(False)
    return torch.autograd.grad(layer(X).sum(), layer.bias)[0]


USES = [dual, flops, autocast, gradient, bias_gradient, lambda layer: layer(X._neg_view())]
USES += [
    lambda layer: torch.vmap(layer)(X.expand(3, *X.shape)),
    lambda layer: layer(X[0, 0]),
    lambda layer: layer(X[:0]),
]
USES += [
    lambda layer: layer(X.expand(2, 3, 512).contiguous()[:, -1:]),
    lambda layer: layer(weights(1025)[1:].view(X.shape)),
]


@pytest.mark.parametrize("use", USES)
@torch.no_grad()
def test_what_torch_does_around_a_product_still_happens(pair, use):
    assert same(*map(use, pair))


@torch.no_grad()
def test_wrong_arguments_get_torchs_errors(pair):
    for x, bias in [(X.float(), None), (X[..., 1:], None), (X, weights(7)), (X, weights(512).float())]:
        with pytest.raises(RuntimeError):
            F.linear(x, pair[0].weight, bias)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_subclasses_are_left_to_themselves(mode):
    with mode():
        found = F.linear(X, TwoTensor(weights(8, 512), weights(8, 512, seed=2)))
    assert same(found.b, F.linear(X, weights(8, 512, seed=2)))


@torch.no_grad()
def test_attention_keeps_its_fast_path():
    torch.manual_seed(0)
    plain = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    kept, x = ptwm_hf.compress_model(copy.deepcopy(plain)), weights(2, 7, 64, dtype=torch.float32)
    assert same(kept(x), plain(x))


@torch.no_grad()
def test_a_weight_remembers_few_products(pair):
    for length in range(1, 200):
        pair[0](X[:1].repeat(1, length, 1))
    assert len(pair[0].weight.store.products) <= 128
