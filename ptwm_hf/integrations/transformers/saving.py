"""Handlers for `save_pretrained` and `push_to_hub`, which gain a `compress=` argument."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed

from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.integrations import configs, saving
from ptwm_hf.integrations.patches import SAVING, require
from ptwm_hf.save_settings import SaveSettings, saves_compressed

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from transformers import PreTrainedModel

    from ptwm_hf.hub.publishing import Push
    from ptwm_hf.save_settings import Compress


def save_pretrained(
    original: Callable[..., None], model: PreTrainedModel, *args: Any, compress: Compress = None, **kwargs: Any
) -> None:
    """Save the model as `compress` says, or else as its own settings do."""
    save = saving.ModelSave(original, model, args, kwargs, compress, "model")
    # An adapter is small, and stock PEFT has to read it; a distributed checkpoint is torch's own format.
    if _has_adapter(model) or save.arguments.get("distributed_checkpoint"):
        if compress:
            raise ValueError("compress= applies to whole models, not to adapters or distributed checkpoints")
        return original(model, *args, **kwargs)
    if save.can_be_left_to_library():
        return original(model, *args, **kwargs)
    if save.settings.recipe:
        require("transformers", SAVING)

    if not _is_writing_rank(model, save.arguments.get("is_main_process", True)):
        save.run_without_writing()
    elif save.arguments.get("push_to_hub"):
        _write_and_push(model, save)
    else:
        save.write(model.num_parameters())
    if save.has_settings and _is_spread_over_ranks(model):
        torch.distributed.barrier()  # transformers' own comes before the files are in place
    return None


def push_to_hub(
    original: Callable[..., object], model: PreTrainedModel, *args: Any, compress: Compress = None, **kwargs: Any
) -> object:
    """Save the model to a temporary folder as `save_pretrained` would, and push that."""
    settings = SaveSettings.of(model, compress, kwargs.get("token"))
    if (compress is None and not saves_compressed(model)) or (_has_adapter(model) and not compress):
        return original(model, *args, **kwargs)
    options = _arguments_by_name(original, model, *args, **kwargs)
    max_shard_size = options.pop("max_shard_size", None) or "50GB"
    push = _begin_push(model, settings, options)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, compress=compress, max_shard_size=max_shard_size, token=options.get("token"))
        written = Folder(folder).names()
        return _upload(push, Path(folder), written) if written else None


def upload_plain(
    original: Callable[..., object], model: PreTrainedModel, working_dir: str, repo_id: str, *args: Any, **kwargs: Any
) -> object:
    """Take over a plain push to a repo that has compressed weights, and remove them.

    Otherwise they would stay there without their guard, and could be loaded instead of the new ones.
    """
    options = _arguments_by_name(original, model, working_dir, repo_id, *args, **kwargs)
    folder, times_before = Path(options.pop("working_dir")), options.pop("files_timestamps")
    written = [name for name in os.listdir(folder) if os.path.getmtime(folder / name) > times_before.get(name, 0)]
    replaces_compressed = any(map(names.is_main, written)) and configs.has_guard(
        configs.read_from_repo(repo_id, names.CONFIG, options.get("revision"), options.get("token"))
    )
    if not replaces_compressed:
        return original(model, working_dir, repo_id, *args, **kwargs)
    files = [name for name in Folder(folder).names() if name.partition("/")[0] in written]
    return _upload(_begin_push(model, SaveSettings(None), options), folder, files)


def _write_and_push(model: PreTrainedModel, save: saving.ModelSave) -> None:
    """Serve `save_pretrained(push_to_hub=True)`: create the repo, save, and upload."""
    options = {"repo_id": os.path.basename(os.path.abspath(save.destination)), "token": save.arguments.get("token")}
    push = _begin_push(model, save.settings, options | save.arguments.get("kwargs", {}))
    written = save.write(model.num_parameters())
    _upload(push, save.destination, written)
    card = save.destination / "README.md"
    if not card.exists():
        card.write_text(push.card, encoding="utf-8")


def _begin_push(model: PreTrainedModel, settings: SaveSettings, options: dict[str, Any]) -> Push:
    """Create the repo, with transformers' user agent and the model's tags."""
    import huggingface_hub
    import transformers

    tags = options.get("tags") or []
    if isinstance(tags, str):
        tags = [tags]
    api = huggingface_hub.HfApi(library_name="transformers", library_version=transformers.__version__)
    return saving.begin_push(model, [settings], options | {"tags": [*(model.model_tags or []), *tags]}, api)


def _upload(push: Push, folder: Path, written: list[str]) -> CommitInfo:
    from transformers.utils.hub import create_and_tag_model_card

    return push.upload(folder, written, lambda: create_and_tag_model_card(push.repo, token=push.token).content)


def _arguments_by_name(method: Callable[..., object], /, *args: object, **kwargs: object) -> dict[str, Any]:
    """Return the arguments of a call of `method`, without its `self`."""
    _self, *arguments = inspect.signature(method).bind(*args, **kwargs).arguments.items()
    return dict(arguments)


def _has_adapter(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def _is_spread_over_ranks(model: PreTrainedModel) -> bool:
    """Tell whether the model's weights are spread over ranks, all of which therefore call `save_pretrained`."""
    config = getattr(model.config, "distributed_config", None)
    sizes = [getattr(config, name, None) for name in ("tp_size", "dp_size", "ep_size")]
    sizes.append(getattr(model, "_tp_size", None))
    return any(isinstance(size, int) and size > 1 for size in sizes) and torch.distributed.is_initialized()


def _is_writing_rank(model: PreTrainedModel, is_main_process: bool) -> bool:
    """Tell whether this process is the one that writes the files."""
    if hasattr(model, "should_save_on_this_rank"):
        return bool(model.should_save_on_this_rank(is_main_process))
    if _is_spread_over_ranks(model):
        return is_main_process and torch.distributed.get_rank() == 0
    return is_main_process
