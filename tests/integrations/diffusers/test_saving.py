"""`save_pretrained` and `push_to_hub` of models and pipelines."""

import json
import shutil

import diffusers
import pytest
import torch
from diffusers import FluxTransformer2DModel as Flux

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.checkpoint import guard
from tests.support.diffusion import build, flux_transformer, image, load, models
from tests.support.files import contents, is_compressed
from tests.support.models import same_weights
from tests.support.tensors import all_same, same

KEEP = PtwmConfig(keep_compressed=True)
BF16 = {"torch_dtype": torch.bfloat16}


def formats(folder):
    """Whether weights are compressed, and whether the configs beside them are guarded."""
    files = list(folder.rglob("*.safetensors"))
    return {*map(is_compressed, files), *(guard.OPENING in (file.parent / "config.json").read_text() for file in files)}


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "source", "config", "argument", "expected"),
    [
        ("flux", 0, None, None, False),
        ("sd", 0, None, True, True),
        ("wan", 0, KEEP, None, True),
        ("flux", 1, None, None, True),
        ("wan", 1, KEEP, False, False),
    ],
    ids=["plain", "asked", "kept", "as it came", "asked not to"],
)
def test_what_saves_compressed(pipelines, tmp_path, name, source, config, argument, expected):
    pipeline = load(pipelines(name)[source], quantization_config=config)
    pipeline.save_pretrained(tmp_path, compress=argument)
    assert formats(tmp_path) == {expected}
    again, plain = models(load(tmp_path)), models(load(pipelines(name)[0]))
    assert all(same_weights(again[part], plain[part]) for part in plain)


def test_compress_model_and_a_config(tmp_path):
    pipeline = ptwm_hf.compress_model(build("sd"))
    pipeline.save_pretrained(tmp_path / "huffman")
    pipeline.save_pretrained(tmp_path / "rans", compress=PtwmConfig("rans"))
    assert formats(tmp_path) == {True}
    assert all(rb"\"method\":\"rans\"" in file.read_bytes() for file in (tmp_path / "rans").rglob("*.safetensors"))
    assert same(image(load(tmp_path / "rans")), image(load(tmp_path / "huffman")))


def test_bad_arguments_write_nothing(tmp_path):
    for whole in (build("sd"), flux_transformer()):
        with pytest.raises(TypeError, match="compress"):
            whole.save_pretrained(tmp_path, compress="rans")
        with pytest.raises(ValueError, match="safetensors"):
            whole.save_pretrained(tmp_path, compress=True, safe_serialization=False)
    assert not contents(tmp_path)


def test_saves_over_one_folder_leave_the_last(tmp_path):
    for seed, options in enumerate([{"compress": True, "max_shard_size": "200KB"}, {"compress": True}, {}]):
        torch.manual_seed(seed)
        (model := flux_transformer()).save_pretrained(tmp_path, variant="fp32", **options)
        assert same_weights(Flux.from_pretrained(tmp_path, variant="fp32"), model) and formats(tmp_path) == {
            bool(options)
        }
    assert sorted(contents(tmp_path)) == ["config.json", "diffusion_pytorch_model.fp32.safetensors"]


def test_a_pickled_save_is_plain(pipelines, tmp_path):
    plain, small, _ = pipelines("flux")
    pipeline = load(small, quantization_config=KEEP)
    pipeline.save_pretrained(tmp_path, safe_serialization=False, compress=False)
    state = torch.load(tmp_path / "transformer/diffusion_pytorch_model.bin")
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor} and formats(tmp_path) == {False}
    assert all_same(state, load(plain).transformer.state_dict())
    pipeline.vae.save_pretrained(tmp_path / "both")
    with pytest.warns(UserWarning, match="loaded instead"):
        pipeline.vae.save_pretrained(tmp_path / "both", safe_serialization=False)


def test_a_base_that_lacks_a_component_changes_nothing(pipelines, tmp_path):
    base = shutil.copytree(pipelines("sd")[0], tmp_path / "base", ignore=shutil.ignore_patterns("unet"))
    with pytest.raises(ptwm_hf.PtwmError, match="unet"):
        build("sd").save_pretrained(tmp_path / "new", compress=PtwmConfig(base_model=base))
    assert not (tmp_path / "new").exists()


def test_a_modular_pipeline(pipelines, tmp_path):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(pipelines("flux")[0]))
    pipeline.load_components(["transformer", "text_encoder", "scheduler"], quantization_config=KEEP, **BF16)
    assert ptwm_hf.memory_footprint(pipeline) < 0.8 * sum(
        w.nbytes for m in models(pipeline).values() for w in m.parameters()
    )
    for compress in (None, False):
        pipeline.save_pretrained(str(tmp_path), compress=compress)
        assert formats(tmp_path) == {compress is None}


