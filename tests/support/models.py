"""Tiny models of real architectures, with inputs for them."""

import pytest
import torch
import transformers as t

from tests.support.tensors import all_same

TOKENS = torch.arange(3, 15).view(2, 6)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 256}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
PIXELS = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
HALF_ON_DISK = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
HALF_ON_DISK |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

ARCHITECTURES = {
    "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**TEXT, num_key_value_heads=2, tie_word_embeddings=True)),
    "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=4, **SPECIAL)),
    "t5": lambda: t.T5ForConditionalGeneration(
        t.T5Config(vocab_size=256, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
    ),
    "moe": lambda: t.MixtralForCausalLM(t.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=8)),
    "mamba": lambda: t.MambaForCausalLM(t.MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2)),
    "vit": lambda: t.ViTForImageClassification(t.ViTConfig(**VISION)),
    "clip": lambda: t.CLIPModel(t.CLIPConfig(text_config=TEXT | SPECIAL, vision_config=VISION)),
    "siglip": lambda: t.SiglipModel(t.SiglipConfig(text_config=TEXT | SPECIAL, vision_config=VISION)),
    "whisper": lambda: t.WhisperForConditionalGeneration(
        t.WhisperConfig(
            vocab_size=256, d_model=64, num_mel_bins=8, max_source_positions=8, decoder_start_token_id=1, **SPECIAL,
            encoder_layers=1, decoder_layers=1, encoder_attention_heads=4, decoder_attention_heads=4,
            encoder_ffn_dim=128, decoder_ffn_dim=128, begin_suppress_tokens=None,
        )
    ),
}  # fmt: skip


def build(name="llama", dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    return ARCHITECTURES[name]().to(dtype).eval()


def run(model):
    """The model's logits on a fixed input."""
    kind, pixels = model.config.model_type, PIXELS.to(model.dtype)
    if kind in ("clip", "siglip"):
        return model(input_ids=TOKENS, pixel_values=pixels).logits_per_text
    if kind == "vit":
        return model(pixels).logits
    if kind == "whisper":
        return model(pixels[:, 0, :8], decoder_input_ids=TOKENS).logits
    return model(TOKENS, decoder_input_ids=TOKENS).logits if kind == "t5" else model(TOKENS).logits


def needs_a_plain_round_trip(name):
    if t.__version__.startswith("5.0.") and name in ("gpt2", "t5", "mamba"):
        pytest.skip("transformers 5.0 itself widens some of these weights on load, or holds masks larger than them")


def same_weights(a, b):
    return all_same(a.state_dict(), b.state_dict())
