"""Files by the ptwm and ZipNN packages load exactly, or name the extra that they need."""

import importlib.util
import shutil
import sys

import pytest
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from tests.support.files import ROOT, damage
from tests.support.models import same_weights

FOREIGN = ROOT / "tests/foreign"
LAYOUTS = ["ptwm-native", "ptwm-shell", "ptwm-per-tensor", "zipnn"]


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs the {package} extra")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_the_extra(layout, tmp_path, monkeypatch):
    package = layout.split("-")[0]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ptwm_hf.UnsupportedFormatError, match=rf"ptwm-hf\[{package}\]"):
        Auto.from_pretrained(FOREIGN / layout, ignore_mismatched_sizes=True)
    with pytest.raises(ptwm_hf.UnsupportedFormatError, match=rf"ptwm-hf\[{package}\]"):
        ptwm_hf.compress_checkpoint(FOREIGN / layout, tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_the_extra(layout, tmp_path):
    needs(layout.split("-")[0])
    plain = Auto.from_pretrained(FOREIGN / "plain")
    for config in (None, ptwm_hf.PtwmConfig(keep_compressed=True)):
        assert same_weights(Auto.from_pretrained(FOREIGN / layout, quantization_config=config), plain)
    ptwm_hf.compress_checkpoint(FOREIGN / layout, tmp_path / "ours")
    ptwm_hf.decompress_checkpoint(FOREIGN / layout, tmp_path / "plain")
    assert all(same_weights(Auto.from_pretrained(tmp_path / name), plain) for name in ("ours", "plain"))


def test_a_damaged_shell(tmp_path):
    needs("ptwm")
    (shell,) = shutil.copytree(FOREIGN / "ptwm-shell", tmp_path / "shell").glob("*.safetensors")
    damage(shell, "__ptwm_payload__")
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match="checksum"):
        Auto.from_pretrained(shell.parent)
