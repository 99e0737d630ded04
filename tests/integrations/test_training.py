"""`PtwmCallback`: small checkpoints, exact resumption, and anchors that last as long as they are needed."""

import os
import shutil
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto
from transformers import Trainer, TrainerCallback

from ptwm_hf import PtwmCallback, PtwmConfig
from ptwm_hf.api import packed_state
from ptwm_hf.checkpoint import disk
from ptwm_hf.codec.blob import MAGIC
from tests.support.commands import command
from tests.support.files import is_compressed, run_code
from tests.support.models import build, same_weights
from tests.support.tensors import all_same, same
from tests.support.training import train

ANCHORS = "_ptwm-anchors"


class Bare(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(256, 64), torch.nn.Linear(64, 256)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.embed(input_ids)).transpose(1, 2), labels)}


def make(kind, saved):
    torch.manual_seed(0)
    if kind == "module":
        return Bare().bfloat16()
    if kind != "peft":
        return build(dtype=torch.float32) if kind == "float32" else Auto.from_pretrained(saved(compress=False))
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(Auto.from_pretrained(saved(compress=False)), config)


def size(folder, pattern="*"):
    return disk.bytes_on_disk(path for path in folder.rglob(pattern) if path.is_file())


def base_of(checkpoint):
    base = command("info", checkpoint, "--json")["base_model"]
    return base and os.path.basename(base)


def optimizer_tensors(state):
    return {f"{number}.{key}": value for number, own in state["state"].items() for key, value in own.items()}


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "peft", "module"])
def test_resuming_gives_the_same_bits(saved, tmp_path, kind):
    plain = train(make(kind, saved), tmp_path / "plain", save_steps=2)
    for differences in (False, True):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "PtwmCallback leaves")
            train(make(kind, saved), tmp_path / "run", PtwmCallback(differences=differences))
        for name in ("*.safetensors", "optimizer.pt"):
            assert size(tmp_path / "run/checkpoint-2", name) < 0.95 * size(tmp_path / "plain/checkpoint-2", name)
        run = (tmp_path / "run").rename(tmp_path / f"moved {differences}")
        resumed = train(make(kind, saved), run, PtwmCallback(differences=differences), resume=2)
        assert same_weights(resumed.model, plain.model)
        assert all_same(*(optimizer_tensors(trainer.optimizer.state_dict()) for trainer in (resumed, plain)))


def test_the_optimizer_loads_with_weights_only_after_the_import(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_state, "IN_MEMORY", 50_000)
    trainer = train(build(), tmp_path, PtwmCallback(PtwmConfig("rans")), max_steps=1)
    path = tmp_path / "checkpoint-1/optimizer.pt"
    assert all_same(*map(optimizer_tensors, (torch.load(path, weights_only=True), trainer.optimizer.state_dict())))
    assert not list(path.parent.glob(".*"))
    code = """
        import pickle, sys, torch
        try:
            torch.load(sys.argv[1], weights_only=True)
        except pickle.UnpicklingError as error:
            print("ptwm_hf" in str(error))
        import ptwm_hf
        print(torch.load(sys.argv[1], weights_only=True)["state"][0]["exp_avg"].dtype)
    """
    assert run_code(code, path).stdout.split() == ["True", "torch.bfloat16"]


def test_the_commands_mind_the_optimizer_and_the_final_model_is_whole(saved, tmp_path):
    train(build(), tmp_path, PtwmCallback(PtwmConfig(base_model=saved())), max_steps=1).save_model()
    checkpoint = tmp_path / "checkpoint-1"
    assert base_of(checkpoint) and not base_of(tmp_path / "model.safetensors")
    command("verify", checkpoint)
    assert "optimizer.pt still needs ptwm_hf" in command("decompress", checkpoint, "--in-place")
    content = bytearray((checkpoint / "optimizer.pt").read_bytes())
    content[content.index(MAGIC) + 999] ^= 1
    (checkpoint / "optimizer.pt").write_bytes(content)
    assert "optimizer.pt" in command("verify", checkpoint, status=1)


