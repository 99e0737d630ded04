"""What a model was told about its kept weights holds until it is told otherwise, and an idle plugin costs nothing."""

import copy
import io
import os
import pickle
import signal
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, forks, nn
from ptwm_hf.codec.native import isa
from ptwm_hf.layouts.levels.layout import PackedLayout
from ptwm_hf.layouts.tiered.layout import TieredLayout
from ptwm_hf.tensor.subclass import compress
from ptwm_hf.tensor.view import is_kept
from tests.support import layouts
from tests.support.files import run_code
from tests.support.tensors import same, weights, with_outliers

CONFIG = PtwmConfig(keep_compressed=True, fused=True, modules_to_not_convert=["1"])
pytestmark = pytest.mark.usefixtures("exact_products_decode")
needs_vectors = pytest.mark.skipif(isa.default() == "scalar", reason="fused products need vector instructions")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)).bfloat16()


def through_torch(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


TRIPS = {
    "nothing": lambda model: model,
    "there and back": lambda model: model.float().bfloat16(),
    "float32": lambda model: model.float(),
    "float16": lambda model: model.half(),
    "through float16": lambda model: model.half().bfloat16(),
    "a copy": copy.deepcopy,
    "a pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_torch,
    "a wrapper": lambda model: torch.nn.Sequential(torch.nn.Identity(), torch.nn.Sequential(*model)),
}


@needs_vectors
@pytest.mark.parametrize("again", [False, True], ids=["", "compressed again"])
@pytest.mark.parametrize("trip", TRIPS)
def test_settings_survive(trip, again, decoded):
    model, plain = TRIPS[trip](ptwm_hf.compress_model(network(), CONFIG)), TRIPS[trip](network())
    first, second = (
        weight for weight in (ptwm_hf.compress_model(model) if again else model).parameters() if weight.dim() > 1
    )
    assert is_kept(first) and not is_kept(second) and all(map(same, model.parameters(), plain.parameters()))
    decoded.clear()
    model(weights(1, 128, dtype=first.dtype))
    assert not decoded


@needs_vectors
@pytest.mark.parametrize("how", ["mapped", "calibrated"])
def test_weights_that_stay_as_they_are_fuse_again_after_a_round_trip(how, saved, monkeypatch):
    model = Auto.from_pretrained(saved(), quantization_config=PtwmConfig(keep_compressed=True, fused=True, mmap=True))
    if how == "calibrated":
        ptwm_hf.quantize_model(model, 5, [torch.arange(64).view(2, -1)])
    before = layouts.parts(*model.parameters())
    size, layer = nn.held_bytes(model.parameters()), model.float().bfloat16().model.layers[0].mlp.up_proj
    assert nn.held_bytes(model.parameters()) == size and {part.is_mapped for part in before} == {how == "mapped"}
    decoded = layouts.record_decoding(monkeypatch, TieredLayout if how == "mapped" else PackedLayout)
    layer(weights(1, 64))
    assert not decoded and all(part.is_mapped == (how == "mapped") for part in layouts.parts(layer.weight))


@needs_vectors
@pytest.mark.parametrize("keep", [False, True], ids=["by plain ones", "by kept ones"])
@pytest.mark.parametrize("made", ["compressed", "loaded"])
def test_fusing_outlasts_weights_that_are_replaced(saved, made, keep, decoded):
    config = PtwmConfig(keep_compressed=True, fused=True)
    model = Auto.from_pretrained(saved(), quantization_config=config if made == "loaded" else None)
    model = model if made == "loaded" else ptwm_hf.compress_model(model, config)
    state = ptwm_hf.load_file(saved(seed=1) / "model.safetensors", keep_compressed=keep)
    model.load_state_dict(state | {"lm_head.weight": state["model.embed_tokens.weight"]}, assign=True)
    layer = ptwm_hf.compress_model(model).model.layers[0].mlp.up_proj
    decoded.clear()
    layer(weights(1, 64))
    assert is_kept(layer.weight) and not decoded
    ptwm_hf.compress_model(ptwm_hf.decompress_model(model))
    decoded.clear()
    layer(weights(1, 64))
    assert decoded


def test_a_round_trip_changes_what_it_changes_in_a_plain_tensor():
    values = with_outliers(weights(256, 256))
    values.view(torch.int16)[0, 0] = 0x7FA1  # a NaN, which torch makes its own
    for dtype in (torch.float32, torch.float16):
        assert same(compress(values, layouts.FUSED).to(dtype).bfloat16(), values.to(dtype).bfloat16())


def test_a_config_changes_what_it_says(decoded):
    model = ptwm_hf.compress_model(network(), CONFIG)
    ptwm_hf.compress_model(model[1])
    ptwm_hf.compress_model(model, PtwmConfig(keep_compressed=True))(weights(1, 128))
    assert decoded and not is_kept(model[1].weight)
    ptwm_hf.compress_model(model, PtwmConfig(modules_to_not_convert=["0"]))
    assert [is_kept(layer.weight) for layer in model] == [False, True] and same(model[0].weight, network()[0].weight)
    assert is_kept(ptwm_hf.compress_model(model, PtwmConfig(modules_to_not_convert=[]))[0].weight)


@pytest.mark.parametrize("keep", [False, True])
def test_a_loaded_model_keeps_what_it_was_loaded_with(saved, keep):
    config = PtwmConfig(keep_compressed=keep, fused=keep, modules_to_not_convert=["up_proj"])
    model = ptwm_hf.compress_model(Auto.from_pretrained(saved(), quantization_config=config))
    mlp = model.model.layers[0].mlp
    assert not is_kept(mlp.up_proj.weight) and mlp.down_proj.weight.store.role.fused == keep


@pytest.mark.parametrize(
    "work",
    [
        ptwm_hf.compress_model,
        lambda model: ptwm_hf.decompress_model(ptwm_hf.compress_model(model)),
        lambda model: ptwm_hf.compress_model(model, CONFIG)(weights(1, 128)),
        lambda model: ptwm_hf.compress_model(model)[0].weight.mul_(2),
        lambda model: ptwm_hf.quantize_model(model, 6, [weights(64, 128)]),
    ],
)
def test_a_model_trains_after_work_in_inference_mode(work):
    model = network()
    with torch.inference_mode():
        work(model)
    model(weights(1, 128)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("holder", ["a write", "a cached property"])
def test_a_child_inherits_no_lock_from_another_thread(holder, monkeypatch):
    weight, is_inside, has_forked, encode = (
        compress(weights(64, 64)),
        threading.Event(),
        threading.Event(),
        TieredLayout.encode,
    )

    def linger():
        if threading.current_thread() is thread:
            is_inside.set()
            has_forked.wait(0.5)  # unless the fork waits for this thread

    class Slow:
        @forks.cached_property
        def value(self):
            return linger()

    monkeypatch.setattr(TieredLayout, "encode", lambda values: linger() or encode(values))
    thread = threading.Thread(target=lambda: weight.mul_(2) if holder == "a write" else Slow().value)
    thread.start()
    is_inside.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        expected = weights(64, 64)[[3]] * (2 if holder == "a write" else 1)
        os._exit(0 if Slow().value is None and same(weight[torch.tensor([3])], expected) else 1)
    has_forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_program_without_compressed_weights_loads_no_compiler(saved, tmp_path):
    code = """
        import sys, ptwm_hf, safetensors.torch, torch, transformers
        from ptwm_hf import PtwmConfig

        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        model.generate(torch.tensor([[1]]), max_new_tokens=1)
        model.save_pretrained(sys.argv[2])
        safetensors.torch.save_file({"w": torch.ones(1000, 1000)}, path := sys.argv[2] + "/w.safetensors")
        assert safetensors.torch.load_file(path)["w"].all() and ptwm_hf.load_file(path)["w"].all()
        ptwm_hf.memory_footprint(model), PtwmConfig(keep_compressed=True), ptwm_hf.PtwmCallback
        assert not {"llvmlite", "numba"} & set(sys.modules)
        ptwm_hf.compress_model(model)
        assert "llvmlite" in sys.modules
    """
    run_code(code, saved(compress=False), tmp_path, env={"OMP_NUM_THREADS": "2"})
