"""A kept diffusion transformer beside the plain bf16 one, on two threads; and what `ptwm-hf run` costs. Needs Linux.

The model has Flux's architecture, about 500M random weights, and 256 image tokens.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import in_child, memory, race, reset_peak, seconds, table
from diffusers import FluxTransformer2DModel

import ptwm_hf
from ptwm_hf import PtwmConfig

SHAPE = {"num_layers": 3, "num_single_layers": 6, "num_attention_heads": 12, "attention_head_dim": 128}
IMAGE_TOKENS, TEXT_TOKENS = 256, 32
CONFIGS = {
    "plain": None,
    "kept": PtwmConfig(keep_compressed=True),
    "mapped": PtwmConfig(keep_compressed=True, mmap=True),
}


def load(folder: Path | str, mode: str) -> FluxTransformer2DModel:
    return FluxTransformer2DModel.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=CONFIGS[mode])


@torch.no_grad()
def step(model: FluxTransformer2DModel) -> torch.Tensor:
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    return model(
        hidden_states=noise(1, IMAGE_TOKENS, 64),
        encoder_hidden_states=noise(1, TEXT_TOKENS, 4096),
        pooled_projections=noise(1, 768),
        timestep=torch.ones(1),
        img_ids=torch.zeros(IMAGE_TOKENS, 3),
        txt_ids=torch.zeros(TEXT_TOKENS, 3),
    ).sample


def prepare(out: Path) -> None:
    with torch.device("meta"):
        model = FluxTransformer2DModel(**SHAPE).to(torch.bfloat16)
    torch.manual_seed(0)
    for weight in model.to_empty(device="cpu").parameters():
        torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained(out / "plain")
    ptwm_hf.compress_checkpoint(out / "plain", out / "packed")


def peak_memory(folder: str, mode: str) -> int:
    before = reset_peak()
    step(load(folder, mode))
    return memory("VmHWM") - before


def memory_rows(out: Path) -> list[tuple[str, float, float]]:
    plain = in_child(__file__, out / "plain", "plain") / 1e6
    cases = [("compressed", "packed", "kept"), ("compressed, mapped", "packed", "mapped"), ("plain", "plain", "kept")]
    return [
        (f"Peak process MB, load and one step; checkpoint {label}", plain, in_child(__file__, out / name, mode) / 1e6)
        for label, name, mode in cases
    ]


def speed_rows(out: Path, rounds: int = 7) -> list[tuple[str, float, float]]:
    models = {"plain": load(out / "plain", "plain"), "kept": load(out / "packed", "kept")}
    for weight in models["plain"].parameters():
        weight.data = weight.data.clone()  # out of the page cache, into memory like the other's
    assert torch.equal(*(step(model).view(torch.int16) for model in models.values()))
    taken = race({mode: partial(seconds, partial(step, model)) for mode, model in models.items()}, rounds)
    return [
        ("Weights, MB", *(ptwm_hf.memory_footprint(model) / 1e6 for model in models.values())),
        ("Steps a second", 1 / taken["plain"], 1 / taken["kept"]),
    ]


def start_up() -> None:
    program = [sys.executable, "-c", "pass"]
    commands = {"alone": program, "run": [sys.executable, "-m", "ptwm_hf", "run", "--keep-compressed", "--", *program]}
    taken = race({name: partial(seconds, partial(subprocess.check_call, it)) for name, it in commands.items()}, 11)
    row = (f"{figure:.3f}" for figure in (taken["alone"], taken["run"], taken["run"] - taken["alone"]))
    table("Start-up of a program that loads no model, in seconds", ("Alone", "Under `ptwm-hf run`", "Added"), [[*row]])


def main(out: Path) -> None:
    prepare(out)
    rows = [(label, f"{a:.2f}", f"{b:.2f}", f"{b / a:.3f}") for label, a, b in (*memory_rows(out), *speed_rows(out))]
    table("A diffusion transformer, kept compressed", ("Measure", "Plain", "Kept", "Ratio"), rows)
    start_up()


if __name__ == "__main__":
    torch.set_num_threads(2)
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(peak_memory(*sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
