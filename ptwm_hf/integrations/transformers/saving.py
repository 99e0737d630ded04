"""Handlers for `save_pretrained` and `push_to_hub`, which gain a `compress=` argument.

transformers does the saving, into a staging folder; each shard that it writes there is compressed
instead. That is after it has removed tied weights and split fused experts, so no model needs code here.
"""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed

from ptwm_hf.api import files
from ptwm_hf.checkpoint import index, names
from ptwm_hf.checkpoint.conversion import set_guard
from ptwm_hf.checkpoint.staging import staged
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.writer import Compression, write_compressed
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases
from ptwm_hf.integrations import offload
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import SETTINGS, SHARD_WRITER
from ptwm_hf.integrations.transformers import MODELING, PUSHING, SAVING

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PUSH_OPTIONS = ("commit_message", "commit_description", "private", "token", "revision", "create_pr")


def _is_asked(model: PreTrainedModel, /, *args: object, **kwargs: object) -> bool:
    return bool(kwargs.get("compress", hasattr(model, SETTINGS)))


@patch(MODELING, "PreTrainedModel.save_pretrained", SAVING, uses=("save_directory", "push_to_hub"), asked_by=_is_asked)
def save_pretrained(
    original: Callable[..., None], model: PreTrainedModel, *args: Any, compress: bool | None = None, **kwargs: Any
) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given, destination = call.arguments, Path(call.arguments["save_directory"]).expanduser()
    # An adapter is small, and stock PEFT has to read it; a distributed checkpoint is torch's own format.
    if getattr(model, "_hf_peft_config_loaded", False) or given.get("distributed_checkpoint"):
        if compress:
            raise ValueError("compress=True applies to whole models, not to adapters or distributed checkpoints")
        return original(model, *args, **kwargs)
    is_ours = compress is not None or hasattr(model, SETTINGS)
    if not is_ours and not _compressed_files(destination):
        return original(model, *args, **kwargs)
    compress = hasattr(model, SETTINGS) if compress is None else compress
    if compress:
        SAVING.require()
    push, given["push_to_hub"] = given.get("push_to_hub"), False
    if push and compress:
        _refuse_local_base(model)

    if _is_writer(model, given.get("is_main_process", True)):
        with staged(destination) as area:
            given["save_directory"] = str(area)
            _write(original, call, area, destination, compress)
            written = Folder(area).names()
        _follow_offloaded_weights(model, destination, written)
        if push:
            options = {"token": given.get("token")} | given.get("kwargs", {})
            _push(model, destination, written, options.get("repo_id") or destination.resolve().name, options)
    else:
        with tempfile.TemporaryDirectory() as nowhere:  # it still has to take part in gathering the weights
            given["save_directory"] = nowhere
            original(*call.args, **call.kwargs)
    if is_ours and _is_sharded(model):
        torch.distributed.barrier()  # transformers' own comes before the files are in place
    return None


@patch(MODELING, "PreTrainedModel.push_to_hub", PUSHING, uses=("repo_id",), asked_by=_is_asked)
def push_to_hub(
    original: Callable[..., object], model: PreTrainedModel, *args: Any, compress: bool | None = None, **kwargs: Any
) -> object:
    is_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if (compress is None and not hasattr(model, SETTINGS)) or (is_adapter and not compress):
        return original(model, *args, **kwargs)
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if compress is not False:
        _refuse_local_base(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size=options.get("max_shard_size") or "50GB", compress=compress)
        written = Folder(folder).names()
        return _push(model, Path(folder), written, options["repo_id"], options) if written else None


