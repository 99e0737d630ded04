"""The model card speaks for every compressed file of the repo."""

import shutil

import pytest

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.hub.publishing import Push
from tests.support.commands import command
from tests.support.stores import plant, tiny

LOSSY = PtwmConfig(lossy="rowwise", lossy_bits=4)


def push(hub, folder):
    Push("me/pipeline").upload(folder, Folder(folder).names())
    return hub.files("me/pipeline")["README.md"].decode()


@pytest.mark.parametrize("rounded", ["a", "z"])
def test_one_lossy_component_makes_a_pipeline_lossy(hub, tmp_path, rounded):
    for name in "az":
        tiny().save_pretrained(tmp_path / "p" / name, compress=LOSSY if name == rounded else PtwmConfig("rans"))
    card = push(hub, tmp_path / "p")
    assert f"rounded in `{rounded}/model` (`rowwise`, 4 bits)" in card and "lossless" not in card
    assert "`huffman`, `rans`" in card and command("info", tmp_path / "p" / rounded, "--json")["lossy"] == "rowwise"


def test_a_component_that_is_pushed_alone(hub, tmp_path):
    def push_component(name, compress):
        shutil.rmtree(tmp_path / "p", ignore_errors=True)
        tiny().save_pretrained(tmp_path / "p" / name, compress=compress, max_shard_size="5KB")
        return push(hub, tmp_path / "p")

    push_component("unet", LOSSY)
    assert all("**Lossy:**" in push_component("vae", compress) for compress in (True, False))
    assert "It is lossless" in push_component("unet", True) and "ptwm" not in push_component("unet", False)


def test_names_stay_text(hub, tmp_path):
    tiny().save_pretrained(tmp_path / "p/`<img src=x>`", compress=LOSSY)
    tiny().save_pretrained(tmp_path / "p/vae", compress=True)
    assert "`??img src?x??/model`" in push(hub, tmp_path / "p")


def test_a_difference_whose_local_base_is_gone_is_not_pushed(hub, tmp_path):
    ptwm_hf.compress_checkpoint(base := plant(tmp_path / "base"), tmp_path / "p/unet", PtwmConfig(base_model=base))
    tiny().save_pretrained(tmp_path / "p/a", compress=True)
    (tmp_path / "p/model_index.json").write_text("{}")
    shutil.rmtree(base)
    with pytest.raises(PtwmError, match="only a local folder"):
        push(hub, tmp_path / "p")
    assert not hub.history and command("info", tmp_path / "p", "--json")["base_model"] == str(base)
