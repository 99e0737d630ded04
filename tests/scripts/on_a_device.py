"""Whole models on a pretend device. pytest runs this file in a process of its own, with TRITON_INTERPRET=1."""

import contextlib
import copy
import io
import warnings

import accelerate
import pytest
import torch
from ptwm_hf.backends import checked, choice, packing
from ptwm_hf.tensor.payloads import transfer
from ptwm_hf.tensor.payloads.device import DevicePayload
from transformers import AutoModelForCausalLM as Auto
from transformers import MixtralConfig
from triton.runtime.interpreter import GridExecutor

import ptwm_hf
from ptwm_hf import PtwmConfig, nn
from ptwm_hf.api import devices as reading
from ptwm_hf.tensor.view import is_kept
from tests.support import devices
from tests.support import tensors as t
from tests.support.files import contents
from tests.support.models import TOKENS, build
from tests.support.pretend_device import DEVICE, bus, on_cpu
from tests.support.tensors import same, weights

KEEP = PtwmConfig(keep_compressed=True)
pytestmark = pytest.mark.filterwarnings("ignore:ptwm_hf has no Triton", "error:ptwm_hf's")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def with_triton(monkeypatch):
    monkeypatch.setattr(choice, "_fastest", lambda device_type: "triton" if device_type == DEVICE.type else "torch")
    monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda _, args, kwargs: (list(map(on_cpu, args)), kwargs))
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)


@pytest.fixture
def packings(monkeypatch):
    """The lengths of the tensors that are laid out, other than self-checks' specimens, which have 13 rows."""
    lengths, pack = [], packing._pack

    def counted(chunks, layout, length, grid):
        lengths.extend([length] * (length % 13 != 0))
        return pack(chunks, layout, length, grid)

    monkeypatch.setattr(packing, "_pack", counted)
    return lengths


@contextlib.contextmanager
def traffic():
    copies = []
    bus.clear()
    yield copies
    copies += bus


def sent(copies):
    return sum(each.size for each in copies if each.to_device)


def reads(copies):
    return sum(not each.to_device for each in copies)


def kept(tensor):
    return nn.compressed(tensor, fused=False)


def test_the_torch_back_end():
    devices.check_all(DEVICE, "torch")


@pytest.mark.parametrize(("name", "compress"), [("llama", True), ("gpt2", False), ("moe", True), ("moe", False)])
def test_a_kept_load_crosses_once_and_is_exact(saved, name, compress, tmp_path):
    plain = Auto.from_pretrained(saved(name, compress=False)).to(DEVICE)
    with traffic() as copies:
        model = Auto.from_pretrained(
            saved(name, compress), quantization_config=KEEP, device_map={"": DEVICE}, use_kernels=False
        )
    held = ptwm_hf.memory_footprint(model)
    assert not reads(copies) and held <= sent(copies) < 1.03 * held < 0.78 * ptwm_hf.memory_footprint(plain)
    assert not any(isinstance(p.store.payload, transfer.WaitingPayload) for p in filter(is_kept, model.parameters()))
    assert same(model(TOKENS.to(DEVICE)).logits, plain(TOKENS.to(DEVICE)).logits)
    model.save_pretrained(tmp_path, compress=True)
    assert contents(tmp_path) == contents(saved(name))


