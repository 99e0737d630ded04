"""Pushes a checkpoint to the Hub, as one commit."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError

from ptwm_hf.checkpoint import names, weight_sets
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.errors import PtwmError
from ptwm_hf.hub import bases, card

_CARD = "README.md"


def refuse_local_base(base: str | None) -> None:
    if base and os.path.exists(os.path.expanduser(base)):
        raise PtwmError(
            f"cannot push: the base model {base} is only a local folder; push it first, and give its Hub id as the base"
        )


def push(
    folder: Path,
    files: Sequence[str],
    repo: str,
    tags: Sequence[str] = (),
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
) -> Any:
    """Upload `files`, remove the weight files that they supersede, and update the model card."""
    models = weight_sets.open_all(Folder(folder), list(files), bases.opener())
    api = HfApi(token=token)
    repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
    try:
        before = api.model_info(repo, revision=revision)
    except RevisionNotFoundError:
        before = api.model_info(repo)
        if revision and not create_pr:
            api.create_branch(repo, branch=revision, exist_ok=True)
    existing = [file.rfilename for file in before.siblings or []]

    text = b""
    if _CARD in existing:
        text = Path(api.hf_hub_download(repo, _CARD, revision=before.sha)).read_bytes()
    elif (folder / _CARD).is_file():
        text = (folder / _CARD).read_bytes()
    new_card = card.updated(text.decode("utf-8-sig", "replace"), repo, models, tags, _auto_class(folder))

    operations: list[Any] = [CommitOperationAdd(name, folder / name) for name in files if name != _CARD]
    operations.append(CommitOperationAdd(_CARD, new_card.encode()))
    operations += [CommitOperationDelete(name, is_folder=False) for name in names.superseded(existing, files)]
    return api.create_commit(
        repo,
        operations,
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
        parent_commit=before.sha,  # or the removals and the card could be out of date
    )


def _auto_class(folder: Path) -> str | None:
    """The class to show in the card's example, if this is a transformers checkpoint."""
    config = json.loads((folder / names.CONFIG).read_bytes()) if (folder / names.CONFIG).is_file() else {}
    if "model_type" not in config:
        return None
    architecture = str(config.get("architectures"))
    return "AutoModelForCausalLM" if "CausalLM" in architecture or "LMHead" in architecture else "AutoModel"
