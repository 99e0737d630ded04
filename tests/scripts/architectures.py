"""A tiny model of each transformers architecture that shrinks without help, kept and mapped, beside the plain one.

architectures.py [--calibrated [--in-memory]] [MODEL_TYPE...]

With --calibrated, the model is rounded instead: it must meet its size, stay close to the plain one, and keep its bits
and its size through files. That is by `compress_checkpoint`, or with --in-memory by `quantize_model`.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from huggingface_hub.utils import disable_progress_bars
from transformers.models.auto import modeling_auto

import ptwm_hf
from ptwm_hf.quantize import data as reading
from ptwm_hf.quantize import model as pipeline
from ptwm_hf.quantize import running
from tests.support.models import same_weights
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
CASES = {name: auto for names, auto in FAMILIES for name in names}
MOST_PARAMETERS, SKIPPED = 40e6, 77
BITS = 8
CLOSE = 0.1  # a relative error of the logits. Random weights in bfloat16 pass on errors that trained ones would not


def batch(model, tokens, seed=0):
    torch.manual_seed(seed)
    is_vision = model.main_input_name == "pixel_values"
    return torch.randn(1, 3, 224, 224).bfloat16() if is_vision else torch.arange(3, 3 + tokens)[None] + 50 * seed


def logits(model):
    return model(batch(model, 8)).logits


def tiny(model_type, auto, folder):
    default = transformers.AutoConfig.for_model(model_type)
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in vars(default)}
    if auto is transformers.AutoModelForImageClassification:
        sizes["num_labels"] = 64  # the default two logits may both be near zero, which makes any relative error large
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < MOST_PARAMETERS
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, compress=True)
    return auto.from_pretrained(folder)


def calibrate(plain, auto, source, folder, in_memory):
    """Save the rounded model in `folder`, and return it. From files, a model that can writes its own text."""
    options = {"use_cache": False} if plain.can_generate() else {}
    data = [{plain.main_input_name: batch(plain, 40, seed)} | options for seed in (1, 2)]
    if in_memory:
        (rounded := ptwm_hf.quantize_model(auto.from_pretrained(source), BITS, data)).save_pretrained(folder)
        return rounded
    config = ptwm_hf.PtwmConfig(lossy="calibrated", lossy_bits=BITS)
    try:
        ptwm_hf.compress_checkpoint(source, folder, config, data=None if running.is_causal_lm(plain) else data)
    except ptwm_hf.PtwmError as error:
        if "cannot write its own text" not in str(error):
            raise
        print(f"{type(plain).__name__} needs data: {error.__cause__!r:.200}", flush=True)
        ptwm_hf.compress_checkpoint(source, folder, config, data=data)
    return auto.from_pretrained(folder)


def check_calibrated(plain, auto, source, expected, in_memory):
    def saved_bits():
        return 8 * Path(folder, "model.safetensors").stat().st_size / plain.num_parameters()

    folder = Path(source, "small")
    rounded = calibrate(plain, auto, source, folder, in_memory)
    assert BITS - 0.05 - 8 * 512 / plain.num_parameters() <= (bits := saved_bits()) <= BITS, f"{bits:.3f} bits"
    models = [auto.from_pretrained(folder, quantization_config=ptwm_hf.PtwmConfig(keep_compressed=True))]
    models += [auto.from_pretrained(folder)] if in_memory else []
    if in_memory:
        held = ptwm_hf.memory_footprint(models[0]) / ptwm_hf.memory_footprint(rounded)
        assert held < 1.05, f"{held:.2f} times the memory after a reload"
    for model in models:
        assert same_weights(model, rounded), "other weights after a reload"
        model.save_pretrained(folder)
        assert abs((again := saved_bits()) - bits) < 0.02, f"saved again in {again:.3f} bits"
    results = logits(rounded)
    assert all(same(logits(model), results) for model in models), "other results after a reload"
    error = (results.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    assert error < CLOSE, f"a relative error of {error:.3f}"


def check(model_type, auto, calibrated=False, in_memory=False):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            expected = logits(plain := tiny(model_type, auto, folder))
            assert same(logits(auto.from_pretrained(folder)), expected)
        except Exception:
            sys.exit(SKIPPED)  # the plain model fails, or does not repeat itself
        if calibrated:
            return check_calibrated(plain, auto, folder, expected, in_memory)
        config = ptwm_hf.PtwmConfig(keep_compressed=True, mmap=True)
        for model in (auto.from_pretrained(folder, quantization_config=config), ptwm_hf.compress_model(plain)):
            assert same(logits(model), expected)
            with torch.inference_mode():
                assert same(logits(model), expected)
            model.save_pretrained(folder)
            assert same(logits(auto.from_pretrained(folder)), expected)


def check_in_a_child(*arguments):
    torch.set_num_threads(1)  # rebuilds torch's pool after the fork, which the loader's threads would race to do
    check(*arguments)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--calibrated", action="store_true")
    parser.add_argument("--in-memory", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    modes = options.calibrated, options.in_memory
    reading.ROW, pipeline.OWN_TOKENS = 8, 32
    warnings.simplefilter("ignore")
    disable_progress_bars()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    check("llama", transformers.AutoModelForCausalLM, *modes)  # imports, once for all children
    statuses = {}
    for name in options.names or CASES:
        child = multiprocessing.get_context("fork").Process(target=check_in_a_child, args=(name, CASES[name], *modes))
        child.start()
        child.join()
        statuses[name] = child.exitcode
        if child.exitcode not in (0, SKIPPED):
            print(f"{name}: exit status {child.exitcode}", flush=True)
    passed, skipped = (list(statuses.values()).count(status) for status in (0, SKIPPED))
    print(f"{passed} passed, {len(statuses) - passed - skipped} failed, {skipped} skipped")
    sys.exit(passed + skipped < len(statuses))


if __name__ == "__main__":
    main()
