"""`decompress --in-place` takes back what `compress --in-place` did. Anything else has to be named."""

import itertools
import shlex
import shutil

import pytest
from huggingface_hub import constants, scan_cache_dir, snapshot_download
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import guard, tree
from ptwm_hf.codec.recipe import Recipe
from tests.support.commands import command
from tests.support.files import ROOT, contents, is_compressed
from tests.support.kills import killed_at
from tests.support.models import build, same_weights
from tests.support.stores import cached, holds, into_cache, is_guarded, plant, state, tiny, weights

FILE = "model.safetensors"
GOLDEN = ROOT / "tests/golden"
SAVED = {
    "saved": lambda folder, plain: tiny().save_pretrained(folder, compress=PtwmConfig("rans"), max_shard_size="5KB"),
    "converted": lambda folder, plain: ptwm_hf.compress_checkpoint(plain, folder, PtwmConfig("rans")),
    "a difference": lambda folder, plain: ptwm_hf.compress_checkpoint(plain, folder, PtwmConfig(base_model=plain)),
    "rounded": lambda folder, plain: ptwm_hf.compress_checkpoint(plain, folder, PtwmConfig(lossy="rowwise")),
    "calibrated": lambda folder, plain: shutil.copytree(GOLDEN / "v2/checkpoint", folder, dirs_exist_ok=True),
}


@pytest.mark.parametrize("kind", SAVED)
def test_what_was_saved_compressed_is_left_until_it_is_named(tmp_path, kind):
    root, base = tmp_path / "my models", plant(tmp_path / "base")
    SAVED[kind](theirs := root / "theirs", base), plant(root / "plain", 1)
    before, own = state(root), state(theirs)
    for options in ([], ["--method", "rans"], ["--base-model", base]):
        command("compress", root, "--in-place", *options)
        assert state(theirs) == own and is_guarded(root / "plain")
        said = command("decompress", root, "--in-place")
        assert state(root) == before
    advice = shlex.split(said.partition("to expand it: ")[2].splitlines()[0])
    copy = shutil.copytree(theirs, root / "copy")
    command(*advice[1:]), command("decompress", copy, "--in-place")
    assert contents(copy) == contents(theirs) and not any(b"ptwm" in data for data in contents(copy).values())


@pytest.mark.parametrize("kind", ["saved", "calibrated"])
@pytest.mark.parametrize("layout", ["a run's final model", "a pipeline's component"])
def test_the_printed_undo_spares_a_saved_model_beside_its_work(tmp_path, layout, kind):
    root = tmp_path / "root"
    plant(root / "other")
    SAVED[kind](root if "run" in layout else root / "unet", None)
    if "pipeline" in layout:
        (root / "model_index.json").write_text("{}")
    before = state(root)
    undo = shlex.split(command("compress", root, "--in-place").partition("To undo this: ")[2])[1:]
    command(*undo)
    assert state(root) == before
    assert "to expand it" in command(*undo) and state(root) == before  # as when it is run again after a kill


@pytest.mark.parametrize("kind", SAVED)
def test_no_undo_is_printed_that_would_expand_a_saved_model(tmp_path, kind):
    base = plant(tmp_path / "base")
    SAVED[kind](model := tmp_path / "model", base)
    for options in ([], ["--method", "rans"], ["--base-model", base]):
        assert "decompress" not in command("compress", model, "--in-place", *options)


def test_a_folder_of_single_files_names_none_of_them(tmp_path):
    for name in "ab":
        ptwm_hf.save_file(weights(), tmp_path / f"{name}.safetensors")
    before = state(tmp_path)
    assert command("decompress", tmp_path, "--in-place").count("to expand it") == 2 and state(tmp_path) == before


def test_what_the_last_release_compressed_in_place_is_undone(tmp_path):
    shutil.copytree(GOLDEN / "in-place-16e5ab4", tmp_path / "models")
    assert all(is_guarded(tmp_path / "models" / name) for name in ("single", "sharded"))
    command("decompress", tmp_path / "models", "--in-place")
    assert not any(b"ptwm" in data for data in contents(tmp_path).values())


def test_a_copy_that_gets_another_method_is_still_a_copy(tmp_path):
    ptwm_hf.compress_checkpoint(plant(tmp_path / "plain"), copy := tmp_path / "models/copy")
    command("compress", copy, "--in-place", "--method", "rans")
    command("decompress", copy.parent, "--in-place")
    assert command("info", copy, "--json")["method"] == "rans"


@pytest.fixture
def without_links(hub, monkeypatch):
    """The real client, as on Windows."""
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    return hub


def compressed_in_place(saved, folder):
    command("compress", shutil.copytree(saved(compress=False), folder), "--in-place")
    return contents(folder)


