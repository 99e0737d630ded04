"""Calibrated checkpoints: KL divergence against size, beside NF4 and llama.cpp's types. It takes about an hour.

Real files, calibrated on the models' own text, and judged in float32 on the first 4,096 tokens of two texts. One is
--text, or else new text of the model's. The other is German: bash's help, from the system's own translation of it.
--ggml is libggml-base.so, as in `micromamba create -p DIR -c conda-forge llama.cpp`.
--folder keeps the checkpoints, and those that are there already are not made again.
"""

import argparse
import gettext
import tempfile
from pathlib import Path
from typing import NamedTuple

import nf4
import numpy as np
import torch
from common import SMOL, snapshot, table
from transformers import AutoModelForCausalLM, AutoTokenizer

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.quantize import generation
from ptwm_hf.quantize.data import ROW
from ptwm_hf.quantize.model import OWN_TOKENS
from ptwm_hf.quantize.scratch import Scratch

GPT2, TOKENS = "openai-community/gpt2", 4096
SIZES = (3.0, 4.0, 5.0)
NF4, GERMAN_CATALOGUES = "NF4 + 16 bits", "/usr/share/locale"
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
    german_kl: float | None


def german() -> str | None:
    """The longer messages of bash, in the order of its catalogue."""
    if not gettext.find("bash", GERMAN_CATALOGUES, ["de"]):
        return None
    messages = gettext.translation("bash", GERMAN_CATALOGUES, ["de"])._catalog.values()
    return "\n".join(" ".join(message.split()) for message in list(messages)[1:] if len(message) > 200)


class Judge:
    def __init__(self, repo: str, text: Path | None) -> None:
        self.plain = AutoModelForCausalLM.from_pretrained(snapshot(repo), dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(repo)
        own = self._rows(text.read_text()) if text else generation.write_text(self.plain, TOKENS, 1, Scratch())
        self.texts = [own, self._rows(other) if (other := german()) else None]

    def __call__(self, model: torch.nn.Module) -> list[float | None]:
        """The KL divergence on each text."""
        return [None if rows is None else self.kl(model.float(), rows) for rows in self.texts]

    def kl(self, model: torch.nn.Module, rows: torch.Tensor) -> float:
        return ptwm_hf.compare_models(model, self.plain, rows.split(1)).kl

    def _rows(self, text: str) -> torch.Tensor:
        tokens = self.tokenizer(text[: 32 * TOKENS], verbose=False).input_ids
        return torch.tensor(tokens[:TOKENS]).view(-1, ROW)


def ours(repo: str, bits: float, judge: Judge, folder: Path) -> Point:
    if not folder.exists():
        ptwm_hf.compress_checkpoint(snapshot(repo), folder, PtwmConfig(lossy="calibrated", lossy_bits=bits))
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=PtwmConfig(keep_compressed=True))
    sizes = (folder / "model.safetensors").stat().st_size, ptwm_hf.memory_footprint(model)
    stored, held = (8 * size / model.num_parameters() for size in sizes)
    return Point(f"{bits:g}", stored, held, *judge(ptwm_hf.decompress_model(model)))


def of_llama_cpp(repo: str, library: Path, judge: Judge) -> list[Point]:
    from ggml import Quantiser

    model = AutoModelForCausalLM.from_pretrained(snapshot(repo))
    tokens = generation.write_text(model, OWN_TOKENS, generation.CALIBRATION_SEED, Scratch())  # as we calibrate on
    quantiser = Quantiser(library, model.float(), tokens)
    found = (point for layers, embeddings in PEERS[repo].items() for point in quantiser.each(layers, embeddings))
    return [Point(name, bits, bits, *judge(model)) for name, bits in found]


def of_nf4(repo: str, judge: Judge) -> Point:
    model = AutoModelForCausalLM.from_pretrained(snapshot(repo), dtype=torch.float32)
    bits = nf4.round_layers(model)
    return Point(NF4, bits, bits, *judge(model))


def divergences(point: Point) -> list[str]:
    return ["" if kl is None else f"{kl:.4f}" for kl in (point.kl, point.german_kl)]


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
        _, stored, held, kl, _ = zip(*found["ours"], strict=True)
        plot.semilogy(stored, kl, "o-", color="C0", label="ptwm_hf, in the file")
        plot.semilogy(held, kl, "o--", color="C0", mfc="white", label="ptwm_hf, in memory")
        for label, colour, is_nf4 in (("llama.cpp", "C1", False), ("bitsandbytes", "C2", True)):
            peers = [peer for peer in found["peers"] if (peer.name == NF4) == is_nf4]
            plot.scatter([p.bits for p in peers], [p.kl for p in peers], c=colour, marker="s", label=label)
        for peer in found["peers"]:
            plot.annotate(peer.name, (peer.bits, peer.kl), (5, 2), textcoords="offset points", fontsize=7)
        plot.set(title=repo.partition("/")[2], xlabel="Bits a parameter", xlim=(2.7, 9.7))
        plot.grid(alpha=0.3)
    axes[0].set_ylabel("KL divergence, nats a token (lower is better)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main(text: Path | None, library: Path | None, plot: Path | None, out: Path) -> None:
    results, own_rows, peer_rows = {}, [], []
    for repo in PEERS:
        judge, name = Judge(repo, text), repo.partition("/")[2]
        curve = [ours(repo, bits, judge, out / f"{name}-{bits:g}") for bits in SIZES]
        own_rows += [(name, p.name, f"{p.bits:.3f}", f"{p.held:.2f}", *divergences(p)) for p in curve]
        peers = [*(of_llama_cpp(repo, library, judge) if library else []), of_nf4(repo, judge)]
        peer_rows += [(name, p.name, f"{p.bits:.2f}", *divergences(p), *compared(curve, p)) for p in peers]
        results[repo] = {"ours": curve, "peers": peers}
    table("Calibrated checkpoints", ("Model", "Bits asked", "In the file", "In memory", "KL", "KL, German"), own_rows)
    headings = "Model", "Layers + embedding", "Bits", "KL", "KL, German", "Bits that we save in the file", "In memory"
    table("NF4 and llama.cpp's types", headings, peer_rows)
    if not library:
        print("\nllama.cpp's types were not measured: pass --ggml.")
    if plot:
        draw(results, plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--text", "--ggml", "--plot", "--folder"):
        parser.add_argument(option, type=Path)
    options = parser.parse_args()
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        main(options.text, options.ggml, options.plot, options.folder or Path(folder))
