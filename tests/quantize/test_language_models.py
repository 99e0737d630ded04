"""A calibrated transformers model: its size, and the same bits in memory, in its file and after every reload."""

import contextlib

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.layouts.levels.layout import PackedLayout
from ptwm_hf.quantize import generation
from ptwm_hf.quantize.scratch import Scratch
from tests.cli.test_commands import cli  # noqa: F401
from tests.scripts import architectures
from tests.support import layouts, reference
from tests.support import tensors as t
from tests.support.calibration import BATCHES, TEXT, bits_of, manifest_of
from tests.support.files import contents
from tests.support.models import PIXELS, TOKENS, build, needs_a_plain_round_trip, run, same_weights

KEPT, FUSED = PtwmConfig(keep_compressed=True), PtwmConfig(keep_compressed=True, fused=True)
DATA = {
    "t5": [{"input_ids": tokens, "decoder_input_ids": tokens} for tokens in BATCHES],
    "vit": [PIXELS, torch.rand(30, 3, 16, 16, generator=torch.Generator().manual_seed(0))],
    "mamba": BATCHES,
}


@pytest.mark.parametrize(
    ("name", "bits"), [("llama", 2), ("llama", 8), ("gpt2", 3.3), ("moe", 4), ("t5", 4), ("vit", 5), ("mamba", 4)]
)
def test_the_size_is_met_and_nothing_changes_afterwards(name, bits, tmp_path):
    needs_a_plain_round_trip(name)
    model = ptwm_hf.quantize_model(build(name), bits, DATA.get(name))
    model.save_pretrained(tmp_path)
    assert bits - 0.05 <= bits_of(tmp_path, model) <= bits
    assert 8 * ptwm_hf.memory_footprint(model) / model.num_parameters() < bits + 1.5  # rows this short cost more
    stored = reference.decode_shard((tmp_path / "model.safetensors").read_bytes())
    assert stored == {key: t.raw(x) for key, x in ptwm_hf.load_file(tmp_path / "model.safetensors").items()}
    decoded, kept = (type(model).from_pretrained(tmp_path, quantization_config=config) for config in (None, KEPT))
    assert same_weights(decoded, model) and same_weights(kept, model) and t.same(run(kept), run(decoded))
    assert ptwm_hf.memory_footprint(kept) <= 1.01 * ptwm_hf.memory_footprint(model)
    for number, again in enumerate([decoded, kept, ptwm_hf.decompress_model(model)]):
        again.save_pretrained(folder := tmp_path / str(number))
        assert same_weights(type(model).from_pretrained(folder), decoded)
        assert bits_of(folder, model) < bits_of(tmp_path, model) + 0.01 and manifest_of(folder)["calibration"]


