"""Decoding and generation on a GPU, beside a device copy and the plain bf16 model. Exactness is checked first.

The model has the shape of Llama 3 8B, and random normal weights, so this needs no network.
With --static it needs no GPU either, and gives counts in place of speeds; that downloads SmolLM2.
"""

import argparse
import copy
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import SMOL, race, random_llama, snapshot, table
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a bare checkout
from ptwm_hf.backends.checked import CheckedBackend
from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.tensor.payloads import transfer
from ptwm_hf.tensor.payloads.host import HostPayload

from ptwm_hf import compress_model, memory_footprint, nn
from ptwm_hf.tensor.view import is_kept

LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
TINY = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
CPU, META = torch.device("cpu"), torch.device("meta")
FIGURES = {
    "decode_instructions": "Decoding, instructions a weight",
    "product_instructions": "Fused product with one vector, instructions a weight",
    "device_size": "SmolLM2 in device memory, of its plain size",
    "host_reads": "Host reads in a token of a tiny MoE",
}


def kernel_instructions() -> tuple[float, float]:
    """Of what a 4096 x 4096 bf16 weight launches to be decoded, and to be multiplied by one vector."""
    from gpu_counts import instructions, recorded_launches
    from ptwm_hf.backends import triton_backend

    weight = (torch.randn(4096, 4096) * 0.02).bfloat16()
    payload = transfer.sent(HostPayload.encode(weight), CPU)
    payload.backend = triton_backend  # with no self-check, since nothing runs
    with recorded_launches() as launches:
        payload.read(0, weight.numel())
        payload.product(Matrix(0, 4096, 4096, transposed=True), weight[:1], None)
    decode, product = (instructions(launch) / weight.numel() for launch in launches)
    return decode, product


def on_meta(tensor: torch.Tensor, fused: bool) -> torch.Tensor:
    """`tensor` as a GPU with Triton would keep it, but on the meta device."""
    from ptwm_hf.backends import triton_backend

    payload = transfer.sent(HostPayload.encode(tensor), META)
    payload.backend = CheckedBackend(META, {"triton": triton_backend})
    return nn.adopt(payload, fused)


def device_size() -> float:
    weights = load_file(snapshot(SMOL) / "model.safetensors").values()
    held = (transfer.sent(HostPayload.encode(w), CPU).nbytes if nn.is_matrix(w) else w.nbytes for w in weights)
    return sum(held) / sum(w.nbytes for w in weights)


def token_host_reads() -> int:
    """Summed over exact and fused, and over both of transformers' ways to run experts without a loop."""
    from gpu_counts import host_reads

    config, total = MixtralConfig(**TINY, num_attention_heads=4, num_key_value_heads=2), 0
    plain, token = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), torch.ones(1, 1, device=META).long()
    for fused, experts in [(fused, experts) for fused in (False, True) for experts in ("grouped_mm", "batched_mm")]:
        model = copy.deepcopy(plain).to(META).eval()
        model.set_experts_implementation(experts)
        matrices = {name: on_meta(w, fused) for name, w in plain.state_dict().items() if nn.is_matrix(w)}
        model.load_state_dict(matrices, strict=False, assign=True)
        assert all(is_kept(model.get_parameter(name)) for name in matrices)
        total += host_reads(partial(model, token))
    return total


def static(as_json: bool) -> None:
    values = *kernel_instructions(), device_size(), token_host_reads()
    figures = {key: round(value, 4) for key, value in zip(FIGURES, values, strict=True)}
    if as_json:
        print(json.dumps(figures))
    else:
        table(
            "Counts for sm_90, which are not speeds",
            ("Measure", "Count"),
            [(FIGURES[k], v) for k, v in figures.items()],
        )


def timed(device: torch.device, work: Callable[[], Any], repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def decoding(device: torch.device, count: int, repeats: int) -> None:
    rows = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        tensor = (torch.randn(count, device=device) * 0.02).to(dtype)
        host, out = HostPayload.encode(tensor), torch.empty_like(tensor)
        entrants = {"copy": partial(timed, device, partial(out.copy_, tensor), repeats)}
        for backend in ("triton", "torch"):
            payload = transfer.sent(host, device, backend)
            assert torch.equal(payload.read(0, count).view(torch.uint8), tensor.view(torch.uint8))
            assert payload.backend.name == backend, "its self-check failed"
            work = partial(payload.read_into, 0, count, out)
            entrants[backend] = partial(timed, device, work, repeats if backend == "triton" else 1)
        rows.append((dtype, *(f"{tensor.nbytes / seconds / 1e9:.1f}" for seconds in race(entrants, 3).values())))
    table("Decoding, GB/s", ("Dtype", "Device copy", "triton", "torch"), rows)


def captured(work: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def generation(device: torch.device, shape: dict[str, int], tokens: int) -> None:
    model = random_llama(LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8), str(device))
    prompt, mask = torch.arange(3, 6, device=device)[None], torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    generate = partial(
        model.generate, prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
    )

    def measure() -> tuple[float, float, float]:
        """Tokens/s of `generate`, which Python limits; forward passes/s of one token as a graph; peak GB."""
        one_token = partial(model, prompt[:, :1], attention_mask=mask, use_cache=False)
        if device.type != "cuda":
            return tokens / timed(device, generate), 1 / timed(device, one_token), memory_footprint(model) / 1e9
        torch.cuda.reset_peak_memory_stats()
        seconds, peak = race({"": partial(timed, device, generate)}, 3)[""], torch.cuda.max_memory_allocated()
        return tokens / seconds, 1 / timed(device, captured(one_token).replay, 50), peak / 1e9

    logits, text, results = model(prompt).logits, generate(), {"plain": measure()}
    stores = [weight.store for weight in compress_model(model).parameters() if is_kept(weight)]
    for store in stores if device.type == "cpu" else ():
        store.payload = transfer.sent(store.payload, device, "triton")
    assert torch.equal(model(prompt).logits.view(torch.int16), logits.view(torch.int16))
    assert torch.equal(generate(), text)
    results["exact"] = measure()
    for store in stores:
        store.fused = True
    assert (model(prompt).logits - logits).float().norm() < 0.1 * logits.float().norm()
    results["fused"] = measure()
    assert {store.payload.backend.name for store in stores} == {"triton"}, "a self-check failed"

    rows = [
        (mode, *(f"{value:.1f} ({value / plain:.2f}x)" for value, plain in zip(values, results["plain"], strict=True)))
        for mode, values in results.items()
    ]
    table("Generation at batch 1", ("Mode", "Tokens/s", "Tokens/s as a CUDA graph", "Peak GB"), rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--static", action="store_true", help="counts that need no GPU")
    parser.add_argument("--json", action="store_true", help="with --static: print them as JSON")
    parser.add_argument("--smoke-test", action="store_true", help="tiny sizes on the CPU; needs TRITON_INTERPRET=1")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.static:
        static(options.json)
    elif options.json:
        parser.error("--json needs --static")
    elif options.smoke_test:
        print("Triton's interpreter: these figures mean nothing.")
        decoding(CPU, 4000, 1)
        generation(CPU, TINY, 1)
    elif not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device. --static gives the figures that need none.")
    else:
        print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
        decoding(torch.device("cuda", 0), 1 << 27, 20)
        generation(torch.device("cuda", 0), LLAMA_8B, 32)


if __name__ == "__main__":
    main()
