"""What would spoil a calibrated model is handled, warned of or refused; and a size is met or refused."""

import copy
import re
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.api.files import open_shard
from ptwm_hf.hub import publishing
from tests.cli.test_commands import cli  # noqa: F401
from tests.support import tensors as t
from tests.support.calibration import BATCHES, bits_of, manifest_of, relative_error
from tests.support.models import TEXT, TOKENS, VISION, build, same_weights

FOUR_BITS = PtwmConfig(lossy="calibrated", lossy_bits=4.0)


def network():
    torch.manual_seed(0)
    layers = nn.Linear(64, 128), nn.LayerNorm(128), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64)
    return nn.Sequential(*layers), list(torch.randn(5, 300, 64))


def loss_of(plain, data, unseen, bits=5):
    return ptwm_hf.compare_models(ptwm_hf.quantize_model(copy.deepcopy(plain), bits, data), plain, [unseen])


@pytest.mark.parametrize("route", ["in memory", "from files"])
def test_weights_that_the_forward_pass_rescales_are_stored_as_they_were(route, tmp_path):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=256, hidden_size=32, num_hidden_layers=2, rescale_every=1)
    plain = transformers.RwkvForCausalLM(config).eval()
    for weight in plain.parameters():
        if weight.dim() == 2:
            weight.data.normal_(std=0.2)
    plain.save_pretrained(tmp_path / "plain")
    with pytest.warns(UserWarning, match=r"forward pass changes 'rwkv\.blocks\.1"):
        if route == "in memory":
            ptwm_hf.quantize_model(copy.deepcopy(plain), 8, [TOKENS, TOKENS + 9]).save_pretrained(tmp_path / "small")
        else:
            lossy = PtwmConfig(lossy="calibrated", lossy_bits=8)
            ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small", lossy, data=[TOKENS, TOKENS + 9])
    model = transformers.RwkvForCausalLM.from_pretrained(tmp_path / "small")
    assert max(map(relative_error, model.rwkv.blocks[1].parameters(), plain.rwkv.blocks[1].parameters())) < 0.25


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e5, 1e12])
def test_one_bad_input_costs_nothing(value):
    plain, (unseen, *data) = network()
    clean = loss_of(plain, data, unseen).relative_error
    data[0][3, 5] = value
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert loss_of(plain, data, unseen).relative_error < 1.15 * clean
    assert any("not finite in 1 of 3 batches" in str(one.message) for one in told) == (not value < torch.inf)


def test_a_token_that_overflows_float16_is_left_out(tmp_path):
    model, data = build(dtype=torch.float16), [tokens.clamp(min=8) for tokens in BATCHES]
    data[0][0, -1], mlp = 7, model.model.layers[1].mlp
    model.model.embed_tokens.weight.data[7, 3] = 1
    mlp.gate_proj.weight.data[0, 3] = mlp.up_proj.weight.data[0, 3] = 40
    with pytest.warns(UserWarning, match="not finite in 1 of 3 batches"):
        ptwm_hf.quantize_model(model, 5, data).save_pretrained(tmp_path)
    assert 4.95 <= bits_of(tmp_path, model) <= 5


def test_data_on_which_nothing_is_finite_is_refused():
    model, data = network()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="nothing to calibrate on"):
        ptwm_hf.quantize_model(model, 5, [x * torch.nan for x in data])
    assert same_weights(model, before)


def test_an_untrained_token_costs_nothing():
    plain = build(dtype=torch.float32)
    plain.model.embed_tokens.weight.data[:3] *= 1e-6
    unseen, *data = (tokens.clone() for tokens in BATCHES)
    clean = loss_of(plain, data, unseen, 4).kl
    data[0][:, 0] = 0
    assert loss_of(plain, data, unseen, 4).kl < 1.2 * clean


def test_a_weight_that_is_not_finite_stays_exact_and_the_size_is_met_or_refused(tmp_path):
    model, data = network()
    model.bfloat16()[0].weight.data[2, 3] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"3 bits is too few.*keep '0\.weight' exact"):
        ptwm_hf.quantize_model(model, 3, data)
    with pytest.warns(UserWarning, match=r"keep '0\.weight' exact"):
        ptwm_hf.save_file(ptwm_hf.quantize_model(model, 7, data).state_dict(), tmp_path / "file")
    assert t.same(model[0].weight, before[0].weight) and not t.same(model[2].weight, before[2].weight)
    assert 8 * (tmp_path / "file").stat().st_size <= 7 * sum(weight.numel() for weight in model.parameters())


def test_the_loss_on_held_out_data_is_reported(caplog):
    plain, data = network()
    with caplog.at_level("INFO", "ptwm_hf"), warnings.catch_warnings(action="error"):
        model = ptwm_hf.quantize_model(copy.deepcopy(plain), 4, data[:3])
    reported = re.search(r"Loss at 4 bits, on 1 held-out batch.*relative error ([\d.]+)", caplog.text)[1]
    assert float(reported) == pytest.approx(relative_error(model(data[1]), plain(data[1])), abs=1e-4)
    data[1] *= 2  # it was not calibrated on
    assert same_weights(ptwm_hf.quantize_model(copy.deepcopy(plain), 4, data[:3]), model)


