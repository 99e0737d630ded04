"""A push asks of the Hub what stock's does, and the Hub's failures are reported as what they are."""

import copy
import inspect
import json
import pickle
import shutil
import time

import pytest
from huggingface_hub import HfApi, constants
from transformers import AutoModelForCausalLM as Auto
from transformers.utils.hub import PushToHubMixin

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.api.checkpoints import Location
from tests.support.files import contents
from tests.support.models import HALF_ON_DISK, build, run, same_weights
from tests.support.tensors import same

SHARDS = {"max_shard_size": "60KB"}
COMMON = {"commit_message": "Mine", "private": True, "token": "hf_other", "create_pr": True} | SHARDS
PUSH = COMMON | {"commit_description": "Why", "revision": "dev", "tags": ["x"]}
OF_REPOS = {"visibility": "private", "region": "eu", "resource_group_id": "abc123"}
SAVE = COMMON | {
    key: value for key, value in OF_REPOS.items() if key in inspect.signature(HfApi.create_repo).parameters
}


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def effects(hub, push):
    """Each request that changes a repo, with a commit reduced to its header and its files' names; and all tokens."""
    hub.branches.clear(), hub.requests.clear()
    push()
    changes = []
    for _, path, _, body in hub.requests:
        if "/commit/" in path:
            header, *files = map(json.loads, body.splitlines())
            changes.append((path, header, sorted(file["value"]["path"] for file in files)))
        elif "/create" in path or "/branch/" in path:
            changes.append((path, body))
    return changes, {token for _, path, token, _ in hub.requests if "/me/" in path or "/create" in path}


def test_every_argument_of_a_push_is_tried():
    assert set(inspect.signature(PushToHubMixin.push_to_hub).parameters) == {"self", "repo_id", *PUSH}


@pytest.mark.parametrize("options", [{}, PUSH, *({key: value} for key, value in PUSH.items())], ids="+".join)
def test_push_to_hub(hub, options):
    stock = effects(hub, lambda: build().push_to_hub("me/model", **options))
    assert effects(hub, lambda: build().push_to_hub("me/model", compress=True, **options)) == stock


@pytest.mark.parametrize("options", [{}, {"repo_id": "me/other"}, *({k: v} for k, v in SAVE.items())], ids="+".join)
def test_save_pretrained(hub, tmp_path, options):
    def save(folder, **more):
        return effects(hub, lambda: build().save_pretrained(str(folder / "model"), push_to_hub=True, **options, **more))

    assert save(tmp_path / "ours", compress=True) == save(tmp_path / "stock")
    assert contents(tmp_path / "ours").keys() == contents(tmp_path / "stock").keys()


def test_the_folders_own_card_stays_private(hub, tmp_path):
    (tmp_path / "README.md").write_text("my notes")
    build().save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model", compress=True)
    assert b"my notes" not in hub.files("me/model")["README.md"]


@pytest.mark.parametrize("compress", [None, False])
def test_a_plain_push_to_a_compressed_repo(hub, saved, tmp_path, compress):
    hub.commit("me/model", contents(saved()))
    build(seed=1).save_pretrained(str(tmp_path), variant="v", push_to_hub=True, repo_id="me/model", compress=compress)
    assert b"compressed with ptwm" in hub.files("me/model")["config.json"]
    build(seed=2).push_to_hub("me/model", compress=compress, **SHARDS)
    assert same_weights(Auto.from_pretrained("me/model"), build(seed=2))
    assert b"ptwm" not in hub.files("me/model")["config.json"]


def test_a_bad_argument_fails_before_the_save(hub, tmp_path):
    with pytest.raises(TypeError, match="privat"):
        build().save_pretrained(tmp_path / "model", push_to_hub=True, compress=True, privat=True)
    assert not hub.branches and not (tmp_path / "model").exists()