@pytest.mark.parametrize("lossy", ["calibrated", "fixed_point"])
def test_levels_stay_levels_on_a_device_and_in_its_saves(tmp_path, lossy):
    source = tmp_path / "source"
    if lossy == "calibrated":
        ptwm_hf.quantize_model(build("moe").to(DEVICE), 4.0, data=[TOKENS]).save_pretrained(source)
        assert 8 * (source / "model.safetensors").stat().st_size <= 4.0 * build("moe").num_parameters()
    else:
        build("moe").save_pretrained(source, compress=PtwmConfig(lossy=lossy, lossy_bits=8))
    for name, device in [("cpu", "cpu"), ("device", DEVICE)]:
        model = Auto.from_pretrained(source, quantization_config=KEEP, device_map={"": device}, use_kernels=False)
        model.save_pretrained(tmp_path / name)
    assert contents(tmp_path / "device") == contents(tmp_path / "cpu")
    plain = Auto.from_pretrained(source).to(DEVICE)
    assert model.model.layers[0].mlp.experts.gate_up_proj.store.payload.stream.layout.is_levels
    assert ptwm_hf.memory_footprint(model) < 0.4 * ptwm_hf.memory_footprint(plain)
    assert same(model(TOKENS.to(DEVICE)).logits, plain(TOKENS.to(DEVICE)).logits)


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("mode", ["torch", "cast", "exact", "fused"])
def test_a_token_reads_nothing_on_the_host(request, mode, experts):
    if mode in ("exact", "fused"):
        request.getfixturevalue("with_triton")
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    plain, token = Auto.from_config(config, dtype=torch.bfloat16).eval(), TOKENS[:1, :1].to(DEVICE)
    plain.model.embed_tokens = torch.nn.Embedding.from_pretrained(weights(64, 32))
    plain.set_experts_implementation(experts)
    model = ptwm_hf.compress_model(copy.deepcopy(plain), PtwmConfig(keep_compressed=True, fused=mode == "fused"))
    counts, logits, mask = [], [], torch.ones(1, 1, 1, 1, dtype=torch.bool, device=DEVICE)
    for each in (plain, model):
        each.to(DEVICE, torch.float32 if mode == "cast" else None)(
            token, attention_mask=mask
        )  # kernels are checked on their first use
        with traffic() as copies, torch.profiler.profile() as profile:
            logits.append(each(token, attention_mask=mask).logits)
        counts.append((reads(copies), len(copies)))
    assert counts[0] == counts[1] and not counts[1][0]
    launches = [event.name for event in profile.events() if event.name.startswith("ptwm_hf::tile_")]
    assert len(launches) == (5 if mode in ("exact", "fused") else 0)  # the embedding, q, o and two stacks of experts
    if mode == "fused":
        assert launches.count("ptwm_hf::tile_dot") == (4 if experts == "grouped_mm" else 2)
        torch.testing.assert_close(logits[1].cpu(), logits[0].cpu(), atol=0.01, rtol=0)
    else:
        assert same(*logits)


def test_an_index_out_of_range_is_an_error():
    table = kept(weights(100, 64)).to(DEVICE)
    assert same(table[torch.tensor([-1, 5], device=DEVICE)], weights(100, 64)[[-1, 5]])
    for index in (100, -1):
        with pytest.raises(IndexError):
            torch.nn.functional.embedding(torch.tensor([index], device=DEVICE), table)


def test_an_offloaded_model_keeps_one_layout_and_moves_less(packings):
    volumes, logits = [], []
    for model in (build("llama"), ptwm_hf.compress_model(build("llama"))):
        held, offloaded = ptwm_hf.memory_footprint(model), model.state_dict()
        accelerate.cpu_offload(model, DEVICE, state_dict=offloaded)
        model(TOKENS), model(TOKENS)
        packings.clear()
        with traffic() as copies:
            logits.append(model(TOKENS).logits)
        volumes.append(sent(copies))
    assert same(*logits) and not packings and volumes[1] < 0.73 * volumes[0]
    assert held < nn.held_bytes(offloaded.values()) < 1.07 * held


def test_a_model_that_goes_to_and_fro_is_laid_out_once(packings):
    model = ptwm_hf.compress_model(torch.nn.Linear(256, 64).bfloat16(), PtwmConfig(keep_compressed=True, fused=True))
    expected, held = model(weights(1, 256)), ptwm_hf.memory_footprint(model)
    model.to(DEVICE)
    packings.clear()
    model.to("cpu").to(DEVICE).to("cpu")
    assert not packings
    assert same(model(weights(1, 256)), expected) and ptwm_hf.memory_footprint(model) == held  # the CPU's own form


def test_pinned_memory_and_copies_that_do_not_block(monkeypatch, packings):
    pinned, waits = [], []
    plain_is_pinned, plain_pin = (
        lambda x: any(x is each for each in pinned),
        lambda x: pinned.append(x.clone()) or pinned[-1],
    )
    for name, plain in [("is_pinned", plain_is_pinned), ("pin_memory", plain_pin)]:
        operator = getattr(torch.ops.aten, name if name == "is_pinned" else "_pin_memory")
        monkeypatch.setattr(torch.Tensor, name, lambda x, p=plain, o=operator: o(x) if is_kept(x) else p(x))
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    values = weights(64, 64)
    weight = kept(values).pin_memory()
    assert weight.is_pinned() and not kept(values).is_pinned() and weight.pin_memory().is_pinned() and len(pinned) == 1
    with traffic() as copies:
        there = weight.to(DEVICE, non_blocking=True)
        back = there.to("cpu", non_blocking=True)
    assert copies == [(True, pinned[0].nbytes, True), (False, pinned[0].nbytes, True)] and len(packings) == 1
    assert not waits and same(back.clone(), values) and waits == [DEVICE]
    assert same(weight.clone(), values) and same(weight.to(DEVICE).clone(), values) and len(pinned) == 2


