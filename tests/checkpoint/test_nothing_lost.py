"""However a save ends, the folder holds the old checkpoint or the new one, and the user's other files."""

import errno
import itertools
import os
import shutil
import stat
import threading

import pytest
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.checkpoint import guard
from tests.support.files import contents, is_compressed, run_code
from tests.support.models import build, same_weights

SHARDS = {"max_shard_size": "100KB"}


def at_each_step(monkeypatch, action):
    """Call `action` before every rename, removal and flush."""
    for name in ("replace", "unlink", "fsync"):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, original=original, **k: (action(), original(*a, **k))[1])


def new_save(how, saved):
    if how == "compress":
        source = saved(compress=False, seed=1, **SHARDS)
        return lambda folder: ptwm_hf.compress_checkpoint(source, folder)
    model = build(seed=1)
    return lambda folder: model.save_pretrained(folder, compress=how == "save", **SHARDS)


OLD = {"single": {}, "sharded": SHARDS, "plain": SHARDS | {"compress": False}}
# Each way to save meets one kind of old checkpoint here, and the others in `make sweep`.
QUICK = [("compress", "plain"), ("save", "single"), ("save plain", "sharded")]


@pytest.mark.parametrize(
    ("how", "old"),
    [
        pytest.param(how, OLD[old], id=f"{how} over {old}", marks=() if (how, old) in QUICK else pytest.mark.sweep)
        for how in ("compress", "save", "save plain")
        for old in OLD
    ],
)
def test_a_kill_at_any_step(how, old, saved, tmp_path, monkeypatch):
    """A kill runs no handler, so it leaves what a copy made at that moment holds."""
    folder, save, moments = shutil.copytree(saved(**old), tmp_path / "live"), new_save(how, saved), []
    (folder / "notes.txt").write_text("mine")

    def copy_if_changed():
        if not moments or contents(folder) != contents(moments[-1]):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        at_each_step(patch, copy_if_changed)
        save(folder)
    finished, before, after, outcomes = contents(folder), build(), build(seed=1), set()
    for moment in moments:
        visible = {name: data for name, data in contents(moment).items() if not name.startswith(".")}
        is_whole = visible in (finished, contents(saved(**old)) | {"notes.txt": b"mine"})
        assert is_whole or guard.INTERRUPTED.encode() in visible["config.json"], "stock transformers could load a mix"
        model = Auto.from_pretrained(moment)
        outcomes.add("old" if same_weights(model, before) else "new" if same_weights(model, after) else "mix")
        save(moment)
        assert contents(moment) == finished
    assert outcomes == {"old", "new"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_an_error_at_any_step(failure, saved, tmp_path, monkeypatch):
    save, outcomes = new_save("save", saved), []
    save(tmp_path / "new")
    for step in itertools.count():
        folder, steps = shutil.copytree(saved(), tmp_path / str(step)), itertools.count()

        def fail(step=step, steps=steps):
            if next(steps) == step:
                raise failure

        with monkeypatch.context() as patch:
            at_each_step(patch, fail)
            try:
                save(folder)
            except type(failure):
                visible = {name: data for name, data in contents(folder).items() if not name.startswith(".")}
                outcomes.append([contents(saved()), contents(tmp_path / "new")].index(visible))
            else:
                break
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_real_limit_on_file_size(saved, tmp_path):
    folder = shutil.copytree(saved(seed=1), tmp_path / "out")
    code = """
        import resource, sys, ptwm_hf
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        ptwm_hf.compress_checkpoint(*sys.argv[1:])
    """
    assert "File too large" in run_code(code, saved(compress=False), folder, check=False).stderr
    assert contents(folder) == contents(saved(seed=1))


@pytest.mark.parametrize("config", [PtwmConfig(), PtwmConfig(keep_compressed=True)])
@pytest.mark.parametrize("compressed", [False, True])
def test_saving_over_the_live_models_folder(saved, tmp_path, config, compressed):
    folder = shutil.copytree(saved(compress=compressed), tmp_path / "model")
    model = Auto.from_pretrained(folder, quantization_config=config)
    for options in (SHARDS, {}, {"compress": False, **SHARDS}):
        model.save_pretrained(folder, **options)
        assert same_weights(model, build()) and same_weights(Auto.from_pretrained(folder), model)
        assert (folder / "model.safetensors").exists() != (folder / "model.safetensors.index.json").exists()


def test_other_files_stay_and_new_ones_get_the_usual_permissions(saved, tmp_path):
    folder = shutil.copytree(saved(**SHARDS), tmp_path / "model")
    mine = ["model.fp16.safetensors", "model-backup.safetensors", "adapter_model.safetensors", "pytorch_model.bin"]
    for name in mine:
        (folder / name).write_text(name)
    build(seed=1).save_pretrained(folder, compress=False)
    assert sorted(os.listdir(folder)) == sorted([*mine, "config.json", "generation_config.json", "model.safetensors"])
    assert len({stat.S_IMODE((folder / name).stat().st_mode) for name in (mine[0], "model.safetensors")}) == 1


def test_the_source_is_never_overwritten(saved, tmp_path):
    folder = shutil.copytree(saved(compress=False), tmp_path / "model")
    (tmp_path / "link").symlink_to(folder)
    file = folder / "model.safetensors"
    for source, destination in [(folder, folder), (folder, tmp_path / "link"), (file, file), (file, folder)]:
        with pytest.raises(PtwmError, match="overwrite the source"):
            ptwm_hf.compress_checkpoint(source, destination)
    assert contents(folder) == contents(saved(compress=False))


def test_a_planted_journal_cannot_remove_files_outside(saved, tmp_path):
    area = tmp_path / "model/.ptwm-staging-0"
    (area / "new").mkdir(parents=True)
    (tmp_path / "victim.safetensors").touch()
    (tmp_path / "model/up").symlink_to(tmp_path)
    for name in ("../victim.safetensors", "up/victim.safetensors"):
        (area / "journal").write_text(f'["{name}"]')
        with pytest.raises(PtwmError, match="outside"):
            ptwm_hf.compress_checkpoint(saved(), tmp_path / "model")
    assert (tmp_path / "victim.safetensors").exists()


def test_a_plain_save_beside_a_compressed_one(tmp_path):
    models, meeting = [build(), build(seed=1)], threading.Barrier(2, timeout=60)
    for model in models:  # both saves are under way before either writes
        model.register_state_dict_pre_hook(lambda *_: meeting.wait())
    other = threading.Thread(target=lambda: models[0].save_pretrained(tmp_path / "packed", compress=True))
    other.start()
    models[1].save_pretrained(tmp_path / "plain")
    other.join()
    assert [is_compressed(tmp_path / name / "model.safetensors") for name in ("packed", "plain")] == [True, False]
