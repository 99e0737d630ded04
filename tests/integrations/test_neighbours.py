"""Trainer, PEFT, sentence-transformers and diffusers, and real models."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from tests.support.files import is_compressed
from tests.support.models import run, same_weights
from tests.support.tensors import all_same, same

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(12, 8)]


def train(model, folder, resume=None):
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=1e-2, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=DATA).train(resume_from_checkpoint=resume)
    return model


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )


def test_trainer_saves_compressed_and_resumes_exactly(saved, tmp_path):
    expected = train(Auto.from_pretrained(saved(compress=False)), tmp_path / "plain")
    assert same_weights(train(Auto.from_pretrained(saved()), tmp_path / "whole"), expected)
    middle = tmp_path / "whole/checkpoint-2"
    assert is_compressed(middle / "model.safetensors")
    assert same_weights(train(Auto.from_pretrained(saved(seed=1)), tmp_path / "resumed", str(middle)), expected)


@pytest.mark.parametrize("config", [None, PtwmConfig(keep_compressed=True)])
def test_lora(saved, tmp_path, config):
    expected = train(with_lora(Auto.from_pretrained(saved(compress=False))), tmp_path / "plain")
    model = train(with_lora(Auto.from_pretrained(saved(), quantization_config=config)), tmp_path / "ours")
    assert same_weights(model, expected)
    adapter = tmp_path / "ours/checkpoint-4"
    reloaded = peft.PeftModel.from_pretrained(Auto.from_pretrained(saved(), quantization_config=config), adapter)
    assert same(run(reloaded), run(expected.eval()))
    direct = Auto.from_pretrained(adapter, quantization_config=config)
    assert same(run(direct), run(Auto.from_pretrained(tmp_path / "plain/checkpoint-4")))
    direct.save_pretrained(tmp_path / "adapter")
    assert not is_compressed(tmp_path / "adapter/adapter_model.safetensors")
    assert same_weights(model.merge_and_unload(safe_merge=False), expected.merge_and_unload())


def test_lora_gradients_keep_no_decoded_weight(saved):
    gradients, kept = [], []
    for config in (None, PtwmConfig(keep_compressed=True)):
        model = with_lora(Auto.from_pretrained(saved(), quantization_config=config))
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept[-1].append(tensor) or tensor, lambda x: x):
            run(model).float().square().mean().backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})
    plain_weights = [sum(type(t) is torch.Tensor and sorted(t.shape) == [64, 128] for t in saved) for saved in kept]
    assert all_same(*gradients) and plain_weights[0] > 0 == plain_weights[1]


def test_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "plain", max_shard_size="200KB")
    ptwm_hf.compress_checkpoint(tmp_path / "plain", tmp_path / "small")
    assert [is_compressed(path) for path in (tmp_path / "small/unet").glob("*.safetensors")][:2] == [True, True]
    assert same_weights(diffusers.DDPMPipeline.from_pretrained(tmp_path / "small").unet, unet)


@pytest.mark.download
def test_sentence_transformers(tmp_path):
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer
    ptwm_hf.compress_checkpoint("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "small")
    ptwm_hf.decompress_checkpoint(tmp_path / "small", tmp_path / "plain")
    models = [encoder(str(tmp_path / name), device="cpu") for name in ("small", "plain")]
    assert same_weights(*models) and same(*(model.encode(["Lossless."], convert_to_tensor=True) for model in models))
    models[0].save(str(tmp_path / "again"), create_model_card=False)
    assert is_compressed(tmp_path / "again/model.safetensors")


@pytest.mark.download
def test_smollm2(tmp_path):
    ptwm_hf.compress_checkpoint(SMOL, tmp_path)
    plain = Auto.from_pretrained(SMOL)
    assert (tmp_path / "model.safetensors").stat().st_size < 0.670 * 2 * plain.num_parameters()
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = transformers.pipeline("text-generation", SMOL, device="cpu")("The capital of France is", **options)
    for config in (None, PtwmConfig(keep_compressed=True)):
        generator = transformers.pipeline(
            "text-generation", str(tmp_path), device="cpu", model_kwargs={"quantization_config": config}
        )
        assert generator("The capital of France is", **options) == expected
        assert same_weights(generator.model, plain) and same(run(generator.model), run(plain))
    assert generator.model.get_memory_footprint() < 0.68 * plain.get_memory_footprint()
