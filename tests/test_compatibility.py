"""Files written in formats 1 and 2 open in every later release. Nothing under golden/v1 or v2 is ever rewritten."""

import json

import pytest
import xxhash
from transformers import AutoModelForCausalLM

import ptwm_hf
from ptwm_hf.codec.native import isa
from tests.support import reference
from tests.support.files import ROOT, contents
from tests.support.tensors import DTYPES, METHODS, raw

GOLDEN = ROOT / "tests/golden/v1"
# For each file and tensor: its dtype, its shape, and the XXH3-64 of its bytes.
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
GOLDEN_2 = ROOT / "tests/golden/v2"
EXPECTED_2 = json.loads((GOLDEN_2 / "expected.json").read_text())


def described(tensors):
    return {name: f"{t.dtype} {list(t.shape)} {xxhash.xxh3_64_hexdigest(raw(t))}" for name, t in tensors.items()}


@pytest.mark.parametrize("file", EXPECTED["files"])
@pytest.mark.parametrize("instructions", isa.supported())
def test_files_open(file, instructions, monkeypatch):
    monkeypatch.setattr(isa, "default", lambda: instructions)
    tensors = ptwm_hf.load_file(GOLDEN / file, base_model=GOLDEN / "base.safetensors")
    assert described(tensors) == EXPECTED["files"][file]


def test_the_reference_decoder_agrees_on_every_kind_of_node():
    base = {name: raw(tensor) for name, tensor in ptwm_hf.load_file(GOLDEN / "base.safetensors").items()}
    reference.KINDS_SEEN.clear()
    for file, tensors in EXPECTED["files"].items():
        decoded = reference.decode_shard((GOLDEN / file).read_bytes(), base)
        assert {name: xxhash.xxh3_64_hexdigest(data) for name, data in decoded.items()} == {
            name: description.split()[-1] for name, description in tensors.items()
        }
    assert set(range(10)) == reference.KINDS_SEEN


@pytest.mark.parametrize("method", METHODS)
def test_every_dtype_has_a_golden_tensor(method):
    assert {str(dtype) for dtype in DTYPES} <= {
        text.split()[0] for text in EXPECTED["files"][f"{method}.safetensors"].values()
    }


def test_the_checkpoint_loads_and_restores(tmp_path):
    assert described(AutoModelForCausalLM.from_pretrained(GOLDEN / "checkpoint").state_dict()) == EXPECTED["checkpoint"]
    ptwm_hf.decompress_checkpoint(GOLDEN / "checkpoint", tmp_path)
    assert {name: xxhash.xxh3_64_hexdigest(data) for name, data in contents(tmp_path).items()} == EXPECTED["restored"]


@pytest.mark.parametrize("file", EXPECTED_2["files"])
@pytest.mark.parametrize("instructions", isa.supported())
def test_calibrated_files_open(file, instructions, monkeypatch):
    monkeypatch.setattr(isa, "default", lambda: instructions)
    assert described(ptwm_hf.load_file(GOLDEN_2 / file)) == EXPECTED_2["files"][file]


@pytest.mark.parametrize("file", EXPECTED_2["files"])
def test_packed_levels_and_the_reference_decoder_agree_on_them(file):
    kept = ptwm_hf.load_file(GOLDEN_2 / file, keep_compressed=True)
    assert described(kept) == EXPECTED_2["files"][file]
    reference.KINDS_SEEN.clear()
    assert reference.decode_shard((GOLDEN_2 / file).read_bytes()) == {name: raw(x) for name, x in kept.items()}
    assert 10 in reference.KINDS_SEEN


@pytest.mark.parametrize("config", [None, ptwm_hf.PtwmConfig(keep_compressed=True)])
def test_the_calibrated_checkpoint_loads(config):
    model = AutoModelForCausalLM.from_pretrained(GOLDEN_2 / "checkpoint", quantization_config=config)
    assert described(model.state_dict()) == EXPECTED_2["checkpoint"]
