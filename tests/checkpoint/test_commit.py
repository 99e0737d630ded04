"""Saves on awkward file systems, and beside other savers and readers."""

import errno
import itertools
import os
import shutil
import signal
import stat
import threading
from pathlib import Path

import pytest
from transformers import AutoConfig, modeling_utils
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.checkpoint import commit, conversion, locks, staging
from tests.support.files import contents
from tests.support.kills import killed_at
from tests.support.models import HALF_ON_DISK, build, run, same_weights

SHARDS = {"max_shard_size": "60KB"}


def refusing(number, unless=lambda *arguments: False, original=None):
    def call(*arguments, **options):
        if unless(*arguments):
            return original(*arguments, **options)
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture(params=["flock", "no flock"])
def any_locks(request, monkeypatch):
    if request.param == "no flock":
        monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))


@pytest.fixture
def nested(saved, tmp_path):
    """A source and a destination, each with another model at its top and in a subfolder."""
    for name, options in (("source", {"seed": 1, "compress": False}), ("live", SHARDS)):
        for part in ("", "12:30"):
            shutil.copytree(saved(**options), tmp_path / name / part)
    return tmp_path / "source", tmp_path / "live"


def test_a_file_that_cannot_be_replaced_leaves_the_old_checkpoint(nested, monkeypatch):
    """As a file is that is bind-mounted, immutable, another user's, or open elsewhere on Windows."""
    source, live = nested
    before = contents(live)
    for stuck in {*before, *contents(source)}:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="busy"):
            patch.setattr(os, "replace", refusing(errno.EBUSY, lambda *p, s=stuck: live / s not in p, os.replace))
            ptwm_hf.compress_checkpoint(source, live)
        assert contents(live) == before and not list(live.rglob(".*"))


@pytest.mark.parametrize(("new", "old"), [("x", "x/y"), ("x/y", "x")])
def test_a_folder_or_file_that_is_in_the_way(nested, new, old):
    source, live = nested
    for path in (source / new, live / old):
        path.parent.mkdir(exist_ok=True), path.touch()
    before = contents(live)
    with pytest.raises(OSError):
        ptwm_hf.compress_checkpoint(source, live)
    assert contents(live) == before


def test_a_subfolder_that_is_a_link_to_another_mount(nested, tmp_path, monkeypatch):
    source, live = nested
    (live / "12:30").symlink_to((live / "12:30").rename(tmp_path / "mount"))

    def on_one_mount(*paths):
        return len({Path(path).parent.resolve().is_relative_to(tmp_path / "mount") for path in paths}) == 1

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(errno.EXDEV, on_one_mount, getattr(os, name)))
    ptwm_hf.compress_checkpoint(source, live)
    assert same_weights(Auto.from_pretrained(tmp_path / "mount"), build(seed=1))
    assert sorted(os.listdir(tmp_path / "mount")) == sorted(os.listdir(source / "12:30"))


def test_a_mount_that_refuses_fsync_chmod_and_flock(saved, tmp_path, monkeypatch):
    expected = contents(saved(**SHARDS))
    for name, number in {"os.fsync": errno.EINVAL, "os.chmod": errno.EPERM, "fcntl.flock": errno.ENOSYS}.items():
        monkeypatch.setattr(name, refusing(number))
    ptwm_hf.compress_checkpoint(saved(seed=1), tmp_path)
    build().save_pretrained(tmp_path, compress=True, **SHARDS)
    ptwm_hf.save_file({}, tmp_path / "x")
    assert contents(tmp_path).keys() - {"x"} == expected.keys() and same_weights(
        Auto.from_pretrained(tmp_path), build()
    )


