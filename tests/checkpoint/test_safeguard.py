"""No save, conversion or `--in-place` takes away what another model needs, or its own base."""

import itertools
import os
import random
import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file

import ptwm_hf
from ptwm_hf import CorruptCheckpointError, PtwmConfig, PtwmError, limits
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import commit, conversion, locks
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container import writer
from ptwm_hf.hub import cache
from ptwm_hf.integrations import saving
from tests.support.commands import command
from tests.support.files import contents, damage, is_compressed
from tests.support.kills import interleaved, killed_at
from tests.support.stores import cached, holds, is_guarded, linked, plant, state, tiny, weights


def difference(folder, base, seed=1, **options):
    tiny(seed).save_pretrained(folder, compress=PtwmConfig(base_model=base), **options)
    return folder


def in_place(path, base=None, recipe=Recipe()):  # noqa: B008
    return list(Conversion(Location(str(path), None, base and str(base)), recipe))


def meanwhile(monkeypatch, owner, name, action):
    """Run `action` once, just after the first call of `owner.name`."""
    original = getattr(owner, name)

    def call(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        result = original(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(owner, name, call)


WAYS_BACK = {
    "links": lambda model, base: linked(model, base, config=False),
    "links to links": lambda model, base: linked(linked(model, base.with_name("between")), base),
    "a link to the folder": lambda model, base: base.symlink_to(model),
    "a difference": lambda model, base: difference(base, model),
    "a difference from links": lambda model, base: difference(base, linked(model, base.with_name("between"))),
    "an index": lambda model, base: (
        plant(base, sharded=True),
        [(file.unlink(), file.symlink_to(model / "model.safetensors")) for file in base.glob("*-00002-of*")],
    ),
}


@pytest.mark.parametrize("way", WAYS_BACK)
def test_a_model_never_becomes_a_difference_from_itself(tmp_path, way):
    model, base = plant(tmp_path / "model"), tmp_path / "base"
    WAYS_BACK[way](model, base)
    before = state(tmp_path)
    for path in (model, model / "model.safetensors"):
        assert "base model" in command("compress", path, "--in-place", "--base-model", base, status=1)
    with pytest.raises(PtwmError, match="overwrite the base"):
        difference(model, base)
    assert state(tmp_path) == before


def test_shards_with_different_bases_are_all_followed(tmp_path):
    first, second, mixed = (
        plant(tmp_path / name, seed, name == "mixed") for seed, name in enumerate(["1", "2", "mixed"])
    )
    for shard, base in zip(sorted(mixed.glob("model-*")), (first, second), strict=True):
        command("compress", shard, "--in-place", "--base-model", base)
    command("compress", second, "--in-place", "--base-model", mixed, status=1)
    assert holds(second, 1) and holds(mixed, 2)


def test_a_hard_link_is_a_base_of_its_own(tmp_path):
    model = plant(tmp_path / "model")
    difference(model, base := linked(model, tmp_path / "base", os.link))
    assert holds(model, 1) and holds(base, 0)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_runs_that_take_each_other_as_base(tmp_path, seed, count):
    folders = [plant(tmp_path / str(number), number, sharded=seed % 2) for number in range(count)]
    runs = [lambda at=at: in_place(folders[at], folders[at - 1]) for at in range(count)]
    assert interleaved(runs, [None] * count, random.Random(seed)) == [0] * count
    assert all(holds(folder, number) for number, folder in enumerate(folders))
    assert 0 < sum(map(is_guarded, folders)) < count


def test_a_killed_run_counts_against_its_base(tmp_path):
    """Its journal is written, so it will be finished, though its files have not moved yet."""
    first, second = plant(tmp_path / "first", 1), plant(tmp_path / "second", 2)

    def killed_before_the_moves():
        commit.finish = lambda area: os._exit(9)
        in_place(first, second)

    def rival_meanwhile():
        assert killed_at(-1, killed_before_the_moves)

    with pytest.MonkeyPatch.context() as patch:
        meanwhile(patch, Safeguard, "read_back", rival_meanwhile)
        assert in_place(second, first)[0].failures
    assert holds(first, 1) and holds(second, 2)


@pytest.mark.parametrize("change", ["a save", "a copy over it", "removal"])
@pytest.mark.parametrize("work", ["in place", "save", "convert", "convert a file"])
def test_a_base_that_changes_while_the_difference_is_written(tmp_path, monkeypatch, work, change):
    model, base, source = (plant(tmp_path / name, seed) for seed, name in enumerate(["model", "base", "source"]))
    file, before = "model.safetensors", state(model)
    changes = {
        "a save": lambda: tiny(7).save_pretrained(base, compress=False),
        "a copy over it": lambda: shutil.copyfile(source / file, base / file),
        "removal": lambda: shutil.rmtree(base),
    }
    meanwhile(monkeypatch, saving if work == "save" else writer, "write_compressed", changes[change])
    if work == "in place":
        assert "base model was changed" in in_place(model, base)[0].failures[0]
    else:
        with pytest.raises(PtwmError, match="base model was changed"):
            if work == "save":
                difference(model, base)
            ends = (source, model) if work == "convert" else (source / file, model / file)
            ptwm_hf.compress_checkpoint(*ends, PtwmConfig(base_model=base))
    assert state(model) == before


def test_the_base_is_locked_while_the_difference_moves_in(tmp_path, monkeypatch):
    base, model, refusals = plant(tmp_path / "base"), plant(tmp_path / "base/tuned", 1), []

    def save_over_the_base():
        try:
            tiny(7).save_pretrained(base, compress=True)
        except PtwmError as error:
            refusals.append(str(error))

    rival = threading.Thread(target=save_over_the_base)
    meanwhile(
        monkeypatch,
        commit,
        "begin",
        lambda: (refusals.append(locks.has_folder_lock(base)), rival.start(), rival.join(0.5)),
    )
    assert in_place(model, base)[0].is_changed
    rival.join()
    assert refusals[0] is True and "it is the base model of" in refusals[1] and holds(base, 0) and holds(model, 1)


def test_a_base_that_cannot_be_locked_still_serves(tmp_path, monkeypatch):
    base, mkdir = plant(tmp_path / "base"), os.mkdir

    def read_only(path, *arguments):
        if str(path).startswith(f"{base}/"):
            raise OSError(30, "Read-only file system")
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", read_only)
    assert holds(difference(tmp_path / "tuned", base), 1)


def test_a_base_is_found_after_its_conversion_was_killed(tmp_path):
    for config in (True, False):
        base = plant(tmp_path / f"base {config}", sharded=True, config=config)
        tuned = difference(tmp_path / f"tuned {config}", base)

        def killed_with_the_files_aside(base=base):
            meanwhile(pytest.MonkeyPatch(), commit, "_clear", lambda: os._exit(9))
            in_place(base)

        assert killed_at(-1, killed_with_the_files_aside) and not list(base.glob("model*"))
        assert holds(tuned, 1)


def test_no_chain_grows_past_the_limit(tmp_path):
    chain = [plant(tmp_path / "models/0")]
    for number in range(1, limits.BASE_CHAIN + 1):
        chain.append(difference(tmp_path / f"models/{number}", chain[-1], number))
    said = command("compress", tmp_path / "models", "--in-place", "--base-model", plant(tmp_path / "base"))
    assert f"whose chain may be at most {limits.BASE_CHAIN} long" in said and holds(chain[-1], limits.BASE_CHAIN)
    shutil.rmtree(chain.pop())
    command("compress", tmp_path / "models", "--in-place", "--base-model", tmp_path / "base")
    assert is_guarded(chain[0]) and holds(chain[-1], limits.BASE_CHAIN - 1)


BELOW = {
    "a difference": lambda model: difference(model / "exports/tuned", model, 0),
    "a difference through another folder": lambda model: difference(
        model / "tuned", difference(model.with_name("between"), model), 0
    ),
    "links": lambda model: linked(model, model / "a/b/c/d", config=False),
    "links in a linked folder": lambda model: (
        (model / "more").symlink_to(linked(model, model.with_name("far"), config=False)) or model / "more"
    ),
    "a link to the config": lambda model: (
        (plant(model / "other", config=False) / "config.json").symlink_to(model / "config.json") or model / "other"
    ),
}


@pytest.mark.parametrize("other", BELOW)
def test_a_save_spares_what_a_model_below_needs(tmp_path, other):
    model, source = plant(tmp_path / "model", sharded=True), plant(tmp_path / "source", 5)
    below, before = BELOW[other](model), state(tmp_path)
    saves = [lambda: tiny(5).save_pretrained(model, compress=True), lambda: ptwm_hf.compress_checkpoint(source, model)]
    for save in [*saves, *[lambda: tiny(5).save_pretrained(model)] * ("difference" in other)]:
        with pytest.raises(PtwmError, match=f"{below.name}.*choose another destination"):
            save()
    assert state(tmp_path) == before and holds(below)
    shutil.rmtree(below.resolve())
    saves[0]()
    assert holds(model, 5)


def test_a_file_that_is_converted_into_a_folder_spares_a_base_there(tmp_path):
    model, source = plant(tmp_path / "model"), plant(tmp_path / "source", 5)
    below = difference(model / "tuned", model)
    with pytest.raises(PtwmError, match=r"it is the base model of .*tuned"):
        ptwm_hf.compress_checkpoint(source / "model.safetensors", model)
    assert holds(below, 1)


def test_shards_may_be_converted_into_a_folder_one_by_one(tmp_path):
    model, source = plant(tmp_path / "model", sharded=True), plant(tmp_path / "source", 5, sharded=True)
    for shard in source.glob("*.safetensors"):
        ptwm_hf.compress_checkpoint(shard, model)
    assert holds(model, 5)


def test_a_folder_of_links_that_is_saved_whole_again_is_no_obstacle(tmp_path):
    for root, seed in (("live", 0), ("source", 1)):
        plant(tmp_path / root / "one", seed)
    linked(tmp_path / "live/one", tmp_path / "live/two"), plant(tmp_path / "source/two", 2)
    (tmp_path / "live/latest").symlink_to("one"), (tmp_path / "live/up").symlink_to(tmp_path)
    ptwm_hf.compress_checkpoint(tmp_path / "source", tmp_path / "live")
    assert holds(tmp_path / "live/latest", 1) and holds(tmp_path / "live/two", 2)


@pytest.mark.parametrize("work", ["save", "save_file", "convert", "convert a file"])
def test_new_weights_are_read_back_before_old_ones_go(tmp_path, monkeypatch, work):
    model, source, file = plant(tmp_path / "model"), plant(tmp_path / "source", 1), "model.safetensors"
    write, before = writer.write_compressed, state(model)

    def on_a_bad_disk(path, *arguments):
        checksum = write(path, *arguments)
        damage(path, "b")
        return checksum

    for module in (writer, saving, ptwm_hf.api.files):
        monkeypatch.setattr(module, "write_compressed", on_a_bad_disk)
    with pytest.raises(CorruptCheckpointError, match=r"the new .*model\.safetensors: tensor 'b'"):
        {
            "save": lambda: tiny(1).save_pretrained(model, compress=True),
            "save_file": lambda: ptwm_hf.save_file(weights(1), model / file),
            "convert": lambda: ptwm_hf.compress_checkpoint(source, model),
            "convert a file": lambda: ptwm_hf.compress_checkpoint(source / file, model / file),
        }[work]()
    assert state(model) == before


def test_a_difference_that_could_not_be_loaded_where_it_goes_is_refused(tmp_path):
    snapshot = cached(tmp_path / "hub", "model", links=False)
    with pytest.raises(PtwmError, match="may not name a local path"):
        difference(snapshot, plant(tmp_path / "base"))
    assert holds(snapshot, 0)


def test_calibration_never_overwrites_its_source(saved, tmp_path):
    original = shutil.copytree(saved(compress=False), tmp_path / "original")
    with pytest.raises(PtwmError, match="overwrite the source"):
        ptwm_hf.compress_checkpoint(linked(original, tmp_path / "links"), original, PtwmConfig(lossy="calibrated"))
    assert contents(original) == contents(saved(compress=False))


SHARERS = {
    "a hard-linked variant": lambda folder, other: os.link(
        other / "model.v.safetensors", folder / "model.v.safetensors"
    ),
    "a pickled variant": lambda folder, _: torch.save(weights(), folder / "pytorch_model.v.bin"),
    "a link to the config": lambda folder, other: (
        ((inside := shutil.copytree(other, folder / "inside")) / "config.json").symlink_to(folder / "config.json")
        or inside
    ),
}


@pytest.mark.parametrize("sharer", SHARERS)
def test_no_config_changes_under_a_model_that_is_left(tmp_path, sharer):
    folder = plant(tmp_path / "model")
    SHARERS[sharer](folder, plant(tmp_path / "other", variant="v", config=False))
    before = state(tmp_path)
    assert "config.json" in command("compress", folder, "--in-place", status=1) and state(tmp_path) == before


def test_variants_change_together_or_not_at_all(tmp_path, monkeypatch):
    folder = plant(plant(tmp_path / "model"), 1, variant="v")
    before, convert = state(folder), conversion.convert_shard
    assert "model.v.safetensors shares it" in command("compress", folder / "model.safetensors", "--in-place", status=1)
    with monkeypatch.context() as patch:
        patch.setattr(conversion, "convert_shard", lambda *a: convert(*a) if ".v." in str(a[2]) else os.close(-1))
        command("compress", folder, "--in-place", status=1)
    assert state(folder) == before
    command("compress", folder, "--in-place")
    assert holds(folder) and holds(folder, 1, "v") and all(map(is_compressed, folder.glob("model*")))


def test_the_rest_of_an_incomplete_variant_is_left(tmp_path):
    folder = plant(plant(tmp_path / "model"), sharded=True, variant="v")
    gone, left = sorted(folder.glob("model.v-*"))
    gone.unlink()
    assert "is missing" in command("compress", folder, "--in-place", status=1) and not is_compressed(left)


def test_shards_in_a_subfolder_go_with_their_index(tmp_path):
    folder = plant(tmp_path / "model", sharded=True)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "shards/model-"))
    for shard in list(folder.glob("model-*")):
        os.renames(shard, folder / "shards" / shard.name)
    before = state(folder)
    assert "left as it was" not in command("compress", folder, "--in-place") and is_guarded(folder) and holds(folder)
    command("decompress", folder, "--in-place")
    assert state(folder) == before


