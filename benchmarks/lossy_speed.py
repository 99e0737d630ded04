"""A Llama of 1B at 4 bits beside the plain bf16 model, on two threads. Needs Linux.

The weights are random, with a spread for each row and column as trained ones have, and so are the few tokens that
it is calibrated on. With --threads 1 it counts the process's CPU time, which other programs disturb less.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from common import held_to, in_child, instruction_sets, memory, race, random_llama, seconds, table, uneven_llama
from in_memory import LLAMA_1B
from transformers import AutoModelForCausalLM, LlamaConfig

import ptwm_hf
from ptwm_hf import PtwmConfig

TOKENS, ROUNDS = 12, 5
FUSED = PtwmConfig(keep_compressed=True, fused=True)


def calibrate(folder: Path) -> int:
    """The plain weights' bytes. The folder may have the models already, from `calibration.py --folder`."""
    if not (folder / "small").exists():
        uneven_llama(LLAMA_1B).save_pretrained(folder / "plain")
        data = list(torch.randint(1000, (2, 2, 256)))
        ptwm_hf.compress_checkpoint(folder / "plain", folder / "small", PtwmConfig(lossy="calibrated"), data=data)
    return (folder / "plain/model.safetensors").stat().st_size


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


@torch.no_grad()
def resident(folder: Path) -> int:
    """The growth of a process that has run a tiny model, once it has loaded this one and generated."""
    tiny = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    ptwm_hf.quantize_model(random_llama(tiny, "cpu"), 8, torch.arange(64)[None]).save_pretrained(folder / "tiny")
    sizes = []
    for name in ("tiny", "small"):
        model = AutoModelForCausalLM.from_pretrained(folder / name, quantization_config=FUSED)
        model.generate(torch.tensor([[100]]), max_new_tokens=TOKENS, pad_token_id=0)
        sizes.append(memory("VmRSS"))
    return sizes[1] - sizes[0]


@torch.no_grad()
def run(folder: Path, rounds: int, with_prefill: bool) -> dict[str, dict[str, float]]:
    """Seconds for each way to run it."""
    ways = {"fused": FUSED, "exact": PtwmConfig(keep_compressed=True)}
    models = {
        way: AutoModelForCausalLM.from_pretrained(folder / "small", quantization_config=ways[way]) for way in ways
    }
    models["plain"] = AutoModelForCausalLM.from_pretrained(folder / "plain")
    for weight in models["plain"].parameters():
        weight.data = weight.data.clone()  # out of the page cache, into memory like the others'
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    steps = {way: partial(model.generate, torch.tensor([[100]]), **options) for way, model in models.items()}
    fills = {way: partial(models[way], torch.arange(512)[None], logits_to_keep=1) for way in ("plain", "fused")}
    work = {"steps": steps} | ({"fills": fills} if with_prefill else {})
    timed = cpu_seconds if torch.get_num_threads() == 1 else seconds
    return {name: race({way: partial(timed, each[way]) for way in each}, rounds) for name, each in work.items()}


def row(label: str, plain: float, ours: float) -> tuple[str, ...]:
    return label, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.2f}"


def main(folder: Path, threads: int) -> None:
    size = in_child(__file__, "calibrate", folder, threads)
    held = 16 * in_child(__file__, "resident", folder, threads) / size
    rows = [("Bits a weight of process memory", "16", f"{held:.2f}", f"{held / 16:.2f}")]
    for name in instruction_sets():
        with_prefill = name != "avx2"  # torch has no quick bfloat16 matmul there, so the plain one would take minutes
        found = in_child(__file__, "all" if with_prefill else "generate", folder, threads, env=held_to(name))
        plain, exact, fused = (TOKENS / found["steps"][way] for way in ("plain", "exact", "fused"))
        rows += [row(f"Tokens/s, fused, {name}", plain, fused), row(f"Tokens/s, exact, {name}", plain, exact)]
        if with_prefill:
            plain, ours = (512 / found["fills"][way] for way in ("plain", "fused"))
            rows.append(row("Prefill of 512, tokens/s", plain, ours))
    table("A Llama of 1B at 4 bits", ("Measure", "Plain", "Calibrated", "Ratio"), rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        task, place = sys.argv[2], Path(sys.argv[3])
        torch.set_num_threads(int(sys.argv[4]))
        tasks = {"calibrate": calibrate, "resident": resident}
        print(json.dumps(tasks.get(task, partial(run, rounds=ROUNDS, with_prefill=task == "all"))(place)))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="Keep the models here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.folder or Path(scratch), options.threads)
