"""vLLM's own configs, loaders, models and layers, without an engine. `make compat-vllm` installs what these need."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

pytest.importorskip("vllm")

from ptwm_hf import CorruptCheckpointError, PtwmConfig, PtwmError, UnsupportedFormatError, compress_checkpoint
from ptwm_hf.integrations.vllm.weights import PackedParameter
from tests.support.calibration import relative_error
from tests.support.files import contents, damage, run_code, split
from tests.support.tensors import all_same, same
from tests.support.vllm import UNUSUAL, as_rank, changed_copy, checkpoint, engine_config

PTWM = {"quantization": "ptwm"}


@pytest.fixture
def hub(hub, monkeypatch):
    monkeypatch.setattr("vllm.transformers_utils.repo_utils._hf_api", None)  # a client remembers its endpoint
    return hub


def loader_of(config):
    from vllm.model_executor.model_loader import get_model_loader

    return get_model_loader(config.load_config)


def tensors_of(folder, **options):
    config = engine_config(folder, **options)
    return loader_of(config).get_all_weights(config.model_config, torch.nn.Module())


def model_of(folder, rank=0, ranks=1, **options):
    """One rank's model. A plain one is left as it was loaded, because vLLM would go on to repack its weights."""
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = engine_config(folder, **options)
    with as_rank(config, rank, ranks), set_default_torch_dtype(config.model_config.dtype):
        if config.quant_config:
            return loader_of(config).load_model(config, config.model_config)
        loader_of(config).load_weights(model := initialize_model(config), config.model_config)
        return model


def packed_weights(model):
    return {name: each.packed for name, each in model.named_parameters() if isinstance(each, PackedParameter)}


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


def test_nothing_changes_for_a_plain_model():
    config = engine_config(checkpoint("qwen"))
    assert (config.load_config.load_format, config.load_config.model_loader_extra_config) == ("auto", {})
    assert config.quant_config is None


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
def test_tensors_are_decoded_one_at_a_time(options, monkeypatch):
    from ptwm_hf.container.stored import CodedTensor

    decoded, decode = [], CodedTensor.tensor
    monkeypatch.setattr(CodedTensor, "tensor", lambda stored: decoded.append(stored.name) or decode(stored))
    found = {}
    for name, tensor in tensors_of(checkpoint("qwen", "lossless"), **options):
        found[name] = tensor
        assert found.keys() >= set(decoded)
    assert decoded and all_same(found, safetensors.torch.load_file(f"{checkpoint('qwen')}/model.safetensors"))


def test_a_difference_under_the_eager_strategy(tmp_path):
    compress_checkpoint(checkpoint("qwen"), tmp_path, PtwmConfig(base_model=checkpoint("qwen")))
    assert all_same(dict(tensors_of(tmp_path, safetensors_load_strategy="eager")), dict(tensors_of(checkpoint("qwen"))))


@pytest.mark.parametrize("options", [{}, PTWM], ids=str)
def test_damage_is_an_error(options, tmp_path):
    folder = shutil.copytree(checkpoint("qwen", "calibrated"), tmp_path / "model")
    damage(folder / "model.safetensors", "model.embed_tokens.weight")
    with pytest.raises(CorruptCheckpointError, match="embed_tokens"):
        model_of(folder, **options)


@pytest.mark.parametrize("name", ["fastsafetensors", "instanttensor", "runai_streamer", "runai_streamer_sharded"])
def test_loaders_that_bypass_safetensors(name, hub):
    hub.commit("me/small", contents(checkpoint("qwen", "lossless")))
    for source in (checkpoint("qwen", "lossless"), "me/small"):
        with pytest.raises(UnsupportedFormatError, match="--load-format safetensors"):
            engine_config(source, load_format=name)
    assert engine_config(checkpoint("qwen"), load_format=name).load_config.load_format == name


def test_headers_give_true_dtypes(hub):
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    hub.commit("me/small", contents(checkpoint("qwen", "lossless")))
    plain, _ = split(Path(checkpoint("qwen"), "model.safetensors").read_bytes())
    del plain["__metadata__"]
    for source in (checkpoint("qwen", "lossless"), "me/small"):
        found = get_safetensors_params_metadata(source)
        for name, entry in plain.items():
            assert (found[name]["dtype"], found[name]["shape"]) == (entry["dtype"], entry["shape"])
    assert packed_weights(model_of("me/small", **PTWM))