def test_weights_that_a_config_above_names_are_left(tmp_path):
    file = plant(tmp_path / "w", config=False) / "model.safetensors"
    (tmp_path / "config.json").write_text('{"model_type": "tiny", "transformers_weights": "w/model.safetensors"}')
    assert "part of another model" in command("compress", tmp_path, "--in-place", status=1) and not is_compressed(file)


@pytest.mark.parametrize(
    ("layout", "given"),
    [*itertools.product(["one cache", "two caches", "another disk"], ["both", "second"]), ("one cache", "first")],
)
def test_repos_that_share_their_blobs_folder(tmp_path, layout, given):
    first = cached(tmp_path / "all/hub", "first")
    second = cached(tmp_path / "all" / ("other" if layout == "two caches" else "hub"), "second")
    blobs, link = first.parents[1] / "blobs", second.parents[1] / "blobs"
    if layout == "another disk":
        blobs.symlink_to(blobs.rename(tmp_path / "all/disk"))
    shutil.rmtree(link), link.symlink_to(blobs)
    before, path = state(tmp_path), {"both": tmp_path / "all", "first": first, "second": second}[given]
    said = command("compress", path, "--in-place", status=int(given != "both"))
    assert holds(first) and holds(second)
    if given == "both":
        assert sorted(name.partition(".")[2] for name in os.listdir(blobs)) == ["ptwm-guarded", "ptwm-huffman"]
        for snapshot in (first, second):
            command("decompress", snapshot if layout == "one cache" else path, "--in-place")
            assert holds(first) and holds(second)
    assert state(tmp_path) == before and (given == "both" or "shares it" in said or "may use too" in said)


