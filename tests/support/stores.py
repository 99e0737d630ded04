"""Very small checkpoints, written straight to disk, in folders and in Hugging Face caches."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

import ptwm_hf
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.checkpoint import guard, staging
from tests.support.tensors import all_same

NAMES = ("a", "b")


class TinyConfig(PreTrainedConfig):
    model_type = "tiny"


class Tiny(PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        for name in NAMES:
            setattr(self, name, torch.nn.Parameter(torch.zeros(32, 64, dtype=torch.bfloat16)))
        self.post_init()


def weights(seed=0):
    """The same for every seed but for one row, as after a little tuning."""
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(32, 64, generator=generator).bfloat16() for name in NAMES}
    for tensor in tensors.values():
        tensor[0] = torch.randn(64, generator=generator.manual_seed(seed + 1))
    return tensors


def tiny(seed=0):
    model = Tiny(TinyConfig())
    model.load_state_dict(weights(seed))
    return model


def plant(folder, seed=0, sharded=False, variant=None, config=True):
    """A plain checkpoint of `weights(seed)`."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors, tag = weights(seed), f".{variant}" if variant else ""
    if sharded:
        homes = {name: f"model{tag}-{number:05}-of-00002.safetensors" for number, name in enumerate(NAMES, 1)}
        for name, file in homes.items():
            save_file({name: tensors[name]}, folder / file, {"format": "pt"})
        (folder / f"model.safetensors.index{tag}.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    else:
        save_file(tensors, folder / f"model{tag}.safetensors", {"format": "pt"})
    if config and not (folder / "config.json").exists():
        (folder / "config.json").write_text('{"model_type": "tiny"}')
    return folder


def into_cache(cache, name, source, commit="a", links=True):
    """Move the files of `source` into a cache, as the client stores a download. Returns the snapshot."""
    repo = cache / f"models--me--{name}"
    snapshot = repo / "snapshots" / (commit * 40)
    for folder in (snapshot, repo / "blobs", repo / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repo / "refs/main").write_text(snapshot.name)
    for file in sorted(source.iterdir()):
        blob = repo / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        file.replace(blob if links else snapshot / file.name)
        if links:
            (snapshot / file.name).symlink_to(f"../../blobs/{blob.name}")
    shutil.rmtree(source)
    return snapshot


def cached(cache, name, seed=0, commit="a", links=True, **options):
    return into_cache(cache, name, plant(cache / "download", seed, **options), commit, links)


def linked(source, folder, link=os.symlink, config=True):
    """A folder whose weights are other names of those in `source`. Its config is too, or else is its own."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.glob("model*"):
        link(file, folder / file.name)
    if config and (source / "config.json").exists():
        link(source / "config.json", folder / "config.json")
    else:
        (folder / "config.json").write_text('{"model_type": "tiny"}')
    return folder


def weight_files(folder, variant=None):
    """The files that transformers would read."""
    tag = f".{variant}" if variant else ""
    if (single := Path(folder, f"model{tag}.safetensors")).exists():
        return [single]
    index = json.loads(Path(folder, f"model.safetensors.index{tag}.json").read_text())
    return [Path(folder, file) for file in sorted(set(index["weight_map"].values()))]


def read(folder, variant=None):
    """Its weights, found as `from_pretrained` finds them."""
    staging.recover_for_reading(folder)
    index = Path(folder, f"model.safetensors.index{f'.{variant}' if variant else ''}.json")
    if len(weight_files(folder, variant)) > 1:
        Location(str(index)).open()  # which checks the shards against it
    return {name: value for file in weight_files(folder, variant) for name, value in ptwm_hf.load_file(file).items()}


def holds(folder, seed=0, variant=None):
    return all_same(read(folder, variant), weights(seed))


def is_guarded(folder):
    return guard.OPENING in (folder / "config.json").read_text()


def state(folder):
    """Every file's bytes, mode and time, and where each link leads."""
    paths = (path for path in folder.rglob("*") if ".locks" not in path.parts and not path.is_dir())
    return {
        path.relative_to(folder): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in paths
    }
