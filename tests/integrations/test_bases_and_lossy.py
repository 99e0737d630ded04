"""Checkpoints that store a difference from a base model, and lossy ones, through `from_pretrained`."""

import copy
import json
import shutil

import pytest
import torch
from transformers import AutoModel
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError, limits
from tests.support.files import contents, forged, split
from tests.support.models import HALF_ON_DISK, build, run, same_weights
from tests.support.tensors import METHODS, same, tuned


def fine_tuned(model):
    for name, weight in model.named_parameters():
        if "mlp" in name:
            weight.data = tuned(weight.data)
    return model


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.fixture
def pair(saved, tmp_path):
    """A base, and a fine-tune stored against it."""
    base = shutil.copytree(saved(compress=False), tmp_path / "base")
    fine_tuned(Auto.from_pretrained(base, quantization_config=PtwmConfig(base_model=base))).save_pretrained(
        tmp_path / "tuned"
    )
    return base, tmp_path / "tuned"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("base_is_compressed", [False, True])
def test_differences(saved, tmp_path, method, base_is_compressed):
    base, model = saved(compress=base_is_compressed, max_shard_size="60KB"), fine_tuned(build())
    model.resize_token_embeddings(300)
    model.save_pretrained(tmp_path / "plain")
    ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small", PtwmConfig(method, base_model=base))
    assert size(tmp_path / "small") < 0.4 * size(tmp_path / "plain")
    header, _ = split((tmp_path / "small/model.safetensors").read_bytes())
    assert header["model.layers.0.self_attn.q_proj.weight"]["shape"][0] < 100
    for config in (None, PtwmConfig(keep_compressed=True)):
        assert same_weights(Auto.from_pretrained(tmp_path / "small", quantization_config=config), model)
    piece = ptwm_hf.safe_open(tmp_path / "small/model.safetensors").get_slice("model.layers.1.mlp.up_proj.weight")
    assert same(piece[5:9, 3:], model.model.layers[1].mlp.up_proj.weight[5:9, 3:])
    ptwm_hf.decompress_checkpoint(tmp_path / "small", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "plain")


def test_a_model_without_its_head_finds_its_base(saved, tmp_path):
    model = AutoModel.from_pretrained(saved(), quantization_config=PtwmConfig(base_model=saved()))
    model.save_pretrained(tmp_path)
    assert size(tmp_path) < 8000 and same_weights(AutoModel.from_pretrained(tmp_path), model)


def test_a_base_that_moved(pair, tmp_path):
    base, folder = pair
    config = PtwmConfig(base_model=base.rename(tmp_path / "moved"))
    with pytest.raises(PtwmError, match=f"needs the base model {base}"):
        Auto.from_pretrained(folder)
    assert same_weights(Auto.from_pretrained(folder, quantization_config=config), fine_tuned(build()))
    offloaded = Auto.from_pretrained(
        folder, quantization_config=config, device_map=HALF_ON_DISK, offload_folder=tmp_path / "o"
    )
    with pytest.raises(PtwmError, match="needs the base model"):  # and it leaves the first model alone
        Auto.from_pretrained(folder)
    assert same(run(copy.deepcopy(offloaded)), run(Auto.from_pretrained(folder, quantization_config=config)))


def test_a_different_base(pair, saved):
    base, folder = pair
    for other in (saved(seed=1), saved("gpt2")):
        with pytest.raises(PtwmError, match=f"base model {base}"):
            Auto.from_pretrained(folder, quantization_config=PtwmConfig(base_model=other))


def test_the_base_is_never_overwritten(pair, saved):
    base, folder = pair
    model = Auto.from_pretrained(folder, quantization_config=PtwmConfig(base_model=folder))
    for overwrite in [
        lambda: model.save_pretrained(folder),
        lambda: model.save_pretrained(base),
        lambda: Auto.from_pretrained(folder).save_pretrained(base),
        lambda: ptwm_hf.compress_checkpoint(saved(seed=1), base, PtwmConfig(base_model=base)),
        lambda: ptwm_hf.decompress_checkpoint(folder, base),
    ]:
        with pytest.raises(PtwmError, match="overwrite the base"):
            overwrite()
    assert contents(base) == contents(saved(compress=False))


