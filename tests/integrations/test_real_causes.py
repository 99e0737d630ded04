"""An error names its real cause, and a handle that is pickled opens its file as it did."""

import contextlib
import copy
import errno
import gc
import os
import pickle
import resource
import shutil

import pytest
import safetensors
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.container import marks, source
from ptwm_hf.integrations import offload
from tests.support.files import contents
from tests.support.models import HALF_ON_DISK, build, run
from tests.support.tensors import same

SHARDS = {"max_shard_size": "60KB"}
NAME = "model.embed_tokens.weight"


@contextlib.contextmanager
def room_for(count):
    """The process can open `count` more files."""
    gc.collect()
    limits, fillers = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 200, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                fillers.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(fillers.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for filler in fillers:
            os.close(filler)


@pytest.mark.parametrize("work", ["load", "map", "difference", "convert"])
def test_too_many_open_files(saved, tmp_path, work):
    folder, mapped = saved(**SHARDS), PtwmConfig(keep_compressed=True, mmap=True)
    ptwm_hf.compress_checkpoint(folder, tmp_path / "difference", PtwmConfig(base_model=folder))
    attempt = {
        "load": lambda: Auto.from_pretrained(folder),
        "map": lambda: run(Auto.from_pretrained(folder, quantization_config=mapped)),
        "difference": lambda: Auto.from_pretrained(tmp_path / "difference"),
        "convert": lambda: ptwm_hf.decompress_checkpoint(folder, tmp_path / "plain"),
    }[work]
    attempt()  # so that everything is imported and compiled
    for count in (1, 2, 3, 4):
        with room_for(count), pytest.raises(OSError, match="Too many open files"):
            attempt()
    with room_for(40):
        attempt()
    assert work != "convert" or contents(tmp_path / "plain") == contents(saved(compress=False, **SHARDS))


def test_a_file_that_cannot_be_opened_now_is_not_taken_for_plain(saved):
    path = saved() / "model.safetensors"
    with room_for(0), pytest.raises(OSError) as caught:
        marks.is_marked(path)
    assert caught.value.errno == errno.EMFILE and not marks.is_marked(path.parent / "absent")


def test_a_deleted_checkpoint_is_not_a_running_save(saved, tmp_path, monkeypatch):
    folder, read = shutil.copytree(saved(), tmp_path / "model"), source.FileSource.read_into
    with ptwm_hf.safe_open(path := folder / "model.safetensors") as file:
        source.FileSource.let_go(path)
        path.rename(folder / "away")
        with pytest.raises(PtwmError, match="moved or deleted"):
            file.get_tensor(NAME)
    (folder / "away").rename(path)
    monkeypatch.setattr(source.FileSource, "read_into", lambda *a: (shutil.rmtree(folder, True), read(*a)))
    with pytest.raises(PtwmError, match="moved or deleted"):
        ptwm_hf.decompress_checkpoint(folder, tmp_path / "plain")


@pytest.fixture
def moved(saved, tmp_path):
    """A difference whose base has moved to `far/away`."""
    base = shutil.copytree(saved(), tmp_path / "base")
    build().save_pretrained(tmp_path / "tuned", compress=PtwmConfig(base_model=base))
    os.renames(base, tmp_path / "far/away")
    return tmp_path / "tuned"


@pytest.mark.parametrize("duplicate", [lambda file: pickle.loads(pickle.dumps(file)), copy.deepcopy])
def test_a_pickled_handle_keeps_its_arguments(moved, tmp_path, monkeypatch, duplicate):
    monkeypatch.chdir(tmp_path)
    file = ptwm_hf.safe_open("tuned/model.safetensors", device="meta", backend="pread", base_model="far/away")
    on_cpu = ptwm_hf.safe_open("tuned/model.safetensors", base_model="far/away")
    monkeypatch.chdir(moved)
    assert same(duplicate(duplicate(on_cpu)).get_tensor(NAME), build().state_dict()[NAME])
    assert duplicate(file).device == torch.device("meta") and "pread" in duplicate(file).__reduce__()[1]


def test_a_pickled_handle_of_an_offloaded_weight_finds_its_base(moved, tmp_path):
    config = PtwmConfig(base_model=tmp_path / "far/away")
    model = Auto.from_pretrained(
        moved, quantization_config=config, device_map=HALF_ON_DISK, offload_folder=tmp_path / "o", token="hf_secret"
    )
    pickled = pickle.dumps(safetensors.safe_open(next(offload.entries(model))[offload.FILE], "pt"))
    assert same(pickle.loads(pickled).get_tensor(NAME), build().state_dict()[NAME]) and b"hf_secret" not in pickled
