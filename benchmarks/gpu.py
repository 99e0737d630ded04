"""Kernels, generation and loading on a GPU, beside the plain bfloat16 model. Results are checked before they are timed.

The model has the shape of Llama 3 8B, and random normal weights, so this needs no network. It needs about 24 GB of
GPU memory, and 27 GB of disk. --static needs no GPU, and gives counts in place of speeds; it downloads SmolLM2.
"""

import argparse
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from common import race, random_llama, table
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a bare checkout
import ptwm_hf
from ptwm_hf import PtwmConfig, nn
from ptwm_hf.codec.blob import parse_bytes
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.layouts.base import Role
from ptwm_hf.layouts.source import Source
from ptwm_hf.layouts.tiered.layout import TieredLayout

EXACT, FUSED = PtwmConfig(keep_compressed=True), PtwmConfig(keep_compressed=True, fused=True)
MODES = ("plain", "exact", "fused", "calibrated, fused")
FIGURES = {
    "decode_instructions": "Decoding tiles, instructions a weight",
    "product_instructions": "One vector times 12-bit rows, instructions a weight",
    "levels_product_instructions": "One vector times levels of 4 bits, instructions a weight",
    "python_calls": "Python calls from Linear.forward to the launch",
    "device_size": "SmolLM2 in device memory, of its plain size",
    "fused_size": "The same with fused=True",
    "host_reads": "Host reads in a token of a tiny MoE",
}


class Bench(NamedTuple):
    """What is measured, and on which device."""

    device: torch.device
    model: LlamaConfig
    batches: tuple[int, ...] = (1, 8, 32, 64)
    copies: int = 4  # of a weight, which together overflow the GPU's cache
    tokens: int = 32
    rounds: int = 3

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    def timer(self, work: Callable[[], object]) -> Callable[[], float]:
        """A function that times `work` as a CUDA graph, which leaves the host's time out."""
        if self.device.type != "cuda":
            return partial(self.seconds, work)
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return partial(self.seconds, graph.replay, 50)


@functools.cache
def rounded(shape: torch.Size) -> torch.Tensor:
    """The blob of a random matrix at 4 bits. Matrices of one shape share it, but not their memory on the device."""
    return ptwm_hf.quantize_tensor((torch.randn(shape) * 0.02).bfloat16(), 4.0)


def convert(model: torch.nn.Module, mode: str) -> torch.nn.Module:
    """Holds the model's matrices as `mode` says, in place. A calibrated model gets other values."""
    if mode == "calibrated, fused":
        role = Role(fused=True)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                levels = TieredLayout(parse_bytes(rounded(module.weight.shape).numpy(), Engine.default()))
                module.weight = torch.nn.Parameter(nn.adopt(Source(levels).to(module.weight.device, role), role))
    elif mode != "plain":
        ptwm_hf.compress_model(model, EXACT if mode == "exact" else FUSED)
    return model


def check(found: torch.Tensor, expected: torch.Tensor, mode: str, tolerance: float) -> None:
    found, expected = found.cpu(), expected.cpu()
    if mode.endswith("fused"):
        assert (found - expected).float().norm() < tolerance * expected.float().norm(), mode
    else:
        assert torch.equal(found.view(torch.int16), expected.view(torch.int16)), mode


def kernels(bench: Bench) -> None:
    rows, columns = bench.model.intermediate_size, bench.model.hidden_size

    def layer(mode: str) -> torch.nn.Module:
        plain = torch.nn.Linear(columns, rows, bias=False, dtype=torch.bfloat16)
        plain.weight.normal_(0, 0.02)
        return convert(plain.to(bench.device), mode)

    def multiply(layers: list[torch.nn.Module], x: torch.Tensor) -> list[torch.Tensor]:
        return [layer(x) for layer in layers]

    layers, took = {mode: [layer(mode) for _ in range(bench.copies)] for mode in MODES}, []
    for batch in bench.batches:
        x = torch.randn(batch, 1, columns).bfloat16().to(bench.device)
        for mode, (first, *_) in layers.items():
            check(first(x), torch.nn.functional.linear(x, first.weight.clone()), mode, 0.01)
        took.append(race({mode: bench.timer(partial(multiply, layers[mode], x)) for mode in MODES}, bench.rounds))
    cells = [
        (mode, *(f"{each[mode] / bench.copies * 1e6:.1f} ({each['plain'] / each[mode]:.2f}x)" for each in took))
        for mode in MODES
    ]
    table(f"A {rows}x{columns} layer, microseconds", ("Mode", *(f"Batch {n}" for n in bench.batches)), cells)


