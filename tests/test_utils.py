"""`ptwm_hf.utils`."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ptwm_hf
from ptwm_hf import utils
from ptwm_hf.utils import DType
from tests.support.files import split
from tests.support.tensors import DTYPES, raw, same, weights


def test_shapes():
    assert utils.pack_shape((3, 300, 70000)).hex() == "030103022c010470110100"
    assert utils.unpack_shape(bytes.fromhex("030103022c010470110100ff")) == ((3, 300, 70000), 11)


@given(st.lists(st.integers(0, 2**64 - 1), max_size=6))
def test_any_shape(shape):
    packed = utils.pack_shape(shape)
    assert utils.unpack_shape(packed) == (tuple(shape), len(packed))
    with pytest.raises(ValueError, match="shape"):
        utils.unpack_shape(packed[:-1])


def test_dtypes():
    assert [member.code for member in DType] == list(range(32))
    found = map(DType.from_dtype, [torch.half, np.float32, np.dtype("int16"), float, int, "long", "what", None])
    assert [member.name for member in found] == [
        "FLOAT16",
        "FLOAT32",
        "INT16",
        "FLOAT32",
        "INT32",
        "LONG",
        "NONE",
        "NONE",
    ]
    assert DType.from_code(6) == "BFLOAT16" and utils.get_dtype_bits(torch.bfloat16) == (16, torch.int16)
    cases = [
        (1, b"", "bfloat16"),
        (1, b"", "int8"),
        (1, b"", None),
        (2, torch.ones(1), None),
        (3, np.arange(2), None),
        (4, 0, None),
    ]
    assert [utils.is_floating_point(*case) for case in cases] == [True, False, False, True, False, None]


def test_scaling():
    tensor = torch.tensor([0.26, -1.5])
    scaled, done = utils.multiply_if_max_below(tensor, 2, 4, torch.int16)
    assert done and same(scaled, torch.tensor([1, -6], dtype=torch.int16))
    assert same(utils.divide_int(scaled, 4), torch.tensor([0.25, -1.5]))
    for refused in (tensor, tensor * torch.nan):
        result, done = utils.multiply_if_max_below(refused, 1.5, 4, torch.int16)
        assert result is refused and not done


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_raw_to_tensor(dtype):
    for tensor in (weights(2, 3, dtype=dtype), weights(2, 3, dtype=dtype)[:0]):
        assert same(utils.raw_to_tensor(raw(tensor), tensor.shape, str(dtype)[6:]), tensor)


def test_reading_the_bytes_of_a_file(tmp_path):
    ptwm_hf.save_file({"w": weights(64, 64)}, tmp_path / "file")
    content = (tmp_path / "file").read_bytes()
    assert same(utils.decode_ptwm_tensor(content, "w"), weights(64, 64))
    listed = utils.get_compressed_tensors_metadata(split(content)[0]["__metadata__"])
    assert listed == {"w": {"dtype": "bfloat16", "shape": "[64, 64]"}}
    assert utils.get_compressed_tensors_metadata({"format": "pt"}) == utils.get_compressed_tensors_metadata(None) == {}


@pytest.mark.parametrize("word", [8, 16, 32, 64])
def test_features_at_every_width(word):
    for bits in range(1, word + 1):
        count, per_word = 2**bits, word // bits
        lowest = -Fraction(count - 1, 2 * count)
        values = [
            x for x in (0.5, 0.0, float(lowest), *np.random.default_rng(bits).uniform(-0.5, 0.5, 9)) if x >= lowest
        ]
        levels = [math.floor((Fraction(x) - lowest) * count) for x in values]
        levels += [0] * (-len(levels) % per_word)
        rows = [levels[at : at + per_word] for at in range(0, len(levels), per_word)]
        packed = utils.pack_features(np.array(values), bits, word)
        assert packed.dtype == f"u{word // 8}"
        assert packed.tolist() == [sum(level << word - bits * (i + 1) for i, level in enumerate(row)) for row in rows]
        restored = utils.unpack_features(packed, bits, word).tolist()
        assert restored == pytest.approx([float(lowest + Fraction(level, count)) for level in levels], abs=2**-53)


def test_features_as_tensors():
    packed = utils.pack_features((torch.tensor([[1, 2, 3]]) - 7.5) / 16)
    assert same(packed, torch.tensor([[0x12, 0x30]], dtype=torch.uint8))
    assert same(utils.unpack_features(packed), (torch.tensor([[1, 2, 3, 0]]) - 7.5) / 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda: utils.pack_shape([-1]),
        lambda: utils.unpack_shape(b"\x01\x03abc"),
        lambda: utils.get_dtype_bits(torch.int8),
        lambda: utils.raw_to_tensor(b"abc", [1], "float32"),
        lambda: utils.raw_to_tensor(b"", None, "sum"),
        lambda: utils.pack_features(np.array([0.6])),
        lambda: utils.pack_features(np.array([0.0]), 9, 8),
        lambda: utils.unpack_features(np.array([256])),
        lambda: utils.divide_int(torch.ones(1), 0),
        lambda: utils.multi_process_patcher("no"),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises((ValueError, TypeError)):
        call()
