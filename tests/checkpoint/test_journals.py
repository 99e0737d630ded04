"""Saves that were killed half way: by earlier releases, or with another program's save after them."""

import errno
import itertools
import json
import os
import shutil

import pytest

import ptwm_hf
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import guard
from ptwm_hf.codec.recipe import Recipe
from tests.support.files import contents
from tests.support.kills import killed_at
from tests.support.stores import holds, is_guarded, plant

AREA = ".ptwm-staging-0123456789abcdef"
SHARD = "model-00001-of-00002.safetensors"


def left_by_a_release(root, state, has_parts):
    """A sharded model of seed 0, over which seed 1 was being saved. Its first old shard has already gone."""
    live, area = plant(root / "live", 0, sharded=True), root / "live" / AREA
    old = sorted(path.name for path in live.glob("model*"))
    ptwm_hf.compress_checkpoint(plant(root / "source", 1), area / "new")
    (area / "blockers").mkdir()
    if has_parts:
        (area / "parts").write_text("[]"), (area / "old").mkdir()
        shutil.copy(live / "config.json", area / "old")
    (live / "config.json").write_bytes(guard.add((live / "config.json").read_bytes(), guard.INTERRUPTED))
    for name in old if state == "cleared" else [SHARD]:
        (live / name).rename(area / "old" / name) if has_parts else (live / name).unlink()
    (area / state).write_text(json.dumps(old))
    return live


@pytest.mark.parametrize(
    ("state", "has_parts", "seed"),
    [("journal", False, 1), ("cleared", False, 1), ("journal", True, 1), ("cleared", True, 1), ("undoing", True, 0)],
)
def test_a_save_by_an_earlier_release_is_finished_or_undone(tmp_path, state, has_parts, seed):
    live = left_by_a_release(tmp_path, state, has_parts)
    assert holds(live, seed) and is_guarded(live) == bool(seed) and not list(live.glob(".*"))


def test_a_save_by_the_first_release_is_never_undone(tmp_path, monkeypatch):
    """It has deleted some of the old files."""
    live, replace = left_by_a_release(tmp_path, "journal", has_parts=False), os.replace

    def stuck(source, target):
        if source.name == "model.safetensors.index.json":
            raise OSError(errno.EBUSY, "Device or resource busy")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(ptwm_hf.CorruptCheckpointError, match="has not finished"):
        patch.setattr(os, "replace", stuck)
        holds(live, 1)
    assert holds(live, 1)


def killed_half_way(original, root, work):
    """Yield a copy of `original` for each step at which a kill of `work` leaves it half saved."""
    work(shutil.copytree(original, root / "whole"))  # so that no child has to import anything
    found = 0
    for step in itertools.count(0, 2):
        folder = shutil.copytree(original, root / str(step))
        assert killed_at(step, lambda folder=folder: work(folder))
        if guard.INTERRUPTED in (folder / "config.json").read_text():
            found += 1
            yield folder
        elif found:
            return


def compress_in_place(folder):
    list(Conversion(Location(str(folder)), Recipe()))


def saved_by_stock(source, folder):
    for path in source.iterdir():
        shutil.copyfile(path, folder / path.name)
        os.utime(folder / path.name, (path.stat().st_mtime + 600,) * 2)


@pytest.mark.parametrize("newer", [None, "v"])
def test_a_later_save_of_one_variant_spares_the_other(tmp_path, newer):
    original = plant(plant(tmp_path / "original", 0), 1, variant="v")
    later = plant(tmp_path / "later", 2, variant=newer)
    for folder in killed_half_way(original, tmp_path, compress_in_place):
        saved_by_stock(later, folder)
        assert holds(folder, 2, newer) and (holds(folder, 0) if newer else holds(folder, 1, "v"))


def test_a_later_save_by_diffusers_stays(tmp_path):
    for seed, name in enumerate(("original", "source", "later")):
        plant(tmp_path / name, seed).joinpath("config.json").write_text('{"_class_name": "UNet"}')
        (tmp_path / name / "model.safetensors").rename(tmp_path / name / "diffusion_pytorch_model.safetensors")
    source = tmp_path / "source"
    for folder in killed_half_way(
        tmp_path / "original", tmp_path, lambda folder: ptwm_hf.compress_checkpoint(source, folder)
    ):
        saved_by_stock(tmp_path / "later", folder)
        ptwm_hf.decompress_checkpoint(folder, folder.with_suffix(".plain"))
        assert contents(folder) == contents(tmp_path / "later")
