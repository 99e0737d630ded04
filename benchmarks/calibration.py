"""What calibration costs: CPU time by stage, memory for each further byte of model, and a run under a memory limit.

Each run is `compress_checkpoint` at 4 bits in a new process, on one thread. It needs Linux.
--before is the folder of an earlier release, which then runs beside this one.
"""

import argparse
import json
import logging
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from common import SMOL, held_to, in_child, instruction_sets, memory, snapshot, table, uneven_llama
from in_memory import LLAMA_1B
from transformers import LlamaConfig

import ptwm_hf

CONFIG = ptwm_hf.PtwmConfig(lossy="calibrated", lossy_bits=4.0)
DEPTHS = 4, 16
LIMIT = 2_000_000_000  # bytes of private memory for the 1B model, which has 2.47 GB


class Stages(logging.Handler):
    """Notes the CPU time at which each stage is announced."""

    def __init__(self) -> None:
        super().__init__()
        self.starts = {"Loading": time.process_time()}

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{time.process_time():.0f} s: {record.getMessage()}", file=sys.stderr)
        if record.getMessage().endswith("..."):
            self.starts[record.getMessage().removesuffix("...")] = time.process_time()

    def seconds(self) -> dict[str, float]:
        ends = [*list(self.starts.values())[1:], time.process_time()]
        return {name: end - start for (name, start), end in zip(self.starts.items(), ends, strict=True)}


def calibrate(source: str, destination: str, batches: int, limit: int) -> dict[str, object]:
    """With `batches` of 512 random tokens, or with none on the model's own text."""
    private = [memory("RssAnon")]

    def watch() -> None:  # the system keeps no peak of this figure
        while True:
            private[0] = max(private[0], memory("RssAnon"))
            time.sleep(0.02)

    if batches:
        threading.Thread(target=watch, daemon=True).start()
    if limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    data = list(torch.randint(1000, (batches, 2, 256), generator=torch.Generator().manual_seed(0))) or None
    logger = logging.getLogger("ptwm_hf")
    logger.setLevel(logging.INFO)
    logger.addHandler(stages := Stages())
    ptwm_hf.compress_checkpoint(source, destination, CONFIG, data=data)
    return {"seconds": stages.seconds(), "private": private[0], "resident": memory("VmHWM")}


def weights_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def time_by_stage(releases: dict[str, dict[str, str]], folder: Path) -> None:
    runs = {}
    for isa in instruction_sets():
        for release, path in releases.items():
            found = in_child(__file__, snapshot(SMOL), folder / "small", 0, 0, env=held_to(isa) | path)
            runs[f"{release}, {isa}"] = found["seconds"] | {"All": sum(found["seconds"].values())}
    stages = next(iter(runs.values()))
    rows = [(stage, *(f"{run[stage]:.0f}" if stage in run else "" for run in runs.values())) for stage in stages]
    table("CPU seconds for SmolLM2's default run", ("Stage", *runs), rows)


def memory_by_depth(releases: dict[str, dict[str, str]], folder: Path) -> None:
    sizes, rows = [], []
    for depth in DEPTHS:
        widths = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
        config = LlamaConfig(vocab_size=8192, num_hidden_layers=depth, tie_word_embeddings=True, **widths)
        uneven_llama(config).save_pretrained(folder / f"depth-{depth}")
        sizes.append(weights_size(folder / f"depth-{depth}"))
    rows.append(("The model", *(f"{size / 1e6:.0f}" for size in sizes), "1"))
    for release, path in releases.items():
        runs = [
            in_child(__file__, folder / f"depth-{n}", folder / "small", 2, 0, env=os.environ | path) for n in DEPTHS
        ]
        for kind in ("private", "resident"):
            low, high = (run[kind] for run in runs)
            slope = (high - low) / (sizes[1] - sizes[0])
            rows.append((f"{release}: peak {kind} memory", f"{low / 1e6:.0f}", f"{high / 1e6:.0f}", f"{slope:.2f}"))
    table("Memory, MB", ("", *(f"{depth} layers" for depth in DEPTHS), "For each further byte"), rows)


def under_a_limit(releases: dict[str, dict[str, str]], folder: Path) -> None:
    """It leaves the two models where `lossy_speed.py` looks for them."""
    model = uneven_llama(LLAMA_1B)
    model.save_pretrained(folder / "plain")
    parameters = model.num_parameters()
    del model
    found = in_child(__file__, folder / "plain", folder / "small", 2, LIMIT)
    megabytes = [weights_size(folder / "plain"), LIMIT, found["private"], found["resident"]]
    row = [f"{size / 1e6:.0f}" for size in megabytes]
    row += [f"{8 * weights_size(folder / 'small') / parameters:.3f}", f"{sum(found['seconds'].values()):.0f}"]
    headings = "Model, MB", "Limit", "Peak private", "Peak resident", "Bits", "CPU seconds"
    table("A Llama of 1B under a limit", headings, [row])


PARTS = {"time": time_by_stage, "memory": memory_by_depth, "limit": under_a_limit}

if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(calibrate(sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--folder", type=Path, help="Keep the models here")
    options = parser.parse_args()
    paths = {"Now": {}} | ({"Before": {"PYTHONPATH": str(options.before)}} if options.before else {})
    with tempfile.TemporaryDirectory() as temporary:
        for part in [options.only] if options.only else PARTS:
            PARTS[part](paths, options.folder or Path(temporary))
