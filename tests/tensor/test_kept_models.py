"""A model with `keep_compressed=True` gives the plain model's bits, and stays a torch model."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.codec.encoder import Encoder
from ptwm_hf.codec.native import isa
from ptwm_hf.layouts.tiered.layout import TieredLayout
from ptwm_hf.tensor.subclass import CompressedTensor
from tests.support import layouts
from tests.support.files import contents
from tests.support.models import ARCHITECTURES, TOKENS, build, run, same_weights
from tests.support.tensors import same

KEEP = PtwmConfig(keep_compressed=True)


def kept_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, CompressedTensor)}


@pytest.fixture
def model(saved):
    return Auto.from_pretrained(saved(), quantization_config=KEEP)


@pytest.fixture
def plain(saved):
    return Auto.from_pretrained(saved(compress=False))


@pytest.mark.parametrize("source", ["compressed", "plain", "float32"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(saved, name, source):
    kind, dtype = type(build(name)), torch.float32 if source == "float32" else "auto"
    plain = kind.from_pretrained(saved(name, compress=False), dtype=dtype)
    model = kind.from_pretrained(saved(name, compress=source != "plain"), dtype=dtype, quantization_config=KEEP)
    assert kept_names(model) >= {
        name for name, weight in plain.named_parameters() if weight.dim() > 1 and weight.numel() > 2000
    }
    assert model.get_memory_footprint(False) < 0.75 * plain.get_memory_footprint(False) and same_weights(model, plain)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert same(run(model), run(plain))


def test_generation_and_threads(model, plain):
    def generate(model):
        return model.generate(TOKENS[:1], max_new_tokens=8, do_sample=False, pad_token_id=0)

    with ThreadPoolExecutor(4) as pool:
        assert all(same(tokens, generate(plain)) for tokens in pool.map(generate, [model] * 8))


def test_blobs_are_adopted_and_saved_as_they_are(saved, tmp_path, monkeypatch):
    folder, write = saved(), Encoder.write_root
    monkeypatch.setattr(Encoder, "write_root", lambda *a: write(*a) if len(a[4]) < 2 else pytest.fail("encoded again"))
    Auto.from_pretrained(folder, quantization_config=KEEP).save_pretrained(tmp_path)
    assert contents(tmp_path) == contents(folder)


@pytest.mark.parametrize("compress", [None, False])
@pytest.mark.parametrize("name", ["llama", "moe"])
def test_saving(saved, tmp_path, name, compress):
    Auto.from_pretrained(saved(name), quantization_config=KEEP).save_pretrained(tmp_path, compress=compress)
    assert contents(tmp_path) == contents(saved(name, compress=compress is None))


def test_copies_stay_compressed_tied_and_independent(model, plain):
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.load(stream, weights_only=False)):
        assert kept_names(twin) == kept_names(model) and twin.lm_head.weight is twin.model.embed_tokens.weight
        assert same(run(twin), run(plain))
        twin.lm_head.weight.data.zero_()
        assert same_weights(model, plain) and not twin.model.embed_tokens.weight.any()


def test_state_dicts_go_both_ways(model, plain):
    other = build(seed=1)
    torch.save(model.state_dict(), stream := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    model.load_state_dict(build(seed=2).state_dict())
    assert same_weights(other, plain) and not kept_names(other)
    assert same_weights(model, build(seed=2)) and kept_names(model)


def test_to(model, plain):
    size = model.get_memory_footprint()
    for convert in (lambda m: m.to("cpu"), lambda m: m.half(), lambda m: m.to(torch.float32)):
        assert same(run(convert(model)), run(convert(plain))) and same_weights(model, plain)
    assert model.get_memory_footprint() < 1.02 * size and model.lm_head.weight is model.model.embed_tokens.weight
    with torch.autocast("cpu"):
        assert same(run(model), run(plain))


def test_modules_to_not_convert(saved):
    config = PtwmConfig(keep_compressed=True, modules_to_not_convert=["lm_head", "layers.1", "up_proj"])
    names = kept_names(Auto.from_pretrained(saved(), quantization_config=config))
    parts = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.down"]
    assert names == {f"model.layers.0.{part}_proj.weight" for part in parts}


def test_decompress_model(model, plain):
    assert ptwm_hf.decompress_model(model) is model and not kept_names(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.requires_grad
    assert same(run(model), run(plain))


@pytest.mark.parametrize("name", ["llama", "moe"])
@pytest.mark.parametrize("size", [200, 300])
def test_resize_token_embeddings(saved, name, size):
    models = [Auto.from_pretrained(saved(name), quantization_config=config) for config in (KEEP, None)]
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(size)
    assert same_weights(*models) and same(*map(run, models))


def test_an_optimizer_step_takes_effect(model, plain):
    for each in (model, plain):
        each(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.AdamW(each.parameters(), lr=0.01).step()
    assert same_weights(model, plain) and not same_weights(model, build())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.usefixtures("exact_products_decode")
def test_only_routed_experts_are_decoded(saved, implementation, monkeypatch):
    options = {"experts_implementation": implementation}
    model, plain = (Auto.from_pretrained(saved("moe"), quantization_config=c, **options) for c in (KEEP, None))
    stack = model.model.layers[0].mlp.experts.down_proj
    decoded = layouts.record_decoding(monkeypatch, TieredLayout, layouts.parts(stack).__contains__)
    with torch.no_grad():
        assert same(model(TOKENS[:1, :1]).logits, plain(TOKENS[:1, :1]).logits)
    # Two of eight, and in a batched lookup perhaps one that lies between them in the same block.
    assert sum(decoded) // (stack.numel() // 8) in ((2, 3) if implementation == "batched_mm" else (2,))


@pytest.mark.parametrize("name", ["llama", "gpt2", "moe"])
def test_fused_models_stay_close(saved, name, decoded):
    config = PtwmConfig(keep_compressed=True, fused=True)
    fused, plain = (
        Auto.from_pretrained(saved(name), dtype=torch.float32, quantization_config=c) for c in (config, None)
    )
    assert same_weights(fused, plain)
    decoded.clear()
    torch.testing.assert_close(fused(TOKENS[:1, :3]).logits, plain(TOKENS[:1, :3]).logits)
    assert len(decoded) <= 4 or isa.default() == "scalar"  # rows of the embeddings: every product was fused
