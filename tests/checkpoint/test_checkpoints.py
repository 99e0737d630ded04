"""Whole folders compress, and come back as they were."""

import json
import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, UnsupportedFormatError
from tests.support.files import contents, is_compressed, split
from tests.support.models import build, same_weights

SHARDS = {"max_shard_size": "60KB"}


def test_subfolders_variants_and_other_files(saved, tmp_path):
    source = shutil.copytree(saved(compress=False, **SHARDS), tmp_path / "my modèle")
    shutil.copytree(saved("gpt2", compress=False, variant="v2", **SHARDS), source / "part")
    (source / "training_args.bin").write_bytes(b"\x80\x02 not weights")
    (source / "part/loop").symlink_to(source)
    ptwm_hf.compress_checkpoint(f"{source}/", tmp_path / "once")
    ptwm_hf.compress_checkpoint(tmp_path / "once", tmp_path / "twice", PtwmConfig("RANS"))
    ptwm_hf.decompress_checkpoint(tmp_path / "twice", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(source)
    assert all(map(is_compressed, (tmp_path / "twice").rglob("*.safetensors")))
    assert same_weights(Auto.from_pretrained(tmp_path / "twice"), build())
    assert same_weights(Auto.from_pretrained(tmp_path / "once", subfolder="part", variant="v2"), build("gpt2"))


@pytest.mark.parametrize(
    "edit", [lambda b: b.replace(b"\n", b"\r\n"), lambda b: b"\xef\xbb\xbf" + b, lambda b: b.replace(b"\n", b"")]
)
def test_json_as_other_editors_save_it(saved, tmp_path, edit):
    source = shutil.copytree(saved(compress=False, **SHARDS), tmp_path / "source")
    for name in ("config.json", "model.safetensors.index.json"):
        (source / name).write_bytes(edit((source / name).read_bytes()))
    ptwm_hf.compress_checkpoint(source, tmp_path / "small")
    ptwm_hf.decompress_checkpoint(tmp_path / "small", tmp_path / "back")
    assert same_weights(Auto.from_pretrained(tmp_path / "small"), build())
    assert contents(tmp_path / "back") == contents(source)


def test_a_config_that_names_its_own_weight_file(saved, tmp_path):
    source = shutil.copytree(saved(compress=False), tmp_path / "source")
    (source / "model.safetensors").rename(source / "custom.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"transformers_weights": "custom.safetensors"}
    (source / "config.json").write_text(json.dumps(config))
    ptwm_hf.compress_checkpoint(source, tmp_path / "small")
    ptwm_hf.decompress_checkpoint(tmp_path / "small", tmp_path / "back")
    assert same_weights(Auto.from_pretrained(tmp_path / "small"), build())
    assert json.loads((tmp_path / "back/config.json").read_text()) == config


def test_home_a_read_only_source_and_a_destination_inside_it(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("PTWM_HF_CACHE", str(ptwm_hf.codec.native.cache.directory()))
    monkeypatch.setenv("HOME", str(tmp_path))
    source = shutil.copytree(saved(compress=False), tmp_path / "source")
    for path in source.iterdir():
        path.chmod(0o444)
    for _ in range(2):
        ptwm_hf.compress_checkpoint("~/source", "~/source/small")
    assert sorted(os.listdir(source / "small")) == sorted(os.listdir(saved(compress=False)))
    assert (source / "small/config.json").stat().st_mode & 0o200


def test_the_true_parameter_count_is_recorded(saved, tmp_path):
    count = build().num_parameters()
    ptwm_hf.compress_checkpoint(saved(compress=False), tmp_path)
    for folder in (saved(), tmp_path):
        assert split((folder / "model.safetensors").read_bytes())[0]["__metadata__"]["total_parameters"] == str(count)
    assert (
        json.loads((saved(**SHARDS) / "model.safetensors.index.json").read_text())["metadata"]["total_parameters"]
        == count
    )


@pytest.mark.parametrize("sharded", [False, True])
def test_a_pickled_checkpoint_converts(tmp_path, sharded):
    model, source = build(), tmp_path / "source"
    model.config.save_pretrained(source)
    state = model.state_dict()
    homes = {
        n: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" if sharded else "pytorch_model.bin"
        for i, n in enumerate(state)
    }
    for file in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == file}, source / file)
    if sharded:
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    ptwm_hf.compress_checkpoint(source, tmp_path / "small")
    assert not list((tmp_path / "small").glob("pytorch*"))
    assert same_weights(Auto.from_pretrained(tmp_path / "small", dtype=torch.bfloat16), model)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"w": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedFormatError, match="weights_only"):
        ptwm_hf.compress_checkpoint(tmp_path, tmp_path / "out")
    assert os.listdir(tmp_path) == ["pytorch_model.bin"]


@pytest.mark.parametrize(("file", "cause"), [("notes.txt", "no weights"), ("model.gguf", "GGUF")])
def test_a_folder_without_weights(tmp_path, file, cause):
    (tmp_path / file).touch()
    with pytest.raises(UnsupportedFormatError, match=cause):
        ptwm_hf.compress_checkpoint(tmp_path, tmp_path / "out")
