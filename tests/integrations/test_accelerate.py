"""Offloading and Accelerate's own loaders, each against the same run on the plain checkpoint."""

import shutil

import accelerate
import pytest
import torch
import transformers
from transformers import AutoConfig
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from tests.support.files import is_compressed
from tests.support.models import HALF_ON_DISK, build, run, same_weights
from tests.support.tensors import same

SHARDS = {"max_shard_size": "60KB"}
CONFIGS = [None, PtwmConfig(keep_compressed=True)]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", ["llama", "moe"])
def test_disk_offload_and_saving_it(saved, tmp_path, name, config):
    options = {"device_map": HALF_ON_DISK, "offload_folder": tmp_path / "offload"}
    model = Auto.from_pretrained(saved(name, **SHARDS), quantization_config=config, **options)
    plain = Auto.from_pretrained(saved(name, compress=False))
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta and same(run(model), run(plain))
    assert not [path for path in (tmp_path / "offload").iterdir() if "self_attn" in path.name]
    # transformers 5.0 cannot split offloaded experts again, in a plain model either.
    model.save_pretrained(tmp_path / "again", save_original_format=not transformers.__version__.startswith("5.0."))
    assert is_compressed(tmp_path / "again/model.safetensors")
    assert same_weights(Auto.from_pretrained(tmp_path / "again"), plain)


def test_saving_over_the_folder_that_weights_are_offloaded_to(saved, tmp_path):
    folder = shutil.copytree(saved(**SHARDS), tmp_path / "model")
    model = Auto.from_pretrained(folder, device_map=HALF_ON_DISK)
    before = run(model)
    model.save_pretrained(folder)
    assert same(run(model), before)


def test_planning_by_max_memory(saved, tmp_path):
    plain = Auto.from_pretrained(saved("moe", compress=False))
    options = {
        "device_map": "auto",
        "offload_folder": tmp_path,
        "max_memory": {"cpu": int(0.85 * plain.get_memory_footprint())},
    }
    decoded, kept = (Auto.from_pretrained(saved("moe"), quantization_config=config, **options) for config in CONFIGS)
    assert "disk" in decoded.hf_device_map.values() and not any(weight.is_meta for weight in kept.parameters())
    assert same(run(decoded), run(plain)) and same(run(kept), run(plain))


@pytest.mark.parametrize("config", CONFIGS)
def test_cpu_offload(saved, config):
    model = accelerate.cpu_offload(Auto.from_pretrained(saved(), quantization_config=config), "cpu")
    expected = run(Auto.from_pretrained(saved(compress=False)))
    assert model.lm_head.weight.is_meta and same(run(model), expected) and same(run(model), expected)
    assert same(run(ptwm_hf.decompress_model(model)), expected)


@pytest.mark.parametrize("options", [{}, SHARDS])
def test_load_checkpoint_and_dispatch(saved, tmp_path, options):
    def load(folder):
        with accelerate.init_empty_weights():
            model = Auto.from_config(AutoConfig.from_pretrained(folder))
        model.tie_weights()
        return accelerate.load_checkpoint_and_dispatch(
            model, str(folder), HALF_ON_DISK, offload_folder=tmp_path / folder.name
        )

    assert same(run(load(saved(**options))), run(load(saved(compress=False, **options))))


@pytest.mark.parametrize("config", CONFIGS)
def test_save_state_and_load_state(saved, tmp_path, config):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(Auto.from_pretrained(saved("moe"), quantization_config=config))
    accelerator.save_state(tmp_path / "plain")
    ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small")
    with torch.no_grad():
        model.lm_head.weight.zero_()
    accelerator.load_state(tmp_path / "small")
    assert same_weights(model, build("moe"))
