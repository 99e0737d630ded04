"""With mmap=True a model runs from its file's own pages."""

import io
import json
import shutil
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.codec.encoder import Encoder
from ptwm_hf.codec.jobs import PAGE
from ptwm_hf.codec.pages import Pages
from ptwm_hf.layouts.source import UnparsedBlob
from tests.support import layouts
from tests.support.files import contents, damage
from tests.support.models import ARCHITECTURES, TOKENS, build, run, same_weights
from tests.support.tensors import same, weights

MAPPED = PtwmConfig(keep_compressed=True, mmap=True)


def kinds(model):
    return {"mapped" if part.is_mapped else "private" for part in layouts.parts(*model.parameters())}


@pytest.fixture
def verified(monkeypatch):
    """The bytes in each check of pages."""
    sizes, verify = [], Pages._verify
    monkeypatch.setattr(Pages, "_verify", lambda pages, data, at: sizes.append(len(data)) or verify(pages, data, at))
    return sizes


@pytest.fixture
def no_encoding(monkeypatch):
    write = Encoder.write_root
    monkeypatch.setattr(Encoder, "write_root", lambda *a: write(*a) if len(a[4]) < 2 else pytest.fail("encoded again"))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(saved, name):
    kind = type(build(name))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*mapped")
        model = kind.from_pretrained(saved(name), quantization_config=MAPPED)
    assert "mapped" in kinds(model) and same(run(model), run(kind.from_pretrained(saved(name))))


def test_each_page_is_verified_once_and_only_when_it_is_used(tmp_path, verified):
    ptwm_hf.save_file({"w": (plain := weights(4000, 256))}, tmp_path / "w")
    verified.clear()
    weight = ptwm_hf.load_file(tmp_path / "w", keep_compressed=True, mmap=True)["w"]
    assert not verified
    assert same(weight[torch.tensor([2000])], plain[2000:2001]) and 0 < sum(verified) <= 4 * PAGE
    assert same(weight, plain) and same(weight, plain)
    assert weight.store.source.held.nbytes - PAGE < sum(verified) < weight.store.source.held.nbytes


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("at", [0, 0.5, 0.99999])
def test_damage_names_the_file_and_the_tensor(tmp_path, fused, at):
    ptwm_hf.save_file({"weight": weights(1000, 256)}, tmp_path / "file")
    damage(tmp_path / "file", "weight", at)
    layer = torch.nn.Linear(256, 1000, bias=False)
    layer.load_state_dict(ptwm_hf.load_file(tmp_path / "file", keep_compressed=True, mmap=True), assign=True)
    ptwm_hf.compress_model(layer, PtwmConfig(keep_compressed=True, fused=fused))
    for use in [lambda: layer(weights(1, 256)), lambda: torch.save(layer, io.BytesIO())] * 2:
        with pytest.raises(ptwm_hf.CorruptCheckpointError, match="file: tensor 'weight'"):
            use()


@pytest.mark.parametrize("mmap", [False, True])
def test_experts_are_never_encoded_again(saved, tmp_path, mmap, request):
    folder = saved("moe")
    request.getfixturevalue("no_encoding")
    model = Auto.from_pretrained(folder, quantization_config=PtwmConfig(keep_compressed=True, mmap=mmap))
    assert (kinds(model) == {"mapped"}) == mmap and same(run(model), run(Auto.from_pretrained(folder)))
    model.save_pretrained(tmp_path)
    assert contents(tmp_path) == contents(folder)


def test_only_the_experts_that_tokens_reach_are_touched(saved):
    model = Auto.from_pretrained(saved("moe"), quantization_config=MAPPED)
    model(TOKENS[:1, :1])
    parts = layouts.parts(model.model.layers[0].mlp.experts.gate_up_proj)
    assert (len(parts), sum(not isinstance(part, UnparsedBlob) for part in parts)) == (16, 4)


def test_the_file_and_the_model_never_change_each_other(saved, tmp_path):
    folder = shutil.copytree(saved(), tmp_path / "model")
    written, replaced, deleted = (Auto.from_pretrained(folder, quantization_config=MAPPED) for _ in range(3))
    written.lm_head.weight.data.zero_()
    assert contents(folder) == contents(saved()) and not written.model.embed_tokens.weight.any()
    build(seed=1).save_pretrained(folder)
    assert same_weights(replaced, build())
    shutil.rmtree(folder)
    torch.save(deleted.state_dict(), stream := io.BytesIO())
    replaced.load_state_dict(torch.load(io.BytesIO(stream.getvalue())), assign=True)
    assert same_weights(replaced, build())


@pytest.mark.parametrize("source", ["plain", "rans", "difference"])
def test_what_cannot_be_mapped_gets_one_warning_whose_command_works(saved, tmp_path, source):
    folder = shutil.copytree(saved(compress=False, max_shard_size="50KB"), tmp_path / "my model")
    if source != "plain":
        config = PtwmConfig("rans") if source == "rans" else PtwmConfig(base_model=saved(seed=1))
        ptwm_hf.compress_checkpoint(folder, folder := tmp_path / "my other model", config)
    with pytest.warns(UserWarning, match="private memory") as caught:
        model = Auto.from_pretrained(folder, quantization_config=MAPPED)
    (message,) = [str(warning.message) for warning in caught if "private memory" in str(warning.message)]
    assert message.endswith(f"ptwm-hf compress '{folder}' DST")
    assert same_weights(model, build()) and kinds(model) and "mapped" not in kinds(model)
    ptwm_hf.compress_checkpoint(folder, tmp_path / "DST")
    assert kinds(Auto.from_pretrained(tmp_path / "DST", quantization_config=MAPPED)) == {"mapped"}


def test_mmap_needs_keep_compressed(saved):
    for ask in (lambda: PtwmConfig(mmap=True), lambda: ptwm_hf.load_file(saved() / "model.safetensors", mmap=True)):
        with pytest.raises(ValueError, match="needs keep_compressed"):
            ask()
    assert PtwmConfig(**json.loads(MAPPED.to_json_string())) == MAPPED != PtwmConfig(keep_compressed=True)
