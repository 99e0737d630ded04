"""Whole models on a pretend device. pytest runs this file in a process of its own, with TRITON_INTERPRET=1."""

import contextlib
import copy
import gc
import io
import pickle
import shutil
import threading
import types
import weakref
from unittest import mock

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM as Auto
from transformers import GPT2Config, LlamaConfig, MixtralConfig
from transformers.pytorch_utils import Conv1D

import ptwm_hf
from ptwm_hf import PtwmConfig, nn
from ptwm_hf.api import packed_state
from ptwm_hf.integrations.vllm import weights as vllm_weights
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.device import backends, launch, upload
from ptwm_hf.layouts.float_rows.layout import FloatRowLayout
from ptwm_hf.layouts.level_rows.layout import LevelRowLayout
from ptwm_hf.layouts.tiles.layout import TileLayout
from ptwm_hf.quantize import data as reading
from ptwm_hf.quantize import generation
from ptwm_hf.quantize import model as pipeline
from ptwm_hf.quantize.weights import Weight, streamed
from ptwm_hf.tensor.view import is_kept
from tests.support import devices, pretend_device
from tests.support import tensors as t
from tests.support.files import contents, damage
from tests.support.models import TOKENS, build, needs_a_plain_round_trip, same_weights
from tests.support.packing import assert_experts_agree, packed
from tests.support.pretend_device import DEVICE, bus
from tests.support.tensors import same, weights

KEEP, FUSED = PtwmConfig(keep_compressed=True), PtwmConfig(keep_compressed=True, fused=True)
pytestmark = pytest.mark.filterwarnings("ignore:ptwm_hf has no Triton", "error:ptwm_hf's")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def with_triton(monkeypatch):
    """Programs take more rows, which is quicker here. triton_kernels.py runs the real settings."""
    pretend_device.use_triton(monkeypatch)
    for layout in ("float_rows", "level_rows"):
        monkeypatch.setattr(f"ptwm_hf.layouts.{layout}.layout.VECTOR_ROWS", 8)


@pytest.fixture
def launches(monkeypatch, with_triton):
    """The name of each kernel that runs, by its layout's package."""
    names, bind = [], launch.bind

    def bind_counted(kernel, *arguments, **options):
        run, name = bind(kernel, *arguments, **options), f"{kernel.fn.__module__.split('.')[2]}.{kernel.fn.__name__}"
        return lambda *tensors: (names.append(name.removesuffix("_kernel")), run(*tensors))

    monkeypatch.setattr(launch, "bind", bind_counted)
    return names


@pytest.fixture
def packings(monkeypatch):
    """The layouts that are packed for a device."""
    packed, for_device = [], choice.for_device

    def counted(values, *arguments, **options):
        if (layout := for_device(values, *arguments, **options)) is not values:
            packed.append(layout)
        return layout

    monkeypatch.setattr(choice, "for_device", counted)
    return packed


@pytest.fixture
def slow_bus(monkeypatch):
    """Pinned buffers of 4 KiB, and copies from them that happen only when they are waited for. Gives the buffers."""
    buffers, queued, copy_ = [], [], torch.Tensor.copy_

    def copy_later(target, source, non_blocking=False):
        return queued.append((target, source)) if non_blocking else copy_(target, source)

    def record_event(device):
        before = list(queued)

        def synchronize():
            while queued and any(queued[0] is each for each in before):
                copy_(*queued.pop(0))

        return types.SimpleNamespace(synchronize=synchronize)

    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(upload, "_local", threading.local())
    monkeypatch.setattr(upload, "BUFFER_BYTES", 4096)
    monkeypatch.setattr(upload, "has_pinned_memory", lambda device: device.type == DEVICE.type)
    monkeypatch.setattr(upload, "record_event", record_event)
    monkeypatch.setattr(upload, "pinned_buffer", lambda size: buffers.append(torch.empty(size).byte()) or buffers[-1])
    yield buffers
    assert not queued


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
    return nn.kept_if_smaller(tensor)


def layout_of(weight):
    return weight.store.layout_without_casts()


def test_the_torch_back_end():
    devices.check_all(DEVICE, "torch")


