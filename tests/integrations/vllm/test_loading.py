"""vLLM's own weight loaders on compressed checkpoints. `make compat-vllm` installs what these need."""

import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig

from ptwm_hf import CorruptCheckpointError, PtwmConfig, UnsupportedFormatError, compress_checkpoint
from tests.support.files import contents, damage, run_code, split
from tests.support.tensors import all_same

pytest.importorskip("vllm")

SHARDS = {"max_shard_size": "60KB"}


def weights_of(folder, **options):
    from vllm.config.load import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    loader = get_model_loader(LoadConfig(use_tqdm_on_load=False, **options))
    return dict(loader.get_all_weights(SimpleNamespace(model=str(folder), revision=None, model_weights=None), None))


def test_the_plugin_needs_no_import(saved):
    code = """
        import sys
        from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator
        from vllm.plugins import load_general_plugins

        for step in (int, load_general_plugins):
            step()
            print("dtype", dict(safetensors_weights_iterator(sys.argv[1:], False))["model.embed_tokens.weight"].dtype)
    """
    lines = run_code(code, saved() / "model.safetensors").stdout.splitlines()
    assert [line for line in lines if line.startswith("dtype")] == ["dtype torch.uint8", "dtype torch.bfloat16"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"load_format": "safetensors"},
        {"safetensors_load_strategy": "eager"},
        {"safetensors_load_strategy": "prefetch"},
        {"model_loader_extra_config": {"enable_multithread_load": True}},
    ],
    ids=str,
)
def test_the_default_loader(saved, options):
    expected = safetensors.torch.load_file(saved("moe", compress=False) / "model.safetensors")
    assert all_same(weights_of(saved("moe", **SHARDS), **options), expected)


def test_a_difference_under_the_eager_strategy(saved, tmp_path):
    compress_checkpoint(saved(), tmp_path, PtwmConfig(base_model=saved(compress=False)))
    assert all_same(weights_of(tmp_path, safetensors_load_strategy="eager"), weights_of(saved(compress=False)))


def test_damage_is_an_error(saved, tmp_path):
    folder = shutil.copytree(saved(), tmp_path / "model")
    damage(folder / "model.safetensors", "model.embed_tokens.weight")
    with pytest.raises(CorruptCheckpointError, match="embed_tokens"):
        weights_of(folder)


@pytest.mark.parametrize("name", ["fastsafetensors", "instanttensor", "runai_streamer"])
def test_loaders_that_bypass_safetensors(saved, name):
    with pytest.raises(UnsupportedFormatError, match="--load-format safetensors"):
        weights_of(saved(), load_format=name)


def test_the_streamer_reads_plain_files_and_no_blob_that_it_could_not_look_at(saved, monkeypatch):
    plain = saved(compress=False)
    assert all_same(weights_of(plain, load_format="runai_streamer"), weights_of(plain))
    monkeypatch.setattr("ptwm_hf.integrations.vllm.is_marked", lambda path: False)  # as for s3://
    with pytest.raises(UnsupportedFormatError, match="compressed"):
        weights_of(saved(), load_format="runai_streamer")


def test_modelexpress(saved):
    from vllm.model_executor.model_loader.modelexpress_loader import ModelExpressModelLoader

    model = SimpleNamespace(model=str(saved()), hf_config=AutoConfig.from_pretrained(saved()))
    with pytest.raises(UnsupportedFormatError, match="compressed"):
        ModelExpressModelLoader.load_model(None, vllm_config=None, model_config=model)


def test_headers_give_true_dtypes(saved, hub):
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    hub.commit("me/small", contents(saved()))
    plain, _ = split((saved(compress=False) / "model.safetensors").read_bytes())
    del plain["__metadata__"]
    for source in (str(saved()), "me/small"):
        found = get_safetensors_params_metadata(source)
        for name, entry in plain.items():
            assert (found[name]["dtype"], found[name]["shape"]) == (entry["dtype"], entry["shape"])
    assert torch.bfloat16 in {tensor.dtype for tensor in weights_of("me/small").values()}
