"""Models and pipelines, each against the same call on the plain checkpoint."""

import json
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import safetensors.torch
import torch
from diffusers import FluxTransformer2DModel as Flux
from diffusers.quantizers import PipelineQuantizationConfig

import ptwm_hf
from ptwm_hf import BackendUnavailableError, CorruptCheckpointError, PtwmConfig, nn
from ptwm_hf.api import is_kept
from ptwm_hf.api.keeping import FileLayout
from tests.support import layouts
from tests.support.diffusion import PIPELINES, build, denoiser, flux_transformer, image, load, models
from tests.support.files import damage
from tests.support.models import same_weights
from tests.support.tensors import same

KEEP = PtwmConfig(keep_compressed=True)
BF16 = {"torch_dtype": torch.bfloat16}


def kept_names(model):
    return {name for name, tensor in model.state_dict().items() if is_kept(tensor)}


def is_like_the_plain_model_compressed(model, plain):
    large = {name for name, weight in plain.named_parameters() if weight.dim() > 1 and weight.numel() >= 4096}
    is_read = not any(isinstance(part, FileLayout) for part in layouts.parts(*model.parameters()))
    return (
        same_weights(model, plain) and is_read and large <= kept_names(model) <= dict(plain.named_parameters()).keys()
    )


@pytest.mark.parametrize("source", [0, 1], ids=["plain", "compressed"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_config_reaches_every_component(pipelines, name, source):
    plain, _, expected = pipelines(name)
    pipeline, reference = load(pipelines(name)[source], quantization_config=KEEP), load(plain)
    assert same(image(pipeline), expected) and all(map(kept_names, models(pipeline).values()))
    assert ptwm_hf.memory_footprint(pipeline) < 0.8 * ptwm_hf.memory_footprint(reference)
    assert denoiser(pipeline).get_memory_footprint() < 0.8 * denoiser(reference).get_memory_footprint()
    assert is_like_the_plain_model_compressed(denoiser(pipeline), denoiser(reference))


@pytest.mark.parametrize("name", PIPELINES)
def test_decoded_and_compressed_in_memory(pipelines, name):
    _, small, expected = pipelines(name)
    pipeline = load(small)
    assert not any(map(kept_names, models(pipeline).values())) and same(image(pipeline), expected)
    assert same(image(ptwm_hf.compress_model(pipeline)), expected) and all(map(kept_names, models(pipeline).values()))


def test_mmap_and_fused(pipelines, recwarn):
    plain, small, expected = pipelines("flux")
    pipeline = load(small, quantization_config=PtwmConfig(keep_compressed=True, mmap=True))
    assert same(image(pipeline), expected)
    assert all(
        any(part.is_mapped for part in layouts.parts(*model.parameters())) for model in models(pipeline).values()
    )
    with pytest.warns(UserWarning, match="cannot be mapped"):
        Flux.from_pretrained(plain / "transformer", quantization_config=PtwmConfig(keep_compressed=True, mmap=True))
    pipeline = load(small, quantization_config=PtwmConfig(keep_compressed=True, fused=True))
    assert all(weight.store.role.fused for weight in denoiser(pipeline).parameters() if is_kept(weight))
    assert torch.allclose(image(pipeline), expected, atol=0.05)


def test_choosing_components(pipelines):
    _, small, expected = pipelines("flux")
    config = PtwmConfig(keep_compressed=True, modules_to_not_convert=["vae", "transformer.single_transformer_blocks"])
    pipeline = load(small, quantization_config=config)
    assert not kept_names(pipeline.vae) and kept_names(pipeline.text_encoder) and same(image(pipeline), expected)
    assert {"transformer_blocks", "single_transformer_blocks"} & {
        name.partition(".")[0] for name in kept_names(pipeline.transformer)
    } == {"transformer_blocks"}
    for chosen in (
        PipelineQuantizationConfig("ptwm", {"keep_compressed": True}, ["transformer"]),
        PipelineQuantizationConfig(quant_mapping={"transformer": KEEP}),
    ):
        kept = [name for name, model in models(load(small, quantization_config=chosen)).items() if kept_names(model)]
        assert kept == ["transformer"]


@pytest.mark.parametrize(
    ("stored", "asked"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, None), (torch.bfloat16, torch.float16)],
    ids=["narrower", "wider", "other"],
)
@pytest.mark.parametrize("compress", [False, True, PtwmConfig("rans")], ids=["plain", "huffman", "rans"])
def test_dtypes(tmp_path, stored, asked, compress):
    """Wan keeps some modules in float32, whatever is asked for."""
    original = build("wan", stored).transformer
    original.save_pretrained(tmp_path / "plain")
    original.save_pretrained(tmp_path / "source", compress=compress)
    plain = type(original).from_pretrained(tmp_path / "plain", torch_dtype=asked)
    model = type(original).from_pretrained(tmp_path / "source", torch_dtype=asked, quantization_config=KEEP)
    assert is_like_the_plain_model_compressed(model, plain)
    assert ptwm_hf.memory_footprint(model) < 0.97 * ptwm_hf.memory_footprint(plain)


@pytest.mark.parametrize("config", [None, KEEP], ids=["decoded", "kept"])
@pytest.mark.parametrize(
    "options",
    [{"disable_mmap": True}, {"low_cpu_mem_usage": False}, {"device_map": "cpu"}, {"threads": True}],
    ids=str,
)
def test_load_options(pipelines, monkeypatch, options, config):
    plain, small, _ = pipelines("flux")
    if "threads" in options:
        monkeypatch.setattr(diffusers.models.modeling_utils, "HF_ENABLE_PARALLEL_LOADING", True)
        options = {}
    model = Flux.from_pretrained(small, subfolder="transformer", quantization_config=config, **BF16, **options)
    assert same_weights(model, Flux.from_pretrained(plain / "transformer", **BF16))
    assert bool(kept_names(model)) == bool(config) and "quantization_config" not in model.config


def test_a_pickled_checkpoint(tmp_path):
    plain = flux_transformer().to(torch.bfloat16)
    plain.save_pretrained(tmp_path, safe_serialization=False)
    model = Flux.from_pretrained(tmp_path, use_safetensors=False, quantization_config=KEEP, **BF16)
    assert is_like_the_plain_model_compressed(model, plain)


@pytest.fixture
def plain_bytes(monkeypatch):
    """How many bytes of plain matrices diffusers' loader is handed in each call."""
    handed, place = [], diffusers.models.model_loading_utils.load_model_dict_into_meta

    def watched(model, tensors, *args, **kwargs):
        handed.append(sum(t.nbytes for t in tensors.values() if nn.is_matrix(t) and not is_kept(t)))
        return place(model, tensors, *args, **kwargs)

    for module in (diffusers.models.model_loading_utils, diffusers.loaders.single_file_model):
        monkeypatch.setattr(module, "load_model_dict_into_meta", watched)
    return handed


@pytest.mark.parametrize("source", [0, 1], ids=["plain", "compressed"])
def test_the_loader_never_holds_plain_matrices(pipelines, plain_bytes, source):
    folder = pipelines("flux")[source]
    plain_bytes.clear()
    Flux.from_pretrained(folder / "transformer", quantization_config=KEEP, **BF16)
    assert len(plain_bytes) > 1 and not any(plain_bytes)


@pytest.mark.parametrize("save", [safetensors.torch.save_file, ptwm_hf.save_file], ids=["plain", "compressed"])
def test_a_single_file_that_needs_converting(tmp_path, plain_bytes, save):
    """In SD3's own layout, the query, key and value matrices are one, and a modulation's halves are swapped."""
    sizes = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2, "caption_projection_dim": 64}
    kind = diffusers.SD3Transformer2DModel
    kind(8, joint_attention_dim=64, pooled_projection_dim=64, pos_embed_max_size=8, **sizes).save_config(tmp_path)
    block, width = "joint_blocks.0.", 64
    shapes = {
        "x_embedder.proj": (width, 16, 2, 2),
        "t_embedder.mlp.0": (width, 256),
        **dict.fromkeys(["t_embedder.mlp.2", "y_embedder.mlp.0", "y_embedder.mlp.2", "context_embedder"], (64, 64)),
        **dict.fromkeys([f"{block}x_block.attn.qkv", f"{block}context_block.attn.qkv"], (3 * width, width)),
        f"{block}x_block.attn.proj": (width, width),
        f"{block}x_block.adaLN_modulation.1": (6 * width, width),
        f"{block}context_block.adaLN_modulation.1": (2 * width, width),
        f"{block}x_block.mlp.fc1": (4 * width, width),
        f"{block}x_block.mlp.fc2": (width, 4 * width),
        "final_layer.linear": (64, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    torch.manual_seed(0)
    tensors = {"pos_embed": torch.randn(1, 64, width)}
    for name, shape in shapes.items():
        tensors |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, tmp_path / "plain.safetensors")
    save(tensors, tmp_path / "source.safetensors")
    options = {"config": str(tmp_path), **BF16}
    plain = kind.from_single_file(str(tmp_path / "plain.safetensors"), **options)
    assert same_weights(kind.from_single_file(str(tmp_path / "source.safetensors"), **options), plain)
    model = kind.from_single_file(str(tmp_path / "source.safetensors"), quantization_config=KEEP, **options)
    assert is_like_the_plain_model_compressed(model, plain) and plain_bytes[0] > 0 == plain_bytes[-1]


@pytest.mark.parametrize("excluded", [None, "text_encoder"])
def test_a_pipeline_from_a_single_file(pipelines, tmp_path, excluded):
    folder, _, expected = pipelines("flux")
    plain, config = load(folder), PtwmConfig(keep_compressed=True, modules_to_not_convert=excluded)
    tensors = {
        f"cond_stage_model.transformer.text_model.{name.removeprefix('text_model.')}": tensor
        for name, tensor in plain.text_encoder.state_dict().items()
    }
    ptwm_hf.save_file(tensors, file := str(tmp_path / "flux.safetensors"))
    given = {
        name: getattr(plain, name) for name in ("vae", "transformer", "text_encoder_2", "tokenizer", "tokenizer_2")
    }
    options = {"config": str(folder), "quantization_config": config, **given, **BF16}
    pipeline = diffusers.FluxPipeline.from_single_file(file, **options)
    kept = {name for name, model in models(pipeline).items() if kept_names(model)}
    assert kept == {"text_encoder"} - {excluded} and same(image(pipeline), expected)


def test_a_model_with_another_quantization(pipelines, tmp_path, monkeypatch):
    class Other(diffusers.quantizers.DiffusersQuantizer):
        is_serializable = is_trainable = True
        _process_model_before_weight_loading = _process_model_after_weight_loading = lambda *args, **kwargs: None

    folder, own = shutil.copytree(pipelines("flux")[0] / "transformer", tmp_path / "own"), {"quant_method": "gguf"}
    other = SimpleNamespace(quant_method=diffusers.GGUFQuantizationConfig().quant_method, to_dict=dict)
    config = SimpleNamespace(from_dict=lambda fields: other)
    monkeypatch.setitem(diffusers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "gguf", config)
    monkeypatch.setitem(diffusers.quantizers.auto.AUTO_QUANTIZER_MAPPING, "gguf", Other)
    (folder / "config.json").write_text(json.dumps(Flux.load_config(folder) | {"quantization_config": own}))
    ptwm_hf.compress_checkpoint(folder, tmp_path / "small")
    monkeypatch.setenv("PTWM_HF_RUN", "keep_compressed")
    model = Flux.from_pretrained(tmp_path / "small")
    assert (
        type(model.hf_quantizer) is Other
        and not kept_names(model)
        and same_weights(model, Flux.from_pretrained(folder))
    )
    with pytest.raises(ValueError, match="quantized model"):
        Flux.from_pretrained(tmp_path / "small", quantization_config=KEEP)


@pytest.mark.parametrize("config", [None, KEEP], ids=["decoded", "kept"])
def test_damage_and_mixed_saves_are_named(pipelines, tmp_path, config):
    folder = shutil.copytree(pipelines("flux")[1] / "transformer", tmp_path / "model")
    name, file = "x_embedder.bias", json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"]
    damage(folder / file[name], name)
    with pytest.raises(CorruptCheckpointError, match=f"{file[name]}.*{name}"):
        Flux.from_pretrained(folder, quantization_config=config)
    shutil.copy(pipelines("flux")[0] / "transformer" / file[name], folder)
    with pytest.raises(CorruptCheckpointError, match="another save"):
        Flux.from_pretrained(folder, quantization_config=config)


def test_a_shape_mismatch_is_still_an_error(pipelines):
    with pytest.raises(ValueError, match="expected shape"):
        Flux.from_pretrained(pipelines("flux")[1] / "transformer", joint_attention_dim=32, quantization_config=KEEP)


def test_after_uninstall(pipelines):
    folder = pipelines("flux")[0] / "transformer"
    ptwm_hf.uninstall()
    try:
        with pytest.raises(BackendUnavailableError, match="install"):
            Flux.from_pretrained(folder, quantization_config=KEEP)
    finally:
        ptwm_hf.install()