@pytest.mark.parametrize(("name", "compress"), [("llama", True), ("gpt2", False), ("moe", True), ("moe", False)])
def test_a_kept_load_crosses_once_and_is_exact(saved, name, compress, tmp_path):
    needs_a_plain_round_trip(name)
    plain = Auto.from_pretrained(saved(name, compress=False)).to(DEVICE)
    with traffic() as copies:
        model = Auto.from_pretrained(
            saved(name, compress), quantization_config=KEEP, device_map={"": DEVICE}, use_kernels=False
        )
    held = ptwm_hf.memory_footprint(model)
    assert not reads(copies) and held <= sent(copies) < 1.03 * held < 0.78 * ptwm_hf.memory_footprint(plain)
    assert not any(p.store.source.is_on_host for p in filter(is_kept, model.parameters()))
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
    assert isinstance(layout_of(model.model.layers[0].mlp.experts.gate_up_proj), LevelRowLayout)
    assert ptwm_hf.memory_footprint(model) < 0.45 * ptwm_hf.memory_footprint(plain)
    assert same(model(TOKENS.to(DEVICE)).logits, plain(TOKENS.to(DEVICE)).logits)


@pytest.mark.parametrize(("name", "room"), [("llama", 0), ("llama", 1 << 32), ("moe", 1 << 32), ("vit", 0)])
def test_a_device_calibrates_a_model_that_stays_on_the_host(tmp_path, monkeypatch, name, room):
    monkeypatch.setattr(reading, "ROW", 16)
    monkeypatch.setattr(pipeline, "OWN_TOKENS", 256)
    monkeypatch.setattr(generation, "free_memory", lambda device: room)
    source, small, sent, write = tmp_path / "plain", build(name), [], generation.write_text
    small.config.update({"num_hidden_layers": 1, "num_local_experts": 3})  # the pretend device is slow
    type(small)(small.config).bfloat16().save_pretrained(source)
    # Loaded, as the checkpoint's is: a model that is built and then cast has rounded rotary frequencies.
    plain, model, on_the_host = (type(small).from_pretrained(source) for _ in range(3))
    data = list(torch.rand(2, 16, 3, 16, 16, generator=torch.Generator().manual_seed(0))) if name == "vit" else None

    def counted(*arguments):
        bus.clear()
        text = write(*arguments)
        sent.append(sum(copy.size for copy in bus if copy.to_device and copy.size == 2 * 64 * 128))
        return text

    monkeypatch.setattr(generation, "write_text", counted)
    ptwm_hf.quantize_model(model, 6, data, device=DEVICE)
    assert any(copy.to_device for copy in bus) and all(x.is_cpu for x in model.state_dict().values())
    assert name != "llama" or (sent[0] == 0) == (room > 0)  # with room, no token sends the matrices again
    config = PtwmConfig(lossy="calibrated", lossy_bits=6)
    ptwm_hf.compress_checkpoint(source, tmp_path / "small", config, data=data, device=DEVICE)
    assert same_weights(type(plain).from_pretrained(tmp_path / "small"), model)
    ptwm_hf.quantize_model(on_the_host, 6, data)
    unseen = data or [TOKENS]
    ours, theirs = (ptwm_hf.compare_models(each, plain, unseen).relative_error for each in (model, on_the_host))
    assert 0 < ours < 1.5 * theirs


def test_an_eight_bit_copy_is_close_to_its_weight():
    values = weights(2, 70, 90) * (torch.arange(70) > 0)[:, None]
    held = generation.EightBitLayout(Weight("", streamed(values, DEVICE)))
    assert held.nbytes < 0.52 * values.nbytes
    assert (held.decode(50, 9000).cpu() - values.view(-1)[50:9000]).abs().max() < values.abs().max() / 100


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("mode", ["torch", "cast", "exact", "fused"])
def test_a_token_reads_nothing_on_the_host(request, mode, experts):
    launches = request.getfixturevalue("launches") if mode in ("exact", "fused") else []
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    plain, token = Auto.from_config(config, dtype=torch.bfloat16).eval(), TOKENS[:1, :1].to(DEVICE)
    plain.model.embed_tokens = torch.nn.Embedding.from_pretrained(weights(64, 32))
    plain.set_experts_implementation(experts)
    model = ptwm_hf.compress_model(copy.deepcopy(plain), PtwmConfig(keep_compressed=True, fused=mode == "fused"))
    counts, logits, mask = [], [], torch.ones(1, 1, 1, 1, dtype=torch.bool, device=DEVICE)
    for each in (plain, model):
        each.to(DEVICE, torch.float32 if mode == "cast" else None)
        each(token, attention_mask=mask)  # kernels are checked on their first use
        launches.clear()
        with traffic() as copies:
            logits.append(each(token, attention_mask=mask).logits)
        counts.append((reads(copies), len(copies)))
    assert counts[0] == counts[1] and not counts[1][0]
    # The embedding; attention and the router; two stacks of experts; the head. Rows of 8 weights stay in tiles.
    stacks = ["float_rows.vector", "tiles.dot"] if experts == "grouped_mm" else ["float_rows.read", "tiles.read"]
    fused = ["float_rows.read", *["float_rows.vector"] * 5, *stacks, "float_rows.vector"]
    if mode == "fused":
        assert launches == fused
        torch.testing.assert_close(logits[1].cpu(), logits[0].cpu(), atol=0.01, rtol=0)
    else:
        assert launches == ["tiles.read"] * 5 * (mode == "exact")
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
    assert len(seen) == 1 and seen[0] is layout_of(weight).data and not weight.store.times_lent


