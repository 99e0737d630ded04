"""A tiny model of each transformers architecture that shrinks without help, kept and mapped, beside the plain one.

architectures.py [--calibrated] [MODEL_TYPE...]

With --calibrated, the model is rounded instead: it must meet its size, and keep its bits and its size through files.
"""

import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import ptwm_hf
from tests.support.tensors import same

SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim moe_intermediate_size shared_expert_intermediate_size",
    128: "intermediate_size ffn_dim n_inner d_ff",
    4: "num_attention_heads num_key_value_heads n_head num_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer num_layers num_experts_per_tok",
    16: "head_dim",
    256: "vocab_size",
    0: "pad_token_id",
    1: "n_group topk_group first_k_dense_replace",
}
FAMILIES = [
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForImageClassification),
]
MOST_PARAMETERS, SKIPPED = 40e6, 77
IS_CALIBRATED, BITS = sys.argv[1:2] == ["--calibrated"], 6


def batch(model, tokens):
    torch.manual_seed(0)
    is_vision = model.main_input_name == "pixel_values"
    return torch.randn(1, 3, 224, 224).bfloat16() if is_vision else torch.arange(3, 3 + tokens)[None]


def logits(model):
    return model(batch(model, 8)).logits


def tiny(model_type, auto, folder):
    default = transformers.AutoConfig.for_model(model_type)
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in vars(default)}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < MOST_PARAMETERS
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, compress=True)
    return auto.from_pretrained(folder)


def check_calibrated(plain, auto, folder):
    def saved_bits(model):
        model.save_pretrained(folder)
        return 8 * Path(folder, "model.safetensors").stat().st_size / model.num_parameters()

    data = {plain.main_input_name: batch(plain, 100)} | ({"use_cache": False} if plain.can_generate() else {})
    expected = logits(rounded := ptwm_hf.quantize_model(plain, BITS, data))
    least = BITS - 0.05 - 8 * 512 / rounded.num_parameters()
    assert least <= (bits := saved_bits(rounded)) <= BITS, f"saved in {bits:.3f} bits"
    for keep in (False, True):
        model = auto.from_pretrained(folder, quantization_config=ptwm_hf.PtwmConfig(keep_compressed=keep))
        assert same(logits(model), expected), "other results after a reload"
        assert abs((again := saved_bits(model)) - bits) < 0.02, f"saved again in {again:.3f} bits, {keep=}"
    growth = ptwm_hf.memory_footprint(model) / ptwm_hf.memory_footprint(rounded)
    assert growth < 1.05, f"{growth:.2f} times the memory after a reload"


def check(model_type, auto):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            expected = logits(plain := tiny(model_type, auto, folder))
            assert same(logits(auto.from_pretrained(folder)), expected)
        except Exception:
            sys.exit(SKIPPED)  # the plain model fails, or does not repeat itself
        if IS_CALIBRATED:
            return check_calibrated(plain, auto, folder)
        config = ptwm_hf.PtwmConfig(keep_compressed=True, mmap=True)
        for model in (auto.from_pretrained(folder, quantization_config=config), ptwm_hf.compress_model(plain)):
            assert same(logits(model), expected)
            with torch.inference_mode():
                assert same(logits(model), expected)
            model.save_pretrained(folder)
            assert same(logits(auto.from_pretrained(folder)), expected)


warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
check("llama", transformers.AutoModelForCausalLM)  # imports, once for all children
cases, statuses = {name: auto for names, auto in FAMILIES for name in names}, {}
for name in sys.argv[1 + IS_CALIBRATED :] or cases:
    (child := multiprocessing.get_context("fork").Process(target=check, args=(name, cases[name]))).start()
    child.join()
    statuses[name] = child.exitcode
    if child.exitcode not in (0, SKIPPED):
        print(f"{name}: exit status {child.exitcode}", flush=True)
passed, skipped = (list(statuses.values()).count(status) for status in (0, SKIPPED))
print(f"{passed} passed, {len(statuses) - passed - skipped} failed, {skipped} skipped")
sys.exit(passed + skipped < len(statuses))