@pytest.mark.parametrize("name", ["lara_mini", "ergo"])
def test_weights_that_transformers_joins_or_transposes_keep_their_levels(name):
    """One saves four weights of different heights as one tensor; the other saves some transposed."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the architecture")
    architectures.check(name, architectures.CASES[name], calibrated=True, in_memory=True)


def test_its_own_text_is_seeded_and_not_that_of_the_generation_config():
    model, random = build(), torch.get_rng_state()
    first = generation.write_text(model, 256, 0, Scratch())
    model.generation_config.update(eos_token_id=list(range(200)), repetition_penalty=5.0, num_beams=2)
    assert first.shape == (8, 32) and len(first.unique()) > 100
    assert (
        torch.equal(generation.write_text(model, 256, 0, Scratch()), first) and model.generation_config.num_beams == 2
    )
    assert not torch.equal(generation.write_text(model, 256, 1, Scratch()), first)
    assert torch.equal(torch.get_rng_state(), random)


def test_every_way_to_ask_gives_the_same_model(plain, tmp_path, cli):  # noqa: F811
    config = PtwmConfig(lossy="calibrated", lossy_bits=4.25)
    model = ptwm_hf.quantize_model(AutoModelForCausalLM.from_pretrained(plain), 4.25)
    loaded = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    assert same_weights(loaded, model) and ptwm_hf.memory_footprint(loaded) == ptwm_hf.memory_footprint(model)
    assert same_weights(ptwm_hf.compress_model(AutoModelForCausalLM.from_pretrained(plain), config), model)
    ptwm_hf.compress_checkpoint(plain, tmp_path / "a", config)
    cli("compress", plain, tmp_path / "b", "--lossy", "calibrated", "--lossy-bits", "4.25")
    assert (
        contents(tmp_path / "a") == contents(tmp_path / "b")
        and contents(plain).keys() == contents(tmp_path / "a").keys()
    )
    assert 4.2 <= bits_of(tmp_path / "a", model) <= 4.25
    # Asked for again, or converted, it is not rounded again.
    cli("compress", tmp_path / "a", tmp_path / "c", "--method", "rans")
    assert same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "c", quantization_config=config), model)
    assert bits_of(tmp_path / "c", model) <= 4.25
    assert "calibrated on 832 tokens that the model wrote, 4.25 bits" in cli("info", tmp_path / "c")
    assert "ptwm-hf quality" in cli("verify", tmp_path / "c", "--against", plain, status=1)


def test_the_options_of_the_load_hold_without_a_config(plain):
    config = PtwmConfig(keep_compressed=True, fused=True, modules_to_not_convert=["layers.0.mlp.up_proj"])
    model, exact = (AutoModelForCausalLM.from_pretrained(plain, quantization_config=c) for c in (config, None))
    mlp = ptwm_hf.quantize_model(model, 6, BATCHES).model.layers[0].mlp
    assert (
        t.same(mlp.up_proj.weight, exact.model.layers[0].mlp.up_proj.weight) and mlp.down_proj.weight.store.role.fused
    )
    with pytest.warns(UserWarning, match="'lm_haed', which names no weight"):
        ptwm_hf.quantize_model(exact, 6, BATCHES, PtwmConfig(modules_to_not_convert=["lm_haed"]))


def test_a_calibrated_checkpoint_is_small_however_it_comes_to_be_kept(plain, tmp_path):
    model = ptwm_hf.quantize_model(AutoModelForCausalLM.from_pretrained(plain), 4, BATCHES)
    model.save_pretrained(tmp_path / "a")
    asked = AutoModelForCausalLM.from_pretrained(tmp_path / "a", quantization_config=PtwmConfig(lossy="calibrated"))
    for again in (asked, ptwm_hf.compress_model(AutoModelForCausalLM.from_pretrained(tmp_path / "a"))):
        assert same_weights(again, model) and ptwm_hf.memory_footprint(again) < 1.01 * ptwm_hf.memory_footprint(model)


def test_a_calibrated_checkpoint_is_rounded_again_only_if_it_is_too_large(plain, tmp_path, cli):  # noqa: F811
    model, config = AutoModelForCausalLM.from_pretrained(plain), PtwmConfig(lossy="calibrated")
    ptwm_hf.quantize_model(model, 4, BATCHES).save_pretrained(tmp_path / "a")
    (tmp_path / "a/head").mkdir()
    for name in ("head/model.safetensors", "head.safetensors"):
        safetensors.torch.save_file({"w": t.weights(64, 64)}, tmp_path / "a" / name)
    ptwm_hf.compress_checkpoint(tmp_path / "a", tmp_path / "b", config)
    assert same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "b"), model)
    assert "lossy (calibrated" in cli("info", tmp_path / "b")
    with pytest.warns(UserWarning, match="rounded before.*'rowwise' adds its errors"):
        ptwm_hf.compress_checkpoint(tmp_path / "a", tmp_path / "c", PtwmConfig(lossy="rowwise"))

    model.model.layers[0].mlp.up_proj.weight.data += t.weights(128, 64)  # as a LoRA merge does
    model.save_pretrained(tmp_path / "merged")
    with pytest.warns(UserWarning, match="rounded before"):
        ptwm_hf.compress_checkpoint(tmp_path / "merged", tmp_path / "d", config, data=BATCHES)
    assert bits_of(tmp_path / "d", model) <= 4 < 4.3 < bits_of(tmp_path / "merged", model)


def test_quality_follows_the_bits_and_the_text(plain, tmp_path, cli):  # noqa: F811
    text, found = tmp_path / "text", {}
    for name, options in {"3": [], "5": [], "own": ["--calibration-text", text]}.items():
        cli(
            "compress",
            plain,
            tmp_path / name,
            "--lossy",
            "calibrated",
            "--lossy-bits",
            5 if name == "5" else 3,
            *options,
        )
        found[name] = cli("quality", tmp_path / name, "--against", plain, "--text", text, "--tokens", 256, "--json")
    assert 0 < 4 * found["5"]["kl"] < found["3"]["kl"] > 1.5 * found["own"]["kl"] and 4.95 <= found["5"]["bits"] <= 5
    held_out = 8 * 32  # one batch
    assert manifest_of(tmp_path / "own")["calibration"] == {"source": "text", "count": len(TEXT) - held_out}

    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(plain)(TEXT).input_ids[:256]).view(8, 32)
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(f).float()(tokens, labels=tokens) for f in (tmp_path / "3", plain)
    )
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x.logits) for x in (theirs, ours))
    )
    assert found["3"]["kl"] == pytest.approx(divergence.mean().item(), rel=1e-2)
    assert found["3"]["perplexity"] == pytest.approx(ours.loss.exp().item(), rel=1e-4)
    assert found["3"]["top1"] == pytest.approx(
        (ours.logits.argmax(-1) == theirs.logits.argmax(-1)).float().mean().item(), abs=0.01
    )
    report = cli("quality", plain, "--against", plain, "--tokens", 64)
    assert "0.0000 nats" in report and "100.0%" in report and "the plain model wrote" in report


def test_what_cannot_be_calibrated_is_refused_and_nothing_is_written(plain, saved, tmp_path, cli):  # noqa: F811
    out, lossy, before = tmp_path / "out", ["--lossy", "calibrated"], contents(plain)
    (tmp_path / "binary").write_bytes(b"\xff\xfe\0")
    for arguments, cause in [
        ([plain / "model.safetensors", out, *lossy], "whole folder"),
        ([plain, plain, "--force", *lossy], "it is the source"),
        ([plain, out, *lossy, "--base-model", plain], "differences"),
        ([plain, out, *lossy, "--lossy-bits", "1.5"], "from 2 to 8"),
        ([plain, out, "--lossy", "rowwise", "--lossy-bits", "4.5"], "from 2 to 8"),
        ([plain, out, "--calibration-text", tmp_path / "text"], "needs --lossy calibrated"),
        ([plain, out, "--device", "cpu"], "needs --lossy calibrated"),
        ([plain, out, *lossy, "--device", "cuda:99"], "'cuda:99' cannot be used"),
        ([plain, out, *lossy, "--calibration-text", tmp_path / "binary"], "not UTF-8"),
        ([saved(compress=False), out, *lossy, "--calibration-text", tmp_path / "text"], "tokenizer"),
        ([saved("vit", compress=False), out, *lossy], "not a causal language model"),
    ]:
        assert cause in cli("compress", *arguments, status=1)
    assert "compare_models" in cli("quality", saved("vit"), "--against", plain, status=1)
    with pytest.raises(PtwmError, match="quantize_model"):
        build().save_pretrained(out, compress=PtwmConfig(lossy="calibrated"))
    assert contents(plain) == before and not (out.exists() and contents(out))


def test_texts_calibrate_other_models_too(plain):
    model = build("t5")
    model.config.update({"decoder_start_token_id": 0})
    model.name_or_path = str(plain)
    before = run(model)
    assert 0 < (run(ptwm_hf.quantize_model(model, 6, [TEXT, "Short."])) - before).norm() < 0.15 * before.norm()


@pytest.mark.parametrize("name", ["llama", "gpt2", "moe"])
@pytest.mark.usefixtures("exact_products_decode")
def test_fused_products_read_the_levels(name, tmp_path, monkeypatch):
    ptwm_hf.quantize_model(build(name), 4).save_pretrained(tmp_path)
    decoded, fused = (AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=c) for c in (None, FUSED))
    sizes = layouts.record_decoding(monkeypatch, PackedLayout)
    with torch.no_grad():
        assert torch.allclose(fused(TOKENS[:1]).logits, decoded(TOKENS[:1]).logits, atol=0.02)
    assert max(sizes) <= 6 * 64


def test_lora_trains_on_it_and_a_merge_is_saved_exactly(tmp_path):
    model = peft.get_peft_model(ptwm_hf.quantize_model(build(dtype=torch.float32), 4), peft.LoraConfig())
    held, losses = ptwm_hf.memory_footprint(model), []
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.02)
    for _ in range(8):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1 and ptwm_hf.memory_footprint(model) == held
    (merged := model.merge_and_unload()).save_pretrained(tmp_path)
    assert same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), merged)


@pytest.mark.parametrize("options", [{"lossy": "rowwise", "lossy_bits": 4}, {"lossy": "fixed_point", "lossy_bits": 7}])
@pytest.mark.filterwarnings("error:lossy")
def test_the_older_modes_save_memory_once_they_are_saved(options, plain, tmp_path):
    config = PtwmConfig(keep_compressed=True, **options)
    with pytest.warns(UserWarning, match="runs exact"):
        model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    model.save_pretrained(tmp_path / "lossy")
    decoded, kept = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "lossy", quantization_config=c) for c in (None, config)
    )
    assert t.same(run(kept), run(decoded)) and ptwm_hf.memory_footprint(kept) < 0.6 * ptwm_hf.memory_footprint(model)
    kept.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "lossy")


def test_a_conversion_to_another_dtype_is_saved_exactly_with_a_warning(tmp_path):
    converted = ptwm_hf.quantize_model(build(), 4, BATCHES).float()
    with pytest.warns(UserWarning, match="another dtype"):
        converted.save_pretrained(tmp_path)
    assert same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), converted)


@pytest.mark.skipif(transformers.__version__.startswith("5.0."), reason="there the model makes its cache itself")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_cache_in_scratch_space_gives_the_same_text(name, tmp_path, monkeypatch):
    model = build(name, torch.float32)
    for weight in model.parameters():
        weight.data *= 8 if weight.dim() > 1 else 1  # so that a token depends on those before it
    with Scratch(tmp_path) as scratch:
        text = generation.write_text(model, 256, 0, scratch)
        assert scratch.reserve((), torch.uint8)._offset > 0
        layer, states = generation._scratch_layer_class()(scratch, 2, False), torch.randn(2, 3, 7, 4)
        for part in states.split(2, 2):  # more positions than it has room for
            keys, values = layer.update(part, -part)
        assert torch.equal(keys, states) and torch.equal(values, -states)
    monkeypatch.setattr(generation, "_cache_in", lambda *_: contextlib.nullcontext())
    assert torch.equal(text, generation.write_text(model, 256, 0, Scratch()))


def test_a_router_that_picks_one_expert_stays_precise():
    """Its expert's share is always 1, so its gradient is only rounding noise. A router of zeros stays zeros."""
    torch.manual_seed(0)
    config = build("moe").config
    config.update({"num_experts_per_tok": 1, "num_local_experts": 4})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    first, second = (layer.mlp.gate for layer in model.model.layers)
    before = first.weight.detach().float()
    torch.nn.init.zeros_(second.weight)
    ptwm_hf.quantize_model(model, 4, BATCHES)
    assert (first.weight.float() - before).norm() < 0.03 * before.norm() and not second.weight.any()


def test_the_size_is_met_when_an_exact_weight_is_saved_in_pieces(tmp_path):
    """Each expert is saved as a tensor of its own, and these are too small to compress as well as their stack."""
    needs_a_plain_round_trip("moe")
    torch.manual_seed(0)
    config = build("moe").config
    config.update({"intermediate_size": 4, "vocab_size": 512})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ptwm_hf.quantize_model(model, 8, BATCHES, PtwmConfig(modules_to_not_convert=["experts"])).save_pretrained(tmp_path)
    assert 7.95 <= bits_of(tmp_path, model) <= 8
