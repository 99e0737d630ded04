"""Handlers for `save_pretrained` and `push_to_hub`, which gain a `compress=` argument."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed

from ptwm_hf.api.kept import saves_compressed
from ptwm_hf.api.settings import Settings
from ptwm_hf.checkpoint import guard, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.integrations import writing
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import COMPRESS
from ptwm_hf.integrations.transformers import GUARDING, MODELING, PUSHING, SAVING, configs

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from transformers import PreTrainedModel

    from ptwm_hf.api.settings import Compress
    from ptwm_hf.hub.publishing import Push


def _is_asked(model: PreTrainedModel, /, *args: object, **kwargs: object) -> bool:
    return bool(kwargs.get("compress", saves_compressed(model)))


@patch(MODELING, "PreTrainedModel.save_pretrained", SAVING, uses=("save_directory", "push_to_hub"), asked_by=_is_asked)
def save_pretrained(
    original: Callable[..., None], model: PreTrainedModel, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given, destination = call.arguments, Path(call.arguments["save_directory"]).expanduser()
    # An adapter is small, and stock PEFT has to read it; a distributed checkpoint is torch's own format.
    if getattr(model, "_hf_peft_config_loaded", False) or given.get("distributed_checkpoint"):
        if compress:
            raise ValueError("compress= applies to whole models, not to adapters or distributed checkpoints")
        return original(model, *args, **kwargs)
    compress = COMPRESS.get() if compress is None else compress
    settings = Settings.of(model, compress, given.get("token"))
    is_ours = compress is not None or saves_compressed(model)
    if not is_ours and not writing.needs_staging(destination, model):
        return original(model, *args, **kwargs)
    if settings.recipe:
        SAVING.require()
    is_pushed, given["push_to_hub"] = given.get("push_to_hub"), False

    def run(folder: Path | str) -> None:
        given["save_directory"] = str(folder)
        original(*call.args, **call.kwargs)

    if _is_writer(model, given.get("is_main_process", True)):
        options = {"repo_id": os.path.basename(os.path.abspath(destination)), "token": given.get("token")}
        push = _begin_push(model, settings, options | given.get("kwargs", {})) if is_pushed else None
        family = ".".join(filter(None, ["model", given.get("variant")]))
        written = writing.save(model, destination, family, run, settings, model.num_parameters())
        if push:
            _upload(push, destination, written)
            if not (destination / "README.md").exists():
                (destination / "README.md").write_text(push.card, encoding="utf-8")
    else:
        with tempfile.TemporaryDirectory() as nowhere:  # it still has to take part in gathering the weights
            run(nowhere)
    if is_ours and _is_sharded(model):
        torch.distributed.barrier()  # transformers' own comes before the files are in place
    return None


@patch(MODELING, "PreTrainedModel.push_to_hub", PUSHING, uses=("repo_id",), asked_by=_is_asked)
def push_to_hub(
    original: Callable[..., object], model: PreTrainedModel, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    settings = Settings.of(model, compress, kwargs.get("token"))
    is_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if (compress is None and not saves_compressed(model)) or (is_adapter and not compress):
        return original(model, *args, **kwargs)
    _, *given = inspect.signature(original).bind(model, *args, **kwargs).arguments.items()
    options = dict(given)
    saving = {"max_shard_size": options.pop("max_shard_size", None) or "50GB", "token": options.get("token")}
    push = _begin_push(model, settings, options)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, compress=compress, **saving)
        written = Folder(folder).names()
        return _upload(push, Path(folder), written) if written else None


@patch(MODELING, "PreTrainedModel._upload_modified_files", GUARDING, uses=("files_timestamps",))
def upload_plain(
    original: Callable[..., object], model: PreTrainedModel, working_dir: str, repo_id: str, *args: Any, **kwargs: Any
) -> object:
    """transformers' own push, unless the repo has compressed weights: they would stay, unguarded, and could win."""
    options = dict(
        list(inspect.signature(original).bind(model, working_dir, repo_id, *args, **kwargs).arguments.items())[2:]
    )
    folder, before = Path(working_dir), options.pop("files_timestamps")
    written = [name for name in os.listdir(folder) if os.path.getmtime(folder / name) > before.get(name, 0)]
    config = (
        configs.config_of(repo_id, options.get("revision"), options.get("token"))
        if any(map(names.is_main, written))
        else None
    )
    if guard.OPENING.encode() not in (config or b""):
        return original(model, working_dir, repo_id, *args, **kwargs)
    files = [name for name in Folder(folder).names() if name.partition("/")[0] in written]
    return _upload(_begin_push(model, Settings(None), options), folder, files)


def _begin_push(model: PreTrainedModel, settings: Settings, options: dict[str, Any]) -> Push:
    import huggingface_hub
    import transformers

    from ptwm_hf.hub.publishing import Push, refuse_local_base

    if settings.recipe:
        refuse_local_base(settings.base_model)
    tags, name = options.get("tags") or [], type(model).__name__
    tags = [*(model.model_tags or []), *([tags] if isinstance(tags, str) else tags)]
    message = options.get("commit_message") or f"Upload {'model' if 'Model' in name else name}"
    api = huggingface_hub.HfApi(library_name="transformers", library_version=transformers.__version__)
    options = options | {"tags": tags, "commit_message": message}
    return Push(api=api, **options)


def _upload(push: Push, folder: Path, written: list[str]) -> CommitInfo:
    from transformers.utils.hub import create_and_tag_model_card

    return push.upload(folder, written, lambda: create_and_tag_model_card(push.repo, token=push.token).content)


def _is_sharded(model: PreTrainedModel) -> bool:
    """Whether the model's weights are spread over ranks, all of which therefore call `save_pretrained`."""
    layout = getattr(model.config, "distributed_config", None)
    sizes = [getattr(model, "_tp_size", None), *(getattr(layout, f"{kind}_size", None) for kind in ("tp", "dp", "ep"))]
    return any(isinstance(size, int) and size > 1 for size in sizes) and torch.distributed.is_initialized()


def _is_writer(model: PreTrainedModel, is_main_process: bool) -> bool:
    if hasattr(model, "should_save_on_this_rank"):
        return bool(model.should_save_on_this_rank(is_main_process))
    return is_main_process and not (_is_sharded(model) and torch.distributed.get_rank())
