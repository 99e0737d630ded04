"""Any module is calibrated through the operators that it runs."""

import copy
import os
import signal

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.quantize import model as pipeline
from ptwm_hf.quantize import rounding, statistics
from tests.support import tensors as t
from tests.support.calibration import relative_error

SCALES = torch.logspace(-2, 1, 64)  # of the input's channels, which only calibration can know


class Applied(nn.Module):
    def __init__(self, shape, apply):
        super().__init__()
        self.weight, self.bias, self.function = (
            nn.Parameter(torch.randn(shape) / 8),
            nn.Parameter(torch.zeros(96)),
            apply,
        )

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


class Attending(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x / 8, x / 8, x)[0]


def grouped(x, weight, bias):
    x = x.reshape(-1, 64)
    return torch._grouped_mm(x, weight.mT, torch.tensor([len(x) // 2, len(x)], dtype=torch.int32))


# name: the module, and its input's shape after the batch, with the channels' axis
MODULES = {
    "linear": (lambda: nn.Linear(64, 96), (9, 64), -1),
    "conv1d": (lambda: Conv1D(96, 64), (9, 64), -1),
    "convolution": (lambda: nn.Conv2d(64, 32, 3, stride=2, padding=1, dilation=2), (64, 9, 9), 1),
    "grouped convolution": (lambda: nn.Conv1d(64, 96, 3, groups=2), (64, 9), 1),
    "transposed convolution": (lambda: nn.ConvTranspose1d(64, 48, 2, stride=2, bias=False), (64, 9), 1),
    "attention": (lambda: Attending(64, 4, batch_first=True), (9, 64), -1),
    "added bias": (lambda: Applied((96, 64), lambda x, w, b: x @ w.t() + b), (9, 64), -1),
    "on the left": (lambda: Applied((96, 64), lambda x, w, b: w @ x), (64, 9), 1),
    "stack": (lambda: Applied((2, 64, 96), lambda x, w, b: x.view(2, -1, 64) @ w), (9, 64), -1),
    "grouped stack": (lambda: Applied((2, 96, 64), grouped), (9, 64), -1),
}


def example(name, mean=0.0):
    make, shape, axis = MODULES[name]
    torch.manual_seed(0)
    data = (torch.randn(9, 16, *shape) + mean).movedim(axis + (axis > 0), -1) * SCALES
    return make(), list(data.movedim(-1, axis + (axis > 0)).contiguous())


def stack():
    torch.manual_seed(0)
    layers = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(inplace=True), nn.Linear(128, 128), nn.Linear(128, 64)
    return nn.Sequential(*layers), list(torch.randn(4, 200, 64) * SCALES + 1)


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("name", MODULES)
def test_each_kind_of_use_is_found(name, tmp_path):
    plain, (unseen, *data) = example(name)
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 5, data)
    blind = ptwm_hf.quantize_model(copy.deepcopy(plain), 5, [torch.randn_like(unseen) for _ in data])
    assert relative_error(model(unseen), plain(unseen)) < 0.7 * relative_error(blind(unseen), plain(unseen))
    ptwm_hf.save_file(model.state_dict(), tmp_path / "file")
    assert 0 <= 5 / 8 * sum(x.numel() for x in plain.parameters()) - (tmp_path / "file").stat().st_size <= 128
    assert t.all_same(ptwm_hf.load_file(tmp_path / "file"), model.state_dict())


@pytest.mark.parametrize("name", ["linear", "conv1d", "convolution", "grouped convolution", "added bias"])
def test_a_bias_takes_out_the_mean_error(name):
    plain, data = example(name, mean=1.0)
    model, x = ptwm_hf.quantize_model(copy.deepcopy(plain), 4, data), torch.cat(data[:4] + data[5:])  # one is held out

    def mean_error():
        return (model(x) - plain(x)).movedim(MODULES[name][2], 0).flatten(1).mean(1).norm()

    corrected, model.bias = mean_error(), plain.bias
    assert corrected < 0.01 * mean_error()


def test_outputs_that_matter_more_are_kept_closer():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64))
    plain[1].weight.data[:, :16] *= 30
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 5, torch.randn(999, 64))
    errors = (model[0].weight - plain[0].weight).norm(dim=1)
    assert errors[:16].max() < 0.5 * errors[16:].min()


def test_a_weight_whose_levels_would_outgrow_it_stays_exact(tmp_path):
    class Lopsided(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[1](x) / 1e4

    torch.manual_seed(0)
    plain = Lopsided(nn.Linear(256, 64), nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 64))).bfloat16()
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 5, torch.randn(999, 256))
    assert t.same(model[0].weight, plain[0].weight) and t.same(model[0].bias, plain[0].bias)
    ptwm_hf.save_file(model.state_dict(), tmp_path / "file")
    assert 4.95 <= 8 * (tmp_path / "file").stat().st_size / sum(x.numel() for x in plain.parameters()) <= 5