def test_a_modular_pipeline_is_pushed_by_our_rules(pipelines, hub, tmp_path):
    plain = pipelines("flux")[0]
    pipeline = diffusers.ModularPipeline.from_pretrained(str(plain))
    pipeline.load_components(["transformer"], **BF16)
    options = {"push_to_hub": True, "repo_id": "me/modular"}
    with pytest.raises(ptwm_hf.PtwmError, match="only a local folder"):
        pipeline.save_pretrained(str(tmp_path / "a"), compress=ptwm_hf.PtwmConfig(base_model=plain), **options)
    pipeline.save_pretrained(str(tmp_path / "b"), compress=True, **options)
    card = hub.files("me/modular")["README.md"]
    assert len(hub.history) == 1 and b"import ptwm_hf" in card and b"modular" in card


def test_a_quantized_denoiser(pipelines, tmp_path):
    plain, _, expected = pipelines("flux")
    pipeline, calls = load(plain), []
    with pipeline.transformer.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True):
        image(pipeline)
    ptwm_hf.quantize_model(pipeline.transformer, bits=6, data=calls)
    rounded = image(pipeline)
    assert not same(rounded, expected) and (rounded - expected).abs().mean() < 0.03
    pipeline.save_pretrained(tmp_path)
    assert size(tmp_path / "transformer") < 0.42 * size(plain / "transformer")
    for config in (None, KEEP):
        again = load(tmp_path, quantization_config=config)
        assert same(image(again), rounded)
    assert ptwm_hf.memory_footprint(again.transformer) < 0.6 * size(plain / "transformer")


def test_a_pipeline_as_a_difference_from_its_base(pipelines, tmp_path):
    base = pipelines("sd")[0]
    pipeline = load(base)
    with torch.no_grad():
        pipeline.unet.conv_in.weight.mul_(1.01)
    pipeline.save_pretrained(tmp_path, compress=PtwmConfig(base_model=base))
    assert size(tmp_path) < 0.2 * size(base)
    assert same(image(load(tmp_path, quantization_config=KEEP)), image(pipeline))


@pytest.mark.parametrize("how", ["push_to_hub", "save_pretrained"])
def test_pushing_a_pipeline(pipelines, hub, tmp_path, how):
    plain, _, expected = pipelines("flux")
    hub.commit("me/flux", contents(plain))  # in shards, which would win over single files
    if how == "push_to_hub":
        load(plain).push_to_hub("me/flux", compress=True)
    else:
        load(plain, quantization_config=KEEP).save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="me/flux")
    for name, content in hub.files("me/flux").items():
        (tmp_path / "pushed" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pushed" / name).write_bytes(content)
    assert formats(tmp_path / "pushed") == {True} and "ptwm" in (tmp_path / "pushed/README.md").read_text()
    assert same(image(load(tmp_path / "pushed")), expected)


def test_pushing_a_model_does_what_diffusers_does(hub):
    model, asked = flux_transformer().to(torch.bfloat16), {}
    for repo, options in (("me/stock", {}), ("me/ours", {"compress": True})):
        model.push_to_hub(repo, private=True, subfolder="transformer", variant="bf16", **options)
        asked[repo] = set(hub.files(repo)) - {"README.md"}
    assert asked["me/ours"] == asked["me/stock"]
    assert guard.remove_from_fields(json.loads(hub.files("me/ours")["transformer/config.json"])) == guard.COMPRESSED
    options = {"subfolder": "transformer", "variant": "bf16", "quantization_config": KEEP, **BF16}
    assert same_weights(Flux.from_pretrained("me/ours", **options), model)


def test_plain_pushes_over_a_compressed_repo(pipelines, hub, tmp_path):
    hub.commit("me/flux", contents(pipelines("flux")[1]))
    model = flux_transformer()
    model.save_config(str(tmp_path / "alone"), push_to_hub=True, repo_id="me/flux", subfolder="transformer")
    assert guard.OPENING.encode() in hub.files("me/flux")["transformer/config.json"]
    assert guard.OPENING not in (tmp_path / "alone/config.json").read_text()
    model.push_to_hub("me/flux", subfolder="transformer")
    left = {name: content for name, content in hub.files("me/flux").items() if name.startswith("transformer/")}
    assert len(left) == 2 and not any(b"ptwm" in content for content in left.values())
    assert same_weights(Flux.from_pretrained("me/flux", subfolder="transformer"), model)