def test_a_commit_that_lands_during_the_upload(hub, saved):
    def land(request):
        if request.path.startswith("/upload/") and not hub.files("me/model"):
            hub.commit("me/model", contents(saved(compress=False, seed=1)) | {"README.md": b"Theirs", "log": b"1"})

    hub.meddle = land
    build().push_to_hub("me/model", compress=True, **SHARDS)
    assert hub.files("me/model")["log"] == b"1" and b"Theirs" in hub.files("me/model")["README.md"]
    assert same_weights(Auto.from_pretrained("me/model"), build())


def test_a_stranger_opens_a_pull_request_on_a_branch(hub):
    hub.commit("me/model", {}), hub.commit("me/model", {"notes": b"1"}, "dev")
    hub.meddle = lambda request: "/branch/" in request.path and request.answer({"error": "Forbidden"}, 403)
    assert build().push_to_hub("me/model", compress=True, revision="dev", create_pr=True).pr_num == 1
    assert {"notes", "model.safetensors"} < hub.files("me/model", "pull-request").keys()


@pytest.mark.parametrize("cause", ["offline", "outage"])
def test_what_was_downloaded_works_without_the_hub(hub, saved, tmp_path, monkeypatch, no_waiting, cause):
    hub.commit("me/model", contents(saved(compress=False, **SHARDS)) | {"onnx/model.onnx": b"1"})
    config = PtwmConfig(base_model="me/model")
    ptwm_hf.compress_checkpoint("me/model", tmp_path / "online", config)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "offline")
    hub.meddle = lambda request: request.answer({"error": "Down for repairs"}, 503)
    ptwm_hf.compress_checkpoint("me/model", tmp_path / "again", config)
    assert contents(tmp_path / "again") == contents(tmp_path / "online")
    assert same_weights(Auto.from_pretrained(tmp_path / "again"), build())
    shutil.rmtree(tmp_path / "hub-cache")
    for source in ("me/model", tmp_path / "again"):
        with pytest.raises(PtwmError, match="not in the cache, and the Hub cannot be reached"):
            ptwm_hf.decompress_checkpoint(source, tmp_path / "plain")


def test_a_gated_repo(hub, saved, tmp_path):
    hub.commit("me/gated", contents(saved()))
    hub.meddle = lambda request: "/resolve/" in request.path and request.answer({}, 403, {"X-Error-Code": "GatedRepo"})
    for source, config in (("me/gated", None), (saved(), PtwmConfig(base_model="me/gated"))):
        with pytest.raises(PtwmError, match="me/gated: the repo is gated"):
            ptwm_hf.compress_checkpoint(source, tmp_path / "out", config)


@pytest.mark.parametrize("failure", [(b"", 503), (b"", 206, {"Content-Length": 99})], ids=["refused", "cut off"])
def test_range_reads_retry(hub, saved, no_waiting, failure):
    hub.commit("me/model", contents(saved()))
    hub.meddle = lambda request: "Range" in request.headers and len(hub.requests) % 3 and request.answer(*failure)
    assert Location("me/model").open("headers").models[0].parameters == build().num_parameters()


def test_a_private_base_gets_the_token_and_cache_of_the_load(hub, saved, tmp_path):
    hub.commit("me/base", contents(saved(**SHARDS)))
    hub.meddle = lambda request: (
        request.headers["Authorization"] != "Bearer hf_secret"
        and request.answer({}, 401, {"X-Error-Code": "RepoNotFound"})
    )
    given = {"token": "hf_secret", "cache_dir": tmp_path / "mine"}
    model = Auto.from_pretrained("me/base", quantization_config=PtwmConfig(base_model="me/base"), **given)
    copy.deepcopy(model).save_pretrained(tmp_path / "tuned")
    offloaded = Auto.from_pretrained(
        tmp_path / "tuned", device_map=HALF_ON_DISK, offload_folder=tmp_path / "o", **given
    )
    shutil.rmtree(tmp_path / "mine")
    assert same(run(offloaded), run(model)) and not list(tmp_path.glob("hub-cache/*/blobs"))
    assert b"hf_secret" not in pickle.dumps(model) + repr(vars(model)).encode()
    build().save_pretrained(tmp_path / "other", compress=PtwmConfig(base_model="me/base"), token="hf_secret")
