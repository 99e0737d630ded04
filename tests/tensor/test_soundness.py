"""What bypasses torch's operators, or aliases a weight: the plain result, or an error that names decompress_model."""

import copy
import gc
import io
import multiprocessing
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import ptwm_hf
from ptwm_hf.tensor.subclass import CompressedTensor, compress
from tests.support.files import ROOT, run_python
from tests.support.tensors import same, weights


def pair(build):
    torch.manual_seed(0)
    plain = build().eval()
    return ptwm_hf.compress_model(copy.deepcopy(plain)), plain


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.Tanh(), torch.nn.Linear(96, 96)).bfloat16()


def is_small(model, plain):
    return ptwm_hf.memory_footprint(model) < 0.8 * ptwm_hf.memory_footprint(plain)


X = weights(3, 96) * 50


def test_batch_norm_of_a_weight_and_into_one():
    config = transformers.BitConfig(embedding_size=32, hidden_sizes=[128, 128], depths=[1, 1])
    model, plain = pair(lambda: transformers.BitModel(config).bfloat16())
    with torch.no_grad():
        assert same(model(image := weights(1, 3, 32, 32))[0], plain(image)[0])
    statistics = [compress(weights(64, 96).abs()), weights(64, 96).abs()]
    for each in statistics:
        F.batch_norm(X, each[0], each[1], training=True)
    assert same(*statistics) and not same(statistics[1], weights(64, 96).abs())


@pytest.mark.parametrize(
    "read",
    [
        lambda w: F.embedding_bag(torch.arange(1, 21).view(4, 5), w.bfloat16(), mode="sum", padding_idx=0),
        lambda w: F.linear(weights(1, 50, dtype=torch.float32), w[1:]),
        lambda w: torch.as_strided_copy(w[2:], (2, 2), (3, 1), 0),
        lambda w: w.view(6, 11, 50).transpose(1, 2)[torch.tensor([-1, 2])],
    ],
)
def test_reads_that_depend_on_where_a_tensor_lies(read):
    plain = weights(66, 50, dtype=torch.float32)
    assert same(read(compress(plain)), read(plain)) and read(compress(plain)).stride() == read(plain).stride()


def test_a_model_at_an_odd_address_keeps_its_results():
    layer, x = torch.nn.Linear(500, 300), weights(1, 500, dtype=torch.float32)
    layer.weight.data = torch.cat([x[0, :2], layer.weight.data.flatten()])[2:].view(300, 500)
    before = layer(x)
    assert isinstance(ptwm_hf.compress_model(layer).weight, CompressedTensor) and same(layer(x), before)
    assert layer.weight.decoded().data_ptr() % 64 == 8


def test_views_and_attention_in_inference_mode():
    model, plain = pair(lambda: torch.nn.MultiheadAttention(96, 4).bfloat16())
    with torch.inference_mode():
        assert same(model.in_proj_weight.narrow(0, 1, 2), plain.in_proj_weight.narrow(0, 1, 2))
        assert same(*(each(X, X + 1, X + 2)[0] for each in (model, plain)))


def test_threads_write_their_own_rows():
    weight = compress(weights(128, 96))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: weight[row].fill_(row), range(128)))
    assert same(weight, torch.arange(128.0).bfloat16()[:, None].expand(128, 96))


def test_assigned_data_is_shared_until_the_caller_lets_go():
    model, plain = pair(mlp)
    for each in (model, plain):
        flat = parameters_to_vector(each.parameters()).detach()
        vector_to_parameters(flat, each.parameters())
        each(X)
        flat.mul_(2)
        each[0].weight.data[0] = 1
        assert flat[0] == 1
    assert same(model(X), plain(X)) and not is_small(model, plain)
    for each in (model, plain):
        for layer in each[::2]:
            layer.weight.data = layer.weight.data.clone().t()
    assert same(model(X), plain(X)) and model[0].weight.stride() == (1, 96) and is_small(model, plain)


def test_memory_that_numpy_owns_is_never_taken_away():
    weight, array = compress(weights(64, 96, dtype=torch.float32)), np.zeros((64, 96), np.float32)
    weight.data = torch.from_numpy(array)
    assert not weight.any()
    array[3] = 1
    assert weight.sum() == 96


@pytest.mark.parametrize("export", [lambda w: torch.from_numpy(w.numpy()), torch.from_dlpack])
def test_numpy_and_dlpack_share_the_values(export):
    weight = compress(weights(64, 96, dtype=torch.float32))
    shared = export(weight[1:])
    shared[0] = 5
    weight[2] = 7
    assert (weight[1] == 5).all() and (shared[1] == 7).all()
    del shared
    assert (weight[1] == 5).all() and not weight.store.is_lent


def test_decoded_values_go_without_the_garbage_collector(monkeypatch):
    weight, made, decoded = compress(weights(64, 96)), [], CompressedTensor.decoded
    monkeypatch.setattr(CompressedTensor, "decoded", lambda w: (made.append(weakref.ref(x := decoded(w))), x)[1])
    gc.disable()
    try:
        weight.add_(weight.sum())
        assert not weight.store.is_lent and [alive() for alive in made] == [None]
    finally:
        gc.enable()


