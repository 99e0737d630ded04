"""Hostile files are refused before they cost memory, and legitimate large ones are not."""

import json
import struct
import sys

import numpy as np
import pytest
import torch
import xxhash

import ptwm_hf
from ptwm_hf import CorruptCheckpointError, limits
from ptwm_hf.container import bounded_json
from tests.support import tensors as t
from tests.support.files import forged, joined, run_code, sealed, split

REFUSE_UNDER_A_CAP = """
import resource, sys, psutil, ptwm_hf, torch
ptwm_hf.decode(ptwm_hf.encode(torch.ones(99)))
load = ptwm_hf.load_file
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
for path in sys.argv[1:]:
    try:
        load(path)
    except ptwm_hf.PtwmError as error:
        print(error)
"""


def zeros_file(path, count):
    """A valid file with one all-zero uint8 tensor of any size."""
    ptwm_hf.save_file({"zeros": torch.zeros(999, dtype=torch.uint8)}, path)
    header, data = split(path.read_bytes())
    blob = t.resealed(np.frombuffer(data[:8] + struct.pack("<Q", count) + data[16:], np.uint8).copy()).tobytes()
    header["__metadata__"]["ptwm_compressed_vectors"] = json.dumps({"zeros": {"dtype": "uint8", "shape": f"[{count}]"}})
    return forged(sealed(header, blob), checksums=xxhash.xxh3_64_hexdigest(blob[-4:]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_refusals_fit_in_little_memory(tmp_path):
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    cases = {
        "size of the header": (1 << 40).to_bytes(8, "little") + b"{}",
        "number of tensors": joined(b"{" + b",".join(entry % i for i in range(limits.TENSORS + 1)) + b"}"),
        "JSON depth": joined(b'{"a":' + b"[" * 5_000_000),
        "number of JSON values": joined(b'{"a":[' + b"[]," * 30_000_000),
        "the rank": joined({"a": {"dtype": "U8", "shape": [1] * 33, "data_offsets": [0, 1]}}, b"x"),
        "decoded size": zeros_file(tmp_path / "zeros", 1 << 50),
        "memory": zeros_file(tmp_path / "zeros", 1 << 36),
    }
    for number, content in enumerate(cases.values()):
        (tmp_path / str(number)).write_bytes(content)
    lines = run_code(REFUSE_UNDER_A_CAP, *(tmp_path / str(n) for n in range(len(cases)))).stdout.splitlines()
    assert [cause for cause, line in zip(cases, lines, strict=True) if cause not in line.partition(": ")[2]] == []


def test_ten_gigabytes_of_zeros_are_legitimate(tmp_path):
    (tmp_path / "big").write_bytes(zeros_file(tmp_path / "zeros", 10**10))
    assert ptwm_hf.safe_open(tmp_path / "big").get_slice("zeros")[-5:].tolist() == [0] * 5


def test_a_hundred_thousand_tensors(tmp_path):
    values = torch.arange(100_000, dtype=torch.int32)
    ptwm_hf.save_file({f"t{i}": value for i, value in enumerate(values.unbind())}, tmp_path / "many")
    loaded = ptwm_hf.load_file(tmp_path / "many")
    assert [loaded[f"t{i}"].item() for i in range(len(values))] == values.tolist()


def test_brackets_in_strings_are_not_nesting():
    for padding in range(4):  # an escape on either side of the scanner's step
        value = {"a": "x" * ((1 << 20) - 9 + padding) + '\\"' + "[{" * 99, "b": [[1]]}
        assert bounded_json.parse_object(json.dumps(value).encode(), "it") == value


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "a/../../x", "C:x", "a\\..\\x", "", 7, [1]])
def test_names_cannot_leave_the_folder(tmp_path, name):
    (tmp_path / "model").mkdir()
    ptwm_hf.save_file({"w": torch.ones(2)}, tmp_path / "x.safetensors")
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(CorruptCheckpointError, match="outside"):
        ptwm_hf.compress_checkpoint(tmp_path / "model", tmp_path / "out")
    (tmp_path / "y").write_bytes(forged((tmp_path / "x.safetensors").read_bytes(), base={"path": ".", "weights": name}))
    with pytest.raises(CorruptCheckpointError, match="outside"):
        ptwm_hf.load_file(tmp_path / "y")
