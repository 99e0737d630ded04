"""What the files of a checkpoint are called. All names are relative, with forward slashes."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable

SUFFIX = ".safetensors"
CONFIG = "config.json"
ANCHORS = "_ptwm-anchors"  # in a run's folder; Trainer pushes nothing that begins with an underscore
TWIN = ".ptwm-"  # in the name of a cached blob's compressed form
_KINDS = (SUFFIX, ".bin", ".ptwm")  # in order of preference
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")
# A variant's index is model.safetensors.index.fp16.json.
_NAME = re.compile(r"(?P<stem>.+?)(?P<kind>\.safetensors|\.ptwm|\.bin)(?P<index>\.index(?P<variant>\..+)?\.json)?")
_PICKLED_STEM = re.compile(r"(diffusion_)?pytorch_model([.-].*)?")


def _match(name: str) -> re.Match[str] | None:
    return _NAME.fullmatch(posixpath.basename(name))


def is_weights(name: str) -> bool:
    """A weight file or an index. Other .bin files, such as training_args.bin, are not."""
    match = _match(name)
    if not match or match["stem"].startswith("._"):  # macOS leaves those beside files on foreign disks
        return False
    return match["kind"] != ".bin" or bool(_PICKLED_STEM.fullmatch(match["stem"]))


def is_index(name: str) -> bool:
    return bool((match := _match(name)) and match["index"])


def is_safetensors(name: str) -> bool:
    return bool((match := _match(name)) and match["kind"] == SUFFIX)


def is_main(name: str) -> bool:
    """Whether a loader could take this safetensors file or index for the model that its folder's config describes."""
    return is_safetensors(name) and posixpath.basename(name).startswith(("model", "diffusion_pytorch_model"))


def is_described(name: str) -> bool:
    """Whether loaders take this weight file or index, or a variant of it, for the model that a config describes."""
    return is_weights(name) and _stem(name) in ("model", "diffusion_pytorch_model")


def is_loaded_by_default(name: str) -> bool:
    """Whether it is such a file, or an adapter's."""
    return is_described(name) or _stem(name) == "adapter_model"


def is_twin(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a link to the other form of a cached blob."""
    return os.path.islink(path) and TWIN in os.path.basename(os.path.realpath(path))


def as_safetensors(name: str) -> str:
    """What a weight file or index is called once converted: pytorch_model.bin becomes model.safetensors."""
    match = _match(name)
    if not match or match["kind"] == SUFFIX:
        return re.sub(r"\.pth?$", SUFFIX, name)
    stem = re.sub("^pytorch_model", "model", match["stem"])
    return posixpath.join(posixpath.dirname(name), stem + SUFFIX + (match["index"] or ""))


def family(name: str) -> str:
    """What all files of one set of weights share: "vae/model.fp16" for its shards, index or single file."""
    match = _match(as_safetensors(name))
    if not match:
        return name
    return posixpath.join(posixpath.dirname(name), _SHARD_NUMBER.sub("", match["stem"]) + (match["variant"] or ""))


def entries_of(family_name: str) -> list[str]:
    """The files that a family may be entered by, most preferred first."""
    folder, base = posixpath.split(family_name)
    entries = []
    for kind in _KINDS:
        stem, dot, variant = (re.sub("^model", "pytorch_model", base) if kind == ".bin" else base).partition(".")
        entries += [f"{stem}{dot}{variant}{kind}", f"{stem}{kind}.index{dot}{variant}.json"]
        entries += [f"{stem}.{variant}{kind}.index.json"] if variant else []
    return [posixpath.join(folder, entry) for entry in entries]


def chosen_entries(files: Iterable[str]) -> dict[str, str]:
    """For each family among `files`, the file that transformers enters it by."""
    weights = set(filter(is_weights, files))
    entries = ((name, [entry for entry in entries_of(name) if entry in weights]) for name in set(map(family, weights)))
    return {name: present[0] for name, present in entries if present}


def patterns_of(families: Iterable[str]) -> list[str]:
    """Glob patterns for every safetensors file that these families may have, however they are sharded."""
    patterns = []
    for name in sorted(set(families)):
        stem, dot, variant = glob.escape(name).partition(".")
        number = "-{0}-of-{0}".format("[0-9]" * 5)
        patterns += [glob.escape(entry) for entry in entries_of(name) if is_safetensors(entry)]
        patterns += [f"{stem}{number}{dot}{variant}{SUFFIX}", f"{stem}{dot}{variant}{number}{SUFFIX}"]
    return patterns


def _stem(name: str) -> str:
    return posixpath.basename(family(name)).partition(".")[0]


def superseded(existing: Iterable[str], new: Iterable[str]) -> list[str]:
    """The safetensors files among `existing` that belong to a family of `new`, but not to `new`."""
    new = set(new)
    families = {family(name) for name in new if is_safetensors(name)}
    return sorted(name for name in existing if is_safetensors(name) and name not in new and family(name) in families)
