"""A difference finds its base, and never loses it unnoticed. `compress=` says how to save."""

import json
import os
import resource
import shutil
import weakref

import psutil
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM as Auto
from transformers import Trainer, TrainingArguments

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.api import files
from ptwm_hf.api.checkpoints import Location
from tests.support.files import contents
from tests.support.models import TOKENS, build, same_weights
from tests.support.tensors import same


def manifest(folder):
    return Location(str(folder)).open().shards[0].manifest


def chain(root, places, seed=0):
    """Models that differ in one tensor, each stored against the one before. Returns the last."""
    model, base = build(), None
    for number, place in enumerate(places):
        model.model.layers[1].mlp.up_proj.weight.data[number] += 1 + seed
        model.save_pretrained(root / place, compress=PtwmConfig(base_model=base))
        base = root / place
    return model


@pytest.mark.parametrize("places", [("v0", "v1", "v2"), ("a/final", "b/final", "b/c/d/final"), ("", "later")], ids=str)
@pytest.mark.parametrize("old_place", ["empty", "reused"])
def test_a_folder_that_holds_a_chain_can_move(tmp_path, places, old_place):
    model = chain(tmp_path / "run", places)
    os.renames(tmp_path / "run", tmp_path / "far/away")
    if old_place == "reused":
        chain(tmp_path / "run", places, seed=1)
    assert same_weights(Auto.from_pretrained(tmp_path / "far/away" / places[-1]), model)
    with pytest.raises(PtwmError, match="overwrite the base"):
        ptwm_hf.decompress_checkpoint(tmp_path / "far/away" / places[-1], tmp_path / "far/away" / places[0])


@pytest.mark.parametrize(("shards", "limit"), [(40, 400), (60, 60)], ids=["linear", "past the limit"])
def test_open_files(tmp_path, shards, limit):
    homes = {f"w{number}": f"model-{number:05}-of-{shards:05}.safetensors" for number in range(shards)}
    weight = torch.randn(32, 32).bfloat16()
    (plain := tmp_path / "plain").mkdir()
    for name, file in homes.items():
        save_file({name: weight}, plain / file)
    (plain / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    before, limits = psutil.Process().num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + limit, limits[1]))
    try:
        ptwm_hf.compress_checkpoint(plain, tmp_path / "small", PtwmConfig(base_model=plain))
        (model,) = Location(str(tmp_path / "small")).open().models
        assert all(same(model.counterpart(name).tensor(), weight) for name in homes)
        assert psutil.Process().num_fds() - before <= 2 * shards
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_rotation_leaves_readable_checkpoints(saved, tmp_path):
    def train(model, steps, resume=None):
        options = {"save_steps": 1, "save_total_limit": 2, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        trainer = Trainer(model, TrainingArguments(tmp_path / "run", max_steps=steps, **options), train_dataset=data)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    data, last = [{"input_ids": row, "labels": row} for row in TOKENS], tmp_path / "run/checkpoint-1"
    train(Auto.from_pretrained(saved()), 1)
    with pytest.warns(UserWarning, match="cannot be read without .*checkpoint-1"):
        build().save_pretrained(tmp_path / "elsewhere", compress=PtwmConfig(base_model=last))
    with pytest.warns(UserWarning, match="Saving whole"):
        trainer = train(Auto.from_pretrained(last, quantization_config=PtwmConfig(base_model=last)), 3, last)
        trainer.save_model(tmp_path / "final")
    assert not last.exists() and manifest(tmp_path / "run/checkpoint-2").base is None
    assert all(
        same_weights(Auto.from_pretrained(tmp_path / name), trainer.model) for name in ("run/checkpoint-3", "final")
    )


@pytest.mark.parametrize("base", ["run/checkpoint-0/model", "links", "difference", "run"])
def test_a_base_that_leads_into_the_run(saved, tmp_path, base):
    inside = shutil.copytree(saved(), tmp_path / "run/checkpoint-0/model")
    shutil.copytree(inside, tmp_path / "links", copy_function=os.symlink)
    ptwm_hf.compress_checkpoint(saved(), tmp_path / "difference", PtwmConfig(base_model=inside))
    with pytest.warns(UserWarning, match="Saving whole"):
        build().save_pretrained(tmp_path / "run/checkpoint-1", compress=PtwmConfig(base_model=tmp_path / base))
    assert manifest(tmp_path / "run/checkpoint-1").base is None


def test_compress_takes_a_config(hub, saved, tmp_path):
    model = Auto.from_pretrained(saved(), quantization_config=PtwmConfig(base_model=saved(seed=1)))
    model.save_pretrained(
        tmp_path / "a", compress=PtwmConfig("rans", base_model=saved(), lossy="rowwise", lossy_bits=5)
    )
    model.save_pretrained(tmp_path / "b")
    model.push_to_hub("me/model", compress=PtwmConfig("rans"))
    found = [manifest(place) for place in (tmp_path / "a", tmp_path / "b", "me/model")]
    assert [(m.recipe.method, m.recipe.lossy, m.base and m.base.path) for m in found] == [
        ("rans", "rowwise", str(saved())),
        ("huffman", None, str(saved(seed=1))),
        ("rans", None, None),
    ]


@pytest.mark.parametrize("value", ["rans", 1, 0, {"method": "rans"}, PtwmConfig])
def test_compress_refuses_anything_else(hub, tmp_path, value):
    for save in (build().save_pretrained, build().push_to_hub):
        with pytest.raises(TypeError, match="compress must be"):
            save(str(tmp_path / "out"), compress=value)
    assert not hub.requests and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_a_kept_model_saves_plain_one_tensor_at_a_time(saved, tmp_path, monkeypatch, name):
    model = Auto.from_pretrained(saved(name), quantization_config=PtwmConfig(keep_compressed=True))
    bytes_of, decoded, most = files.bytes_of, [], []

    def counting(tensor):
        decoded.append(weakref.ref(data := bytes_of(tensor)))
        most.append(sum(array() is not None for array in decoded))
        return data

    monkeypatch.setattr(files, "bytes_of", counting)
    model.save_pretrained(tmp_path, compress=False)
    assert (
        set(most) == {1}
        and contents(tmp_path)["model.safetensors"] == contents(saved(name, False))["model.safetensors"]
    )