@pytest.mark.parametrize("method", t.METHODS)
@pytest.mark.parametrize("keep", [False, True])
def test_a_load_goes_through_a_ring_of_buffers_and_waits_for_it(slow_bus, tmp_path, method, keep):
    tensors = {"large": weights(300, 257), "odd": weights(4099, dtype=torch.float8_e4m3fn), "empty": weights(0, 3)}
    ptwm_hf.save_file(tensors | {"scalar": weights(1)[0]}, path := tmp_path / "x.safetensors", method=method)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode(), traffic() as copies:
            found = ptwm_hf.load_file(path, device=str(DEVICE), keep_compressed=keep)
        assert is_kept(found["large"]) == keep and sum(each.size == upload.BUFFER_BYTES for each in copies) > 20
        assert t.all_same(found, tensors | {"scalar": weights(1)[0]}) and len(slow_bus) == upload.BUFFERS


@pytest.mark.parametrize("config", [None, KEEP, FUSED])
def test_a_damaged_weight_never_reaches_a_device(saved, tmp_path, monkeypatch, with_triton, config):
    monkeypatch.setattr(upload, "has_pinned_memory", lambda device: device.type == DEVICE.type)
    monkeypatch.setattr(upload, "pinned_buffer", lambda size: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(upload, "record_event", mock.Mock())
    folder = shutil.copytree(saved(), tmp_path / "model")
    damage(folder / "model.safetensors", "model.layers.1.mlp.up_proj.weight")
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match=r"model\.safetensors.*up_proj.*checksum"):
        Auto.from_pretrained(folder, quantization_config=config, device_map={"": DEVICE})


def test_kept_weights_without_triton_warn_once():
    backends.warn_if_slow.cache_clear()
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
    assert isinstance(layout_of(weight), TileLayout) == (dtype == torch.bfloat16)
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
        patch.setattr(backends, "is_capturing", lambda device: True)
        x @ weight
    source = weight.store.source
    with pytest.raises(ptwm_hf.PtwmError, match=r"CUDA graph.*decompress_model"):
        weight.mul_(2)
    assert weight.store.source is source and same(x @ weight, expected)


def test_the_cpu_by_another_name():
    weight = kept(weights(64, 64))
    assert weight.to("cpu:0").store.source is weight.store.source
    assert same(weight.to(DEVICE).to("cpu:0").clone(), weights(64, 64))


def test_pruned_weights_take_no_more_than_plain_ones():
    values = weights(64, 256) * (weights(64, 256, seed=1) > 0)
    weight = kept(values).to(DEVICE)
    assert layout_of(weight).nbytes == values.nbytes and same(weight.clone(), values)


