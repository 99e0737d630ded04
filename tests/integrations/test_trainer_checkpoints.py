"""Trainer resumes and rotates as it would have after a kill, and deletes nothing that a model in its run needs."""

import itertools
import os
import shutil

import pytest
from transformers import AutoModelForCausalLM as Auto
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers import trainer as trainer_module

import ptwm_hf
from ptwm_hf import PtwmCallback, PtwmConfig
from ptwm_hf.api import packed_state
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import commit, guard, rotation
from ptwm_hf.checkpoint.names import ANCHORS
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.integrations.transformers.callback import Anchors
from tests.support.kills import killed_at
from tests.support.models import build, same_weights
from tests.support.stores import holds, linked, plant, tiny
from tests.support.training import QUIET, train


class Sharding(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir, max_shard_size="100KB")


def compress(path):
    assert not any(outcome.failures for outcome in Conversion(Location(str(path)), Recipe()))


def killed_with_the_files_aside(path):
    def work():
        clear = commit._clear
        commit._clear = lambda parts: (clear(parts), os._exit(9))
        compress(path)

    assert killed_at(-1, work)


def checkpoints(run):
    return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))


def age(run):
    """As if they had been written a minute apart, since Trainer distrusts times that lie close."""
    for number in checkpoints(run):
        os.utime(run / f"checkpoint-{number}", (60 * number, 60 * number))


@pytest.mark.parametrize("trainer", [Trainer, Sharding], ids=["one file", "shards"])
def test_resuming_and_rotating_after_a_kill(tmp_path, trainer):
    whole = train(build(), tmp_path, trainer=trainer)
    shutil.rmtree(tmp_path / "checkpoint-4"), age(tmp_path)
    for number in (1, 3):
        killed_with_the_files_aside(tmp_path / f"checkpoint-{number}")
    assert (tmp_path / "checkpoint-3/model.safetensors").exists() == (trainer is Trainer)
    resumed = train(build(seed=1), tmp_path, trainer=trainer, resume=3, save_total_limit=3)
    assert same_weights(resumed.model, whole.model) and checkpoints(tmp_path) == [2, 3, 4]
    assert not list(tmp_path.rglob(".ptwm*"))


def test_the_best_model_is_found_after_a_kill(tmp_path):
    trainer = train(build(), tmp_path, trainer=Sharding, max_steps=2, learning_rate=1e-2)
    best = Auto.from_pretrained(tmp_path / "checkpoint-1")
    killed_with_the_files_aside(tmp_path / "checkpoint-1")
    trainer.state.best_model_checkpoint = str(tmp_path / "checkpoint-1")
    trainer._load_best_model()
    assert same_weights(trainer.model, best)


def test_a_checkpoint_gets_its_time_back_after_a_kill_at_any_step(tmp_path):
    for step in itertools.count():
        os.utime(folder := plant(tmp_path / str(step) / "checkpoint-1"), (60, 60))
        if not killed_at(step, lambda folder=folder: compress(folder)):
            break
        compress(folder.parent)
        assert folder.stat().st_mtime == 60 and holds(folder) and not list(folder.parent.rglob(".ptwm*"))
    assert step > 20


def test_a_checkpoint_that_was_written_again_keeps_its_new_time(tmp_path):
    os.utime(folder := plant(tmp_path / "checkpoint-1"), (60, 60))
    killed_with_the_files_aside(folder)
    os.utime(next(tmp_path.glob(".ptwm*")), (120, 120))
    (folder / "trainer_state.json").touch()
    rotation.restore_time(folder)
    assert folder.stat().st_mtime > 120


def test_a_checkpoint_that_serves_as_a_base_keeps_its_time(tmp_path):
    os.utime(folder := plant(tmp_path / "run/checkpoint-1"), (60, 60))
    tiny(1).save_pretrained(tmp_path / "tuned", compress=PtwmConfig(base_model=folder))
    assert folder.stat().st_mtime == 60 and os.listdir(folder.parent) == [folder.name]


def test_rotation_keeps_a_base_for_as_long_as_it_is_needed(tmp_path):
    trainer = train(build(), tmp_path, max_steps=2)
    with pytest.warns(UserWarning, match="cannot be read without"):
        config = PtwmConfig(base_model=tmp_path / "checkpoint-1")
        ptwm_hf.compress_checkpoint(tmp_path / "checkpoint-2", tmp_path / "exports/small", config)
    with pytest.warns(UserWarning, match="Keeping .*checkpoint-1 beyond save_total_limit.*exports/small"):
        train(build(), tmp_path, resume=2, save_total_limit=1)
    assert checkpoints(tmp_path) == [1, 4]
    assert same_weights(Auto.from_pretrained(tmp_path / "exports/small"), trainer.model)
    shutil.rmtree(tmp_path / "exports")
    train(build(), tmp_path, resume=4, max_steps=5, save_total_limit=1)
    assert checkpoints(tmp_path) == [5]


