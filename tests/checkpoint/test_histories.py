"""After any history of saves, conversions, kills and loads, the folder loads as exactly the old or the new model."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from tests.support.kills import killed_at
from tests.support.models import build, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:Not converted")
model_of = functools.cache(lambda seed: build(seed=seed))
PARTS = ("", "part: 1")
SIZES = st.sampled_from(["50GB", "100KB", "60KB"])
KILLS = st.none() | st.sampled_from(range(110))
TREES = st.tuples(
    SIZES | st.just("pickle"), st.sets(st.sampled_from(["stale index", "stray", "stray shard", "pointer", "pickle"]))
)


def plant(folder, seed, layout, clutter):
    """A folder that stock transformers loads as model `seed`."""
    model, other = model_of(seed), model_of(99).state_dict()
    if layout == "pickle":
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, max_shard_size=layout)
    if "stale index" in clutter and layout == "50GB":
        index = {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if "pickle" in clutter and layout != "pickle":
        torch.save(other, folder / "pytorch_model.bin")
    for kind, name in {"stray": "head.safetensors", "stray shard": "model-00007-of-00009.safetensors"}.items():
        if kind in clutter:
            save_file({"model.embed_tokens.weight": other["lm_head.weight"]}, folder / name)
    if "pointer" in clutter:
        (folder / "model.fp16.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")


class Histories(RuleBasedStateMachine):
    @initialize(trees=st.tuples(TREES, TREES))
    def begin(self, trees):
        self.root, self.seed = Path(tempfile.mkdtemp()), 0
        self.live, self.possible = self.root / "live", {(0, 0)}  # the model in each part
        for part, tree in zip(PARTS, trees, strict=True):
            plant(self.live / part, 0, *tree)
        plant(self.root / "base", 1, "60KB", ())
        (self.live / "notes.txt").write_text("mine")

    @rule(part=st.sampled_from([0, 1]), form=st.sampled_from(["plain", "whole", "difference"]), size=SIZES, kill=KILLS)
    def save(self, part, form, size, kill):
        self.seed += 1
        compress = PtwmConfig(base_model=self.root / "base") if form == "difference" else form == "whole"
        save = model_of(self.seed).save_pretrained
        self.play(lambda: save(self.live / PARTS[part], compress=compress, max_shard_size=size), {part}, kill)

    @rule(trees=st.lists(TREES, min_size=1, max_size=2), is_plain=st.booleans(), kill=KILLS)
    def convert(self, trees, is_plain, kill):
        self.seed += 1
        source = self.root / str(self.seed)
        for part, tree in zip(PARTS, trees, strict=False):
            plant(source / part, self.seed, *tree)
        convert = ptwm_hf.decompress_checkpoint if is_plain else ptwm_hf.compress_checkpoint
        self.play(lambda: convert(source, self.live), range(len(trees)), kill)

    @rule(kill=st.sampled_from(range(30)))
    def load(self, kill):
        killed_at(kill, lambda: Auto.from_pretrained(self.live))
        self.check()

    def play(self, work, parts, kill):
        after = {tuple(self.seed if part in parts else seed for part, seed in enumerate(old)) for old in self.possible}
        was_killed = work() if kill is None else killed_at(kill, work)
        self.possible = after | self.possible if was_killed else after
        self.check()

    def check(self):
        """On a copy, so that the next step meets whatever a kill has left."""
        copy = shutil.copytree(self.live, self.root / "copy")
        loaded = [Auto.from_pretrained(copy / part, dtype=torch.bfloat16) for part in reversed(PARTS)][::-1]
        self.possible = {seeds for seeds in self.possible if all(map(same_weights, loaded, map(model_of, seeds)))}
        assert self.possible and (copy / "notes.txt").read_text() == "mine"
        shutil.rmtree(copy)

    def teardown(self):
        shutil.rmtree(getattr(self, "root", ""), ignore_errors=True)


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=15, stateful_step_count=7, phases=[Phase.generate])
