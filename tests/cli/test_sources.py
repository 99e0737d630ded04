"""Unusual sources and bases: single shards, links, and the folders of a training run."""

import shutil

import pytest

import ptwm_hf
from tests.support.commands import command
from tests.support.stores import plant, tiny
from tests.support.tensors import all_same

FILE = "model.safetensors"


def test_shards_can_be_converted_one_by_one(tmp_path):
    tiny().save_pretrained(source := tmp_path / "source", max_shard_size="5KB")
    (copy := tmp_path / "copy").mkdir()
    shutil.copy(source / f"{FILE}.index.json", copy)
    for shard in source.glob("*.safetensors"):
        command("compress", shard, copy)
    assert "bit for bit" in command("verify", copy, "--against", source)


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


def test_a_runs_final_model_as_base_is_warned_of(tmp_path):
    run = plant(tmp_path / "run")
    for step in (1, 2):
        plant(run / f"checkpoint-{step}", step)
    warning = "Trainer cannot save a new final model there"
    assert warning in command("compress", run / "checkpoint-1", run / "checkpoint-3", "--base-model", run)
    assert warning in command("compress", run / "checkpoint-2", "--in-place", "--base-model", run)
    assert warning not in command("compress", run / "checkpoint-1", tmp_path / "checkpoint-1", "--base-model", run)


def test_the_anchors_of_a_run_are_not_pushed(hub, tmp_path):
    plant(plant(tmp_path / "run") / "_ptwm-anchors/step-1")
    command("compress", tmp_path / "run", tmp_path / "copy", "--push-to-hub", "me/run")
    assert {name for name in hub.files("me/run") if name.endswith(FILE)} == {FILE}