def test_a_cache_without_links(without_links, saved, tmp_path):
    repos = {
        "plain": contents(saved(compress=False, max_shard_size="100KB")),
        "saved": contents(saved()),
        "by-hand": compressed_in_place(saved, tmp_path / "uploaded"),
        "calibrated": contents(GOLDEN / "v2/checkpoint"),
    }
    for name, files in repos.items():
        without_links.commit(f"me/{name}", files)
    folders, cache = {name: snapshot_download(f"me/{name}") for name in repos}, tmp_path / "hub-cache"
    before = state(cache)
    assert not any(path.is_symlink() for path in cache.rglob("*"))
    for method in ("huffman", "rans"):
        command("compress", constants.HF_HUB_CACHE, "--in-place", "--method", method)
    assert [name for name in repos if contents(folders[name]) != repos[name]] == ["plain"]
    for name in ("plain", "by-hand"):
        (model := Auto.from_pretrained(f"me/{name}")).save_pretrained(tmp_path / name)
        assert same_weights(model, build()) and is_compressed(tmp_path / name / FILE) == (name != "plain")
    assert not scan_cache_dir(cache).warnings
    assert command("decompress", cache, "--in-place").count("as it was published") == 2
    command("decompress", "me/calibrated", "--in-place")
    assert before.items() <= state(cache).items() and not list(cache.glob(f"*/{tree.RECORDS}"))
    command("decompress", "me/by-hand", "--in-place")  # which is also what an earlier release left in such a cache
    assert contents(folders["by-hand"]) == contents(saved(compress=False))


@pytest.mark.parametrize("recipe", [Recipe(), None], ids=["compress", "decompress"])
def test_a_kill_in_a_cache_without_links(tmp_path, recipe):
    def convert(root, to):
        assert not any(outcome.failures for outcome in Conversion(Location(str(root)), to))

    snapshot = cached(tmp_path / "start", "model", links=False).relative_to(tmp_path / "start")
    plain = state(tmp_path / "start")
    convert(tmp_path / "start", None if recipe else Recipe())
    for step in itertools.count(0, 2):
        root = shutil.copytree(tmp_path / "start", tmp_path / str(step))
        if not killed_at(step, lambda root=root: convert(root, recipe)):
            break
        assert holds(root / snapshot)
        convert(root, None)
        assert state(root) == plain and not list(root.glob(f"*/{tree.RECORDS}"))
    assert step > 20


def test_a_download_to_a_folder(hub, saved, tmp_path):
    hub.commit("me/plain", contents(saved(compress=False)))
    hub.commit("me/by-hand", compressed_in_place(saved, tmp_path / "uploaded"))
    for name in ("plain", "by-hand"):
        snapshot_download(f"me/{name}", local_dir=tmp_path / "models" / name)
    before = state(tmp_path / "models")
    assert "1 of 2 model(s) compressed" in command("compress", tmp_path / "models", "--in-place")
    command("decompress", tmp_path / "models", "--in-place")
    assert state(tmp_path / "models") == before


@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
def test_a_guard_that_was_published_stays(tmp_path, links):
    """Only its plain variant was downloaded."""
    download = plant(tmp_path / "download")
    (download / "config.json").write_bytes(guard.add((download / "config.json").read_bytes()))
    into_cache(tmp_path / "hub", "model", download, links=links)
    before = state(tmp_path)
    command("decompress", tmp_path / "hub", "--in-place")
    assert state(tmp_path) == before


def test_a_config_that_was_edited_in_a_cache_loses_its_guard(tmp_path):
    """Many editors put a file in the place of the link."""
    config = cached(tmp_path, "model") / "config.json"
    command("compress", tmp_path, "--in-place")
    edited = config.read_bytes().replace(b'"tiny"', b'"tiny", "note": 1')
    config.unlink(), config.write_bytes(edited)
    command("decompress", tmp_path, "--in-place")
    assert config.read_bytes() == b'{"model_type": "tiny", "note": 1}' and holds(config.parent)


def test_a_guard_goes_with_the_last_compressed_weights(tmp_path):
    plain = plant(tmp_path / "plain")
    for name in ("copied over", "converted over", "a pointer"):
        ptwm_hf.compress_checkpoint(plain, tmp_path / "models" / name)
    shutil.copy(plain / FILE, tmp_path / "models/copied over")
    (tmp_path / "models/a pointer" / FILE).write_text("version https://git-lfs.github.com/spec/v1\n")
    ptwm_hf.decompress_checkpoint(plain / FILE, tmp_path / "models/converted over" / FILE)
    assert contents(tmp_path / "models/converted over") == contents(plain)
    command("decompress", tmp_path / "models", "--in-place")
    assert contents(tmp_path / "models/copied over") == contents(plain) and is_guarded(tmp_path / "models/a pointer")
