"""Calibrated checkpoints: KL divergence against size, beside llama.cpp's types. It takes about half an hour.

Real files, calibrated on the models' own text, and judged in float32 on the first 4,096 tokens of --text, or else on
new text of the model's. --ggml is libggml-base.so, as in `micromamba create -p DIR -c conda-forge llama.cpp`.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import SMOL, seconds, snapshot, table
from transformers import AutoModelForCausalLM, AutoTokenizer

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.api import quality, texts

GPT2, TOKENS = "openai-community/gpt2", 4096
SIZES = (3.0, 4.0, 5.0)
# Types for the layers, each with types for the embedding. SmolLM2's width rules out most k-quants.
PEERS = {
    SMOL: {"Q3_K": ["Q5_0"], "IQ4_XS": ["Q5_0", "Q8_0"], "Q4_K": ["Q5_0", "Q8_0"], "Q5_K": ["Q8_0"], "Q6_K": ["Q8_0"]},
    GPT2: {"Q3_K": ["Q6_K"], "IQ4_XS": ["Q6_K", "Q8_0"], "Q4_K": ["Q6_K", "Q8_0"], "Q5_K": ["Q8_0"], "Q6_K": ["Q8_0"]},
}


class Point(NamedTuple):
    name: str
    bits: float  # in the file
    held: float  # bits in memory
    kl: float


class Judge:
    def __init__(self, repo: str, text: Path | None) -> None:
        self.plain = AutoModelForCausalLM.from_pretrained(snapshot(repo), dtype=torch.float32)
        if text:
            rows = texts.rows_of(AutoTokenizer.from_pretrained(repo), [text.read_text()[: 32 * TOKENS]], texts.ROW)
            self.rows = rows[: TOKENS // texts.ROW]
        else:
            self.rows = list(texts.written(self.plain, TOKENS, quality.SEED, lambda: None))

    def __call__(self, model: torch.nn.Module) -> float:
        return quality.compare(model.float(), self.plain, self.rows, lambda: None).kl


def ours(repo: str, bits: float, judge: Judge, out: Path) -> tuple[Point, float]:
    """The point, and the seconds that it took to make."""
    config = PtwmConfig(lossy="calibrated", lossy_bits=bits)
    taken = seconds(partial(ptwm_hf.compress_checkpoint, snapshot(repo), out, config))
    model = AutoModelForCausalLM.from_pretrained(out, quantization_config=PtwmConfig(keep_compressed=True))
    sizes = (out / "model.safetensors").stat().st_size, ptwm_hf.memory_footprint(model)
    stored, held = (8 * size / model.num_parameters() for size in sizes)
    return Point(f"{bits:g}", stored, held, judge(ptwm_hf.decompress_model(model))), taken


def theirs(repo: str, library: Path, judge: Judge) -> list[Point]:
    from ggml import Quantiser

    model = AutoModelForCausalLM.from_pretrained(snapshot(repo))
    tokens = texts.written(model, texts.OWN_TOKENS, 0, lambda: None)  # the text that we calibrate on
    quantiser = Quantiser(library, model.float(), tokens)
    found = (point for layers, embeddings in PEERS[repo].items() for point in quantiser.each(layers, embeddings))
    return [Point(name, bits, bits, judge(model)) for name, bits in found]


def compared(curve: list[Point], peer: Point) -> tuple[str, ...]:
    """How many fewer bits we take at the peer's KL, where that lies between two of our points."""
    if not curve[-1].kl <= peer.kl <= curve[0].kl:
        return "", ""
    known = [-np.log(point.kl) for point in curve]
    stored, held = (peer.bits - np.interp(-np.log(peer.kl), known, [p[field] for p in curve]) for field in (1, 2))
    return f"{stored:.2f}", f"{held:.2f}"


def draw(results: dict[str, dict[str, list[Point]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(results), figsize=(10, 4), sharey=True, layout="constrained")
    for plot, (repo, found) in zip(axes, results.items(), strict=True):
        _, stored, held, kl = zip(*found["ours"], strict=True)
        plot.semilogy(stored, kl, "o-", color="C0", label="ptwm_hf, in the file")
        plot.semilogy(held, kl, "o--", color="C0", mfc="white", label="ptwm_hf, in memory")
        plot.scatter(*([p[field] for p in found["peers"]] for field in (1, 3)), c="C1", marker="s", label="llama.cpp")
        for peer in found["peers"]:
            plot.annotate(peer.name, (peer.bits, peer.kl), (5, 2), textcoords="offset points", fontsize=7)
        plot.set(title=repo.partition("/")[2], xlabel="Bits a parameter", xlim=(2.7, 9.7))
        plot.grid(alpha=0.3)
    axes[0].set_ylabel("KL divergence, nats a token (lower is better)")
    axes[0].legend(loc="lower left")
    figure.savefig(path, dpi=110)


def main(text: Path | None, library: Path | None, plot: Path | None, out: Path) -> None:
    results, own_rows, peer_rows = {}, [], []
    for repo in PEERS:
        judge, curve, name = Judge(repo, text), [], repo.partition("/")[2]
        for bits in SIZES:
            point, taken = ours(repo, bits, judge, out / f"{name}-{bits}")
            curve.append(point)
            own_rows.append(
                (name, bits, f"{point.bits:.3f}", f"{point.held:.2f}", f"{point.kl:.4f}", f"{taken / 60:.1f}")
            )
        peers = theirs(repo, library, judge) if library else []
        peer_rows += [(name, p.name, f"{p.bits:.2f}", f"{p.kl:.4f}", *compared(curve, p)) for p in peers]
        results[repo] = {"ours": curve, "peers": peers}
    headings = "Model", "Bits asked", "In the file", "In memory", "KL", "Minutes"
    table("Calibrated checkpoints", headings, own_rows)
    if peer_rows:
        headings = "Model", "Layers + embedding", "Bits", "KL", "Bits that we save in the file", "In memory"
        table("llama.cpp's types", headings, peer_rows)
    else:
        print("\nllama.cpp's types were not measured: pass --ggml.")
    if plot:
        draw(results, plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--text", "--ggml", "--plot"):
        parser.add_argument(option, type=Path)
    options = parser.parse_args()
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        main(options.text, options.ggml, options.plot, Path(folder))
