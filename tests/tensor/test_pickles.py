"""Pickles are a stored format. Nothing under golden/pickles-* is ever rewritten."""

import copy
import io
import json
import pickle

import pytest
import torch
import xxhash

import ptwm_hf
from ptwm_hf.tensor import pickling
from ptwm_hf.tensor.subclass import CompressedTensor, compress
from tests.support.files import ROOT, is_compressed, run_code
from tests.support.models import same_weights
from tests.support.tensors import all_same, raw, same, weights

GOLDEN = ROOT / "tests/golden"
READER = """
import json, pickle, sys
from unittest import mock
import ptwm_hf, torch, xxhash

def described(tensors):
    data = {name: t.detach().clone().contiguous().view(torch.uint8).numpy().tobytes() for name, t in tensors.items()}
    return {name: f"{t.dtype} {list(t.shape)} {xxhash.xxh3_64_hexdigest(data[name])}" for name, t in tensors.items()}

assert "ptwm_hf.tensor" not in sys.modules
for folder in sys.argv[1:]:
    expected = json.load(open(f"{folder}/expected.json"))
    state, views = torch.load(f"{folder}/state_dict.pt"), torch.load(f"{folder}/views.pt")
    assert described(state) == expected["state_dict"] and described(views) == expected["views"]
    assert [name for name, t in state.items() if type(t) is not torch.Tensor] == expected["kept"]
    views["whole"].zero_()
    assert not views["view"].any() and views["cast"].any()

    module = pickle.load(open(f"{folder}/module.pkl", "rb"))
    assert described(module.state_dict()) == expected["module"] and isinstance(module[0].weight, torch.nn.Parameter)
    tiered = sys.modules["ptwm_hf.layouts.tiered.layout"].TieredLayout
    with mock.patch.object(tiered, "bind_decode", autospec=True, side_effect=tiered.bind_decode) as read:
        module(torch.tensor([5]))
    reads = [call.args[2] - call.args[1] for call in read.call_args_list]
    assert reads == [32] or ptwm_hf.codec.native.isa.default() == "scalar"  # one row; the product was fused

    config = ptwm_hf.PtwmConfig("rans", keep_compressed=True, fused=True, modules_to_not_convert=["o_proj"])
    assert pickle.load(open(f"{folder}/config.pkl", "rb")) == config
"""


def test_stored_pickles_open_in_a_new_process():
    folders = sorted(GOLDEN.glob("pickles-*"))
    assert len(folders) == 3
    run_code(READER, *folders)


@pytest.mark.parametrize("release", ["cfff760", "format2", "16e5ab4"])
def test_a_stored_model_runs_and_saves_compressed(release, tmp_path):
    pytest.importorskip("kernels", reason="transformers has put objects of that package into the pickle")
    model = torch.load(GOLDEN / f"pickles-{release}/model.pt", weights_only=False)
    assert all_same(model.state_dict(), torch.load(GOLDEN / f"pickles-{release}/state_dict.pt"))
    assert model.lm_head.weight is model.get_input_embeddings().weight and model(torch.tensor([[1]])).logits.any()
    model.save_pretrained(tmp_path)
    assert is_compressed(tmp_path / "model.safetensors") and same_weights(type(model).from_pretrained(tmp_path), model)


def through_torch(value, map_location=None, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return torch.load(io.BytesIO(stream.getvalue()), map_location)


@pytest.mark.parametrize(
    "clone",
    [
        through_torch,
        lambda value: through_torch(value, _use_new_zipfile_serialization=False),
        lambda value: pickle.loads(pickle.dumps(value)),
        copy.deepcopy,
    ],
)
def test_views_stay_views_and_copies_stay_apart(clone):
    weight = torch.nn.Parameter(compress(weights(64, 96)))
    weight.note = "kept"
    whole, row, twin = clone([weight, weight.data[3], copy.deepcopy(weight)])
    assert isinstance(whole, CompressedTensor) and isinstance(whole, torch.nn.Parameter) and whole.note == "kept"
    row.zero_()
    assert not whole[3].any() and same(twin, weights(64, 96)) and same(weight, weights(64, 96))


def test_a_write_between_two_pickles_is_in_the_second():
    weight = compress(weights(64, 96))
    pickler = pickle.Pickler(io.BytesIO())
    pickler.dump(weight)
    assert same(through_torch(weight.mul_(2)), weights(64, 96) * 2)


def test_map_location():
    assert through_torch(compress(weights(64, 96)), "meta").is_meta


def test_damage_is_an_error():
    function, (blob, contents, place, geometry, *rest) = pickling._reduce(compress(weights(64, 96)))
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match="outside"):
        function(blob.clone(), contents, place, ((65, 96), *geometry[1:]), *rest)
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match="shape"):
        function(blob.clone(), (contents[0], (65, 96), *contents[2:]), place, geometry, *rest).sum()
    blob[100] ^= 1
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match="checksum"):
        function(blob.clone(), contents, place, geometry, *rest).sum()


def test_a_stored_optimizer_state_opens():
    folder = GOLDEN / "pickles-16e5ab4"
    expected = json.loads((folder / "expected.json").read_text())["optimizer"]
    for name, tensor in torch.load(folder / "optimizer.pt").items():
        assert f"{tensor.dtype} {list(tensor.shape)} {xxhash.xxh3_64_hexdigest(raw(tensor))}" == expected.pop(name)
    assert not expected
