"""Trainer's checkpoints with and without PtwmCallback, and a cache before and after `--in-place`.

python benchmarks/disk.py [bfloat16] [float32] [cache]
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import SMOL, SMOL_BASE, seconds, snapshot, table
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, logging

from ptwm_hf import PtwmCallback, PtwmConfig
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint.disk import bytes_on_disk
from ptwm_hf.codec.recipe import Recipe

STEPS, TOKENS, BATCH = 4, 64, 2
TEXT = Path(__file__).parents[1] / "LICENSE"
WAYS = {
    "Without the callback": lambda: None,
    "`PtwmCallback()`": PtwmCallback,
    '`PtwmCallback(PtwmConfig("rans"))`': lambda: PtwmCallback(PtwmConfig("rans")),
    "`PtwmCallback(differences=True)`": lambda: PtwmCallback(differences=True),
}


def size(folder: Path, pattern: str = "*") -> int:
    return bytes_on_disk(path for path in folder.rglob(pattern) if path.is_file())


def sync(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class EveryWay(Trainer):
    """One run, whose state is saved in every way at each step. So they see the same weights, and take turns."""

    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.root, self.ways = Path(self.args.output_dir), {name: make() for name, make in WAYS.items()}
        self.results: dict[str, list[tuple[float, int, int]]] = {name: [] for name in WAYS}

    def _save_checkpoint(self, *args, **kwargs) -> None:
        for number, (name, callback) in enumerate(self.ways.items()):
            self.args.output_dir = str(run := self.root / str(number))
            self.callback_handler.callbacks += [callback] if callback else []
            start = time.perf_counter()
            super()._save_checkpoint(*args, **kwargs)
            sync(folder := run / f"checkpoint-{self.state.global_step}")
            self.results[name].append((time.perf_counter() - start, size(folder), size(folder, "*.safetensors")))
            if callback:
                self.remove_callback(callback)
            shutil.rmtree(folder)
            sync(run)


def training(dtype: str, root: Path) -> None:
    source = snapshot(SMOL_BASE)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(source)(TEXT.read_text())["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens[: STEPS * BATCH * TOKENS].view(-1, TOKENS)]
    arguments = TrainingArguments(
        root / dtype, max_steps=STEPS, save_steps=1, learning_rate=1e-5, lr_scheduler_type="constant",
        per_device_train_batch_size=BATCH, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = EveryWay(AutoModelForCausalLM.from_pretrained(source, dtype=dtype), arguments, train_dataset=rows)
    trainer.callback_handler.callbacks = trainer.callback_handler.callbacks[:1]  # no printing
    trainer.train()
    medians = {name: statistics.median(taken for taken, *_ in saves[1:]) for name, saves in trainer.results.items()}
    plain_time, (_, plain, plain_weights) = next(iter(medians.values())), next(iter(trainer.results.values()))[-1]
    rows = []
    for name, saves in trainer.results.items():
        (_, whole, weights), taken = saves[-1], medians[name]
        sizes = f"{whole / 1e6:.0f} MB", f"{whole / plain:.3f}", f"{weights / plain_weights:.3f}"
        rows.append((name, *sizes, f"{taken:.2f} s", f"{taken / plain_time:.2f}"))
    headings = ("Saved", "Folder", "Ratio", "Weights alone", "Save and sync", "Ratio")
    table(f"Checkpoint at step {STEPS} of SmolLM2-135M, {dtype}, AdamW at 1e-5", headings, rows)


def cache(root: Path) -> None:
    """A copy of the cached repos, with only the files that a load downloads."""
    for repo in (SMOL, SMOL_BASE):
        source = snapshot(repo)
        copy = root / "hub" / source.relative_to(source.parents[2])
        copy.mkdir(parents=True), (blobs := copy.parents[1] / "blobs").mkdir()
        for path in (*source.glob("*config.json"), source / "tokenizer.json", source / "model.safetensors"):
            blob = shutil.copyfile(path, blobs / Path(os.readlink(path)).name)
            (copy / path.name).symlink_to(os.path.relpath(blob, copy))
    sync(root / "hub")
    before, rows = size(root / "hub"), []
    for method in ("huffman", "rans"):
        location = Location(str(root / "hub"))
        taken = seconds(lambda location=location, method=method: list(Conversion(location, Recipe(method))))
        ratio = size(root / "hub") / before
        back = seconds(lambda location=location: list(Conversion(location, None)))
        rows.append((method, f"{before / 1e6:.0f} MB", f"{ratio:.3f}", f"{taken:.1f} s", f"{back:.1f} s"))
    table("A cache of two bf16 models, in place", ("Method", "Before", "Ratio", "Compress", "Undo"), rows)


if __name__ == "__main__":
    logging.set_verbosity_error(), logging.disable_progress_bar()
    for part in sys.argv[1:] or ("bfloat16", "float32", "cache"):
        with tempfile.TemporaryDirectory() as scratch:
            cache(Path(scratch)) if part == "cache" else training(part, Path(scratch))
