"""What a command is given is what it uses: it hides no other weights, and follows or names each link."""

import shutil

import pytest

import ptwm_hf
from tests.support.commands import command
from tests.support.stores import plant, state, tiny
from tests.support.tensors import all_same

FILE = "model.safetensors"


@pytest.mark.parametrize("name", ["", FILE])
def test_a_file_does_not_hide_the_shards_in_its_folder(tmp_path, name):
    source, other = plant(tmp_path / "source"), tmp_path / "other"
    tiny(1).save_pretrained(other, max_shard_size="5KB")
    before = state(other)
    assert "in place of" in command("compress", source / FILE, other / name, status=1) and state(other) == before
    command("compress", source / FILE, other / name, "--force")
    assert (other / FILE).exists()


def test_shards_can_be_converted_one_by_one(tmp_path):
    tiny().save_pretrained(source := tmp_path / "source", max_shard_size="5KB")
    (copy := tmp_path / "copy").mkdir()
    shutil.copy(source / f"{FILE}.index.json", copy)
    for shard in source.glob("*.safetensors"):
        command("compress", shard, copy)
    assert "bit for bit" in command("verify", copy, "--against", source)


@pytest.mark.parametrize("name", ["config.json", f"{FILE}.index.json"])
def test_weights_never_take_the_name_of_a_config_or_index(tmp_path, name):
    before = state(model := plant(tmp_path / "model"))
    assert "not of weights" in command("compress", model / FILE, model / name, "--force", status=1)
    assert state(model) == before


@pytest.mark.parametrize("inside", ["", FILE])
def test_a_difference_outlives_the_link_that_named_its_base(tmp_path, inside):
    first, second, tuned = (plant(tmp_path / name, seed) for seed, name in enumerate(["v1", "v2", "tuned"]))
    expected, latest = ptwm_hf.load_file(tuned / FILE), tmp_path / f"latest{inside}"
    latest.symlink_to(first / inside)
    command("compress", tuned, "--in-place", "--base-model", latest)
    latest.unlink(), latest.symlink_to(second / inside)
    assert command("info", tuned, "--json")["base_model"] == str(first / inside)
    assert all_same(ptwm_hf.load_file(tuned / FILE), expected)


def test_a_folder_of_links_says_why_it_has_no_models(tmp_path):
    (links := tmp_path / "links").mkdir()
    (links / "model").symlink_to(plant(tmp_path / "model"))
    assert f"not followed; give {links / 'model'}" in command("compress", links, "--in-place", status=1)
    assert "1 of 1" in command("compress", links / "model", "--in-place")