def test_blobs_in_a_folder_that_other_caches_may_use(tmp_path):
    snapshots = [cached(tmp_path / name, "model") for name in ("mine", "theirs")]
    for blobs in (snapshot.parents[1] / "blobs" for snapshot in snapshots):
        shutil.copytree(blobs, tmp_path / "disk", dirs_exist_ok=True), shutil.rmtree(blobs)
        blobs.symlink_to(tmp_path / "disk")
    before = state(tmp_path)
    assert "may use too" in command("compress", tmp_path / "mine", "--in-place", status=1) and state(tmp_path) == before
    command("compress", tmp_path, "--in-place")
    assert "ptwm-huffman stays" in command("decompress", tmp_path / "mine", "--in-place")
    assert all(map(holds, snapshots)) and list(map(is_guarded, snapshots)) == [False, True]


@pytest.mark.parametrize("target", ["snapshot", "blob"])
def test_a_model_that_links_into_a_cache(tmp_path, target):
    snapshot = cached(tmp_path / "hub", "model")
    link = os.symlink if target == "snapshot" else lambda file, name: name.symlink_to(file.resolve())
    mine, before = linked(snapshot, tmp_path / "mine", link), state(tmp_path)
    assert str(mine) in command("compress", tmp_path, "--in-place", status=1) and state(tmp_path) == before


