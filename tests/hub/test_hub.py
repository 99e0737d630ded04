"""Pushing and pulling with the real client, against a loopback Hub."""

import pytest
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from tests.support.commands import command
from tests.support.files import contents, split
from tests.support.models import build, same_weights

CARD = b"---\nlicense: mit\ntags:\n- mine\n---\n# My model\n\nMy own words: \\1 {x}.\n"
OTHERS = {"README.md": CARD, "notes.txt": b"1", "model.fp16.safetensors": b"2", "vae/model.safetensors": b"3"}


@pytest.mark.parametrize("way", ["push_to_hub", "save_pretrained", "command"])
def test_a_push_is_one_commit_that_removes_only_what_it_supersedes(hub, saved, tmp_path, way):
    first = hub.commit("me/model", contents(saved(compress=False, seed=1)) | OTHERS)
    model = Auto.from_pretrained(saved())
    if way == "push_to_hub":
        model.push_to_hub("me/model", max_shard_size="60KB")
    elif way == "save_pretrained":
        model.save_pretrained(tmp_path / "out", push_to_hub=True, repo_id="me/model", max_shard_size="60KB")
    else:
        source = saved(compress=False, max_shard_size="60KB")
        command("compress", source, tmp_path / "out", "--push-to-hub", "me/model")
    files = hub.files("me/model")
    assert len(hub.history) == 1 and set(files) == {*contents(saved(max_shard_size="60KB")), *OTHERS}
    assert all(files[name] == data for name, data in OTHERS.items() if name != "README.md")
    card = ModelCard(files["README.md"].decode())
    assert card.data.tags == ["mine", "ptwm"] and card.data.license == "mit"
    assert card.text.startswith(ModelCard(CARD.decode()).text)
    assert all(
        text in card.text for text in ("import ptwm_hf", '("me/model")', f"{model.num_parameters():,}", "0.18 MB")
    )
    assert same_weights(Auto.from_pretrained("me/model"), model)
    assert same_weights(Auto.from_pretrained("me/model", revision=first), build(seed=1))


def test_pushing_again_compressed_and_plain(hub):
    model = build()
    for _ in range(2):
        model.push_to_hub("me/new", compress=True, max_shard_size="60KB", tags=["x"])
    assert hub.files("me/new")["README.md"].count(b"## Compressed") == 1
    model.push_to_hub("me/new", compress=False)
    files = hub.files("me/new")
    assert sorted(files) == ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    assert not any(b"ptwm" in data for data in files.values())


def test_a_branch_and_then_offline(hub, saved, monkeypatch):
    model = Auto.from_pretrained(saved(), quantization_config=ptwm_hf.PtwmConfig(keep_compressed=True))
    model.push_to_hub("me/model", revision="small")
    assert (
        hub.files("me/model") == {}
        and "ptwm_hf_format" in split(hub.files("me/model", "small")["model.safetensors"])[0]["__metadata__"]
    )
    assert same_weights(Auto.from_pretrained("me/model", revision="small"), build())
    hub.branches.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert same_weights(Auto.from_pretrained("me/model", revision="small"), build())


def test_a_failed_upload_leaves_the_repo(hub, saved):
    before = hub.commit("me/model", contents(saved(compress=False)) | OTHERS)
    hub.refuse_uploads = True
    with pytest.raises(RuntimeError, match="upload"):
        build().push_to_hub("me/model", compress=True, max_shard_size="60KB")
    assert hub.resolve("me/model", "main") == before


def test_the_card_says_when_it_is_lossy(hub, saved):
    Auto.from_pretrained(saved(), quantization_config=ptwm_hf.PtwmConfig(lossy="rowwise", lossy_bits=4)).push_to_hub(
        "me/m"
    )
    assert b"**Lossy:** matrices were rounded (`rowwise`, 4 bits)" in hub.files("me/m")["README.md"]


def test_a_hub_id_downloads_only_what_is_needed(hub, saved, tmp_path):
    needed = contents(saved(compress=False, max_shard_size="60KB")) | {"tokenizer.json": b"{}"}
    hub.commit("me/model", needed | {"pytorch_model.bin": b"1", "tf_model.h5": b"2", "onnx/model.onnx": b"3"})
    ptwm_hf.compress_checkpoint("me/model", tmp_path / "small")
    ptwm_hf.decompress_checkpoint(tmp_path / "small", tmp_path / "back")
    assert contents(tmp_path / "back") == needed and {name for name, _ in hub.served} == set(needed)
    with pytest.raises(ptwm_hf.PtwmError, match="me/absent: no such"):
        ptwm_hf.compress_checkpoint("me/absent", tmp_path / "nothing")
