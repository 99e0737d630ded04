"""What Trainer pushes can be loaded anywhere, and its card says what it is."""

import os
import shutil

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM as Auto
from transformers import Trainer

import ptwm_hf
from ptwm_hf import PtwmCallback, PtwmConfig, PtwmError
from tests.support.files import contents
from tests.support.models import build, same_weights
from tests.support.stores import is_guarded, plant, weights
from tests.support.tensors import all_same
from tests.support.training import train

PUSH = {"push_to_hub": True, "hub_model_id": "me/run", "hub_always_push": True, "max_steps": 2}


def card_of(hub):
    return ModelCard(hub.files("me/run")["README.md"].decode())


def names_the_plugin(hub):
    card = card_of(hub)
    return "ptwm" in (card.data.tags or ()) and card.text.count("import ptwm_hf") == 1


def no_weights_name(path, hub):
    files = (item for sha in hub.history for item in hub.commits[sha].items())
    return not any(str(path).encode() in data for name, data in files if name != "training_args.bin")


@pytest.mark.parametrize("how", ["callback", "model"])
def test_no_difference_from_a_local_base_is_pushed(hub, saved, tmp_path, how):
    hub.commit("me/run", {"README.md": b"---\nlicense: mit\n---\nMy words"})
    config = PtwmConfig(base_model=(base := shutil.copytree(saved(), tmp_path / "base")))
    model = build() if how == "callback" else Auto.from_pretrained(saved(), quantization_config=config)
    callback = PtwmCallback(config) if how == "callback" else None
    with pytest.warns(UserWarning, match="Saving whole.*Trainer pushes"):
        trainer = train(model, tmp_path / "run", callback, hub_strategy="checkpoint", **PUSH)
    assert names_the_plugin(hub) and "My words" in card_of(hub).text and card_of(hub).data.license == "mit"
    during = hub.resolve("me/run", "main")
    trainer.push_to_hub()
    shutil.rmtree(base)
    for options in ({"revision": during}, {"subfolder": "last-checkpoint"}, {}):
        assert same_weights(Auto.from_pretrained("me/run", **options), model)
    assert names_the_plugin(hub) and "Training hyperparameters" in card_of(hub).text and no_weights_name(base, hub)


def test_a_push_that_was_not_planned(hub, saved, tmp_path):
    class OwnCard(Trainer):
        def create_model_card(self, **options):
            (tmp_path / "run/README.md").write_text("A subclass wrote this")

    model = Auto.from_pretrained(saved(), quantization_config=PtwmConfig(base_model=saved()))
    trainer = train(model, tmp_path / "run", trainer=OwnCard, hub_model_id="me/run", max_steps=1)
    trainer.save_model(tmp_path / "run/export")
    with pytest.warns(UserWarning, match="Saving whole"), pytest.raises(PtwmError, match=r"cannot push export/model"):
        trainer.push_to_hub()
    assert not hub.history
    shutil.rmtree(tmp_path / "run/export")
    (tmp_path / "run/.ptwm-staging-0.tmp").write_text(str(saved()))
    with pytest.warns(UserWarning, match="Saving whole"):
        trainer.push_to_hub()
    assert names_the_plugin(hub) and "A subclass" in card_of(hub).text and no_weights_name(saved(), hub)


def test_a_stray_difference_stops_the_pushes_and_not_the_training(hub, saved, tmp_path):
    ptwm_hf.compress_checkpoint(saved(), tmp_path / "run/export", PtwmConfig(base_model=saved()))
    with pytest.warns(UserWarning, match="saved, but not pushed.*export"):
        assert train(build(), tmp_path / "run", **PUSH).state.global_step == 2
    assert not hub.history


def test_a_base_on_the_hub_stays_a_base(hub, saved, tmp_path):
    commit = hub.commit("me/base", contents(saved()))
    trainer = train(build(), tmp_path / "run", PtwmCallback(PtwmConfig(base_model="me/base")), **PUSH)
    assert f"me/base@{commit}" in card_of(hub).text and same_weights(Auto.from_pretrained("me/run"), trainer.model)


@pytest.mark.parametrize("is_compressed", [True, False], ids=["compressed", "plain"])
def test_a_push_removes_the_weights_that_it_supersedes(hub, saved, tmp_path, is_compressed):
    build(seed=1).push_to_hub("me/run", compress=True, max_shard_size="60KB")
    hub.commit("me/run", hub.files("me/run") | {"model-backup.safetensors": b"mine"})
    if is_compressed:  # and older ones in the run's folder, which another name shares
        old = shutil.copytree(saved(seed=2), tmp_path / "old")
        shutil.copytree(saved(seed=2, max_shard_size="100KB"), tmp_path / "run")
        os.link(old / "model.safetensors", tmp_path / "run/model.safetensors")
    trainer = train(build(), tmp_path / "run", PtwmCallback() if is_compressed else None, **PUSH)
    assert sorted(name for name in hub.files("me/run") if "model" in name) == [
        "model-backup.safetensors",
        "model.safetensors",
    ]
    assert same_weights(Auto.from_pretrained("me/run"), trainer.model) and names_the_plugin(hub) == is_compressed
    assert not is_compressed or contents(old) == contents(saved(seed=2))


def test_the_card_follows_an_adapter_from_compressed_to_plain(hub, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer = train(model, tmp_path / "run", PtwmCallback(), **PUSH)
    assert names_the_plugin(hub)
    trainer.push_to_hub()
    assert not any(b"ptwm" in hub.files("me/run")[name] for name in ("README.md", "adapter_model.safetensors"))


def test_a_plain_run_pushes_what_it_would_without_the_plugin(hub, tmp_path):
    train(build(), tmp_path / "run", **PUSH)
    assert hub.files("me/run").keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "training_args.bin",
    }


def test_a_push_changes_only_the_files_that_trainer_copies(hub, tmp_path):
    class WithAverage(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            ptwm_hf.save_file(weights(1), os.path.join(output_dir, "average.safetensors"))

    other = plant(tmp_path / "other")
    (run := tmp_path / "run").mkdir()
    (run / "config.json").symlink_to(other / "config.json")
    ptwm_hf.save_file(weights(2), run / "average.safetensors")
    train(build(), run, PtwmCallback(), trainer=WithAverage, **PUSH)
    assert all_same(ptwm_hf.load_file(run / "average.safetensors"), weights(2))
    assert is_guarded(run) and not is_guarded(other)


def test_the_card_speaks_for_a_lossy_model_in_a_subfolder(hub, tmp_path):
    ptwm_hf.compress_checkpoint(plant(tmp_path / "plain"), tmp_path / "run/export", PtwmConfig(lossy="rowwise"))
    trainer = train(build(), tmp_path / "run", PtwmCallback(), **PUSH)
    assert "rounded in `export/model`" in card_of(hub).text
    trainer.push_to_hub()
    assert "rounded in `export/model`" in card_of(hub).text
