"""The device back ends: on the CPU, on a pretend device, in Triton's interpreter, and on a GPU if there is one."""

import importlib.util
import json

import pytest
import torch
from ptwm_hf.backends import packing, torch_backend
from ptwm_hf.backends.protocol import Table
from ptwm_hf.tensor.payloads import transfer
from ptwm_hf.tensor.payloads.device import UncodedPayload
from ptwm_hf.tensor.payloads.host import HostPayload
from ptwm_hf.tensor.payloads.joined import Run, join
from ptwm_hf.tensor.payloads.levels import LevelsPayload
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, nn
from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import joined
from ptwm_hf.codec.native.engine import Engine
from tests.support import devices
from tests.support import tensors as t
from tests.support.files import ROOT, run_python
from tests.support.models import TOKENS
from tests.support.tensors import same, weights

CPU, KEEP = torch.device("cpu"), PtwmConfig(keep_compressed=True)
COMPILED, INTERPRETED = {"TRITON_INTERPRET": "0"}, {"TRITON_INTERPRET": "1"}
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_torch_back_end():
    devices.check_all(CPU, "torch")
    for payload in devices.scrambled(CPU, "torch"):  # torch itself refuses an index that is out of bounds
        assert len(payload.read(0, 5000)) == 5000


@needs_triton
@pytest.mark.parametrize(("mode", "environment"), [("interpret", INTERPRETED), ("compile", COMPILED)])
def test_the_triton_kernels(mode, environment):
    assert run_python(ROOT / "tests/scripts/triton_kernels.py", mode, env=environment).returncode == 0


@needs_triton
@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch allows one kind of accelerator")
def test_models_on_a_pretend_device():
    script = ROOT / "tests/scripts/on_a_device.py"
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", script, env=INTERPRETED).stdout


@needs_triton
def test_the_gpu_benchmark_runs_in_the_interpreter():
    output = run_python(ROOT / "benchmarks/gpu.py", "--smoke-test", env=INTERPRETED).stdout
    assert "| exact |" in output and "| fused |" in output


@needs_triton
@pytest.mark.download
def test_the_static_figures():
    figures = json.loads(run_python(ROOT / "benchmarks/gpu.py", "--static", "--json", env=COMPILED).stdout)
    assert 5 < figures["decode_instructions"] < figures["product_instructions"] < 25
    assert 11 / 16 < figures["device_size"] < 0.72 and figures["host_reads"] == 0


@pytest.mark.parametrize(
    ("tensor", "bits"),
    [
        (weights(1 << 17), 11.3),
        (weights(1 << 17) * 2.0**-100, 11.3),
        (weights(1 << 17, dtype=torch.float16), 14.3),
        (weights(1 << 17, dtype=torch.float32), 27.3),
        (weights(1 << 17).float(), 11.3),
        (weights(1 << 17, dtype=torch.float16).float(), 19.3),
    ],
)
def test_the_layouts_size(tensor, bits):
    assert bits - 0.1 < 8 * transfer.sent(HostPayload.encode(tensor), CPU).nbytes / len(tensor) < bits


def test_windows_have_bases_of_their_own_and_may_need_more_planes(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 40 * 1024)
    tensor = torch.cat([weights(40 * 1024), weights(50_001) * 2.0**30]).float()
    assert 8 * devices.packed(tensor, CPU, "torch").nbytes < 11.5 * len(tensor)
    tensor[-1] = 1 + 2.0**-23
    assert same(devices.packed(tensor, CPU, "torch").read(0, len(tensor)), tensor)


def test_what_the_layout_cannot_shrink_or_count_is_held_plain(monkeypatch):
    assert isinstance(transfer.sent(HostPayload.encode(t.noise(9999, torch.bfloat16)), CPU), UncodedPayload)
    monkeypatch.setattr(packing, "_MOST_LITERALS", 10)
    payload = transfer.sent(HostPayload.encode(weights(9999)), CPU)
    assert isinstance(payload, UncodedPayload) and same(payload.read(0, 9999), weights(9999))


