"""`device_map` plans hold: for the weights as a device keeps them, and for the one that is being decoded."""

import collections

import pytest
import torch
import transformers
from transformers.integrations import accelerate as planner

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.integrations.transformers.kept_weights import SizeEstimates
from ptwm_hf.integrations.transformers.quantizer import PtwmQuantizer
from tests.support import layouts
from tests.support.models import build
from tests.support.tensors import scaled, weights

KEEP = PtwmConfig(keep_compressed=True)


@pytest.mark.parametrize("room", [23.5e9, 34e9, 38e9])
def test_a_plan_leaves_room_for_a_decoded_weight(monkeypatch, room):
    name = "accelerate_max_memory" if hasattr(planner, "accelerate_max_memory") else "get_max_memory"
    monkeypatch.setattr(planner, name, dict)  # two GPUs that need not exist
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.MixtralConfig(), dtype=torch.bfloat16)
    limits, quantizer = {0: int(room), 1: int(room), "cpu": 10**12}, PtwmQuantizer(KEEP, pre_quantized=False)
    parameters, held = dict(model.named_parameters()), collections.Counter()
    for name, place in planner.expand_device_map(
        planner._get_device_map(model, "auto", limits, quantizer), parameters
    ).items():
        held[place] += 0.707 * parameters[name].nbytes
    largest = max(parameter.nbytes for parameter in parameters.values())
    assert max(held[0], held[1]) + largest <= room
    assert ("cpu" in held) == (room < 38e9)


def test_sizes_come_from_the_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    tensors = {
        "normal": weights(256, 256),
        "uneven": scaled(256, 256),
        "pruned": weights(256, 256) * (weights(256, 256, seed=1) > 0),
        "half": weights(256, 256, dtype=torch.float16),
        "single": weights(256, 256, dtype=torch.float32),
        "upcast": weights(256, 256).float(),
    }
    ptwm_hf.save_file(tensors, tmp_path / "x.safetensors")
    shard = ptwm_hf.safe_open(tmp_path / "x.safetensors")._shard
    plan = SizeEstimates(torch.nn.Module(), tensors, [shard])
    for name, tensor in tensors.items():
        held = layouts.for_a_device(tensor).nbytes
        assert 1 <= plan.element_size(name, tensor) * tensor.numel() / held < 1.05, name
    assert plan.element_size("not kept", tensors["normal"]) == 2


@pytest.mark.parametrize(
    ("stored", "config", "loaded", "bits"),
    [
        (torch.bfloat16, False, torch.float32, 11.4),
        (torch.bfloat16, True, torch.float32, 11.4),
        (torch.float16, True, torch.float32, 14.4),
        (torch.float32, True, torch.bfloat16, 11.4),
        (torch.bfloat16, PtwmConfig(lossy="rowwise", lossy_bits=4), torch.bfloat16, 11.4),
    ],
)
def test_sizes_follow_the_file_into_another_dtype(monkeypatch, tmp_path, stored, config, loaded, bits):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    build("llama", stored).save_pretrained(tmp_path, compress=config)
    names = ["model.embed_tokens.weight", "a name that the file lacks"]
    plan = SizeEstimates(torch.nn.Module(), names, [ptwm_hf.safe_open(tmp_path / "model.safetensors")._shard])
    for name in names:
        assert bits <= round(8 * plan.element_size(name, torch.empty(0, dtype=loaded)), 3) < 1.03 * bits


def test_a_load_plans_with_its_own_files(saved, tmp_path):
    """As float32, these weights fit only because the headers show that they were upcast."""
    transformers.AutoModelForCausalLM.from_pretrained(saved("llama"), dtype=torch.float32).save_pretrained(
        tmp_path, compress=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=KEEP, device_map="auto", max_memory={"cpu": 250_000}
    )
    assert not any(parameter.is_meta for parameter in model.parameters())