@pytest.mark.parametrize("base", ["a snapshot", "a blob", "links to a blob"])
def test_a_difference_from_a_cached_model(tmp_path, base):
    snapshot = cached(tmp_path / "all/hub", "model")
    bases = {
        "a snapshot": snapshot,
        "a blob": (snapshot / "model.safetensors").resolve(),
        "links to a blob": linked(snapshot, tmp_path / "outside", lambda file, name: name.symlink_to(file.resolve())),
    }
    tuned = difference(tmp_path / "all/tuned", bases[base])
    command("compress", tmp_path / "all", "--in-place")
    assert holds(tuned, 1) and is_guarded(snapshot) == (base == "a snapshot")


def test_a_difference_whose_base_outside_links_back(tmp_path):
    model = plant(tmp_path / "all/model", sharded=True)
    (base := linked(model, tmp_path / "base", config=False)).joinpath(index := "model.safetensors.index.json").unlink()
    shutil.copy(model / index, base)
    tuned = difference(tmp_path / "all/tuned", base)
    assert str(base) in command("compress", tmp_path / "all", "--in-place") and holds(tuned, 1)


def test_a_blob_that_a_dataset_or_a_stray_link_uses_stays(tmp_path):
    snapshot = cached(tmp_path / "hub", "model")
    (files := tmp_path / "hub/datasets--me--data/snapshots/a").mkdir(parents=True)
    (files / "notes.json").symlink_to((snapshot / "config.json").resolve())
    command("compress", snapshot, "--in-place")
    assert is_guarded(snapshot) and (files / "notes.json").read_text() == '{"model_type": "tiny"}'


