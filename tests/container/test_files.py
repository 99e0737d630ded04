"""`save_file`, `load_file` and `safe_open` behave as safetensors' do."""

import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors
import safetensors.torch
import torch

import ptwm_hf
from tests.support import reference
from tests.support.files import damage, joined, split
from tests.support.tensors import DTYPES, METHODS, all_same, noise, raw, same, weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize("method", METHODS)
def test_round_trip(path, method):
    tensors = {str(dtype): weights(30, 70, dtype=dtype) for dtype in DTYPES}
    tensors |= {"": torch.tensor(2.0), 'ü/模型\n"': weights(9, 99).t(), "empty": torch.ones(0, 2)}
    tensors |= {"noise": noise(400_000, torch.int32), "alias": tensors["torch.bfloat16"]}
    ptwm_hf.save_file(tensors, path, {"note": "é"}, method)
    assert all_same(ptwm_hf.load_file(path), tensors)
    assert all_same(safetensors.torch.load_file(path), tensors)
    assert all_same(safetensors.torch.load(path.read_bytes()), tensors)
    assert reference.decode_shard(path.read_bytes()) == {name: raw(tensor) for name, tensor in tensors.items()}
    with safetensors.safe_open(path, "pt") as file:
        assert isinstance(file, safetensors.safe_open)
        assert file.metadata() == {"note": "é"} and file.keys() == sorted(tensors)


def test_stock_safetensors_sees_a_valid_file(path):
    ptwm_hf.save_file({"w": weights(64, 64), "b": torch.arange(3.0), "odd": torch.ones(3, dtype=torch.int8)}, path)
    with safetensors._safetensors_rust.safe_open(path, "pt") as file:
        assert file.metadata()["ptwm_compressed_vectors"] == '{"w":{"dtype":"bfloat16","shape":"[64, 64]"}}'
        assert same(ptwm_hf.decode(file.get_tensor("w")), weights(64, 64))
        assert same(file.get_tensor("b"), torch.arange(3.0))


def test_a_plain_file_goes_to_safetensors_itself(path):
    safetensors.torch.save_file({"ptwm_hf_lookalike": weights(64, 64)}, path)
    assert type(safetensors.safe_open(path, "pt")) is safetensors._safetensors_rust.safe_open


INDICES = [
    0,
    -1,
    np.int64(2),
    slice(1, 3),
    (1, slice(50, 60)),
    (..., slice(3, 200, 7)),
    (slice(None), 5),
    (None, 2, 3, 4),
]
INDICES += [slice(2, 2), (slice(None), slice(100, 900)), [0, 2], ..., slice(None), (slice(0, 99), -2, ...)]


@pytest.mark.parametrize("method", METHODS)
def test_slices(path, method):
    tensors = {"coded": weights(4, 300, 256), "plain": noise(4 * 300 * 256, torch.float32).view(4, 300, 256)}
    ptwm_hf.save_file(tensors, path, method=method)
    with ptwm_hf.safe_open(path) as file:
        pieces = {name: file.get_slice(name) for name in tensors}
    assert (pieces["coded"].get_shape(), pieces["coded"].get_dtype()) == ([4, 300, 256], "BF16")
    for name, piece in pieces.items():
        assert all(same(piece[index], tensors[name][index]) for index in INDICES)
        with pytest.raises(IndexError):
            piece[4]


@pytest.mark.parametrize("method", METHODS)
def test_a_slice_reads_only_its_blocks(path, method):
    tensor = weights(4096, 512)
    ptwm_hf.save_file({"w": tensor}, path, method=method)
    damage(path, "w")
    piece = ptwm_hf.safe_open(path).get_slice("w")
    assert same(piece[:1500], tensor[:1500]) and same(piece[::4000], tensor[::4000])
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match=r"weights\.safetensors: tensor 'w': checksum"):
        piece[1500:2600]


def test_numpy_pickling_and_closing(path):
    tensor = weights(64, 64, dtype=torch.float32)
    ptwm_hf.save_file({"w": tensor}, path)
    with ptwm_hf.safe_open(path, "np") as file:
        assert file.metadata() is None
        assert pickle.loads(pickle.dumps(file)).get_tensor("w").tobytes() == raw(tensor)
        with pytest.raises(ptwm_hf.PtwmError, match="no tensor 'x'"):
            file.get_tensor("x")
    with pytest.raises(ptwm_hf.PtwmError, match="closed"):
        file.keys()


def test_bad_input_leaves_the_old_file(path):
    ptwm_hf.save_file({"w": weights(9)}, path)
    for tensors, metadata in [({"w": 1}, None), ({"w": weights(9)}, {"a": 1}), ({}, {"ptwm_hf_format": "1"})]:
        with pytest.raises((TypeError, ValueError)):
            ptwm_hf.save_file(tensors, path, metadata)
    assert os.listdir(path.parent) == [path.name] and same(ptwm_hf.load_file(path)["w"], weights(9))


def test_the_usual_permissions(path):
    (path.parent / "other").touch()
    ptwm_hf.save_file({}, path)
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE((path.parent / "other").stat().st_mode)
    assert ptwm_hf.load_file(path) == {}


def test_any_order_padding_and_type_restores_byte_for_byte(path, tmp_path):
    header = b"""{ "z": {"data_offsets": [3, 8195], "shape": [64, 64], "dtype": "BF16"},
        "\\u00e9": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]},
        "four": {"dtype": "F4", "shape": [2, 3], "data_offsets": [8195, 8198]} }     """
    path.write_bytes(joined(header, b"abc" + raw(weights(64, 64)) + b"xyz"))
    ptwm_hf.compress_checkpoint(path, tmp_path / "once")
    ptwm_hf.compress_checkpoint(tmp_path / "once", tmp_path / "twice", ptwm_hf.PtwmConfig("rans"))
    ptwm_hf.decompress_checkpoint(tmp_path / "twice", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == path.read_bytes()
    assert split((tmp_path / "once").read_bytes())[0]["z"]["dtype"] == "U8"


def test_eight_threads_read_one_file(path):
    tensors = {str(i): weights(300, 700, seed=i) for i in range(6)}
    ptwm_hf.save_file(tensors, path)
    file = ptwm_hf.safe_open(path)
    shared = file.get_slice("0")

    def read(turn):
        name = str(turn % 6)
        return same(file.get_tensor(name), tensors[name]) and same(shared[turn], tensors["0"][turn])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(200)))


def test_memory_and_open_files_stay_flat(path):
    tensors, process, levels = {"w": weights(512, 1024), "m": torch.ones(512, 512).tril()}, psutil.Process(), []
    for turn in range(240):
        ptwm_hf.save_file(tensors, path, method=METHODS[turn % 2])
        tensors = ptwm_hf.load_file(path)
        ptwm_hf.safe_open(path).get_slice("w")[3]
        levels.append((process.memory_info().rss, process.num_fds()))
    assert levels[-1][0] - levels[39][0] < 40e6 and levels[-1][1] <= levels[39][1]
