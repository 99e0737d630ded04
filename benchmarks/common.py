"""What the benchmarks share: models, timing, child processes and tables."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import LlamaConfig, LlamaForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_BASE = "HuggingFaceTB/SmolLM2-135M"


def snapshot(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"]))


def random_llama(config: Any, device: str) -> Any:
    """A bf16 Llama whose matrices are drawn from a normal distribution."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def uneven_llama(config: "LlamaConfig") -> "LlamaForCausalLM":
    """`random_llama` on the CPU, with a spread for each row and each column, as trained matrices have."""
    import torch

    model = random_llama(config, "cpu")
    for matrix in (weight.data for weight in model.parameters() if weight.dim() == 2):
        matrix.mul_(2 ** (torch.randn(len(matrix), 1) / 4).bfloat16())
        matrix.mul_(2 ** (torch.randn(matrix.shape[1]) / 5).bfloat16())
    return model


def race(entrants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each entrant's median result. They take turns, so that a slow spell of the machine hits them all."""
    for run in entrants.values():
        run()
    results = [{name: run() for name, run in entrants.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in entrants}


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result  # freeing it is not part of the work
    return elapsed


def in_child(script: str, *arguments: object, env: dict[str, str] | None = None) -> Any:
    """Run `script --child ARGUMENTS` in a new process, and return the JSON on its last line."""
    command = [sys.executable, script, "--child", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def instruction_sets() -> list[str]:
    """The one that kernels use by default, and AVX2 if that is AVX-512."""
    from ptwm_hf.codec.native import isa

    return [isa.default(), *["avx2"] * (isa.default() == "avx512")]


def held_to(isa: str) -> dict[str, str]:
    """The environment of a process whose kernels, ours and torch's alike, use one of `instruction_sets`."""
    torchs = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    return os.environ | {"PTWM_HF_ISA": isa} | (torchs if isa == "avx2" else {})


def memory(field: str) -> int:
    """A line of /proc/self/status, such as VmHWM or RssAnon, in bytes."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(lines[field].split()[0])


def reset_peak() -> int:
    """Restart VmHWM, the peak of resident memory including mapped files. Returns the present level."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
