"""Decoding and generation on a GPU, beside a device copy and the plain bf16 model. Needs no network.

The model has the shape of Llama 3 8B, and random normal weights. Exactness is checked first.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import at_least, at_most, race, random_llama, table
from transformers import LlamaConfig

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a bare checkout
from ptwm_hf import nn
from ptwm_hf.tensor.payloads.device import DevicePayload
from ptwm_hf.tensor.payloads.host import HostPayload

LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
TINY = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}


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
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn):
        tensor = (torch.randn(count, device=device) * (0.02 if dtype.itemsize > 1 else 1)).to(dtype)
        host, out = HostPayload.encode(tensor), torch.empty_like(tensor)
        entrants = {"copy": partial(timed, device, partial(out.copy_, tensor), repeats)}
        for backend in ("triton", "torch"):
            payload = DevicePayload.upload(host, device, backend)
            assert payload.backend.__name__.endswith(f"{backend}_backend"), "its self-check failed"
            assert torch.equal(payload.read(0, count).view(torch.uint8), tensor.view(torch.uint8))
            work = partial(payload.read_into, 0, count, out)
            entrants[backend] = partial(timed, device, work, repeats if backend == "triton" else 1)
        speed = {name: tensor.nbytes / seconds / 1e9 for name, seconds in race(entrants, 3).items()}
        rows.append((dtype, *(f"{value:.1f}" for value in speed.values()), at_least(speed["triton"], 400)))
    table("Decoding, GB/s", ("Dtype", "Device copy", "triton", "torch", "Target for triton"), rows)


@torch.no_grad()
def generation(device: torch.device, shape: dict[str, int], tokens: int) -> None:
    model = random_llama(LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8), str(device))
    prompt = torch.arange(3, 6, device=device)[None]
    generate = partial(
        model.generate, prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
    )

    def measure() -> tuple[float, float]:
        if device.type != "cuda":
            return tokens / timed(device, generate), model.get_memory_footprint() / 1e9
        torch.cuda.reset_peak_memory_stats()
        seconds = race({"": partial(timed, device, generate)}, 3)[""]
        return tokens / seconds, torch.cuda.max_memory_allocated() / 1e9

    logits, text, results = model(prompt).logits, generate(), {"plain": measure()}
    stores = []
    for module in model.modules():
        if getattr(module, "weight", prompt[0]).dim() == 2:
            payload = DevicePayload.upload(HostPayload.encode(module.weight), device, "triton")
            module.weight = torch.nn.Parameter(nn.adopt(payload, fused=False))
            stores.append(module.weight.store)
    assert torch.equal(model(prompt).logits.view(torch.int16), logits.view(torch.int16)) and torch.equal(
        generate(), text
    )
    results["exact"] = measure()
    for store in stores:
        store.fused = True
    results["fused"] = measure()

    (speed, peak), rows = results["plain"], []
    for mode, (rate, used) in results.items():
        target = {"exact": 0.6, "fused": 1.0}.get(mode)
        verdicts = (at_least(rate / speed, target), at_most(used / peak, 0.72)) if target else ("", "")
        rows.append(
            (mode, f"{rate:.1f}", f"{rate / speed:.2f}", verdicts[0], f"{used:.2f}", f"{used / peak:.3f}", verdicts[1])
        )
    table("Generation at batch 1", ("Mode", "Tokens/s", "Ratio", "Target", "Peak GB", "Ratio", "Target"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke-test", action="store_true", help="tiny sizes on the CPU; needs TRITON_INTERPRET=1")
    if parser.parse_args().smoke_test:
        print("Triton's interpreter: these figures mean nothing.")
        decoding(torch.device("cpu"), 2000, 1)
        generation(torch.device("cpu"), TINY, 1)
    elif not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    else:
        print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
        decoding(torch.device("cuda", 0), 1 << 27, 20)
        generation(torch.device("cuda", 0), LLAMA_8B, 32)


if __name__ == "__main__":
    main()