def test_statistics_that_underflow_count_as_none():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False))
    plain.register_forward_hook(lambda module, inputs, output: output * 1e-18)
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 5, torch.randn(99, 128) * 1e-15)
    assert all(0 < relative_error(new.weight, old.weight) < 0.1 for new, old in zip(model, plain, strict=True))


def test_what_calibration_never_reached_keeps_its_values():
    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.unused = nn.Embedding(200, 64), nn.Linear(64, 64)
            self.experts = nn.Parameter(torch.randn(4, 64, 64))

        def forward(self, tokens):
            x = self.table(tokens) * (torch.arange(64) < 60)
            return (x @ self.experts[0] + x @ self.experts[1])[:, :60]

    torch.manual_seed(0)
    plain = Partly()
    model = ptwm_hf.quantize_model(copy.deepcopy(plain), 5, torch.arange(1000) % 100)
    parts = [lambda m: m.table.weight[100:], lambda m: m.unused.weight, lambda m: m.experts[2:]]
    for part in [*parts, lambda m: m.experts[0, 60:], lambda m: m.experts[0, :, 60:]]:
        assert 0 < relative_error(part(model), part(plain)) < 0.12


def test_a_run_repeats_and_leaves_the_rest_alone():
    (model, data), results = stack(), []
    model[3].requires_grad_(False)
    before, random = state(model), torch.get_rng_state()
    for context in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
        twin = copy.deepcopy(model)
        with context:
            ptwm_hf.quantize_model(twin, 4, iter(data), PtwmConfig(modules_to_not_convert="1"))
        results.append(state(twin))
    assert t.all_same(results[0], results[1]) and t.all_same(results[0], results[2])
    assert torch.equal(torch.get_rng_state(), random) and all(module.training for module in twin.modules())
    assert [x.requires_grad for x in twin.parameters()] == [x.requires_grad for x in model.parameters()]
    assert all(x.grad is None for x in twin.parameters()) and t.same(twin[1].running_mean, before["1.running_mean"])


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize(("owner", "name"), [(statistics.Sums, "add"), (rounding.Task, "round"), (pipeline, "joined")])
def test_an_error_leaves_the_model_as_it_was(error, owner, name, monkeypatch):
    (model, data), original, calls = stack(), getattr(owner, name), []
    before, parameters = state(model), list(model.parameters())

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(error):
        ptwm_hf.quantize_model(model, 4, data)
    assert t.all_same(model.state_dict(), before) and model.training
    assert all(a is b and type(a) is nn.Parameter for a, b in zip(model.parameters(), parameters, strict=True))


def test_an_interrupt_never_leaves_half_the_weights_replaced(monkeypatch):
    (model, data), replace = stack(), pipeline.nn.replace
    expected = state(ptwm_hf.quantize_model(copy.deepcopy(model), 4, data))
    monkeypatch.setattr(pipeline.nn, "replace", lambda *a: (os.kill(os.getpid(), signal.SIGINT), replace(*a)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ptwm_hf.quantize_model(model, 4, data)
    signal.signal(signal.SIGINT, previous)
    assert t.all_same(model.state_dict(), expected)


def test_excluded_modules_stay_exact_or_the_size_is_refused():
    model, data = stack()
    before, config = state(model), PtwmConfig(modules_to_not_convert=["0"])
    with pytest.raises(ValueError, match=r"4 bits is too few.*needs about 7\.\d"):
        ptwm_hf.quantize_model(model, 4, data, config)
    ptwm_hf.quantize_model(model.bfloat16(), 6, data, config)
    assert t.same(model[0].weight, before["0.weight"].bfloat16()) and type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({}, ValueError, "not a causal language model.*data="),
        ({"data": []}, ValueError, "empty"),
        ({"data": [torch.empty(0, 64)]}, ValueError, "empty"),
        ({"data": 3}, TypeError, "data must"),
        ({"data": [{"words": "a"}]}, TypeError, "data="),
        ({"data": [1, 2]}, TypeError, "not int"),
        ({"data": ["some text"]}, ptwm_hf.PtwmError, "takes no text"),
        ({"bits": 9}, ValueError, "from 2 to 8"),
        ({"config": PtwmConfig(lossy="rowwise")}, ValueError, "rowwise"),
        ({"bits": 4.0, "config": PtwmConfig(lossy="calibrated", lossy_bits=5)}, ValueError, "config asks"),
        ({"bits": 3, "config": PtwmConfig(lossy="calibrated", lossy_bits=5)}, ValueError, "config asks"),
    ],
)
def test_bad_input(arguments, error, cause):
    with pytest.raises(error, match=cause):
        ptwm_hf.quantize_model(stack()[0], **arguments)


def test_a_compiled_module_still_runs_and_a_second_rounding_is_warned_of():
    model, data = stack()
    compiled = ptwm_hf.quantize_model(torch.compile(model.eval(), backend="eager"), 5, data)
    assert t.same(compiled(data[0]), model(data[0]))
    with pytest.warns(UserWarning, match="rounded before"):
        ptwm_hf.quantize_model(model, 4, data)