def test_open_files_do_not_stop_a_save_on_windows(saved, tmp_path, monkeypatch):
    def are_closed(*paths):
        opened = {os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd")}
        return opened.isdisjoint(map(os.path.realpath, paths))

    folder = shutil.copytree(saved(), tmp_path / "model")
    monkeypatch.setattr(os, "replace", refusing(errno.EACCES, are_closed, os.replace))
    with ptwm_hf.safe_open(folder / "model.safetensors") as reader:
        build(seed=1).save_pretrained(folder, compress=True)
        with pytest.raises(PtwmError, match="a save is running"):
            reader.get_tensor("model.norm.weight")
    assert same_weights(Auto.from_pretrained(folder), build(seed=1))


def test_two_savers_take_turns(saved, tmp_path, monkeypatch, any_locks):
    sources, replace, rivals = [saved(seed=seed, **SHARDS) for seed in (0, 1)], os.replace, []
    paused, finished = threading.Event(), threading.Event()

    def second():
        with staging.staged(tmp_path) as area:  # it has begun before the first commits
            shutil.copytree(sources[1], area, dirs_exist_ok=True)
            finished.set(), paused.wait(60)

    def pausing(source, target):
        if Path(target).parent == tmp_path and "00002" in str(target) and not paused.is_set():
            paused.set(), rivals[0].join(0.5)
        replace(source, target)

    rivals.append(threading.Thread(target=second))
    rivals[0].start(), finished.wait(60)
    monkeypatch.setattr(os, "replace", pausing)
    ptwm_hf.decompress_checkpoint(sources[0], tmp_path)
    rivals[0].join()
    assert contents(tmp_path) == contents(sources[1])


def test_a_killed_saver_blocks_nobody(saved, tmp_path, any_locks):
    old, new = saved(), saved(seed=1, **SHARDS)
    for step in itertools.count(0, 7):
        folder = shutil.copytree(old, tmp_path / str(step))
        if not killed_at(step, lambda folder=folder: ptwm_hf.decompress_checkpoint(new, folder)):
            break
        ptwm_hf.compress_checkpoint(old, folder)
        assert not list(folder.glob(".*")) and contents(folder).keys() == contents(old).keys()
    assert step > 20


def test_a_reader_is_told_of_a_saver_that_has_stalled(saved, tmp_path, monkeypatch, any_locks):
    folder, new = shutil.copytree(saved(), tmp_path / "model"), saved(seed=1)
    if not (saver := os.fork()):
        commit._move_out = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        try:
            ptwm_hf.compress_checkpoint(new, folder)
        finally:
            os._exit(1)
    os.waitpid(saver, os.WUNTRACED)
    monkeypatch.setattr(locks, "PATIENCE", 0.2)
    try:
        with pytest.raises(PtwmError, match="a save is running"):
            Auto.from_pretrained(folder)
    finally:
        os.kill(saver, signal.SIGKILL), os.waitpid(saver, 0)
    assert same_weights(Auto.from_pretrained(folder), build(seed=1))


def test_a_killed_save_never_replaces_a_later_one_by_stock(saved, tmp_path):
    old, new, later = saved(), saved(seed=1), saved(seed=2, compress=False)
    for step in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(step))
        killed_at(step, lambda folder=folder: ptwm_hf.compress_checkpoint(new, folder))
        if commit.is_half_saved(folder):
            break
    for path in later.iterdir():
        shutil.copyfile(path, folder / path.name)
    assert same_weights(Auto.from_pretrained(folder), build(seed=2))


@pytest.mark.parametrize("moment", ["after the config", "between shards", "during a conversion"])
def test_a_reader_never_gets_a_mix(saved, tmp_path, monkeypatch, moment):
    folder, new = shutil.copytree(saved(compress=False, **SHARDS), tmp_path / "model"), saved(seed=1, **SHARDS)
    owner, name = {
        "after the config": (AutoConfig, "from_pretrained"),
        "between shards": (modeling_utils, "safe_open"),
        "during a conversion": (conversion, "write_shards"),
    }[moment]
    original = getattr(owner, name)

    def then_save(*arguments, **options):
        monkeypatch.undo()
        result = original(*arguments, **options)
        ptwm_hf.decompress_checkpoint(new, folder)
        return result

    monkeypatch.setattr(owner, name, then_save)
    with pytest.raises(PtwmError, match="a save is running"):
        ptwm_hf.compress_checkpoint(folder, tmp_path / "out") if "conversion" in moment else Auto.from_pretrained(
            folder
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("compress", [True, False])
def test_an_offloaded_model_follows_its_own_save_and_never_reads_another(saved, tmp_path, compress):
    folder = shutil.copytree(saved(compress=compress), tmp_path / "model")
    model = Auto.from_pretrained(folder, device_map=HALF_ON_DISK, offload_folder=tmp_path / "o")
    before = run(model)
    model.save_pretrained(folder)
    assert run(model).equal(before)
    build(seed=1).save_pretrained(folder, compress=compress)
    with pytest.raises(PtwmError, match="a save has replaced it"):
        run(model)


def test_no_other_name_of_a_source_or_base_is_overwritten(nested, tmp_path, monkeypatch):
    source, _ = nested
    (tmp_path / "down").symlink_to(source / "12:30")
    (tmp_path / "alias").symlink_to(source)
    linked = shutil.copytree(source / "12:30", tmp_path / "linked", copy_function=os.symlink)
    before, lossy = contents(source), PtwmConfig(lossy="rowwise")
    monkeypatch.setattr("os.path.realpath", lambda path, **_: os.path.abspath(path))  # as for a bind mount
    for arguments in [
        (source, source / "12:30", lossy),
        (source, tmp_path / "down/..", lossy),
        (source, tmp_path / "alias", lossy),
        (linked, source / "12:30", lossy),
        (nested[1], tmp_path / "alias", PtwmConfig(base_model=source)),
        (nested[1], source, PtwmConfig(base_model=tmp_path / "down")),
    ]:
        with pytest.raises(PtwmError, match="overwrite the"):
            ptwm_hf.compress_checkpoint(*arguments)
    assert contents(source) == before


def test_an_old_adapter_is_pointed_out(tmp_path):
    (tmp_path / "adapter_config.json").touch()
    with pytest.warns(UserWarning, match="older adapter"):
        build().save_pretrained(tmp_path, compress=True)


def test_files_keep_their_modes(saved, tmp_path):
    source = shutil.copytree(saved(compress=False), tmp_path / "source")
    modes = {"secret.txt": 0o400, "run.sh": 0o775, "model.safetensors": 0o640, "config.json": 0o600}
    for name, mode in modes.items():
        (source / name).touch(), (source / name).chmod(mode)
    for save in (lambda out: ptwm_hf.compress_checkpoint(source, out), build().save_pretrained):
        save(tmp_path / "out")
        assert {name: stat.S_IMODE((tmp_path / "out" / name).stat().st_mode) for name in modes} == modes