def test_an_original_stays_while_its_twin_is_damaged(tmp_path):
    snapshot = cached(tmp_path / "hub", "model")
    blob = (snapshot / "model.safetensors").resolve()
    original = blob.read_bytes()
    command("compress", snapshot, "--in-place")
    blob.write_bytes(original)  # as a kill leaves it
    damage(snapshot / "model.safetensors", "a")
    assert "damaged or differs" in command("compress", snapshot, "--in-place") and blob.read_bytes() == original


def test_a_twin_in_use_is_not_replaced_by_other_weights(tmp_path):
    first = cached(tmp_path / "hub", "model")
    command("compress", first, "--in-place")
    second = cached(tmp_path / "hub", "model", commit="b")
    save_file(weights(1), (second / "model.safetensors").resolve(), {"format": "pt"})  # edited under its hash
    assert "another model uses it" in command("compress", second, "--in-place", status=1)
    assert "another model uses it" in command("decompress", first, "--in-place", status=1)
    assert holds(first, 0) and holds(second, 1)


def test_a_revision_that_is_linked_meanwhile_keeps_its_blob(tmp_path, monkeypatch):
    first = cached(tmp_path / "hub", "model")
    links = {file.name: os.readlink(file) for file in first.iterdir()}

    def download():
        (second := first.with_name("b" * 40)).mkdir()
        for name, target in links.items():
            (second / name).symlink_to(target)

    meanwhile(monkeypatch, cache, "WeakFileLock", download)
    command("compress", first, "--in-place")
    assert holds(first) and holds(first.with_name("b" * 40)) and not is_guarded(first.with_name("b" * 40))
