"""Whatever is damaged, a read gives a PtwmError or the right tensors."""

import contextlib
import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import ptwm_hf
from ptwm_hf import CorruptCheckpointError, PtwmConfig, PtwmError, UnsupportedFormatError
from ptwm_hf.codec import levels
from ptwm_hf.container.marks import is_marked
from tests.support import tensors as t
from tests.support.files import damage, forged, joined, sealed, split

CONFIGS = {
    "huffman": {},
    "rans": {"method": "rans"},
    "difference": {"base_model": "base.safetensors"},
    "rowwise": {"lossy": "rowwise", "lossy_bits": 3},
    "fixed_point": {"lossy": "fixed_point"},
    "calibrated": None,
}
SHARDS = {"max_shard_size": "60KB"}
LOADS = [None, PtwmConfig(keep_compressed=True)]


@pytest.fixture
def small(tmp_path):
    ptwm_hf.save_file({"a": t.weights(20, 64), "b": t.weights(20, 64, seed=1)}, tmp_path / "small.safetensors")
    return tmp_path / "small.safetensors"


@pytest.fixture
def checkpoint(saved, tmp_path):
    return shutil.copytree(saved(**SHARDS), tmp_path / "checkpoint")


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_every_flip_and_truncation(kind, is_whole, tmp_path, monkeypatch):
    """All kinds share their header and checksums. So only one has every byte tried, except in `make sweep`."""
    monkeypatch.chdir(tmp_path)
    base = {"w": t.weights(8, 80), "bias": torch.arange(4.0)}
    skewed = {"q": (t.weights(9000, dtype=torch.int8) // 7)} if kind == "rans" else {}
    safetensors.torch.save_file(base, "base.safetensors")
    safetensors.torch.save_file(base | {"w": t.tuned(base["w"])} | skewed, "plain.safetensors")
    if kind == "calibrated":
        bands = levels.joined([t.levels(3, 40, shifted=True), t.levels(5, 40)], (8, 40))
        ptwm_hf.save_file(base | {"w": t.kept_levels(bands)}, "good")
    else:
        ptwm_hf.compress_checkpoint("plain.safetensors", "good", PtwmConfig(**CONFIGS[kind]))
    good, expected, bad = (tmp_path / "good").read_bytes(), ptwm_hf.load_file("good"), tmp_path / "bad"
    for at in range(0, len(good), 1 if is_whole or kind == "huffman" else 7):
        bad.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
        assert is_marked(bad), "the hook would hand this file to stock safetensors"
        with pytest.raises(PtwmError, match="bad"):
            ptwm_hf.load_file(bad)
        with contextlib.suppress(PtwmError):
            assert t.same(ptwm_hf.safe_open(bad).get_slice("w")[2:4], expected["w"][2:4])
        bad.write_bytes(good[:at])
        with pytest.raises(PtwmError, match="bad"):
            ptwm_hf.load_file(bad)


def test_blobs_that_change_places(small):
    header, data = split(small.read_bytes())
    header["a"], header["b"] = header["b"], header["a"]
    small.write_bytes(sealed(header, data))
    with pytest.raises(CorruptCheckpointError, match="tensor 'a'"):
        ptwm_hf.safe_open(small).get_tensor("a")


def test_a_file_that_shrinks_while_it_is_open(small):
    file = ptwm_hf.safe_open(small)
    small.write_bytes(b"")
    with pytest.raises(CorruptCheckpointError, match="truncated"):
        file.get_tensor("a")


def test_what_is_newer_asks_for_an_upgrade(small):
    content = small.read_bytes()
    header, data = split(content)
    header["__metadata__"]["ptwm_hf_format"] = "2"
    for newer in (joined(header, data), forged(content, method="lz9"), forged(content, lossy={"mode": "x", "bits": 1})):
        small.write_bytes(newer)
        with pytest.raises(UnsupportedFormatError, match="upgrade"):
            ptwm_hf.load_file(small)


@pytest.mark.parametrize("config", LOADS)
def test_a_damaged_weight_stops_the_load(saved, tmp_path, config):
    folder = shutil.copytree(saved("moe"), tmp_path / "moe")
    name = next(name for name in ptwm_hf.safe_open(folder / "model.safetensors").offset_keys() if "experts" in name)
    damage(folder / "model.safetensors", name)
    with pytest.raises(CorruptCheckpointError, match=name):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("config", LOADS)
@pytest.mark.parametrize(
    "fault", ["missing", "other save", "plain", "plain index", "unlisted", "no index", "cut index"]
)
def test_broken_sets_of_shards(checkpoint, saved, fault, config, tmp_path):
    shard, index = sorted(checkpoint.glob("model-*"))[1], checkpoint / "model.safetensors.index.json"
    fields = json.loads(index.read_text())
    fields["weight_map"] = {name: file for name, file in fields["weight_map"].items() if file != shard.name}
    {
        "missing": shard.unlink,
        "other save": lambda: shutil.copy(saved(seed=1, **SHARDS) / shard.name, shard),
        "plain": lambda: shutil.copy(saved(compress=False, seed=1, **SHARDS) / shard.name, shard),
        "plain index": lambda: shutil.copy(saved(compress=False, **SHARDS) / index.name, index),
        "unlisted": lambda: index.write_text(json.dumps(fields)),
        "no index": index.unlink,
        "cut index": lambda: index.write_text(index.read_text()[:-9]),
    }[fault]()
    with pytest.raises(CorruptCheckpointError, match="checkpoint"):
        AutoModelForCausalLM.from_pretrained(checkpoint, quantization_config=config)
    with pytest.raises(CorruptCheckpointError):
        ptwm_hf.decompress_checkpoint(checkpoint, tmp_path / "plain")
    if fault == "other save":
        with pytest.raises(CorruptCheckpointError, match="another save"):
            safetensors.safe_open(shard, "pt")


def test_blobs_whose_metadata_was_dropped(saved, tmp_path):
    path = shutil.copytree(saved(), tmp_path / "model") / "model.safetensors"
    header, data = split(path.read_bytes())
    path.write_bytes(joined(header | {"__metadata__": {"format": "pt"}}, data))
    with pytest.raises(CorruptCheckpointError, match="metadata is gone"):
        AutoModelForCausalLM.from_pretrained(path.parent, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML"),
        (b"GGUF\x03\0\0\0" + bytes(99), "GGUF"),
        (b"some text that is long enough", "not a safetensors file"),
    ],
)
def test_files_that_are_something_else(checkpoint, tmp_path, content, cause):
    shard = sorted(checkpoint.glob("model-*"))[0]
    shard.write_bytes(content)
    for read in (ptwm_hf.load_file, lambda path: AutoModelForCausalLM.from_pretrained(path.parent)):
        with pytest.raises(PtwmError, match=f"{shard.name}.*{cause}"):
            read(shard)