def test_the_last_checkpoint_stays_if_it_is_a_base(tmp_path):
    """With one checkpoint to keep, Trainer ends by deleting all but the best."""

    class Export(TrainerCallback):
        def on_save(self, args, state, control, model, **others):
            state.best_model_checkpoint = str(tmp_path / "checkpoint-1")
            if state.global_step == 2:
                config = PtwmConfig(base_model=tmp_path / "checkpoint-2")
                ptwm_hf.compress_checkpoint(tmp_path / "checkpoint-2", tmp_path / "export", config)

    with pytest.warns(UserWarning, match="cannot be read without|Keeping .*checkpoint-2"):
        trainer = train(build(), tmp_path, Export(), max_steps=2, save_total_limit=1)
    assert same_weights(Auto.from_pretrained(tmp_path / "export"), trainer.model)


def test_a_conversion_spares_an_optimizer_state_that_is_being_written(tmp_path):
    with packed_state.packing("huffman", plant(tmp_path)):
        compress(tmp_path)
        assert len(list(tmp_path.glob(".ptwm*"))) == 1


def difference(folder, base):
    tiny().save_pretrained(folder, compress=PtwmConfig(base_model=base))


def through_a_link_outside(run, anchor):
    (link := run.with_name("base")).symlink_to(anchor)
    difference(run / "mine", link)


def in_a_copied_run(run, anchor):
    difference(run / "mine", anchor)
    return shutil.copytree(run, run.with_name("copy"))


USERS = {
    "links to its files": lambda run, anchor: linked(anchor, run / "mine") and None,
    "a link to its folder": lambda run, anchor: (run / "mine").symlink_to(anchor),
    "a difference through a link outside": through_a_link_outside,
    "a difference in a copied run": in_a_copied_run,
}


@pytest.mark.parametrize("user", USERS)
def test_an_anchor_stays_while_anything_in_the_run_needs_it(tmp_path, user):
    run = tmp_path / "run"
    anchor = plant(run / ANCHORS / "step-1-0", config=False)
    plant(run / ANCHORS / "step-2-0", config=False)
    run = USERS[user](run, anchor) or run
    Anchors(run, Recipe(), None, None).remove_unused()
    assert os.listdir(run / ANCHORS) == ["step-1-0"] and holds(run / "mine")
    (run / "mine").rename(tmp_path / "gone")
    Anchors(run, Recipe(), None, None).remove_unused()
    assert os.listdir(run) == []


def test_anchors_stay_when_a_file_is_of_a_newer_format(tmp_path):
    difference(tmp_path / "mine", anchor := plant(tmp_path / ANCHORS / "step-1-0", config=False))
    file = tmp_path / "mine/model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"ptwm_hf_format":"1"', b'"ptwm_hf_format":"9"'))
    Anchors(tmp_path, Recipe(), None, None).remove_unused()
    assert holds(anchor)


def test_runs_that_share_a_folder_of_anchors(tmp_path):
    (tmp_path / "disk").mkdir()
    trainers = {}
    for name in ("first", "second"):
        (tmp_path / name).mkdir(), (tmp_path / name / ANCHORS).symlink_to(tmp_path / "disk")
        trainers[name] = train(build(), tmp_path / name, PtwmCallback(differences=True), max_steps=2)
    for name, trainer in trainers.items():
        assert same_weights(Auto.from_pretrained(tmp_path / name / "checkpoint-2"), trainer.model)


@pytest.mark.parametrize("how", ["callback", "loaded compressed"])
def test_zero_3_without_gathering_leaves_no_guard(saved, tmp_path, how):
    """Trainer saves an empty state, deletes the file, and lets DeepSpeed write its own layout."""

    class Ungathered(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict={})
            assert output_dir.name == "over" or guard.OPENING not in (output_dir / "config.json").read_text()
            trainer_module.remove_dummy_checkpoint(True, output_dir, ["model.safetensors"])

    model, callbacks = (build(), [PtwmCallback()]) if how == "callback" else (Auto.from_pretrained(saved()), [])
    shutil.copytree(saved(), tmp_path / "over")
    for folder in (tmp_path / "fresh", tmp_path / "over"):
        Ungathered(model, TrainingArguments(tmp_path, **QUIET), callbacks=callbacks).save_model(folder)
        is_guarded = guard.OPENING in (folder / "config.json").read_text()
        assert not is_guarded and not list(folder.glob("*.safetensors"))