def small(name):
    """A model of one layer, which the interpreter runs in a few seconds."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = (
        GPT2Config(**sizes, n_inner=64, n_positions=64)
        if name == "gpt2"
        else LlamaConfig(**sizes, intermediate_size=64, tie_word_embeddings=True)
    )
    return Auto.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize(("name", "lossy"), [("llama", None), ("gpt2", None), ("gpt2", "fixed_point")])
def test_a_fused_checkpoint_generates_from_rows(launches, tmp_path, name, lossy):
    small(name).save_pretrained(tmp_path, compress=PtwmConfig(lossy=lossy))
    plain, model = (
        Auto.from_pretrained(tmp_path, quantization_config=config, device_map={"": DEVICE}, use_kernels=False)
        for config in (None, FUSED)
    )
    assert same_weights(model, plain)
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    prompt, layout = TOKENS[:1, :3].to(DEVICE) % 40, "level_rows" if lossy else "float_rows"
    expected = plain.generate(prompt, **options)
    for found, wanted in zip(model.generate(prompt, **options).logits, expected.logits, strict=True):
        torch.testing.assert_close(found.cpu(), wanted.cpu(), atol=0.005, rtol=0)
    launches.clear()
    model(prompt[:, :1])
    lookups, products = (2, 5) if name == "gpt2" else (1, 8)
    assert launches == [f"{layout}.read"] * lookups + [f"{layout}.vector"] * products


def test_fusing_chooses_the_layout_and_survives_every_trip(launches):
    def layout_after(change):
        layer = change(ptwm_hf.compress_model(Conv1D(16, 64).bfloat16().to(DEVICE), FUSED))
        layer(x := weights(1, 64).to(DEVICE))
        launches.clear()
        layer(x)
        return launches

    def written(layer):
        layer.weight.mul_(2)
        return layer

    changes = [ptwm_hf.compress_model, copy.deepcopy, written, lambda layer: layer.cpu().to(DEVICE)]
    changes += [
        lambda layer: layer.float().bfloat16(),
        lambda layer: pickle.loads(pickle.dumps(layer.cpu())).to(DEVICE),
    ]
    changes += [lambda layer: ptwm_hf.compress_model(ptwm_hf.compress_model(layer, KEEP).cpu(), FUSED).to(DEVICE)]
    for change in changes:
        assert layout_after(change) == ["float_rows.vector"]
    assert layout_after(lambda layer: ptwm_hf.compress_model(layer, KEEP)) == ["tiles.read"]


def test_what_rows_do_not_suit_keeps_the_tiles(with_triton):
    one_wild_row, far_apart = weights(512, 256), weights(64, 256)
    one_wild_row[7, 0], far_apart[:, ::50] = 1000, 2.0**-30
    cases = [one_wild_row, far_apart, weights(64, 256, dtype=torch.float16), weights(512, 8), weights(64, 16, 3, 3)]
    for values in [weights(64, 256), *cases]:
        weight = nn.kept_if_smaller(values.to(DEVICE), Role(fused=True))
        assert type(layout_of(weight)) is (TileLayout if any(values is each for each in cases) else FloatRowLayout)


def test_without_triton_fused_weights_keep_the_smaller_tiles():
    assert type(layout_of(nn.kept_if_smaller(weights(64, 256).to(DEVICE), Role(fused=True)))) is TileLayout


def test_a_prompt_is_exact_and_a_batch_is_fused(launches):
    plain = torch.nn.Linear(64, 24).bfloat16().to(DEVICE)
    layer = ptwm_hf.compress_model(copy.deepcopy(plain), FUSED)
    for shape, kernel in [((2, 9), "read"), ((18, 1), "batch"), ((64,), "batch"), ((65,), "read")]:
        result = layer(x := weights(*shape, 64).to(DEVICE))
        assert launches[-1] == f"float_rows.{kernel}" and (kernel == "batch" or same(result, plain(x)))


def test_a_bound_product_goes_with_its_weight(with_triton):
    layer = ptwm_hf.compress_model(torch.nn.Linear(64, 24).bfloat16().to(DEVICE), FUSED)
    layer(weights(1, 64).to(DEVICE)), layer(weights(70, 64).to(DEVICE))
    layout = weakref.ref(layout_of(layer.weight))
    gc.collect()  # the interpreter's own frames
    gc.disable()
    try:
        layer.cpu()
        assert layout() is None
    finally:
        gc.enable()


def test_a_packed_state_loads_where_the_plain_one_does(tmp_path):
    state = {"there": weights(64, 64).to(DEVICE), "here": weights(64, 64)}
    with packed_state.packing("huffman", tmp_path) as packer:
        torch.save(packer.pack(state), tmp_path / "packed.pt")
    assert (tmp_path / "packed.pt").stat().st_size < 2 * state["here"].nbytes
    for place, there in [(None, DEVICE), ("cpu", torch.device("cpu"))]:
        found = torch.load(tmp_path / "packed.pt", place)
        assert t.all_same(found, state) and found["there"].device == there and found["here"].is_cpu


@pytest.fixture
def movable_data():
    """Lets `tensor.data = ...` move a tensor between the CPU and this device, as it does for a GPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)
        yield


@pytest.mark.parametrize("has_levels", [False, True])
def test_vllm_layers_never_wait_for_the_host(has_levels, launches, movable_data, monkeypatch):
    """A CUDA graph could not hold a copy to the host."""
    monkeypatch.setattr(vllm_weights, "_MOST_FUSED", 1)  # each size has a self-check
    weight, plain = packed(t.levels(16, 256) if has_levels else weights(16, 256), device=DEVICE)
    x, ids = weights(2, 256, seed=1), torch.tensor([15, 0])
    on_device, ids_on_device = x.to(DEVICE), ids.to(DEVICE)
    vllm_weights.embedding(ids_on_device, weight)
    launches.clear()
    bus.clear()
    outs = [vllm_weights.linear(on_device[:count], weight, None) for count in (1, 2)]
    rows = vllm_weights.embedding(ids_on_device, weight)
    assert not bus and len(launches) == 3 and same(rows, plain[ids])
    for out in outs:
        devices.assert_product(out, x[: len(out)], plain.t(), rounded=has_levels)


def test_vllm_experts(with_triton, movable_data):
    assert_experts_agree(has_levels=False, device=DEVICE, size=16)
