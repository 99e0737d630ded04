"""Memory and speed of a real vLLM engine on the CPU, with and without `--quantization ptwm`.

Run it with the Python of `make test-vllm`. A folder as its argument keeps the checkpoints for the next run.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import memory, race, seconds, table

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so the process that we measure is the worker
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SHAPE = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
SPREAD = 0.015  # with steps of 2 ** -8, these weights take 4 bits in a file
TOKENS = {1: 24, 16: 6}  # for each request, by the number of requests
engine = None


def write_checkpoints(root: Path) -> None:
    """Llama 3.2 1B's shape. Fixed-point levels lie in memory as calibrated ones do, and take seconds to make."""
    import torch
    from common import random_llama
    from transformers import LlamaConfig

    from ptwm_hf import PtwmConfig, compress_checkpoint

    model = random_llama(LlamaConfig(**SHAPE), "meta").to_empty(device="cpu")
    model.tie_weights()
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape).mul_(SPREAD).bfloat16() if weight.dim() == 2 else weight.data.fill_(1)
    model.save_pretrained(root / "plain")
    compress_checkpoint(root / "plain", root / "lossless", PtwmConfig())
    compress_checkpoint(root / "plain", root / "levels", PtwmConfig(lossy="fixed_point", lossy_bits=8))


def start(folder: Path, quantization: str | None) -> None:
    """Start this process's engine, with a KV cache of a fixed size."""
    from vllm import LLM

    global engine
    limits = {"max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": max(TOKENS)}
    engine = LLM(
        str(folder), quantization=quantization, kv_cache_memory_bytes=128 << 20, skip_tokenizer_init=True, **limits
    )


def speed(requests: int) -> float:
    """Tokens a second. Prompts are one token long, so every step is a step of decoding."""
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=TOKENS[requests], ignore_eos=True, detokenize=False)
    prompts = [[100 + number] for number in range(requests)]
    return requests * TOKENS[requests] / seconds(lambda: engine.generate(prompts, settings, use_tqdm=False))


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main(root: Path) -> None:
    os.environ.update(ENVIRONMENT)
    if not (root / "levels").exists():
        with new_process() as process:
            process.submit(write_checkpoints, root).result()
    entrants = {
        "Plain vLLM": ("plain", None),
        "Lossless": ("lossless", "ptwm"),
        "Levels": ("levels", "ptwm"),
    }
    processes = {name: new_process() for name in entrants}

    def ask(name: str, *call: object) -> float:
        return processes[name].submit(*call).result()

    for name, (folder, flag) in entrants.items():
        ask(name, start, root / folder, flag)
    speeds = [race({name: functools.partial(ask, name, speed, count) for name in entrants}, 3) for count in TOKENS]
    sizes = {name: (root / folder / "model.safetensors").stat().st_size for name, (folder, _) in entrants.items()}
    held, plain = {name: ask(name, memory, "VmRSS") for name in entrants}, "Plain vLLM"
    rows = [
        [
            name,
            f"{16 * sizes[name] / sizes[plain]:.2f}",
            f"{held[name] / 1e9:.2f}",
            f"{(held[plain] - held[name]) / sizes[plain]:.2f}",
            f"{ask(name, memory, 'VmHWM') / 1e9:.2f}",
            *(f"{each[name]:.1f} ({each[name] / each[plain]:.2f}x)" for each in speeds),
        ]
        for name in entrants
    ]
    headings = ["", "Bits in the file", "Memory, GB", "Saved, of the plain weights", "Peak, GB"]
    table("vLLM", [*headings, *(f"Tokens/s, {count} at once" for count in TOKENS)], rows)
    for process in processes.values():
        process.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