def test_chains_are_bounded_and_cycles_refused(saved, tmp_path):
    chain = [shutil.copytree(saved(), tmp_path / "0")]
    for number in range(1, limits.BASE_CHAIN + 1):
        chain.append(tmp_path / str(number))
        ptwm_hf.compress_checkpoint(saved(), chain[-1], PtwmConfig(base_model=chain[-2]))
    assert same_weights(Auto.from_pretrained(chain[-1]), build())
    with pytest.raises(PtwmError, match="at most 8"):
        ptwm_hf.compress_checkpoint(saved(), tmp_path / "too long", PtwmConfig(base_model=chain[-1]))
    shutil.copy(chain[2] / "model.safetensors", chain[0])
    with pytest.raises(PtwmError, match="cycle"):
        Auto.from_pretrained(chain[1])


def test_a_base_on_the_hub_is_pinned(hub, saved, tmp_path, monkeypatch):
    commit = hub.commit("me/base", contents(saved()))
    model = fine_tuned(Auto.from_pretrained("me/base", quantization_config=PtwmConfig("rans", base_model="me/base")))
    model.push_to_hub("me/tuned")
    hub.commit("me/base", contents(saved(seed=1)))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved(seed=1), "me/base")  # a folder of that name must not stand in for it
    assert same_weights(Auto.from_pretrained("me/tuned", cache_dir=tmp_path / "empty"), model)
    assert f"me/base@{commit}".encode() in hub.files("me/tuned")["README.md"]


def test_a_local_base_never_travels(hub, pair):
    base, folder = pair
    with pytest.raises(PtwmError, match="only a local folder"):
        Auto.from_pretrained(base, quantization_config=PtwmConfig(base_model=base)).push_to_hub("me/refused")
    assert not hub.branches
    hub.commit("me/by-hand", contents(folder))
    with pytest.raises(PtwmError, match="may not name a local path"):
        Auto.from_pretrained("me/by-hand")
    assert same_weights(
        Auto.from_pretrained("me/by-hand", quantization_config=PtwmConfig(base_model=base)), fine_tuned(build())
    )
    file = folder / "model.safetensors"
    file.write_bytes(forged(file.read_bytes(), base={"weights": "model", "repo": "../base", "revision": "0" * 40}))
    with pytest.raises(PtwmError, match="neither a Hub repo"):
        Auto.from_pretrained(folder)


@pytest.mark.parametrize("mode", ["rowwise", "fixed_point"])
@pytest.mark.parametrize("again", ["no config", "same config", "kept", "changed"])
def test_saving_a_lossy_model_again_adds_no_error(saved, tmp_path, mode, again):
    config = PtwmConfig(lossy=mode, lossy_bits=6)
    source = Auto.from_pretrained(saved("moe"), quantization_config=config)
    source.save_pretrained(tmp_path / "once")
    assert same_weights(source, build("moe")) and size(tmp_path / "once") < 0.75 * size(saved("moe"))
    configs = {"no config": None, "same config": config, "kept": PtwmConfig(keep_compressed=True)}
    once = Auto.from_pretrained(tmp_path / "once", quantization_config=configs.get(again, configs["kept"]))
    assert not same_weights(once, source) and same(once.model.norm.weight, source.model.norm.weight)
    if again == "changed":  # and what has been trained since is not rounded unasked
        with torch.no_grad():
            once.lm_head.weight.copy_(source.lm_head.weight)
    once.save_pretrained(tmp_path / "twice")
    assert same_weights(Auto.from_pretrained(tmp_path / "twice"), once)
    manifest = split((tmp_path / "twice/model.safetensors").read_bytes())[0]["__metadata__"]["ptwm_hf_manifest"]
    assert json.loads(manifest)["lossy"] == {"mode": mode, "bits": 6}
