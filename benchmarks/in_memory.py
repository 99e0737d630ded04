"""`keep_compressed` beside the plain bf16 model, on two threads. Needs Linux.

The 1B model has the shape of Llama 3.2 1B, and random normal weights.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import SMOL, at_least, at_most, in_child, memory, race, random_llama, reset_peak, seconds, snapshot, table
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM  # noqa: F401

import ptwm_hf
from ptwm_hf import PtwmConfig

LLAMA_1B = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
PROMPT = torch.arange(100, 104)[None]


def load(folder: Path, mode: str) -> Any:
    config = None if mode == "plain" else PtwmConfig(keep_compressed=True, fused=mode == "fused")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def generate(model: Any, tokens: int) -> torch.Tensor:
    return model.generate(PROMPT, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0)


def peak_memory(folder: str, mode: str) -> int:
    before = reset_peak()
    generate(load(Path(folder), mode), 8)
    return memory("VmHWM") - before


@torch.no_grad()
def measure(
    name: str, plain: Path, packed: Path, tokens: int, rounds: int, fused_target: float
) -> list[tuple[object, ...]]:
    models = {"plain": load(plain, "plain"), "exact": load(packed, "exact"), "fused": load(packed, "fused")}
    for weight in models["plain"].parameters():
        weight.data = weight.data.clone()  # out of the page cache, into memory like the others'
    long_prompt = torch.arange(512)[None]
    for prompt in (PROMPT, long_prompt):
        expected, found = (models[mode](prompt).logits.view(torch.int16) for mode in ("plain", "exact"))
        assert torch.equal(expected, found)
    assert torch.equal(generate(models["plain"], tokens), generate(models["exact"], tokens))

    size = {mode: model.get_memory_footprint() / 1e6 for mode, model in models.items()}
    steps = race({mode: partial(seconds, partial(generate, model, tokens)) for mode, model in models.items()}, rounds)
    prefills = {mode: partial(models[mode], long_prompt, logits_to_keep=1) for mode in ("plain", "exact")}
    fill = race({mode: partial(seconds, prefill) for mode, prefill in prefills.items()}, 2 * rounds + 1)
    return [
        row(name, "Weights, MB", size["plain"], size["exact"], at_most, 0.68),
        row(name, "Tokens/s, exact", tokens / steps["plain"], tokens / steps["exact"], at_least, 0.6),
        row(name, "Tokens/s, fused", tokens / steps["plain"], tokens / steps["fused"], at_least, fused_target),
        row(name, "Prefill of 512, tokens/s", 512 / fill["plain"], 512 / fill["exact"], at_least, 0.9),
    ]


def row(model: str, label: str, plain: float, ours: float, bound: Any, target: float) -> tuple[object, ...]:
    return model, label, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.3f}", bound(ours / plain, target)


def main(out: Path) -> None:
    ptwm_hf.compress_checkpoint(snapshot(SMOL), out / "smol")
    rows = measure("SmolLM2 135M", snapshot(SMOL), out / "smol", 24, 15, 0.9)
    random_llama(LLAMA_1B, "cpu").save_pretrained(out / "plain")
    ptwm_hf.compress_checkpoint(out / "plain", out / "packed")
    rows += measure("Llama 1B", out / "plain", out / "packed", 12, 5, 1.05)
    baseline = in_child(__file__, out / "plain", "plain") / 1e6
    for label, folder in (("compressed", "packed"), ("plain", "plain")):
        peak = in_child(__file__, out / folder, "exact") / 1e6
        rows.append(row("Llama 1B", f"Peak process MB, from a {label} checkpoint", baseline, peak, at_most, 0.8))
    table("Weights kept compressed", ("Model", "Measure", "Plain", "Compressed", "Ratio", "Target"), rows)


if __name__ == "__main__":
    torch.set_num_threads(2)
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(peak_memory(*sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
