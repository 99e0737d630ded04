"""Nobody without the plugin gets random weights: the guard is there, and stays there."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import HfApi
from transformers import AutoConfig, AutoModel

import ptwm_hf
from ptwm_hf.checkpoint import guard
from tests.support.files import contents
from tests.support.models import same_weights

OWN = {"quant_method": "bitsandbytes", "load_in_4bit": True}


@pytest.fixture
def stock():
    """stock(load, folder): the error that `load` raises without the plugin."""

    def error_of(load, folder, **options):
        ptwm_hf.uninstall()
        try:
            with pytest.raises(ValueError) as caught:
                load(folder, ignore_mismatched_sizes=True, **options)
            return str(caught.value)
        finally:
            ptwm_hf.install()

    return error_of


def test_diffusers(tmp_path, stock):
    kind = pytest.importorskip("diffusers").AutoencoderKL
    model, small = kind(block_out_channels=[32]).to(torch.bfloat16), tmp_path / "small"
    model.save_pretrained(tmp_path / "plain")
    ptwm_hf.compress_checkpoint(tmp_path / "plain", small)
    assert guard.COMPRESSED in stock(kind.from_pretrained, small, low_cpu_mem_usage=False)
    ptwm_hf.decompress_checkpoint(small, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "plain")
    loaded = kind.from_pretrained(small, torch_dtype=torch.bfloat16)
    assert same_weights(loaded, model) and "ptwm" not in loaded.to_json_string().replace(str(small), "")
    loaded.save_config(small)
    assert guard.COMPRESSED in stock(kind.from_pretrained, small, low_cpu_mem_usage=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"_class_name": "A"},
        {"_class_name": "A", "model_type": "t2v"},
        {"_class_name": "A", "quantization_config": OWN, "z": 1},
        {"_class_name": "A", "quantization_config": None},
        {"model_type": "a", "transformers_weights": "b.safetensors", "quantization_config": OWN},
    ],
    ids=str,
)
@pytest.mark.parametrize("indent", [None, 4])
def test_the_guard_comes_out_as_if_it_was_never_there(fields, indent):
    text = json.dumps(fields, indent=indent).encode()
    guarded = guard.add(text)
    assert guard.remove(guarded) == text and guard.add(guarded) == guarded
    parsed = json.loads(guarded)
    edited = json.dumps(parsed | {"new": 1}).encode()
    assert guard.remove_from_fields(parsed) == guard.COMPRESSED and parsed == fields
    assert json.loads(guard.remove(edited)) == fields | {"new": 1}


@pytest.mark.parametrize("write", ["save_pretrained", "to_json_file"])
def test_a_config_saved_alone(saved, tmp_path, stock, write):
    small, plain = (shutil.copytree(saved(compress=flag), tmp_path / str(flag)) for flag in (True, False))
    ptwm_hf.save_file({"a": torch.zeros(64, 64)}, plain / "extra.safetensors")
    config = AutoModel.from_pretrained(small).config
    config.note = "edited"
    for folder in (small, plain):
        getattr(config, write)(folder / "config.json" if write == "to_json_file" else folder)
    assert guard.COMPRESSED in stock(AutoModel.from_pretrained, small)
    assert AutoModel.from_pretrained(small).config.note == "edited"
    assert guard.KEY not in (plain / "config.json").read_text()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_config_saved_alone_leaves_a_shared_one_its_guard(saved, tmp_path, link):
    first = shutil.copytree(saved(), tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second", copy_function=link)
    AutoConfig.from_pretrained(second, rms_norm_eps=0.25).save_pretrained(second)
    assert contents(first) == contents(saved())
    assert json.loads((second / "config.json").read_text()).items() >= {
        ("rms_norm_eps", 0.25),
        (guard.KEY, guard.COMPRESSED),
    }


def test_a_local_config_keeps_its_guard_while_it_is_pushed_without(saved, hub, tmp_path, monkeypatch):
    folder, seen = shutil.copytree(saved(), tmp_path / "small"), []
    hub.commit("me/plain", contents(saved(compress=False)))
    commit = HfApi.create_commit

    def create_commit(*arguments, **options):
        seen.append(guard.KEY in (folder / "config.json").read_text())
        return commit(*arguments, **options)

    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr("transformers.utils.hub.create_commit", HfApi().create_commit, raising=False)  # its early way
    config = AutoConfig.from_pretrained(folder, rms_norm_eps=0.25)
    config.save_pretrained(str(folder), push_to_hub=True, repo_id="me/plain")
    pushed = json.loads(hub.files("me/plain")["config.json"])
    assert seen == [True] and guard.KEY not in pushed and pushed["rms_norm_eps"] == 0.25
    assert hub.files("me/plain")["model.safetensors"] == contents(saved(compress=False))["model.safetensors"]


@pytest.mark.parametrize("revision", [None, "new"])
def test_a_config_pushed_alone(saved, hub, revision):
    config = AutoConfig.from_pretrained(saved(), rms_norm_eps=0.25)
    hub.commit("me/small", contents(saved()))
    hub.commit("me/plain", contents(saved(compress=False)))
    for repo in ("me/small", "me/plain", "me/new"):
        config.push_to_hub(repo, revision=revision)
        pushed = json.loads(hub.files(repo, revision or "main")["config.json"])
        assert pushed["rms_norm_eps"] == 0.25 and (guard.KEY in pushed) == (repo == "me/small")