def test_a_write_that_changes_nothing_keeps_the_source():
    weight = compress(weights(64, 96))
    source = weight.store.source
    assert weight.mul_(1).store.source is source and weight.mul_(2).store.source is not source


@pytest.mark.parametrize(
    "reach",
    [torch.utils.dlpack.to_dlpack, lambda w: torch.empty(0, dtype=w.dtype).set_(w.untyped_storage(), 0, w.shape) + 0],
)
def test_torchs_own_raw_readers_raise(reach):
    with pytest.raises(RuntimeError):
        reach(compress(weights(64, 96)))


def test_channels_last():
    model, plain = pair(lambda: torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.Conv2d(32, 64, 1)).bfloat16())
    for each in (model, plain):
        each.to(memory_format=torch.channels_last)
    assert [w.stride() for w in model.parameters()] == [w.stride() for w in plain.parameters()]
    assert same(model(image := weights(1, 16, 9, 9)), plain(image)) and is_small(model, plain)
    assert is_small(again := ptwm_hf.compress_model(copy.deepcopy(plain)), plain) and same(again(image), plain(image))


def test_a_narrower_dtype_frees_memory():
    model, plain = pair(lambda: mlp().float().apply(lambda m: hasattr(m, "weight") and m.reset_parameters()))
    assert is_small(model.bfloat16(), plain.bfloat16()) and same(model(X), plain(X))


def test_moving_while_graphs_are_alive():
    model, plain = pair(mlp)
    for each in (model, plain):
        torch.compile(each, backend="aot_eager")(X)
        output, weight = each(X), each[0].weight
        assert each.to("cpu")[0].weight is weight
        output.sum().backward()
        assert each.half()[0].weight is weight
    assert same(model[0].weight.grad, plain[0].weight.grad) and same(model(X.half()), plain(X.half()))


EXPORTS = {
    "trace": lambda model: torch.jit.trace(model, X),
    "trace a function": lambda model: torch.jit.trace(lambda x: model.requires_grad_(False)(x), X),
    "make_fx": lambda model: make_fx(model)(X),
    "linearize": lambda model: torch.func.linearize(model, X),
    "script": torch.jit.script,
    "export": lambda model: torch.export.export(model, (X,)),
    "strict export": lambda model: torch.export.export(model, (X,), strict=True),
    "onnx": lambda model: torch.onnx.export(model, (X,), io.BytesIO(), dynamo=True, verbose=False),
    "legacy onnx": lambda model: torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_ask_for_plain_weights(name):
    if "onnx" in name:
        pytest.importorskip("onnxscript")
    model, plain = pair(mlp)
    with warnings.catch_warnings(), pytest.raises(Exception, match="decompress_model"):
        warnings.simplefilter("ignore")
        EXPORTS[name](model)
    assert same(model(X), plain(X)) and is_small(model, plain)


def test_a_decompressed_model_is_scripted_whole():
    model, plain = pair(mlp)
    torch.jit.save(torch.jit.script(ptwm_hf.decompress_model(model)), stream := io.BytesIO())
    assert same(torch.jit.load(io.BytesIO(stream.getvalue()))(X), plain(X))


def test_shared_weights_refuse_writes_that_another_process_would_miss(monkeypatch):
    shared, sent = compress(weights(64, 96)).share_memory_(), compress(weights(64, 96))
    ForkingPickler.dumps(sent)
    monkeypatch.setattr(multiprocessing, "active_children", lambda: ["a child"])
    for weight in (shared, sent):
        with pytest.raises(ptwm_hf.PtwmError, match="decompress_model"):
            weight.mul_(2)
        assert same(weight, weights(64, 96))
    monkeypatch.setattr(multiprocessing, "active_children", list)
    assert same(sent.mul_(2), weights(64, 96) * 2)


def test_fake_tensors_get_shapes():
    model, plain = pair(mlp)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(X).shape == (3, 96) and model[0].weight.data.zero_().shape == (96, 96)
    assert same(model(X), plain(X))


def test_parametrizations_control_flow_and_scalars():
    model, plain = pair(mlp)
    for each in (model, plain):
        torch.nn.utils.parametrize.register_parametrization(each[0], "weight", torch.nn.Tanh())
    assert same(model(X), plain(X))
    with torch.no_grad():
        if torch.__version__ >= "2.13":  # 2.11 raises an error of its own
            assert same(*(torch.cond(X.sum() > 0, m[2], lambda x, m=m: -m[2](x), (X,)) for m in (model, plain)))
        assert same(*(torch.tensor([m[2].weight[0, 0], m[2].weight[1, 1]]) for m in (model, plain)))


def test_collectives_and_spawned_processes(tmp_path):
    assert run_python(ROOT / "tests/scripts/kept_ranks.py", tmp_path).stdout.count("rank done") == 2
