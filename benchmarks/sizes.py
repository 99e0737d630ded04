"""Whole-file sizes on real checkpoints; differences from a base model; and what the lossy modes cost."""

import tempfile
from pathlib import Path

import torch
from common import SMOL, SMOL_BASE, snapshot, table
from transformers import AutoModelForCausalLM, AutoTokenizer

import ptwm_hf
from ptwm_hf import PtwmConfig

MODELS = [SMOL, "EleutherAI/pythia-160m", "openai-community/gpt2", "openai/whisper-tiny", "google-t5/t5-small"]
LOSSY = [("rowwise", 8), ("rowwise", 6), ("rowwise", 4), ("fixed_point", 10), ("fixed_point", 8), ("fixed_point", 6)]


def ratio(repo: str, config: PtwmConfig, out: Path) -> float:
    """Compress the weight file; unless lossy, also check that it comes back byte for byte."""
    source, packed = snapshot(repo) / "model.safetensors", out / "model.safetensors"
    ptwm_hf.compress_checkpoint(source, packed, config)
    if not config.lossy:
        ptwm_hf.decompress_checkpoint(packed, out / "restored")
        assert (out / "restored").read_bytes() == source.read_bytes()
    return packed.stat().st_size / source.stat().st_size


@torch.no_grad()
def log_probabilities(folder: Path) -> torch.Tensor:
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(snapshot(SMOL))(" ".join(text.split()), return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(tokens[:, :1024]).logits[0].log_softmax(-1)


def main(out: Path) -> None:
    methods = ("huffman", "rans")
    rows = [(repo, *(f"{ratio(repo, PtwmConfig(method), out):.4f}" for method in methods)) for repo in MODELS]
    table("Size", ("Model", *methods), rows)
    row = [f"{ratio(SMOL, PtwmConfig(method, base_model=SMOL_BASE), out):.4f}" for method in methods]
    table(f"{SMOL} against {SMOL_BASE}", methods, [row])

    (out / "config.json").write_bytes((snapshot(SMOL) / "config.json").read_bytes())
    exact, rows = log_probabilities(snapshot(SMOL)), []
    for mode, bits in LOSSY:
        size = ratio(SMOL, PtwmConfig("rans", lossy=mode, lossy_bits=bits), out)
        divergence = (exact.exp() * (exact - log_probabilities(out))).sum(-1).mean()
        rows.append((mode, bits, f"{size:.4f}", f"{divergence:.5f}"))
    table("Lossy modes, with rans", ("Mode", "Bits", "Size", "KL divergence, nats a token"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
