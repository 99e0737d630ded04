"""Whatever stock transformers loads converts, and stays compressed, with the weights that stock would choose."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import CorruptCheckpointError, PtwmConfig
from ptwm_hf.api import checkpoints
from ptwm_hf.codec.recipe import Recipe
from tests.support.files import contents, is_compressed
from tests.support.models import build, same_weights

SHARDS, INDEX = {"max_shard_size": "60KB"}, "model.safetensors.index.json"


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def edit_index(folder, edit):
    write_index(folder, edit(json.loads((folder / INDEX).read_text())["weight_map"]))


def rename_shards(folder, rename):
    for path in folder.glob("model-*"):
        path.rename(folder / rename(path.name))
    edit_index(folder, lambda homes: {name: rename(file) for name, file in homes.items()})


def as_pickle(folder, other):
    torch.save(load_file(folder / "model.safetensors") | {"epoch": 3}, folder / "pytorch_model.bin")
    shutil.move(folder / "model.safetensors", folder / "value_head.safetensors")
    shutil.copy(next(other.glob("model-*")), folder)


SINGLE = {
    "an index of shards that are gone": lambda folder, other: shutil.copy(other / INDEX, folder),
    "an older sharded model": lambda folder, other: shutil.copytree(other, folder, dirs_exist_ok=True),
    "an index of the one file": lambda folder, _: write_index(folder, {"model.norm.weight": "model.safetensors"}),
    "an index that is not JSON": lambda folder, _: (folder / INDEX).write_text("<html>"),
    "an older pickle": lambda folder, _: torch.save(build(seed=1).state_dict(), folder / "pytorch_model.bin"),
    "a pickle among strays": as_pickle,
    "an empty variant": lambda folder, _: (folder / "model.fp16.safetensors").touch(),
    "a config below that is not one": lambda folder, other: (
        shutil.copytree(other, folder / "x") / "config.json"
    ).write_text("[]"),
    "a config with infinity": lambda folder, _: (path := folder / "config.json").write_text(
        path.read_text().replace("{", '{"limit": [Infinity, NaN],', 1)
    ),
    "a broken link and a pipe": lambda folder, _: ((folder / "a").symlink_to("gone"), os.mkfifo(folder / "b")),
    "a broken model below": lambda folder, other: next(shutil.copytree(other, folder / "x").glob("model-*")).unlink(),
}
SHARDED = {
    "an absent tensor": lambda folder, _: edit_index(folder, lambda homes: homes | {"gone": min(homes.values())}),
    "homes that are wrong": lambda folder, _: edit_index(
        folder, lambda homes: dict(zip(homes, reversed(homes.values()), strict=True))
    ),
    "shards with odd names": lambda folder, _: rename_shards(folder, lambda name: f"./at 12:{name[9:]}"),
    "a shard of an older save": lambda folder, _: save_file(
        {"model.norm.weight": torch.zeros(64)}, folder / "model-00009-of-00009.safetensors"
    ),
}


@pytest.mark.filterwarnings("ignore:.*(left out|Not converted|Copied)")
@pytest.mark.parametrize("case", SINGLE | SHARDED)
def test_folders_that_stock_loads(saved, tmp_path, case):
    folder = shutil.copytree(saved(compress=False, **SHARDS if case in SHARDED else {}), tmp_path / "source")
    (SINGLE | SHARDED)[case](folder, saved(compress=False, seed=1, **SHARDS))
    small = shutil.copytree(saved(seed=2, **{} if case in SHARDED else SHARDS), tmp_path / "small")
    ptwm_hf.compress_checkpoint(folder, small)
    ptwm_hf.decompress_checkpoint(small, tmp_path / "back")
    assert is_compressed(min(small.glob("*-of-*")) if case in SHARDED else small / "model.safetensors")
    for path, config in ((folder, None), (folder, PtwmConfig(keep_compressed=True)), (small, None)):
        assert same_weights(Auto.from_pretrained(path, quantization_config=config), build())
    assert case == "a pickle among strays" or contents(tmp_path / "back") == contents(folder)


def test_damage_that_matters_is_an_error_and_the_rest_a_warning(saved, tmp_path):
    folder = shutil.copytree(saved(compress=False), tmp_path / "source")
    (folder / "extra.safetensors").touch()
    with pytest.warns(UserWarning, match="Not converted.*extra.safetensors.*empty"):
        ptwm_hf.compress_checkpoint(folder, tmp_path / "out")
    for name, content in (("extra", (saved() / "model.safetensors").read_bytes()[:-1]), ("model", b"")):
        (folder / "extra.safetensors").unlink()
        (folder / f"{name}.safetensors").write_bytes(content)
        with pytest.raises(CorruptCheckpointError, match=f"{name}.safetensors"):
            ptwm_hf.decompress_checkpoint(folder, tmp_path / "plain")


def test_a_config_that_names_weights_in_a_subfolder_is_guarded(saved, tmp_path):
    folder = shutil.copytree(saved(compress=False), tmp_path / "source")
    os.renames(folder / "model.safetensors", folder / "w/x.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "w/x.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    ptwm_hf.compress_checkpoint(folder, tmp_path / "small")
    assert "compressed with ptwm" in (tmp_path / "small/config.json").read_text()
    assert same_weights(Auto.from_pretrained(tmp_path / "small"), build())


def test_a_save_removes_shards_that_only_the_old_index_lists(saved, tmp_path):
    folder = shutil.copytree(saved(compress=False, **SHARDS), tmp_path / "model")
    rename_shards(folder, lambda name: name.replace("model-", "model.safetensors-"))
    build().save_pretrained(folder, compress=True)
    assert contents(folder) == contents(saved())


def test_the_summary_counts_every_file_once(saved, tmp_path):
    repo = tmp_path / "cache/models--me--model"
    blobs = shutil.copytree(saved(compress=False), repo / "blobs")
    (blobs / "optimizer.pt").write_bytes(bytes(100_000))
    shutil.copytree(blobs, repo / "snapshots/0", copy_function=os.symlink)
    done = checkpoints.convert(checkpoints.Location(str(repo.parent)), tmp_path / "out", Recipe())
    before, after = (sum(map(len, contents(folder).values())) for folder in (blobs, tmp_path / "out"))
    assert (done.size_before, done.size_after) == (before, after) and after < before
