"""What calibration costs: time by stage, memory for each further byte of model, and a run under a memory limit.

Each run is `compress_checkpoint` at 4 bits in a new process. It needs Linux. The GPU's memory is only calculated.
"""

import argparse
import json
import logging
import math
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from common import SMOL, in_child, memory, snapshot, table, uneven_llama
from in_memory import LLAMA_1B
from transformers import LlamaConfig

import ptwm_hf

CONFIG = ptwm_hf.PtwmConfig(lossy="calibrated", lossy_bits=4.0)
DEPTHS = 4, 16
LIMIT = 2_000_000_000  # bytes of private memory for the 1B model, which has 2.47 GB
# Parameters, vocabulary, and the most inputs of a matrix.
LARGE_MODELS = {"Llama 3 8B": (8.03e9, 128_256, 14_336), "Llama 3 70B": (70.6e9, 128_256, 28_672)}


class Stages(logging.Handler):
    """Notes the time at which each stage is announced."""

    def __init__(self) -> None:
        super().__init__()
        self.starts = {"Loading": time.perf_counter()}

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().endswith("..."):
            self.starts[record.getMessage().removesuffix("...")] = time.perf_counter()

    def seconds(self) -> dict[str, float]:
        ends = [*list(self.starts.values())[1:], time.perf_counter()]
        return {name: end - start for (name, start), end in zip(self.starts.items(), ends, strict=True)}


def calibrate(source: str, destination: str, threads: int, tokens: int, limit: int) -> dict[str, object]:
    """Calibrate on a batch of so many random `tokens`, and check on another; or with 0, on the model's own text."""
    peak_private = memory("RssAnon")

    def watch() -> None:  # the system keeps no peak of this figure
        nonlocal peak_private
        while True:
            peak_private = max(peak_private, memory("RssAnon"))
            time.sleep(0.02)

    torch.set_num_threads(threads)
    data = None
    if tokens:
        threading.Thread(target=watch, daemon=True).start()
        data = list(torch.randint(1000, (2, 2, tokens // 2), generator=torch.Generator().manual_seed(0)))
    if limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    logger, stages = logging.getLogger("ptwm_hf"), Stages()
    logger.setLevel(logging.INFO)
    logger.addHandler(stages)
    ptwm_hf.compress_checkpoint(source, destination, CONFIG, data=data)
    sizes = {"private": peak_private, "resident": memory("VmHWM")}
    return sizes | {"seconds": stages.seconds(), "cpu_seconds": time.process_time()}


def weights_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def time_by_stage(folder: Path) -> None:
    """Time SmolLM2's default run on two threads. It leaves the model where `lossy.py --folder` looks for it."""
    source, start = snapshot(SMOL), time.perf_counter()
    found = in_child(__file__, source, folder / f"{SMOL.partition('/')[2]}-4", 2, 0, 0)
    seconds = found["seconds"] | {"The whole process": time.perf_counter() - start}
    table("SmolLM2's default run", ("Stage", "Seconds"), [(stage, f"{took:.0f}") for stage, took in seconds.items()])
    print(f"\nPeak resident memory: {found['resident'] / 1e6:.0f} MB. CPU time: {found['cpu_seconds']:.0f} s.")


def memory_by_depth(folder: Path) -> None:
    runs = []
    for depth in DEPTHS:
        widths = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
        config = LlamaConfig(vocab_size=8192, num_hidden_layers=depth, tie_word_embeddings=True, **widths)
        source = folder / f"depth-{depth}"
        uneven_llama(config).save_pretrained(source)
        runs.append(in_child(__file__, source, folder / f"small-{depth}", 1, 512, 0) | {"model": weights_size(source)})
    shallow, deep = runs
    rows = []
    for kind, label in {"model": "The model", "private": "Peak private", "resident": "Peak resident"}.items():
        slope = (deep[kind] - shallow[kind]) / (deep["model"] - shallow["model"])
        rows.append((label, f"{shallow[kind] / 1e6:.0f}", f"{deep[kind] / 1e6:.0f}", f"{slope:.2f}"))
    table("Memory, MB", ("", *(f"{depth} layers" for depth in DEPTHS), "For each further byte"), rows)


def under_a_limit(folder: Path) -> None:
    """Calibrate a 1B model under `LIMIT`. It leaves both models where `lossy_speed.py --folder` looks for them."""
    model = uneven_llama(LLAMA_1B)
    model.save_pretrained(folder / "plain")
    parameters = model.num_parameters()
    del model
    found = in_child(__file__, folder / "plain", folder / "small", 1, 128, LIMIT)
    sizes = [weights_size(folder / "plain"), LIMIT, found["private"], found["resident"]]
    row = [f"{size / 1e6:.0f}" for size in sizes]
    row += [f"{8 * weights_size(folder / 'small') / parameters:.3f}", f"{found['cpu_seconds']:.0f}"]
    headings = "Model, MB", "Limit", "Peak private", "Peak resident", "Bits", "CPU seconds"
    table("A Llama of 1B under a limit", headings, [row])


def gpu_memory(folder: Path) -> None:
    """Add up the largest tensors that each stage holds on a GPU, for bfloat16. Nothing is run."""
    rows = []
    for name, (parameters, vocabulary, inputs) in LARGE_MODELS.items():
        weight_band, rounded_band = 2 * 2**25, 4 * 2**24
        logits = 2 * 1024 * vocabulary  # of a batch
        hessian = 4 * inputs**2 / math.ceil(inputs / 1536)  # of one matrix, in its diagonal blocks
        # The logits, their gradient and one temporary; a band as it is sent and as it is used; a Hessian.
        calibrating = 3 * logits + 2 * weight_band + hessian
        # The factorisation holds five copies of a Hessian, and the rounding six of a band.
        rounding = 5 * hessian + 6 * rounded_band
        # Three copies of a band; one layer's keys and values, twice; four of the scores of 68 rows, as float32.
        writing = 3 * weight_band + 2 * (68 * 256 * 2 * 1024 * 2) + 4 * (4 * 68 * vocabulary)
        sizes = calibrating, rounding, writing, writing + parameters
        rows.append((name, *(f"{size / 1e9:.1f}" for size in sizes)))
    headings = "Model", "Calibrating", "Rounding", "Writing text, with no 8-bit copies", "With all of them"
    table("GPU memory in GB: calculated, not measured", headings, rows)


PARTS = {"time": time_by_stage, "memory": memory_by_depth, "limit": under_a_limit, "gpu": gpu_memory}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(calibrate(sys.argv[2], sys.argv[3], *map(int, sys.argv[4:]))))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--folder", type=Path, help="Keep the models here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for part in [options.only] if options.only else PARTS:
            PARTS[part](options.folder or Path(temporary))
