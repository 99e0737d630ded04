"""`--in-place` frees space, can be undone byte for byte, and loses nothing however it ends."""

import errno
import hashlib
import itertools
import os
import shutil
import threading

import pytest
import torch
from huggingface_hub import constants, scan_cache_dir, snapshot_download
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import conversion, disk, guard
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container import writer
from tests.support.commands import command
from tests.support.files import contents, damage, is_compressed
from tests.support.kills import killed_at
from tests.support.models import build, same_weights
from tests.support.stores import state

SHARDS = {"max_shard_size": "100KB"}


def on_disk(folder):
    return disk.bytes_on_disk(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def models(saved, tmp_path):
    root = tmp_path / "my models"
    shutil.copytree(saved(compress=False), root / "one")
    shutil.copytree(saved(compress=False, seed=1, **SHARDS), root / "deep/sharded")
    shutil.copy(root / "deep/sharded/model.safetensors.index.json", root / "one")  # stale, and yet the user's
    (root / "one/model.safetensors").chmod(0o440)
    return root


@pytest.fixture
def cache(hub, saved, tmp_path):
    """Two revisions that share their weights, and a sharded model, as the real client stores them."""
    for notes in (b"1", b"2"):
        hub.commit("me/one", contents(saved(compress=False)) | {"notes": notes})
        snapshot_download("me/one")
    hub.commit("me/sharded", contents(saved(compress=False, seed=1, **SHARDS)))
    snapshot_download("me/sharded")
    return tmp_path / "hub-cache"


def loads_as_before(root):
    for seed, pattern in enumerate(["**/*one", "**/*sharded"]):
        (place,) = (path for path in root.glob(pattern) if ".locks" not in path.parts)
        assert all(
            same_weights(Auto.from_pretrained(f), build(seed=seed)) for f in [*place.glob("snapshots/*")] or [place]
        )


def is_sound(cache):
    blobs = [path for path in cache.glob("*/blobs/*") if len(path.name) == 64]
    return not scan_cache_dir(cache).warnings and all(
        hashlib.sha256(b.read_bytes()).hexdigest() == b.name for b in blobs
    )


@pytest.mark.parametrize("kind", ["models", "cache"])
def test_there_and_back(kind, request):
    root = request.getfixturevalue(kind)
    before, size, listed = state(root), on_disk(root), command("info", root, "--json")
    said = command("compress", root, "--in-place")
    freed = size - on_disk(root)
    assert f"Freed {freed / 1e3:.1f} kB" in said and "import ptwm_hf" in said and "ptwm-hf run" in said
    assert len(listed["models"]) == 2 and listed["would_save"] == pytest.approx(freed, rel=0.2) and freed > size / 4
    assert all(guard.OPENING in path.read_text() for path in root.rglob("config.json"))
    loads_as_before(root)
    assert "nothing was left to do" in command("compress", root, "--in-place")
    assert command("info", root, "--json")["would_save"] == 0 and "Total" in command("info", root)
    command("compress", root, "--in-place", "--method", "rans")
    assert on_disk(root) < size - freed
    command("decompress", root, "--in-place")
    assert state(root) == before


@pytest.mark.parametrize("recipe", [Recipe(), None], ids=["compress", "decompress"])
@pytest.mark.parametrize("kind", ["models", "cache"])
def test_a_kill_at_any_step(kind, recipe, request, tmp_path):
    def convert(root, to=recipe):
        assert not any(outcome.failures for outcome in Conversion(Location(str(root)), to))

    start = request.getfixturevalue(kind)
    convert(start, None if recipe else Recipe())
    convert(finished := shutil.copytree(start, tmp_path / "finished", symlinks=True))
    for step in itertools.count(0, 5):
        root = shutil.copytree(start, tmp_path / str(step), symlinks=True)
        if not killed_at(step, lambda root=root: convert(root)):
            break
        assert kind == "models" or is_sound(root)
        loads_as_before(shutil.copytree(root, tmp_path / f"{step} read", symlinks=True))
        convert(root)
        assert state(root) == state(finished)
    assert step > 20


@pytest.mark.parametrize("fault", ["full disk", "wrong bytes"])
@pytest.mark.parametrize("kind", ["models", "cache"])
def test_a_model_that_fails_stays_as_it_was_and_the_rest_go_on(kind, fault, request, monkeypatch):
    root = request.getfixturevalue(kind)

    def failing(shard, name, recipe):
        item = writer.stored_item(shard, name, recipe)
        data = item.read()
        if "00002-of" in shard.source.name and fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        data[0] ^= "00002-of" in shard.source.name
        return item._replace(read=lambda: data)

    monkeypatch.setattr(conversion, "stored_item", failing)
    before = state(root)
    said = command("compress", root, "--in-place", status=1)
    assert "sharded: left as it was" in said and "1 of 2 model(s) compressed" in said
    assert {path for path, _ in before.items() ^ state(root).items() if "sharded" in str(path)} == set()
    loads_as_before(root)


@pytest.mark.parametrize("kind", ["models", "cache"])
def test_two_runs_at_once(kind, request, monkeypatch):
    root, write, rivals = request.getfixturevalue(kind), writer.write_compressed, []
    before = state(root)

    def with_a_rival(*arguments):
        if not rivals:
            rivals.append(threading.Thread(target=lambda: list(Conversion(Location(str(root)), Recipe()))))
            rivals[0].start(), rivals[0].join(1)
        return write(*arguments)

    monkeypatch.setattr(writer, "write_compressed", with_a_rival)
    list(Conversion(Location(str(root)), Recipe())), rivals[0].join()
    assert all(map(is_compressed, root.rglob("*.safetensors")))
    command("decompress", root, "--in-place")
    assert state(root) == before


def test_a_compressed_cache_works_as_before(cache, hub, tmp_path, monkeypatch):
    command("compress", "me/one", "--in-place")
    assert [len(list(cache.glob(f"*{name}/blobs/*.ptwm-huffman"))) for name in ("one", "sharded")] == [1, 0]
    command("compress", cache, "--in-place")
    hub.served.clear()
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert same_weights(Auto.from_pretrained("me/sharded"), build(seed=1)) and snapshot_download("me/one")
        Auto.from_pretrained("me/one").save_pretrained(tmp_path / "saved")
    assert not hub.served and is_sound(cache) and not is_compressed(tmp_path / "saved/model.safetensors")
    commits = [revision.commit_hash for repo in scan_cache_dir(cache).repos for revision in repo.revisions]
    for commit in commits:
        scan_cache_dir(cache).delete_revisions(commit).execute()
        assert is_sound(cache)
    assert len(commits) == 3 and not list(cache.glob("models--*"))


def test_a_config_that_came_later_gets_its_guard(hub, saved, tmp_path):
    hub.commit("me/model", contents(saved(compress=False)))
    for patterns in ("*.safetensors", "*"):
        folder = snapshot_download("me/model", allow_patterns=patterns)
        command("compress", "me/model", "--in-place")
    assert guard.OPENING.encode() in contents(folder)["config.json"]
    command("decompress", "me/model", "--in-place")
    assert contents(folder) == contents(saved(compress=False))


def test_differences_from_one_of_the_models(models):
    before = state(models)
    assert "it is the base model" in command("compress", models, "--in-place", "--base-model", models / "one")
    assert command("info", models / "deep/sharded", "--json")["base_model"] == str(models / "one")
    (models / "broken.safetensors").touch()  # plain, so nothing to undo
    command("decompress", models, "--in-place")
    assert before.items() < state(models).items()


def test_what_was_published_compressed_stays_so(cache, hub, saved):
    hub.commit("me/small", contents(saved()))
    folder = snapshot_download("me/small")
    for name in ("compress", "decompress"):
        command(name, cache, "--in-place")
        assert contents(folder) == contents(saved()) and is_sound(cache)


def test_a_file_that_repos_share_is_stored_once(cache, hub, saved):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    hub.commit("me/copy", contents(saved(compress=False)))
    for name in ("one", "copy"):
        link = f"{snapshot_download(f'me/{name}')}/model.safetensors"
        blob = os.path.realpath(link)
        assert store.publish_blob_to_shared_store(
            blob_path=blob, xet_hash="ab" * 32, cache_dir=cache, expected_size=os.path.getsize(blob)
        )
    size, before = on_disk(cache), state(cache)
    assert command("info", cache, "--json")["total_bytes"] == pytest.approx(size, rel=0.02)
    assert (
        "convert the whole cache" in command("compress", "me/copy", "--in-place", status=1) and state(cache) == before
    )
    command("compress", cache, "--in-place")
    assert on_disk(cache) < 0.75 * size and not store.shared_store_blob_paths(cache) and is_sound(cache)
    assert same_weights(Auto.from_pretrained("me/copy"), build())


def test_one_file(models):
    before, file = state(models), models / "one/model.safetensors"
    command("compress", file, "--in-place")
    assert is_compressed(file) and guard.OPENING in (models / "one/config.json").read_text()
    command("compress", shard := min(models.glob("deep/sharded/model-*")), "--in-place")
    loads_as_before(models)
    for path in (file, shard):
        command("decompress", path, "--in-place")
    assert state(models) == before


def test_what_could_not_be_undone_or_would_free_nothing_is_left(saved, tmp_path):
    original = shutil.copytree(saved(compress=False), tmp_path / "original")
    shutil.copytree(original, tmp_path / "root/linked", copy_function=os.symlink)
    shutil.copytree(original, tmp_path / "root/hard", copy_function=os.link)
    (tmp_path / "root/outside").symlink_to(shutil.copytree(original, tmp_path / "outside"))
    (tmp_path / "root/pickled").mkdir()
    torch.save({"w": torch.ones(9)}, tmp_path / "root/pickled/pytorch_model.bin")
    before, said = state(tmp_path), command("compress", tmp_path / "root", "--in-place", status=1)
    assert state(tmp_path) == before and said.count("left as it was") == 3
    assert command("info", tmp_path / "root", "--json")["would_save"] == 0


def test_damage_is_never_passed_on(saved, tmp_path):
    folder = shutil.copytree(saved(), tmp_path / "model")
    damage(folder / "model.safetensors", "model.embed_tokens.weight")
    before = state(folder)
    assert "checksum" in command("decompress", folder, "--in-place", status=1) and state(folder) == before


def test_a_base_and_the_order_of_a_runs_checkpoints_survive(saved, tmp_path):
    base = shutil.copytree(saved(compress=False), tmp_path / "run/checkpoint-900")
    ptwm_hf.compress_checkpoint(base, tmp_path / "run/tuned", PtwmConfig(base_model=base))
    os.utime(base, (5, 5))
    command("compress", tmp_path / "run", "--in-place")
    assert base.stat().st_mtime == 5 and same_weights(Auto.from_pretrained(tmp_path / "run/tuned"), build())


def test_bad_usage(models):
    before = state(models)
    assert "refuses lossy" in command("compress", models, "--in-place", "--lossy", "rowwise", status=1)
    for arguments in ([], [models / "out", "--in-place"]):
        assert "either DST or --in-place" in command("compress", models, *arguments, status=2)
    assert state(models) == before