def test_a_result_that_is_far_worse_than_its_size_is_warned_of():
    model, data = network()
    model.register_forward_hook(lambda module, inputs, output: (output * 1000).sin())
    with pytest.warns(UserWarning, match="far worse than 6 bits should give"):
        ptwm_hf.quantize_model(model, 6, data)


class Detector(nn.Module):
    """Only its boxes depend on `hidden`, and far more on that layer's first 16 outputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.classes, self.hidden, self.boxes = nn.Linear(64, 64), nn.Linear(64, 128), nn.Linear(128, 8)
        self.boxes.weight.data[:, :16] *= 30

    def forward(self, x):
        return {"logits": self.classes(x), "boxes": self.boxes(self.hidden(x)), "loss": x.sum()}


def test_outputs_beside_the_logits_are_calibrated_for_and_checked():
    plain, data = Detector(), torch.randn(2, 600, 64).unbind()
    model = ptwm_hf.quantize_model(Detector(), 5, data)
    errors = (model.hidden.weight - plain.hidden.weight).norm(dim=1)
    assert errors[:16].max() < 0.5 * errors[16:].min()
    plain.boxes.register_forward_hook(lambda module, inputs, output: output + 5 * (output.detach() * 1000).sin())
    found = ptwm_hf.compare_models(Detector(), plain, data)
    assert found.kl == 0 and found.relative_error > 0.5
    with pytest.warns(UserWarning, match="far worse than 6 bits.*beside the logits"):
        ptwm_hf.quantize_model(plain, 6, data)


def test_after_a_merge_a_size_is_met_or_refused_and_the_real_one_is_shown(tmp_path, cli):  # noqa: F811
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = ptwm_hf.quantize_model(build(), 4, BATCHES)
    model.save_pretrained(tmp_path, compress=FOUR_BITS)
    before = (tmp_path / "model.safetensors").read_bytes()
    model = peft.get_peft_model(model, adapter).merge_and_unload()
    with pytest.raises(PtwmError, match=r"bits a parameter, not 4\. Nothing was saved"):
        model.save_pretrained(tmp_path, compress=FOUR_BITS)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    with pytest.warns(UserWarning, match="as by a merge"):
        model.save_pretrained(tmp_path)
    real = f"{bits_of(tmp_path, model):.2f} bits a parameter"
    text = publishing.updated_card(
        "", "me/model", {"model.safetensors": open_shard(tmp_path / "model.safetensors")}, [], None
    )
    assert bits_of(tmp_path, model) > 8 and real in cli("info", tmp_path) and real in text
    with pytest.warns(UserWarning, match="rounded before"):
        ptwm_hf.quantize_model(model, 4, BATCHES).save_pretrained(tmp_path, compress=FOUR_BITS)
    assert bits_of(tmp_path, model) <= 4


@pytest.mark.parametrize("part", ["model.language_model", "model.language_model.layers.0.mlp"])
def test_a_model_that_was_rounded_in_part_saves_small(part, tmp_path):
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=dict(VISION), text_config=dict(TEXT), image_token_index=255)
    model = transformers.LlavaForConditionalGeneration(config).bfloat16()
    model.save_pretrained(tmp_path / "exact", compress=True)
    rounded = model.get_submodule(part)
    ptwm_hf.quantize_model(rounded, 4, torch.randn(999, 64) if part.endswith("mlp") else BATCHES)
    model.save_pretrained(tmp_path / "small")
    share = sum(weight.numel() for weight in rounded.parameters()) / model.num_parameters()
    assert bits_of(tmp_path / "small", model) < bits_of(tmp_path / "exact", model) - 6 * share
    assert manifest_of(tmp_path / "small")["lossy"]["mode"] == "calibrated"
    reloaded = type(model).from_pretrained(tmp_path / "small")
    assert same_weights(reloaded, model)
    for each in (model, reloaded):
        with pytest.raises(PtwmError, match="Only a part of this model is calibrated"):
            each.save_pretrained(tmp_path / "small", compress=FOUR_BITS)


def test_lossy_bits_alone_warns_but_a_stored_config_does_not():
    for bits in (4, 8):
        with pytest.warns(UserWarning, match=f"lossy_bits={bits} does nothing without lossy="):
            PtwmConfig(lossy_bits=bits)
    with warnings.catch_warnings(action="error"):
        assert PtwmConfig.from_dict(PtwmConfig().to_dict()).lossy is None


def test_a_row_that_is_too_long_is_refused_by_its_limit():
    with pytest.raises(ValueError, match="at most 16,777,216 elements"):
        ptwm_hf.quantize_tensor(torch.zeros(1, 1).expand(1, 2**24 + 8), 8)
