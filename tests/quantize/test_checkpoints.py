"""A checkpoint is calibrated from its files, a part at a time."""

import json
import os

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM

import ptwm_hf
from ptwm_hf import PtwmConfig, progress
from ptwm_hf.quantize import rounding, scratch
from tests.cli.test_commands import cli  # noqa: F401
from tests.support import tensors as t
from tests.support.calibration import BATCHES, bits_of, relative_error
from tests.support.files import contents
from tests.support.memory import TensorPeak
from tests.support.models import TEXT, build, same_weights

SIX_BITS = PtwmConfig(lossy="calibrated", lossy_bits=6)


@pytest.mark.parametrize(("name", "sources"), [("llama", ["shards", "huffman", "rans"]), ("moe", ["shards"])])
def test_every_form_of_the_source_gives_the_model_that_memory_does(name, sources, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "huffman", compress=True)
    model.save_pretrained(tmp_path / "rans", compress=PtwmConfig("rans"))
    model = ptwm_hf.quantize_model(AutoModelForCausalLM.from_pretrained(tmp_path / "shards"), 6, BATCHES[:2])
    for source in sources:
        ptwm_hf.compress_checkpoint(tmp_path / source, tmp_path / "small", SIX_BITS, data=BATCHES[:2])
        assert same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "small"), model)
        assert 5.95 <= bits_of(tmp_path / "small", model) <= 6


def test_tensors_in_memory_do_not_grow_with_the_depth(tmp_path):
    peaks, sizes = [], []
    for depth in (1, 3):
        config = transformers.LlamaConfig(**TEXT | {"num_hidden_layers": depth, "intermediate_size": 512})
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "plain")
        sizes.append((tmp_path / "plain/model.safetensors").stat().st_size)
        with TensorPeak() as peak:
            ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small", SIX_BITS, data=BATCHES[:2])
        peaks.append(peak.bytes)
    assert peaks[1] - peaks[0] < 0.3 * (sizes[1] - sizes[0])


def test_scratch_files_lie_beside_the_destination_and_never_stay(plain, tmp_path, monkeypatch):
    destination = plain / "new/small"  # in the source, which must not seem to have changed
    folders, begin, before = set(), scratch.Scratch.__init__, sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(scratch.Scratch, "__init__", lambda own, folder: (folders.add(folder), begin(own, folder))[1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounding.Rounder, "round", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        ptwm_hf.compress_checkpoint(plain, destination, SIX_BITS)
    assert folders == {plain} and sorted(tmp_path.rglob("*")) == before
    ptwm_hf.compress_checkpoint(plain, destination, SIX_BITS, data=BATCHES[:2])
    assert not list(tmp_path.rglob(".*"))
    assert sorted(os.listdir(destination)) == sorted(set(os.listdir(plain)) - {"new"})


def test_what_the_class_does_not_load_is_carried_over_and_the_config_stays(plain, tmp_path, cli):  # noqa: F811
    file, out = plain / "model.safetensors", tmp_path / "out"
    extra = {"model.layers.2.eh_proj.weight": t.weights(64, 128), "steps": torch.tensor([7])}
    wide = {"model.norm.weight": torch.linspace(0.1, 1, 64)}
    safetensors.torch.save_file(ptwm_hf.load_file(file) | extra | wide, file, {"format": "pt"})
    config = json.loads((plain / "config.json").read_text()) | {"transformers_version": "4.1", "ours": [1]}
    (plain / "config.json").write_text(json.dumps(config, indent=3))
    (plain / "README.md").write_text("# Mine\n")
    with pytest.warns(UserWarning, match="norm.*dtype"):
        ptwm_hf.compress_checkpoint(plain, out, SIX_BITS, data=BATCHES)
    stored = ptwm_hf.load_file(out / "model.safetensors")
    assert t.all_same({name: stored[name] for name in extra}, extra) and 5.95 <= bits_of(out, build()) <= 6
    real, card = f"{bits_of(out, build()):.2f} bits a parameter", (out / "README.md").read_text()
    assert real in cli("info", out) and real in card and "# Mine" in card
    ptwm_hf.decompress_checkpoint(out, tmp_path / "back")
    assert contents(tmp_path / "back")["config.json"] == contents(plain)["config.json"]


def test_info_gives_the_bits_of_the_model_beside_other_weights(plain, tmp_path, cli):  # noqa: F811
    (plain / "2_Dense").mkdir()
    for name in ("2_Dense/model.safetensors", "model.fp16.safetensors"):
        safetensors.torch.save_file({"weight": t.weights(300, 256)}, plain / name)
    ptwm_hf.compress_checkpoint(plain, out := tmp_path / "out", SIX_BITS, data=BATCHES[:2])
    for name in ("2_Dense/model.safetensors", "model.fp16.safetensors"):
        assert t.all_same(ptwm_hf.load_file(out / name), ptwm_hf.load_file(plain / name))
    assert (
        cli("info", out, "--json")["bits"] == 8 * (out / "model.safetensors").stat().st_size / build().num_parameters()
    )


def test_modules_to_not_convert_takes_the_names_of_the_checkpoint(tmp_path):
    build("moe").save_pretrained(tmp_path / "plain")
    name, parts = "model.layers.0.block_sparse_moe.gate.weight", ["layers.0.block_sparse_moe.gate"]
    config = PtwmConfig(lossy="calibrated", lossy_bits=6, modules_to_not_convert=parts)
    ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small", config, data=BATCHES[:2])
    before, after = (ptwm_hf.load_file(tmp_path / folder / "model.safetensors") for folder in ("plain", "small"))
    assert t.same(after[name], before[name])
    config = PtwmConfig(keep_compressed=True, modules_to_not_convert=["layers.0.block_sparse_moe"])
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=config)
    for model in (loaded, ptwm_hf.compress_model(build("moe"), config)):
        assert [type(layer.mlp.experts.down_proj) is torch.nn.Parameter for layer in model.model.layers] == [
            True,
            False,
        ]


def test_a_model_with_no_forward_pass_is_calibrated_through_its_language_part(tmp_path):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "output_dim": 64}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = TEXT | {"num_key_value_heads": 2, "rope_parameters": rope}
    thinker = {"text_config": text, "audio_config": audio, "vision_config": vision, "vision_start_token_id": 9}
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    (plain := transformers.Qwen2_5OmniForConditionalGeneration(config)).save_pretrained(tmp_path / "plain")
    ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small", SIX_BITS)
    name, stored = "thinker.lm_head.weight", ptwm_hf.load_file(tmp_path / "small/model.safetensors")
    assert 0 < relative_error(stored[name], plain.state_dict()[name]) < 0.1


def test_long_work_reports_its_progress_in_a_log(plain, tmp_path, cli, monkeypatch):  # noqa: F811
    assert "Compressing" not in cli("compress", plain, tmp_path / "short")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    log = cli("compress", plain, tmp_path / "small", "--lossy", "calibrated")
    for line in (
        "Writing text...",
        "Calibrating: 50% after",
        "Rounding: ",
        "Compressing: ",
        "on 256 held-out tokens: KL",
    ):
        assert line in log
    assert cli("decompress", tmp_path / "small", tmp_path / "back", "--quiet") == ""
