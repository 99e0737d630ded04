"""`from_pretrained` and `save_pretrained`, each against the same call on the plain checkpoint."""

import copy
import inspect
import json
import pickle
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from tests.support.files import contents, is_compressed, run_code
from tests.support.models import ARCHITECTURES, TOKENS, build, same_weights
from tests.support.tensors import all_same

SHARDS = {"max_shard_size": "60KB"}
HAS_DISABLE_MMAP = "disable_mmap" in inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters


@pytest.mark.parametrize("lazy", [False, True], ids=["threaded", "lazy"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(saved, name, lazy, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", str(int(lazy)))
    kind = type(build(name))
    model, report = kind.from_pretrained(saved(name, **SHARDS), output_loading_info=True)
    assert same_weights(model, kind.from_pretrained(saved(name, compress=False))) and not any(report.values())


@pytest.mark.parametrize(
    ("source", "config", "argument", "expected"),
    [
        (False, None, None, False),
        (False, None, True, True),
        (False, PtwmConfig(), None, True),
        (False, {"quant_method": "ptwm", "method": "RANS"}, None, True),
        (True, None, None, True),
        (True, PtwmConfig(), None, True),
        (True, None, False, False),
    ],
)
def test_what_saves_compressed(saved, tmp_path, source, config, argument, expected):
    model = Auto.from_pretrained(saved(compress=source), quantization_config=config)
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    pickle.loads(pickle.dumps(copy.deepcopy(model))).save_pretrained(tmp_path, compress=argument)
    assert is_compressed(tmp_path / "model.safetensors") == expected
    assert same_weights(Auto.from_pretrained(tmp_path), build())
    assert expected or contents(tmp_path) == contents(saved(compress=False))


def test_a_model_saves_with_the_method_that_it_came_in(saved, tmp_path):
    ptwm_hf.compress_checkpoint(saved(), tmp_path / "a", PtwmConfig("rans"))
    Auto.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert rb"\"method\":\"rans\"" in (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "options", [{"dtype": torch.float32}, {"dtype": "auto"}, *[{"disable_mmap": True}] * HAS_DISABLE_MMAP], ids=str
)
def test_load_options(saved, options):
    assert same_weights(
        Auto.from_pretrained(saved(**SHARDS), **options), Auto.from_pretrained(saved(compress=False), **options)
    )


def test_dtype_from_the_weights_and_a_config_object(saved, tmp_path):
    folder = shutil.copytree(saved(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"dtype": None}))
    config = AutoConfig.from_pretrained(folder)
    for _ in range(2):
        assert same_weights(AutoModel.from_pretrained(folder, config=config), build().model)


def test_a_fresh_head(saved):
    models = []
    for folder in (saved(), saved(compress=False)):
        torch.manual_seed(1)
        models.append(AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3))
    assert same_weights(*models)


@pytest.mark.parametrize("config", [None, PtwmConfig(keep_compressed=True)])
def test_a_shape_mismatch_is_still_an_error(saved, config):
    with pytest.raises(RuntimeError, match=r"ignore_mismatched_sizes|has shape"):
        Auto.from_pretrained(saved(), intermediate_size=96, quantization_config=config)


def test_the_model_is_ordinary(saved, tmp_path):
    model = Auto.from_pretrained(saved(), quantization_config=PtwmConfig()).half().float().train()
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    own = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=dict(own))
    assert all_same(ptwm_hf.load_file(tmp_path / "model.safetensors"), own)


def test_a_checkpoint_with_its_own_quantization(saved, tmp_path):
    pytest.importorskip("triton")  # which some releases import for fp8, even on the CPU
    plain = shutil.copytree(saved(compress=False), tmp_path / "fp8")
    tensors = safetensors.torch.load_file(plain / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 2.0**-9)
        tensors[name] = (tensors[name] * 512).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, plain / "new", {"format": "pt"})
    (plain / "new").replace(plain / "model.safetensors")
    own = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": own}
    (plain / "config.json").write_text(json.dumps(config))
    ptwm_hf.compress_checkpoint(plain, tmp_path / "small")
    expected = Auto.from_pretrained(plain)
    assert same_weights(Auto.from_pretrained(tmp_path / "small"), expected)
    # This is how `pipeline` passes it on.
    overwritten = AutoConfig.from_pretrained(tmp_path / "small", quantization_config=PtwmConfig())
    assert same_weights(
        Auto.from_pretrained(tmp_path / "small", config=overwritten, quantization_config=PtwmConfig()), expected
    )


def test_without_the_plugin(saved):
    code = """
        import sys, transformers
        for folder in sys.argv[1:]:
            try:
                transformers.AutoModel.from_pretrained(folder, ignore_mismatched_sizes=True)
            except ValueError as error:
                print(error)
        from safetensors.torch import load_file, safe_open
        import ptwm_hf  # last of all
        print(transformers.AutoModel.from_pretrained(folder).dtype)
        print(safe_open(sys.argv[1] + "/model.safetensors", "pt").get_slice("model.embed_tokens.weight").get_dtype())
    """
    lines = run_code(code, saved(), saved(**SHARDS)).stdout.splitlines()
    assert ["import ptwm_hf" in line for line in lines[:2]] == [True, True] and lines[2:] == ["torch.bfloat16", "BF16"]


def test_the_config():
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoQuantizationConfig

    config = PtwmConfig("Rans", True, True, "lm_head", lossy="ROWWISE", lossy_bits=4)
    assert AutoQuantizationConfig.from_dict(json.loads(config.to_json_string())) == config != PtwmConfig()
    assert (config.method, config.modules_to_not_convert) == ("rans", ["lm_head"]) and "ptwm" in AUTO_QUANTIZER_MAPPING
    for bad in [{"method": "zip"}, {"fused": True}, {"lossy": "rowwise", "lossy_bits": 9}, {"keep_compressed": "no"}]:
        with pytest.raises((ValueError, TypeError)):
            PtwmConfig(**bad)
