"""`--in-place` looks at each file a fixed number of times, however many there are."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import disk
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.hub import cache
from tests.support.stores import cached, into_cache, plant


def single_files(folder, count):
    plant(folder)
    for number in range(count):
        save_file({"w": torch.full((16, 16), float(number))}, folder / f"model_{number}.safetensors")
    return folder


def sharded_sets(folder, count):
    for number in range(count):
        for file in plant(folder / "new", number, sharded=True, config=False).iterdir():
            renamed = file.replace(folder / file.name.replace("model", f"set{number}"))
            if file.suffix == ".json":
                renamed.write_text(renamed.read_text().replace("model", f"set{number}"))


def repos_in_one_store(root, count):
    (root / "disk").mkdir(parents=True)
    for number in range(count):
        blobs = cached(root, number, number % 2).parents[1] / "blobs"
        shutil.copytree(blobs, root / "disk", dirs_exist_ok=True), shutil.rmtree(blobs), blobs.symlink_to(root / "disk")


LAYOUTS = {
    "files in a folder": single_files,
    "sharded sets in a folder": sharded_sets,
    "checkpoints of a run": lambda root, count: [plant(root / f"checkpoint-{number}") for number in range(count)],
    "files in a snapshot": lambda root, count: into_cache(root, "model", single_files(root / "new", count)),
    "revisions": lambda root, count: [cached(root, "model", number, chr(97 + number)) for number in range(count)],
    "repos": lambda root, count: [cached(root, number, number % 2) for number in range(count)],
    "repos in one store": repos_in_one_store,
}


def looks_at_files(root, monkeypatch):
    """How many names are listed or looked up, there and back."""
    looks = [0]

    def counted(original, size):
        def call(*arguments, **options):
            looks[0] += size(*arguments[:1])
            return original(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        listdir = os.listdir
        for name in ("stat", "lstat", "readlink"):
            patch.setattr(os, name, counted(getattr(os, name), lambda path: 1))
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, counted(getattr(os, name), lambda path: len(listdir(path))))
        for recipe in (Recipe(), None):
            outcomes = list(Conversion(Location(str(root)), recipe))
            assert all(outcome.is_changed and not outcome.failures for outcome in outcomes)
    return looks[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_further_file_costs_the_same(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(cache, "_FEW_LINKS", 0)
    monkeypatch.setattr(disk, "flush", lambda path: None)
    totals = []
    for count in (4, 12, 20):
        LAYOUTS[layout](root := tmp_path / f"{count:02}", count)
        totals.append(looks_at_files(root, monkeypatch))
    assert totals[2] - totals[1] <= totals[1] - totals[0] + 20, totals