@pytest.mark.parametrize(
    ("name", "kind", "rank", "ranks", "dtype"),
    [
        ("qwen", "plain", 0, 1, "auto"),
        ("qwen", "lossless", 1, 2, "float16"),
        ("qwen", "calibrated", 0, 1, "auto"),
        ("qwen", "calibrated", 0, 2, "float16"),
        *((name, "calibrated", 1, 2, "auto") for name in ("qwen", "llama", "gpt2", "neox", "moe")),
    ],
)
def test_each_rank_holds_the_plain_models_bits(name, kind, rank, ranks, dtype):
    plain = dict(model_of(checkpoint(name, kind), rank, ranks, dtype=dtype).named_parameters())
    model = model_of(checkpoint(name, kind), rank, ranks, dtype=dtype, **PTWM)
    weights = packed_weights(model)
    assert len(weights) >= 9 and dict(model.named_parameters()).keys() == plain.keys()
    for key, weight in weights.items():
        assert same(weight.decoded(), plain[key].data), key
        assert bool(weight.layout.levels()) == (kind == "calibrated"), key
    size = sum(weight.layout.nbytes for weight in weights.values()) / sum(plain[key].nbytes for key in weights)
    assert size < (0.55 if kind == "calibrated" else 0.95)
    for layer in model.modules():
        if isinstance(weight := getattr(layer, "weight", None), PackedParameter):
            values, bias = weight.packed.decoded(), getattr(layer, "bias", None)
            x = torch.randn(3, values.shape[1]).to(values.dtype)
            assert relative_error(layer.quant_method.apply(layer, x, bias), F.linear(x, values, bias)) < 0.01


@pytest.mark.parametrize("name", sorted({*UNUSUAL, "bert"} - {"gpt_oss"}))  # plain experts need vLLM's kernels
def test_other_models_keep_their_bits_and_levels(name):
    plain = dict(model_of(checkpoint(name, "fixed_point")).named_parameters())
    weights = packed_weights(model_of(checkpoint(name, "fixed_point"), **PTWM))
    assert len(weights) >= 4
    for key, weight in weights.items():
        assert same(weight.decoded(), plain[key].data) and weight.layout.levels(), key


def test_a_layer_that_is_not_told_its_name_can_be_excluded():
    settings = {"quant_method": "ptwm", "modules_to_not_convert": ["embed_tokens"]}
    model = model_of(checkpoint("llama"), hf_overrides={"quantization_config": settings}, **PTWM)
    assert {"model.embed_tokens.weight", "lm_head.weight"} & packed_weights(model).keys() == {"lm_head.weight"}


def test_the_log_tells_what_stays_plain_and_which_names_are_unknown(monkeypatch):
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(f"ptwm_hf.integrations.vllm.plugin.logger.{level}", lambda text, *a: lines.append(text % a))
    settings = {"quant_method": "ptwm", "modules_to_not_convert": ["embed_tokens", "nonsense"]}
    model_of(checkpoint("llama"), hf_overrides={"quantization_config": settings}, **PTWM)
    assert "Another 0.1 MB stay plain" in lines[0] and "ignores ['nonsense']" in lines[1]


def test_a_tied_head_is_held_once():
    model = model_of(checkpoint("qwen", "calibrated"), **PTWM)
    assert model.lm_head.weight.packed is model.model.embed_tokens.weight.packed
    ids = torch.tensor([[0, 299, 7]])
    assert same(model.model.embed_tokens(ids), model.lm_head.weight.packed.decoded()[ids])


def test_excluded_layers_stay_plain():
    settings = {"quant_method": "ptwm", "modules_to_not_convert": ["layers.0.self_attn.k_proj", "lm_head"]}
    model = model_of(checkpoint("qwen", "lossless"), hf_overrides={"quantization_config": settings}, **PTWM)
    packed = packed_weights(model).keys()
    assert packed_weights(model_of(checkpoint("qwen", "lossless"), **PTWM)).keys() - packed == {
        "model.embed_tokens.weight",
        "model.layers.0.self_attn.qkv_proj.weight",
    }
    assert model.model.embed_tokens(torch.tensor([3])).any()


@pytest.mark.parametrize("name", ["mlp.down_proj", "self_attn.v_proj", "input_layernorm"])
def test_a_missing_weight_is_refused(name, tmp_path):
    name = f"model.layers.1.{name}.weight"
    folder = changed_copy(checkpoint("qwen", "lossless"), tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises((PtwmError, ValueError), match=name.replace("v_proj", "qkv_proj")):
        model_of(folder, **PTWM)


def test_a_reload_is_refused():
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

    config, model = engine_config(checkpoint("qwen"), **PTWM), model_of(checkpoint("qwen"), **PTWM)
    with pytest.raises(PtwmError, match="restart the engine"):
        loader_of(config).get_all_weights(config.model_config, model)
    initialize_layerwise_reload(model)
    with pytest.raises(PtwmError, match="restart the engine"):
        model.load_weights(tensors_of(checkpoint("qwen")))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("load_format", "runai_streamer"),
        ("load_format", "dummy"),
        ("cpu_offload_gb", 1),
        ("offload_group_size", 2),
        ("weight_transfer_config", {"backend": "nccl"}),
    ],
)
def test_options_are_refused_by_name(option, value):
    with pytest.raises(PtwmError, match="does not work with --" + option.replace("_", "-")):
        engine_config(checkpoint("qwen"), **PTWM, **{option: value})
