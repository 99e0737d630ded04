"""The layouts of devices: on the CPU, on a pretend device, in Triton's interpreter, and on a GPU if there is one."""

import importlib.util
import json

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, nn
from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import joined
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import EXACT, Table
from ptwm_hf.layouts.device import rows
from ptwm_hf.layouts.device.kernel_layout import REFERENCE_SCRATCH
from ptwm_hf.layouts.float_rows import format as float_format
from ptwm_hf.layouts.float_rows.layout import FloatRowLayout
from ptwm_hf.layouts.level_rows import packing as level_packing
from ptwm_hf.layouts.level_rows.layout import LevelRowLayout
from ptwm_hf.layouts.levels.layout import LevelsLayout
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.tiles import format as tile_format
from ptwm_hf.layouts.tiles import packing
from tests.support import devices, layouts
from tests.support import tensors as t
from tests.support.files import ROOT, run_python
from tests.support.models import TOKENS
from tests.support.tensors import same, weights

CPU, KEEP = torch.device("cpu"), PtwmConfig(keep_compressed=True)
TARGET = devices.Target(CPU, "torch")
COMPILED, INTERPRETED = {"TRITON_INTERPRET": "0"}, {"TRITON_INTERPRET": "1"}
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_torch_back_end():
    devices.check_all(CPU, "torch")
    for layout in devices.scrambled(TARGET):  # torch itself refuses an index that is out of bounds
        assert len(layout.decode(0, 5000)) == 5000


@needs_triton
@pytest.mark.parametrize("job", ["interpret reads", "interpret products", "compile"])
def test_the_triton_kernels(job):
    script, environment = ROOT / "tests/scripts/triton_kernels.py", COMPILED if job == "compile" else INTERPRETED
    assert run_python(script, *job.split(), env=environment, timeout=900).returncode == 0


@needs_triton
def test_the_direct_launch_hands_the_driver_what_the_public_one_does():
    assert run_python(ROOT / "tests/scripts/direct_launch.py", env=COMPILED).returncode == 0


@needs_triton
@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch allows one kind of accelerator")
def test_models_on_a_pretend_device():
    command = "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/scripts/on_a_device.py"
    assert " passed" in run_python(*command, env=INTERPRETED, timeout=900).stdout


@needs_triton
@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch allows one kind of accelerator")
def test_the_gpu_benchmark_runs_in_the_interpreter():
    output = run_python(ROOT / "benchmarks/gpu.py", "--smoke-test", env=INTERPRETED).stdout
    assert all(f"| {mode} |" in output for mode in ("exact", "fused", "calibrated, fused", "decoded", "kept"))


@needs_triton
@pytest.mark.download
def test_the_static_figures():
    figures = json.loads(run_python(ROOT / "benchmarks/gpu.py", "--static", "--json", env=COMPILED).stdout)
    assert 5 < figures["decode_instructions"] < 14 and 5 < figures["product_instructions"] <= 8
    assert 3 < figures["levels_product_instructions"] <= 6 and 5 < figures["python_calls"] <= 12
    assert 11 / 16 < figures["device_size"] <= 0.72 and 12 / 16 < figures["fused_size"] <= 0.76
    assert figures["host_reads"] == 0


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
def test_the_size_of_tiles(tensor, bits):
    assert bits - 0.1 < 8 * layouts.for_a_device(tensor).nbytes / len(tensor) < bits


def test_windows_have_bases_of_their_own_and_may_need_more_planes(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 40 * 1024)
    tensor = torch.cat([weights(40 * 1024), weights(50_001) * 2.0**30]).float()
    assert 8 * TARGET.tiles(tensor).nbytes < 11.5 * len(tensor)
    tensor[-1] = 1 + 2.0**-23
    devices.assert_decodes(TARGET.tiles(tensor), tensor)


def test_what_tiles_cannot_shrink_or_count_is_held_plain(monkeypatch):
    assert type(layouts.for_a_device(t.noise(9999, torch.bfloat16))) is PlainLayout
    monkeypatch.setattr(packing, "_MOST_LITERALS", 10)
    layout = layouts.for_a_device(weights(9999))
    assert type(layout) is PlainLayout
    devices.assert_decodes(layout, weights(9999))