def test_record_stream_reaches_the_compressed_bytes(monkeypatch):
    weight, seen, stream = kept(weights(64, 64)).to(DEVICE), [], torch.Stream(device="cpu")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: seen.append(x))
    torch.ops.aten.record_stream(weight, stream)
    assert len(seen) == 1 and seen[0] is weight.store.payload.data and not weight.store.writes


@pytest.mark.parametrize("method", t.METHODS)
def test_an_ordinary_load_is_decoded_where_that_is_quick(request, tmp_path, monkeypatch, method):
    monkeypatch.setattr(reading, "_SMALLEST_SENT", 0)
    tensor, path = weights(64, 256), tmp_path / "x.safetensors"
    ptwm_hf.save_file({"w": tensor}, path, method=method)
    with traffic() as copies, warnings.catch_warnings(action="error"):
        found = ptwm_hf.load_file(path, device=str(DEVICE))["w"]
    assert copies == [(True, tensor.nbytes, False)] and same(found, tensor)
    request.getfixturevalue("with_triton")
    ptwm_hf.load_file(path, device=str(DEVICE))
    with traffic() as copies:
        found = ptwm_hf.load_file(path, device=str(DEVICE))["w"]
    assert len(copies) == 1 and sent(copies) < 0.72 * tensor.nbytes and same(found, tensor)


def test_kept_weights_without_triton_warn_once():
    choice.warn_if_slow.cache_clear()
    with pytest.warns(UserWarning, match="slower") as caught:
        ptwm_hf.compress_model(build("llama")).to(DEVICE)(TOKENS.to(DEVICE))
    assert len(caught) == 1


def test_a_device_blob_is_verified_once(with_triton):
    blob = ptwm_hf.encode(weights(9999)).to(DEVICE)
    ptwm_hf.decode(blob)
    with traffic() as copies:
        found = ptwm_hf.decode(blob)
    assert not copies and same(found, weights(9999))
    blob[5000] ^= 1
    with pytest.raises(ptwm_hf.CorruptCheckpointError):
        ptwm_hf.decode(blob)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_writes_pickles_and_weights_that_are_held_plain(dtype):
    values = weights(64, 64, dtype=dtype)
    weight, file = kept(values).to(DEVICE), io.BytesIO()
    assert isinstance(weight.store.payload, DevicePayload) == (dtype == torch.bfloat16)
    assert same(torch.nn.functional.embedding(torch.tensor([9, 2], device=DEVICE), weight), values[[9, 2]])
    weight[3], values[3] = weight[5], values[5]
    torch.save(transfer_back := weight.cpu(), file)
    file.seek(0)
    assert same(torch.load(file).clone(), values) and same(transfer_back.clone(), values)


def test_a_write_that_a_graph_would_miss_is_refused(monkeypatch):
    """The write would go to new memory, and the graph would go on reading the old."""
    weight, x = kept(weights(64, 64)).to(DEVICE), weights(1, 64).to(DEVICE)
    expected = x @ weight.mul_(2)
    with monkeypatch.context() as patch:
        patch.setattr(checked, "is_capturing", lambda device: True)
        x @ weight
    payload = weight.store.payload
    with pytest.raises(ptwm_hf.PtwmError, match=r"CUDA graph.*decompress_model"):
        weight.mul_(2)
    assert weight.store.payload is payload and same(x @ weight, expected)


def test_the_cpu_by_another_name():
    weight = kept(weights(64, 64))
    assert weight.to("cpu:0").store.payload is weight.store.payload
    assert same(weight.to(DEVICE).to("cpu:0").clone(), weights(64, 64))


def test_pruned_weights_take_no_more_than_plain_ones():
    values = weights(64, 256) * (weights(64, 256, seed=1) > 0)
    weight = kept(values).to(DEVICE)
    assert weight.store.payload.nbytes == values.nbytes and same(weight.clone(), values)
