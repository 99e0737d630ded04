"""The device back ends: on the CPU, in Triton's interpreter, and on a GPU if there is one."""

import importlib.util
import sys
import types

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import BackendUnavailableError, PtwmConfig
from ptwm_hf.backends import choice, torch_backend
from ptwm_hf.tensor.payloads.device import DevicePayload
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.subclass import CompressedTensor
from tests.support import devices
from tests.support.files import ROOT, contents, run_python
from tests.support.models import TOKENS, run
from tests.support.tensors import same, weights

CPU, KEEP = torch.device("cpu"), PtwmConfig(keep_compressed=True)
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def fresh_choice():
    choice.for_device.cache_clear()
    yield
    choice.for_device.cache_clear()


def test_the_torch_back_end():
    devices.check_decoder(CPU, "torch")
    devices.check_garbage_stays_in_bounds(CPU, "torch")


def test_the_torch_back_ends_scratch_is_bounded(monkeypatch):
    sizes, decode_tiles, tensor = [], torch_backend._decode_tiles, weights(3 * torch_backend.WINDOW + 5)
    monkeypatch.setattr(
        torch_backend, "_decode_tiles", lambda s, tiles: sizes.append(len(tiles)) or decode_tiles(s, tiles)
    )
    assert same(ptwm_hf.decode(ptwm_hf.encode(tensor), backend="torch"), tensor)
    assert max(sizes) * 1024 == torch_backend.WINDOW


def test_the_torch_back_end_never_waits_for_the_host():
    stream = HostPayload.encode(weights(70_000)).stream.to(torch.device("meta"))  # whose values cannot be read
    out = torch.empty(70_000, dtype=torch.int16, device="meta")
    torch_backend.decode(stream, 0, 70_000, out)
    assert out._version > 0


@needs_triton
@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_the_triton_kernels(mode):
    environment = {"TRITON_INTERPRET": "1" if mode == "interpret" else "0"}
    assert run_python(ROOT / "tests/scripts/triton_kernels.py", mode, env=environment).returncode == 0


@needs_triton
def test_the_gpu_benchmark_runs_in_the_interpreter():
    output = run_python(ROOT / "benchmarks/gpu.py", "--smoke-test", env={"TRITON_INTERPRET": "1"}).stdout
    assert "exact" in output and "fused" in output


@pytest.mark.parametrize("name", ["llama", "gpt2", "moe"])
def test_a_model_whose_weights_are_in_device_form(saved, name, tmp_path):
    model = Auto.from_pretrained(saved(name), quantization_config=KEEP)
    for weight in model.parameters():
        if isinstance(weight, CompressedTensor):
            weight.store.payload = DevicePayload.upload(weight.store.payload, CPU, "torch")
    assert same(run(model), run(Auto.from_pretrained(saved(name))))
    model.save_pretrained(tmp_path)
    assert contents(tmp_path) == contents(saved(name))


def test_a_missing_back_end_names_what_to_install(monkeypatch, fresh_choice):
    blob = ptwm_hf.encode(weights(999))
    monkeypatch.setitem(sys.modules, "ptwm_hf.backends.triton_backend", None)
    with pytest.raises(BackendUnavailableError, match=r"ptwm-hf\[cuda\]"):
        ptwm_hf.decode(blob, backend="triton")


def test_a_failed_self_check_falls_back_to_torch(monkeypatch, fresh_choice):
    broken = types.SimpleNamespace(decode=lambda stream, start, stop, out: out.fill_(1))
    monkeypatch.setattr(choice, "_import_triton", lambda device: broken)
    with pytest.warns(UserWarning, match="using 'torch'"):
        assert same(ptwm_hf.decode(ptwm_hf.encode(weights(9999)), backend="triton"), weights(9999))


def test_a_damaged_blob_never_reaches_a_device():
    blob = ptwm_hf.encode(weights(9999))
    blob[5000] ^= 1
    with pytest.raises(ptwm_hf.CorruptCheckpointError):
        ptwm_hf.decode(blob, backend="torch")


@needs_gpu
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
def test_on_a_gpu(backend):
    device = torch.device("cuda", 0)
    devices.check_decoder(device, backend)
    devices.check_garbage_stays_in_bounds(device, backend)
    if backend == "triton":
        devices.check_fused_product(device, backend)
    blob = ptwm_hf.encode(weights(99_999)).to(device)
    first = ptwm_hf.decode(blob, backend=backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = ptwm_hf.decode(blob, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same(first, second)


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "moe"])
def test_models_on_a_gpu(saved, name):
    expected = Auto.from_pretrained(saved(name, compress=False), device_map="cuda")(TOKENS.cuda()).logits
    kept = Auto.from_pretrained(saved(name), quantization_config=KEEP, device_map="cuda")
    moved = Auto.from_pretrained(saved(name), quantization_config=KEEP).to("cuda")
    for model in (Auto.from_pretrained(saved(name), device_map="cuda"), kept, moved):
        assert same(model(TOKENS.cuda()).logits, expected)
    assert kept.lm_head.weight.blob.is_cuda and moved.lm_head.weight.blob.is_cuda