def _write(
    original: Callable[..., None], call: inspect.BoundArguments, area: Path, destination: Path, compress: bool
) -> None:
    model = call.args[0]
    settings = getattr(model, SETTINGS, {})
    recipe, opener = Recipe(**settings.get("recipe", {})), bases.opener()
    base = bases.ChosenBase(settings["base_model"], opener, destination) if settings.get("base_model") else None
    family = ".".join(filter(None, ["model", call.arguments.get("variant")]))
    single, index_name = names.entries_of(family)[:2]
    bases.refuse_overwrite(settings.get("base_files", []), destination, "")
    if base and compress:
        base.require_any([family])
    elif base and destination.resolve() == Path(settings["base_model"]).resolve():
        raise PtwmError(f"{destination}: saving there would overwrite the base model")
    checksums, parameters = {}, model.num_parameters()

    def write_shard(
        tensors: dict[str, torch.Tensor], filename: str | os.PathLike[str], metadata: dict[str, str] | None
    ) -> bool:
        path = Path(filename)
        if path.parent != area or names.family(path.name) != family:
            return False
        listed_in = None if path.name == single else index_name
        how = Compression(recipe, opener.engine, base(family) if base else None, listed_in, parameters)
        checksums[path.name] = write_compressed(path, files.items_of(tensors), metadata, how, lambda size: None)
        return True

    token = SHARD_WRITER.set(write_shard if compress else None)
    try:
        original(*call.args, **call.kwargs)
    finally:
        SHARD_WRITER.reset(token)
    if compress and not checksums:
        raise PtwmError("this transformers release did not write its shards through safetensors; upgrade ptwm-hf")
    if compress and (area / index_name).exists():
        (area / index_name).write_bytes(index.compressed((area / index_name).read_bytes(), checksums, parameters))
    others = [name for name in _compressed_files(destination) if names.family(name) != family]
    set_guard(area / names.CONFIG, compress or bool(others), destination)


def _compressed_files(folder: Path) -> list[str]:
    found = os.listdir(folder) if folder.is_dir() else []
    return [
        name for name in found if name.startswith("model") and name.endswith(names.SUFFIX) and is_marked(folder / name)
    ]


def _is_sharded(model: PreTrainedModel) -> bool:
    """Whether the model's weights are spread over ranks, all of which therefore call `save_pretrained`."""
    layout = getattr(model.config, "distributed_config", None)
    sizes = [getattr(model, "_tp_size", None), *(getattr(layout, f"{kind}_size", None) for kind in ("tp", "dp", "ep"))]
    return any(isinstance(size, int) and size > 1 for size in sizes) and torch.distributed.is_initialized()


def _is_writer(model: PreTrainedModel, is_main_process: bool) -> bool:
    if hasattr(model, "should_save_on_this_rank"):
        return bool(model.should_save_on_this_rank(is_main_process))
    return is_main_process and not (_is_sharded(model) and torch.distributed.get_rank())


def _follow_offloaded_weights(model: PreTrainedModel, destination: Path, written: list[str]) -> None:
    """A model that reads offloaded weights from the folder just replaced must find them in the new shards."""
    stale = [
        entry for entry in offload.entries(model) if Path(entry[offload.FILE]).parent.resolve() == destination.resolve()
    ]
    if stale:
        shards = [destination / name for name in written if name.endswith(names.SUFFIX)]
        homes = {name: str(path) for path in shards for name in files.open_shard(path).specs}
        for entry in stale:
            old = entry[offload.FILE]
            new = homes.get(entry.get("weight_name", ""), old)
            entry[offload.FILE] = offload.BoundPath.of(new, old.opener) if isinstance(old, offload.BoundPath) else new


def _refuse_local_base(model: PreTrainedModel) -> None:
    from ptwm_hf.hub.publishing import refuse_local_base

    refuse_local_base(getattr(model, SETTINGS, {}).get("base_model"))


def _push(model: PreTrainedModel, folder: Path, written: list[str], repo: str, options: dict[str, Any]) -> object:
    from ptwm_hf.hub.publishing import push

    tags = options.get("tags") or []
    tags = [*(model.model_tags or []), *([tags] if isinstance(tags, str) else tags)]
    return push(folder, written, repo, tags, **{key: options[key] for key in _PUSH_OPTIONS if key in options})
