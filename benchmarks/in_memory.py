"""`keep_compressed` beside the plain bf16 model, on two threads. Needs Linux.

The 1B model has the shape of Llama 3.2 1B, and random normal weights. On a CPU with AVX-512, generation is
also measured with our kernels and torch's both held to AVX2.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import (
    SMOL,
    held_to,
    in_child,
    instruction_sets,
    memory,
    race,
    random_llama,
    reset_peak,
    seconds,
    snapshot,
    table,
)
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedModel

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
PROMPT, LONG_PROMPT = torch.arange(100, 104)[None], torch.arange(512)[None]
Row = tuple[str, float, float]  # a measure, of the plain model and of ours


def load(folder: str, mode: str) -> PreTrainedModel:
    config = None if mode == "plain" else PtwmConfig(keep_compressed=True, fused=mode == "fused")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def rivals(plain: str, packed: str, *modes: str) -> dict[str, PreTrainedModel]:
    models = {"plain": load(plain, "plain")} | {mode: load(packed, mode) for mode in modes}
    for weight in models["plain"].parameters():
        weight.data = weight.data.clone()  # out of the page cache, into memory like the others'
    return models


def generate(model: PreTrainedModel, tokens: int, **options: bool) -> torch.Tensor:
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(PROMPT, do_sample=False, pad_token_id=0, **lengths, **options)


def generation(plain: str, packed: str, tokens: str, rounds: str) -> list[Row]:
    models, count = rivals(plain, packed, "exact", "fused"), int(tokens)
    outputs = (generate(models[m], count, output_logits=True, return_dict_in_generate=True) for m in ("plain", "exact"))
    assert torch.equal(*(torch.stack(output.logits).view(torch.int32) for output in outputs))
    took = race(
        {mode: partial(seconds, partial(generate, model, count)) for mode, model in models.items()}, int(rounds)
    )
    return [(f"Tokens/s, {mode}", count / took["plain"], count / took[mode]) for mode in ("exact", "fused")]


def prefill(plain: str, packed: str, rounds: str) -> list[Row]:
    models = rivals(plain, packed, "exact")
    assert torch.equal(*(model(LONG_PROMPT).logits.view(torch.int16) for model in models.values()))
    passes = {mode: partial(seconds, partial(model, LONG_PROMPT, logits_to_keep=1)) for mode, model in models.items()}
    took, sizes = race(passes, int(rounds)), [model.get_memory_footprint() / 1e6 for model in models.values()]
    return [("Prefill of 512, tokens/s", 512 / took["plain"], 512 / took["exact"]), ("Weights, MB", *sizes)]


def peak_memory(folder: str, mode: str) -> float:
    before = reset_peak()
    generate(load(folder, mode), 8)
    return (memory("VmHWM") - before) / 1e6


def small_layer(folder: str) -> list[float]:
    """Microseconds for a plain and a kept 64x64 `Linear`. It uses only what every version offers."""
    x = torch.ones(1, 64, dtype=torch.bfloat16)

    def thousand(layer: torch.nn.Module) -> None:
        for _ in range(1000):
            layer(x)

    layers = {mode: load(folder, mode).lm_head for mode in ("plain", "exact", "fused")}
    assert type(layers["exact"].weight) is not type(layers["plain"].weight)
    took = race({mode: partial(seconds, partial(thousand, layer)) for mode, layer in layers.items()}, 21)
    return [each * 1e3 for each in took.values()]


def overhead(out: Path, revision: str | None) -> None:
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64)
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)).bfloat16().save_pretrained(out)
    versions: dict[str, dict[str, str]] = {"This one": {}}
    if revision:
        command = ["git", "-C", str(Path(__file__).parents[1]), "archive", revision, "ptwm_hf"]
        subprocess.run(["tar", "-x", "-C", out], input=subprocess.check_output(command), check=True)
        versions[revision] = {"PYTHONPATH": str(out)}
    rows = []
    for name, env in versions.items():
        for isa in instruction_sets():
            plain, *kept = in_child(__file__, "small_layer", out, env=held_to(isa) | env)
            rows.append((name, isa, f"{plain:.1f}", *(f"{each:.1f} ({each / plain:.2f}x)" for each in kept)))
    table("A 64x64 Linear, microseconds", ("Version", "Instructions", "Plain", "Exact", "Fused"), rows)


def main(out: Path, revision: str | None) -> None:
    ptwm_hf.compress_checkpoint(snapshot(SMOL), out / "smol")
    random_llama(LLAMA_1B, "cpu").save_pretrained(out / "plain")
    ptwm_hf.compress_checkpoint(out / "plain", out / "packed")
    models = {
        "SmolLM2 135M": (snapshot(SMOL), out / "smol", 24, 15),
        "Llama 1B": (out / "plain", out / "packed", 12, 5),
    }
    rows, best = [], instruction_sets()[0]
    for name, (plain, packed, tokens, rounds) in models.items():
        for isa in instruction_sets():
            found = in_child(__file__, "generation", plain, packed, tokens, rounds, env=held_to(isa))
            rows += [(name, isa, *row) for row in found]
        rows += [(name, best, *row) for row in in_child(__file__, "prefill", plain, packed, 2 * rounds + 1)]
    baseline = in_child(__file__, "peak_memory", out / "plain", "plain")
    for label, folder in (("compressed", "packed"), ("plain", "plain")):
        peak = in_child(__file__, "peak_memory", out / folder, "exact")
        rows.append(("Llama 1B", best, f"Peak process MB, from a {label} checkpoint", baseline, peak))
    cells = [(*labels, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.2f}") for *labels, plain, ours in rows]
    table("Weights kept compressed", ("Model", "Instructions", "Measure", "Plain", "Compressed", "Ratio"), cells)
    overhead(out / "tiny", revision)


if __name__ == "__main__":
    torch.set_num_threads(2)
    if sys.argv[1:2] == ["--child"]:
        tasks = {task.__name__: task for task in (generation, prefill, peak_memory, small_layer)}
        with torch.no_grad():
            print(json.dumps(tasks[sys.argv[2]](*sys.argv[3:])))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--against", metavar="REVISION", help="also time a small product in this git revision")
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder), parser.parse_args().against)