@pytest.mark.parametrize("centred", [False, True])
def test_levels_come_back_as_they_went(centred):
    levels = t.levels(70, 333, band_rows=30, centred=centred)
    payload, values = devices.packed_levels(levels, CPU, "torch")
    assert payload.nbytes < 0.6 * values.nbytes
    assert payload.blob().tobytes() == encode_levels(levels, Engine.default()).tobytes()


def test_bands_of_different_heights_reach_a_device_exactly():
    levels = joined([t.levels(3, 333), t.levels(20, 333, seed=1)], (23, 333))
    payload, values = LevelsPayload(levels), t.values_of(levels)
    assert same(transfer.sent(payload, CPU).read(0, values.numel()), values.view(-1))
    keys = transfer.sent(join([Run(payload, 3 * 333, 20 * 333)], (20, 333)), CPU)
    assert keys.levels() and same(keys.read(0, 20 * 333), values[3:].view(-1))


@pytest.mark.parametrize("kind", ["float32", "levels"])
def test_the_torch_back_ends_scratch_is_bounded(monkeypatch, kind):
    monkeypatch.setattr(torch_backend, "WINDOW", 32 * 1024)
    payload, values = devices.packed_levels(t.levels(5, 50_000, centred=True), CPU, "torch")
    if kind == "float32":
        payload = devices.packed(values := weights(5, 50_000, dtype=torch.float32), CPU, "torch")
    whole, rows, indices = torch.empty_like(values), torch.empty_like(values), torch.arange(5)
    with torch.profiler.profile(profile_memory=True) as profile:
        torch_backend.decode(payload.stream, 0, 250_000, whole)
        torch_backend.gather(payload.stream, Table(0, 5, 50_000), indices, rows)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    assert same(whole, values) and same(rows, values)
    assert 4 < peak / torch_backend.WINDOW <= torch_backend.SCRATCH


def test_a_damaged_blob_never_reaches_a_device():
    blob = ptwm_hf.encode(weights(9999))
    blob[5000] ^= 1
    with pytest.raises(ptwm_hf.CorruptCheckpointError):
        ptwm_hf.decode(blob, backend="torch")


@needs_gpu
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
def test_on_a_gpu(backend):
    devices.check_all(torch.device("cuda", 0), backend)


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "moe"])
def test_models_on_a_gpu(saved, name):
    expected = Auto.from_pretrained(saved(name, compress=False), device_map="cuda")(TOKENS.cuda()).logits
    kept = Auto.from_pretrained(saved(name), quantization_config=KEEP, device_map="cuda")
    moved = Auto.from_pretrained(saved(name), quantization_config=KEEP).to("cuda")
    for model in (Auto.from_pretrained(saved(name), device_map="cuda"), kept, moved):
        assert same(model(TOKENS.cuda()).logits, expected)
    assert kept.lm_head.weight.store.payload.data.is_cuda and moved.lm_head.weight.store.payload.data.is_cuda


@needs_gpu
@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_a_cuda_graph_follows_new_indices(fused):
    model = torch.nn.Sequential(torch.nn.Embedding(99, 256), torch.nn.Linear(256, 64)).bfloat16().cuda()
    ptwm_hf.compress_model(model, PtwmConfig(keep_compressed=True, fused=fused))
    indices = torch.tensor([1, 2], device="cuda")
    expected = model(indices + 5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(indices)
    indices += 5
    graph.replay()
    assert same(result, expected)


@needs_triton
def test_the_benchmark_sees_reads_on_the_host():
    from benchmarks.gpu_counts import host_reads

    table, indices = nn.compressed(weights(99, 64), fused=False), torch.zeros(3, dtype=torch.int64, device="meta")
    assert host_reads(lambda: (indices + 1, table.t())) == 0
    assert host_reads(lambda: (indices.tolist(), indices.cpu(), int(indices[0]))) == 3