def test_state_that_a_blob_would_change_is_left_alone(tmp_path):
    weight = torch.randn(8, 8, 8, 8)
    state = {"a": [weight.to(memory_format=torch.channels_last)], "b": (torch.nn.Parameter(weight), weight.to_sparse())}
    noise = torch.randint(0, 256, (9000,), dtype=torch.uint8)
    with packed_state.packing("huffman", tmp_path) as packer:
        torch.save(packer.pack(state | {"noise": noise}), tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", weights_only=True)
    assert loaded["a"][0].stride() == state["a"][0].stride() and same(loaded["noise"], noise)
    assert isinstance(loaded["b"][0], torch.nn.Parameter) and loaded["b"][1].is_sparse


class Watching(TrainerCallback):
    """After each save, every checkpoint is what it was, and no anchor is idle but the next save's."""

    def __init__(self, run, jolts):
        self.run, self.jolts, self.weights, self.bases = run, jolts, {}, []

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in self.jolts:
            model.load_state_dict(build(seed=state.global_step).state_dict())

    def on_save(self, args, state, control, model, **kwargs):
        name = f"checkpoint-{state.global_step}"
        self.weights[name] = {key: value.clone() for key, value in model.state_dict().items()}
        self.bases.append(base_of(self.run / name))
        checkpoints = list(self.run.glob("checkpoint-*"))
        assert all(all_same(Auto.from_pretrained(path).state_dict(), self.weights[path.name]) for path in checkpoints)
        anchors = {path.name for path in self.run.glob(f"{ANCHORS}/*")}
        assert len(anchors - set(map(base_of, checkpoints))) <= (self.bases[-1] is None)


def watched(watcher):
    def trainer(*arguments, callbacks, **options):
        return Trainer(*arguments, callbacks=[*callbacks, watcher], **options)

    return trainer


@pytest.mark.parametrize("links", [True, False], ids=["hard links", "copies"])
def test_anchors_outlive_rotation_and_no_longer(tmp_path, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: os.mkdir(tmp_path))  # any OSError
    watcher, options = Watching(run := tmp_path / "run", jolts={5}), {"max_steps": 8, "save_total_limit": 2}
    trainer = train(build(), run, PtwmCallback(differences=True), trainer=watched(watcher), **options)
    assert [base and base.split("-")[1] for base in watcher.bases] == [None, "1", "1", "1", None, "5", "5", "5"]
    assert os.listdir(run / ANCHORS) == [watcher.bases[-1]]
    assert size(run / "checkpoint-8", "*.safetensors") < 0.3 * size(run / ANCHORS)
    trainer.save_model()
    shutil.rmtree(run / ANCHORS)
    assert is_compressed(run / "model.safetensors") and same_weights(Auto.from_pretrained(run), trainer.model)


@pytest.mark.filterwarnings("error:.*is a difference from")
def test_a_checkpoint_that_is_copied_out_of_its_run_says_that_it_needs_the_run(tmp_path):
    train(build(), tmp_path / "run", PtwmCallback(differences=True), max_steps=2)
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "best")
    (tmp_path / "link").symlink_to(tmp_path / "run/checkpoint-2")
    for name in ("run/checkpoint-2", "whole/checkpoint-2", "link"):
        Auto.from_pretrained(tmp_path / name)
    assert f"without the base model {tmp_path / 'run' / ANCHORS}" in command("verify", tmp_path / "link")
    assert f"needs {tmp_path / 'run' / ANCHORS}" in command("decompress", tmp_path / "run", "--in-place")
    with pytest.warns(UserWarning, match="best is a difference from .* lost when that run"):
        Auto.from_pretrained(tmp_path / "best")


def test_differences_that_never_pay_leave_no_anchor(tmp_path):
    watcher = Watching(tmp_path, jolts=range(9))
    with pytest.warns(UserWarning, match="change too much"):
        train(
            build(), tmp_path, PtwmCallback(differences=True), trainer=watched(watcher), max_steps=5, save_total_limit=2
        )
    assert watcher.bases == [None] * 5 and not (tmp_path / ANCHORS).exists()


@pytest.mark.parametrize("limit", [1, 2])
def test_the_best_model_is_loaded_at_the_end(tmp_path, limit):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_only_model": True}
    options |= {"save_total_limit": limit, "greater_is_better": True, "learning_rate": 3e-5}
    plain = train(build(), tmp_path / "plain", **options)
    trainer = train(build(), tmp_path / "run", PtwmCallback(differences=True), **options)
    assert trainer.state.best_global_step < 4 and same_weights(trainer.model, plain.model)
    assert same_weights(Auto.from_pretrained(trainer.state.best_model_checkpoint), plain.model)


def test_another_layout_stays_plain_and_is_named_once(tmp_path):
    class Sharding(Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            os.mkdir(f"{output_dir}/global_step")
            torch.save(self.optimizer.state_dict(), f"{output_dir}/global_step/rank_0_optim_states.pt")

    with pytest.warns(UserWarning) as said:
        train(build(), tmp_path, PtwmCallback(), trainer=Sharding)
    assert ["rank_0_optim_states.pt" in str(w.message) for w in said if "PtwmCallback" in str(w.message)] == [True]
    assert b"ptwm_hf" not in (tmp_path / "checkpoint-4/global_step/rank_0_optim_states.pt").read_bytes()


def test_a_trainer_without_it_is_unchanged_and_lossy_is_refused(tmp_path):
    model = build()
    train(model, tmp_path / "with", PtwmCallback(), max_steps=1)
    train(model, tmp_path / "without", max_steps=1).save_model()
    assert not any(b"ptwm_hf" in path.read_bytes() for path in (tmp_path / "without").rglob("*.*"))
    with pytest.raises(ValueError, match="lossy"):
        PtwmCallback(PtwmConfig(lossy="rowwise"))