def generation(bench: Bench, model: PreTrainedModel) -> None:
    prompt = torch.arange(3, 6).to(bench.device)[None]
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=bench.device)
    one_token = partial(model, prompt[:, :1], attention_mask=mask, use_cache=False)
    lengths = {"min_new_tokens": bench.tokens, "max_new_tokens": bench.tokens}
    generate = partial(model.generate, prompt, do_sample=False, pad_token_id=0, **lengths)
    results, expected = {}, one_token().logits
    for mode in MODES:
        convert(model, mode)
        if mode == "calibrated, fused":
            ptwm_hf.compress_model(model, EXACT)
            expected = one_token().logits
            ptwm_hf.compress_model(model, FUSED)
        check(one_token().logits, expected, mode, 0.1)
        if bench.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        tokens = bench.tokens / race({mode: partial(bench.seconds, generate)}, bench.rounds)[mode]
        peak = torch.cuda.max_memory_allocated() if bench.device.type == "cuda" else ptwm_hf.memory_footprint(model)
        results[mode] = tokens, 1 / race({mode: bench.timer(one_token)}, bench.rounds)[mode], peak / 1e9
        if mode != "calibrated, fused":  # weights that a graph has captured keep their layout
            ptwm_hf.decompress_model(model)
    cells = [
        (mode, *(f"{value:.1f} ({value / plain:.2f}x)" for value, plain in zip(values, results["plain"], strict=True)))
        for mode, values in results.items()
    ]
    table("Generation at batch 1", ("Mode", "Tokens/s", "Tokens/s as a CUDA graph", "Peak GB"), cells)


def loading(bench: Bench, plain: Path, packed: Path) -> None:
    def load(folder: Path, config: PtwmConfig | None) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": bench.device})

    def seconds(folder: Path, config: PtwmConfig | None) -> float:
        gc.collect()
        return bench.seconds(partial(load, folder, config))

    loads = {"plain": (plain, None), "decoded": (packed, None), "kept": (packed, EXACT), "kept, fused": (packed, FUSED)}
    expected = load(plain, None).lm_head.weight.cpu()
    for name, arguments in loads.items():
        check(load(*arguments).lm_head.weight.clone(), expected, f"{name} load", 0)
    took = race({name: partial(seconds, *arguments) for name, arguments in loads.items()}, bench.rounds)
    cells = [(name, f"{each:.2f}", f"{each / took['plain']:.2f}x") for name, each in took.items()]
    table("from_pretrained, with a warm page cache", ("Load", "Seconds", "Of the plain time"), cells)


@torch.no_grad()
def measure(bench: Bench) -> None:
    torch.manual_seed(0)
    kernels(bench)
    with tempfile.TemporaryDirectory() as folder:
        plain, packed = Path(folder, "plain"), Path(folder, "packed")
        random_llama(bench.model, "cuda" if bench.device.type == "cuda" else "cpu").save_pretrained(plain)
        ptwm_hf.compress_checkpoint(plain, packed)
        loading(bench, plain, packed)
        generation(bench, AutoModelForCausalLM.from_pretrained(plain, device_map={"": bench.device}))


def smoke_test() -> None:
    import pytest

    from tests.support import pretend_device

    print("A pretend device and Triton's interpreter: these figures mean nothing.")
    pretend_device.use_triton(pytest.MonkeyPatch())
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = LlamaConfig(**sizes, num_attention_heads=2)
    measure(Bench(pretend_device.DEVICE, model, batches=(1,), copies=1, tokens=1, rounds=1))


def static(as_json: bool) -> None:
    """It runs in a process of its own, where a stand-in replaces the CUDA driver."""
    command = [sys.executable, str(Path(__file__).with_name("gpu_static.py"))]
    line = subprocess.check_output(command, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).splitlines()[-1]
    if as_json:
        print(line)
    else:
        rows = [(FIGURES[key], count) for key, count in json.loads(line).items()]
        table("Counts for sm_90, which are not speeds", ("Measure", "Count"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--static", action="store_true", help="counts that need no GPU")
    parser.add_argument("--json", action="store_true", help="with --static: print them as JSON")
    parser.add_argument("--smoke-test", action="store_true", help="tiny sizes on the CPU; needs TRITON_INTERPRET=1")
    options = parser.parse_args()
    if options.static:
        static(options.json)
    elif options.json:
        parser.error("--json needs --static")
    elif options.smoke_test:
        smoke_test()
    elif not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device. --static gives the figures that need none.")
    else:
        print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
        sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        measure(Bench(torch.device("cuda", 0), LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)))


if __name__ == "__main__":
    main()