@pytest.mark.parametrize("role", [layouts.FUSED, devices.INPUTS_FIRST])
def test_rows_are_packed_in_windows(role, monkeypatch):
    for module in (float_format, level_packing):
        monkeypatch.setattr(module, "WINDOW", 3000)
    monkeypatch.setattr(level_packing, "_SORTED_TOGETHER", 128)
    values, levels = weights(2, 300, 256), devices.stacked(2, 300, 256, shifted=True)
    values.view(-1)[::701] = 1e-20
    devices.assert_decodes(FloatRowLayout.pack(PlainLayout.of(values), role, CPU), values)
    devices.assert_decodes(LevelRowLayout.pack(LevelsLayout(levels), role, CPU), t.values_of(levels))
    values[1, 200:220, 100:110] = 1e-20  # few for the tensor, but more than one window has room for
    assert FloatRowLayout.pack(PlainLayout.of(values), role, CPU) is None


@pytest.mark.parametrize("role", [EXACT, devices.INPUTS_FIRST])
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("heights", [(70,), (30, 30, 10), (3, 67)])
def test_levels_come_back_as_they_went(heights, shifted, role):
    levels = joined([t.levels(height, 333, shifted=shifted, seed=height) for height in heights], (70, 333))
    layout = LevelRowLayout.pack(LevelsLayout(levels), role, CPU)
    assert layout.stack.inputs_first == (role.inputs_first and len(heights) == 1) and layout.nbytes < 1.4 * 70 * 333
    assert layout.blob().tobytes() == encode_levels(levels, Engine.default()).tobytes()
    devices.assert_decodes(layout, t.values_of(levels))


@pytest.mark.parametrize("bits", [2, 3, 4.5, 6, 8])
def test_levels_take_at_most_1_1_bits_more_than_in_the_file(bits):
    blob = ptwm_hf.quantize_tensor(weights(768, 1024) * (weights(768, 1, seed=1) * 25).exp(), bits)
    layout = choice.for_device(choice.of_blob(t.parse(blob.numpy())), EXACT, CPU)
    assert 8 * (layout.nbytes - len(blob)) / layout.numel <= 1.1


def test_levels_in_rows_too_short_to_gain_go_as_floats():
    layout = choice.for_device(LevelsLayout(levels := t.levels(3000, 3)), EXACT, CPU)
    assert not layout.levels() and layout.nbytes <= 2 * layout.numel
    devices.assert_decodes(layout, t.values_of(levels))


@pytest.mark.parametrize("kind", ["tiles", "float rows", "levels"])
def test_the_torch_back_ends_scratch_is_bounded(monkeypatch, kind):
    window = 32 * 1024
    monkeypatch.setattr(tile_format, "REFERENCE_WINDOW", window)
    monkeypatch.setattr(rows, "REFERENCE_WINDOW", window)
    if kind == "levels":
        layout, values = TARGET.level_rows(levels := t.levels(250, 1000, shifted=True)), t.values_of(levels)
    elif kind == "tiles":
        layout = TARGET.tiles(values := weights(5, 50_000, dtype=torch.float32))
    else:
        layout = TARGET.float_rows(values := weights(250, 1000))
    whole, picked, indices = torch.empty_like(values), torch.empty_like(values), torch.arange(len(values))
    decode = layout.bind_decode(0, layout.numel)
    gather = layout.bind_read(rows.Read(Table(0, *values.shape), len(values)))
    with torch.profiler.profile(profile_memory=True) as profile:
        decode(whole), gather(picked, indices)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    assert same(whole, values) and same(picked, values)
    assert 4 < peak / window <= REFERENCE_SCRATCH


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
    assert all(model.lm_head.weight.store.layout_without_casts().data.is_cuda for model in (kept, moved))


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

    table, indices = nn.kept_if_smaller(weights(99, 64)), torch.zeros(3, dtype=torch.int64, device="meta")
    assert host_reads(lambda: (indices + 1, table.t())) == 0
    assert host_reads(lambda: (indices.tolist(), indices.cpu(), int(indices[0]))) == 3
