"""What the files of a checkpoint are called. All names are relative, with forward slashes. This imports no torch.

A *family* is one set of weights, however it is sharded or stored: "model", "model.fp16", "vae/diffusion_pytorch_model".
Its *entry* is the file that a loader opens first: the single weight file, or the index of the shards.
"""

import glob
import os
import posixpath
import re
from collections.abc import Iterable

SUFFIX = ".safetensors"
CONFIG = "config.json"
ANCHORS = "_ptwm-anchors"  # in a run's folder; Trainer pushes nothing that begins with an underscore
TWIN = ".ptwm-"  # in the name of a cached file's compressed form, its *twin* (see `hub.cache`)
_KINDS = (SUFFIX, ".bin", ".ptwm")  # in order of preference
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")
# A variant's index is model.safetensors.index.fp16.json.
_NAME = re.compile(r"(?P<stem>.+?)(?P<kind>\.safetensors|\.ptwm|\.bin)(?P<index>\.index(?P<variant>\..+)?\.json)?")
_PICKLED_STEM = re.compile(r"(diffusion_)?pytorch_model([.-].*)?")


def _match(name: str) -> re.Match[str] | None:
    return _NAME.fullmatch(posixpath.basename(name))


def is_weights(name: str) -> bool:
    """Whether `name` is a weight file or an index. Other .bin files, such as training_args.bin, are not."""
    match = _match(name)
    if not match or match["stem"].startswith("._"):  # macOS leaves those beside files on foreign disks
        return False
    return match["kind"] != ".bin" or bool(_PICKLED_STEM.fullmatch(match["stem"]))


def is_index(name: str) -> bool:
    match = _match(name)
    return bool(match and match["index"])


def is_safetensors(name: str) -> bool:
    """Whether `name` is a safetensors file, or the index of such files."""
    match = _match(name)
    return bool(match and match["kind"] == SUFFIX)


def is_main(name: str) -> bool:
    """Whether this safetensors file or index is named like a folder's main model. It is wider than `is_described`."""
    return is_safetensors(name) and posixpath.basename(name).startswith(("model", "diffusion_pytorch_model"))


def is_described(name: str) -> bool:
    """Whether loaders take this weight file or index, or a variant of it, for the model that a config describes."""
    return is_weights(name) and _stem(name) in ("model", "diffusion_pytorch_model")


def is_loaded_by_default(name: str) -> bool:
    """Whether a loader takes this file without being told its name: it `is_described`, or is an adapter's."""
    return is_described(name) or _stem(name) == "adapter_model"


def is_twin(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a link to the other form of a cached blob."""
    return os.path.islink(path) and TWIN in os.path.basename(os.path.realpath(path))


def as_safetensors(name: str) -> str:
    """Return the name of a weight file or index once converted: pytorch_model.bin becomes model.safetensors."""
    match = _match(name)
    if not match or match["kind"] == SUFFIX:
        return re.sub(r"\.pth?$", SUFFIX, name)
    stem = re.sub("^pytorch_model", "model", match["stem"])
    return posixpath.join(posixpath.dirname(name), stem + SUFFIX + (match["index"] or ""))


def family(name: str) -> str:
    """Return the family of a shard, an index or a single weight file, such as "vae/model.fp16"."""
    match = _match(as_safetensors(name))
    if not match:
        return name
    return posixpath.join(posixpath.dirname(name), _SHARD_NUMBER.sub("", match["stem"]) + (match["variant"] or ""))


def entries_of(family_name: str) -> list[str]:
    """List the names that a family's entry may have, most preferred first."""
    folder, base = posixpath.split(family_name)
    entries = []
    for kind in _KINDS:
        spelled = re.sub("^model", "pytorch_model", base) if kind == ".bin" else base
        stem, dot, variant = spelled.partition(".")
        entries += [f"{stem}{dot}{variant}{kind}", f"{stem}{kind}.index{dot}{variant}.json"]
        if variant:
            entries.append(f"{stem}.{variant}{kind}.index.json")
    return [posixpath.join(folder, entry) for entry in entries]


def chosen_entries(files: Iterable[str]) -> dict[str, str]:
    """Return the entry that transformers chooses for each family among `files`."""
    weights = set(filter(is_weights, files))
    chosen = {}
    for family_name in set(map(family, weights)):
        if present := [entry for entry in entries_of(family_name) if entry in weights]:
            chosen[family_name] = present[0]
    return chosen


def patterns_of(families: Iterable[str]) -> list[str]:
    """Return glob patterns for every safetensors file that these families may have, however they are sharded."""
    patterns = []
    for name in sorted(set(families)):
        stem, dot, variant = glob.escape(name).partition(".")
        number = "-{0}-of-{0}".format("[0-9]" * 5)
        patterns += [glob.escape(entry) for entry in entries_of(name) if is_safetensors(entry)]
        patterns += [f"{stem}{number}{dot}{variant}{SUFFIX}", f"{stem}{dot}{variant}{number}{SUFFIX}"]
    return patterns


def superseded(existing: Iterable[str], new: Iterable[str]) -> list[str]:
    """List the safetensors files among `existing` that belong to a family of `new`, but not to `new`."""
    new = set(new)
    families = {family(name) for name in new if is_safetensors(name)}
    return sorted(name for name in existing if is_safetensors(name) and name not in new and family(name) in families)


def _stem(name: str) -> str:
    return posixpath.basename(family(name)).partition(".")[0]
