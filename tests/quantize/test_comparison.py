"""`compare_models` and `quality` judge any two models."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import ptwm_hf
from ptwm_hf import PtwmConfig, progress
from tests.cli.test_commands import cli  # noqa: F401
from tests.support.calibration import BATCHES, byte_tokenizer
from tests.support.models import TEXT, build


def noisy(model):
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return twin


def test_any_two_modules_have_an_error_and_a_cosine():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout())
    model, x = noisy(plain), torch.randn(6, 8)
    found = ptwm_hf.compare_models(model, plain, x.split(2))
    assert plain.training and (found.kl, found.top1, found.perplexity) == (None, None, None)
    ours, theirs = (each.eval()(x).detach().flatten() for each in (model, plain))
    assert found.relative_error == pytest.approx(float((ours - theirs).norm() / theirs.norm()), rel=1e-4)
    assert found.cosine == pytest.approx(float(torch.cosine_similarity(ours, theirs, 0)), abs=1e-6)


def test_logits_have_a_divergence_in_which_padding_does_not_count():
    plain = build(dtype=torch.float32)
    model, tokens = noisy(plain), BATCHES[0]
    found = ptwm_hf.compare_models(
        model, plain, {"input_ids": tokens, "attention_mask": (torch.arange(32) < 20).expand(4, -1)}
    )
    ours, theirs = (each(tokens[:, :20]).logits.detach().log_softmax(-1) for each in (model, plain))
    assert found.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=1e-3)
    assert found.top1 == pytest.approx(float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()))
    same = ptwm_hf.compare_models(plain, plain)
    assert (same.relative_error, same.kl, same.top1) == (0, 0, 1)


def test_a_model_that_is_not_finite_is_not_called_close():
    plain = torch.nn.Linear(8, 8)
    (model := copy.deepcopy(plain)).bias.data[0] = torch.nan
    assert not ptwm_hf.compare_models(model, plain, torch.ones(2, 8)).relative_error < 1
    with pytest.raises(ValueError, match="no finite"):
        ptwm_hf.compare_models(plain, model, torch.ones(2, 8))


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match=r"shapes \[\[2, 4\]\] and \[\[2, 8\]\]"):
        ptwm_hf.compare_models(torch.nn.Linear(8, 4), torch.nn.Linear(8, 8), torch.ones(2, 8))
    with pytest.raises(ValueError, match="needs data="):
        ptwm_hf.compare_models(build("t5"), build("t5"))
    with pytest.raises(TypeError, match="not str"):
        ptwm_hf.compare_models("folder", build())


@pytest.mark.parametrize("kind", ["encoder", "encoder-decoder"])
def test_quality_judges_other_models_of_text(kind, plain, tmp_path, cli):  # noqa: F811
    model = build("t5") if kind == "encoder-decoder" else transformers.BertModel(transformers.BertConfig(**TEXT))
    source, text = tmp_path / "source", tmp_path / "text"
    model.save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    text.write_text(text.read_text()[:1200])
    cli("compress", source, tmp_path / "small", "--lossy", "calibrated", "--lossy-bits", 6, "--calibration-text", text)
    found = cli("quality", tmp_path / "small", "--against", source, "--text", text, "--tokens", 64, "--json")
    assert 0 < found["relative_error"] < 0.15 and found["cosine"] > 0.98 and found["perplexity"] is None
    assert (found["kl"] is None) == (kind == "encoder")
    assert "--text" in cli("quality", tmp_path / "small", "--against", source, status=1)


def test_a_decoded_load_says_once_how_to_keep_the_model_small(plain, tmp_path, caplog):
    ptwm_hf.compress_checkpoint(plain, tmp_path / "small", PtwmConfig(lossy="rowwise"))
    progress.advise_once.cache_clear()
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=PtwmConfig())
    AutoModelForCausalLM.from_pretrained(tmp_path / "small", quantization_config=PtwmConfig(keep_compressed=True))
    assert "keep_compressed" not in caplog.text
    for _ in range(2):
        AutoModelForCausalLM.from_pretrained(tmp_path / "small")
        ptwm_hf.load_file(tmp_path / "small/model.safetensors")
    assert caplog.text.count("PtwmConfig(keep_compressed=True") == caplog.text.count("load_file(..., keep_") == 1
