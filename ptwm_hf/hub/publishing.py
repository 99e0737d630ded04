"""Pushes a checkpoint to the Hub, with a section in its model card that says how it is compressed and loaded.

A push is one commit, so if the upload fails, the repo is unchanged, and the local save is kept. A README.md in the
folder is uploaded only to a repo that has none.
"""

import contextlib
import json
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import HfHubHTTPError

from ptwm_hf.checkpoint import discovery, guard, names
from ptwm_hf.checkpoint.staging import Watch
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.container.marks import has_mark
from ptwm_hf.container.shard import Shard, real_bits
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, UnsupportedFormatError
from ptwm_hf.hub import bases, repos

CARD = "README.md"
TAG = "ptwm"
_START, _END = "<!-- ptwm:start -->", "<!-- ptwm:end -->"
_SECTION = re.compile(f"{_START}.*?{_END}", re.DOTALL)


def refuse_local_base(base: str | None) -> None:
    """Raise if a save that is to be pushed would take its differences from a local path."""
    if base and os.path.exists(os.path.expanduser(base)):
        raise PtwmError(
            f"cannot push: the base model {base} is only a local folder; push it first, and give its Hub id as the base"
        )


def refuse_local_bases(shards: Mapping[str, Shard]) -> None:
    """Raise if one of these files is a difference from a local path, whether or not anything is there now."""
    for name, shard in shards.items():
        if shard.manifest and shard.manifest.base and shard.manifest.base.path:
            raise PtwmError(
                f"cannot push {name}: its base model {shard.manifest.base} is only a local folder; "
                "write it whole with `ptwm-hf compress SRC DST`, or push the base first and give its Hub id"
            )


def compressed_shards(tree: Tree, files: Iterable[str]) -> dict[str, Shard]:
    """Open those of `files` that ptwm_hf has compressed, and return them by name. Only headers are read."""
    shards, opener = {}, bases.opener()
    for name in files:
        with contextlib.suppress(CorruptCheckpointError, UnsupportedFormatError):  # which nobody loads
            source = tree.find(name) if name.endswith(names.SUFFIX) else None
            if source and has_mark(source.read(0, min(source.size, 4096)).tobytes()):
                shards[name] = opener.shard(source)
    return {name: shard for name, shard in shards.items() if shard.manifest}


class Push:
    """One push. Making it creates the repo, so that a bad token or argument shows before the work of saving.

    Every argument that is not about the commit goes to `create_repo`, as in transformers.
    """

    def __init__(
        self,
        repo_id: str,
        api: HfApi | None = None,
        *,
        commit_message: str | None = None,
        commit_description: str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        tags: str | Sequence[str] | None = None,
        token: bool | str | None = None,
        **repo_options: Any,
    ) -> None:
        self._api, self.token = api or HfApi(), token
        self.repo = self._api.create_repo(repo_id, token=token, exist_ok=True, **repo_options).repo_id
        self._message, self._description = commit_message or "Upload model", commit_description
        self._revision, self._create_pr = revision, create_pr
        self._tags = [tags] if isinstance(tags, str) else list(tags or ())
        self.card = ""  # as it was pushed

    def upload(
        self, folder: Path, files: Sequence[str], first_card: Callable[[], str] = str, replaces_card: bool = False
    ) -> CommitInfo:
        """Upload `files`, remove the weight files that they supersede, and update the model card.

        `first_card` gives the card to start from, if neither the repo nor `files` has one. If both have, the repo's
        is kept, unless `replaces_card`.
        """
        watch = Watch.of_files(folder, list(files))
        discovery.open_all(Folder(folder), list(files), bases.opener())  # which refuses a broken checkpoint
        shards = compressed_shards(Folder(folder), files)
        refuse_local_bases(shards)
        self._create_branch()
        target: dict[str, Any] = {"token": self.token, "revision": self._revision, "create_pr": self._create_pr}
        added = [CommitOperationAdd(name, folder / name) for name in files if name != CARD]
        with watch.checking():
            self._api.preupload_lfs_files(self.repo, added, **target)

        # The repo is read only now, so that what has landed during the upload counts.
        repo_info = self._api.model_info(self.repo, revision=self._revision, token=self.token)
        existing = [file.rfilename for file in repo_info.siblings or []]
        if CARD in files and (replaces_card or CARD not in existing):
            text = decode_card((folder / CARD).read_bytes())
        elif CARD in existing:
            text = decode_card(self._read(CARD, repo_info.sha))
        else:
            text = first_card()
        superseded = names.superseded(existing, files)
        staying = set(existing).difference(files, superseded)
        # The card and the guards speak for the whole repo, such as a pipeline of which this is one component.
        weights = sorted(filter(_counts_for_card, staying))
        others = compressed_shards(repos.RemoteRepo(self.repo, repo_info.sha, self.token), weights) if weights else {}
        self.card = updated_card(text, self.repo, shards | others, self._tags, auto_class(folder))
        added = [_with_guard_if_needed(operation, folder, others) for operation in added]
        removed = [CommitOperationDelete(name, is_folder=False) for name in superseded]
        return self._api.create_commit(
            self.repo,
            [*added, CommitOperationAdd(CARD, self.card.encode()), *removed],
            commit_message=self._message,
            commit_description=self._description,
            **target,
        )

    def _read(self, name: str, commit: str | None) -> bytes:
        return Path(self._api.hf_hub_download(self.repo, name, revision=commit, token=self.token)).read_bytes()

    def _create_branch(self) -> None:
        """Create the branch that is pushed to, unless it is the main one or a pull request's."""
        if self._revision is None or self._revision.startswith("refs/pr"):
            return
        try:
            self._api.create_branch(self.repo, branch=self._revision, token=self.token, exist_ok=True)
        except HfHubHTTPError as error:
            if error.response.status_code != 403 or not self._create_pr:  # a stranger may still open a pull request
                raise


def _counts_for_card(name: str) -> bool:
    """Tell whether a file holds the weights of the repo's model, and not of a checkpoint that Trainer pushed."""
    return name.endswith(names.SUFFIX) and not re.match(r"(last-checkpoint|checkpoint-\d+)/", name)


def _with_guard_if_needed(operation: CommitOperationAdd, folder: Path, staying: Iterable[str]) -> CommitOperationAdd:
    """Add the guard to a pushed config if the repo has compressed weights, `staying`, of another variant beside it."""
    name = operation.path_in_repo
    if posixpath.basename(name) == names.CONFIG and any(
        names.is_main(file) and posixpath.dirname(file) == posixpath.dirname(name) for file in staying
    ):
        return CommitOperationAdd(name, guard.add((folder / name).read_bytes()))
    return operation


def auto_class(folder: Path) -> str | None:
    """Return the class to show in the card's example, if this is a transformers checkpoint."""
    config = json.loads((folder / names.CONFIG).read_bytes()) if (folder / names.CONFIG).is_file() else {}
    if "model_type" not in config:
        return None
    architecture = str(config.get("architectures"))
    return "AutoModelForCausalLM" if "CausalLM" in architecture or "LMHead" in architecture else "AutoModel"


# The model card


def decode_card(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")


def has_card_section(text: str) -> bool:
    return bool(_SECTION.search(text))


def updated_card(text: str, repo: str, shards: Mapping[str, Shard], tags: Sequence[str], auto_class: str | None) -> str:
    """Return the card `text` with our section and tag, or without them if there are no `shards`.

    Those are all the compressed files that the card speaks for, by their names.
    """
    with_metadata = text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}"
    card = ModelCard(with_metadata, ignore_metadata_errors=True)
    section = _card_section(repo, shards, auto_class) if shards else ""
    own_tags = card.data.get("tags") or []
    if isinstance(own_tags, str):
        own_tags = [own_tags]
    all_tags = list(dict.fromkeys([*own_tags, *tags, TAG]))
    if not section:
        all_tags.remove(TAG)
    card.data["tags"] = all_tags or None
    if auto_class and not text:
        card.data["library_name"] = "transformers"
    if has_card_section(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text, count=1)
    elif section:
        card.text = f"{card.text}\n{section}\n" if card.text.endswith("\n") else f"{card.text}\n\n{section}\n"
    return card.content


def _card_section(repo: str, shards: Mapping[str, Shard], auto_class: str | None) -> str:
    """Write our section of the model card."""
    files, manifests = shards.values(), [shard.manifest for shard in shards.values() if shard.manifest]
    plain, stored = sum(shard.plain_size for shard in files), sum(shard.source.size for shard in files)
    parameters = sum(math.prod(spec.file_shape) for shard in files for spec in shard.specs.values())
    methods = _as_code(manifest.recipe.method for manifest in manifests)
    base_models = _as_code(str(manifest.base) for manifest in manifests if manifest.base)
    base = f" It stores only the difference from {base_models}, which is fetched on load." if base_models else ""
    load = f'from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained("{repo}")'
    return f"""{_START}
## Compressed with ptwm

The weights are compressed with ptwm-hf, method {methods}. {_sentence_on_loss(shards)}{base}

| Parameters | Plain size | Compressed size | Ratio |
|---|---|---|---|
| {parameters:,} | {plain / 1e6:,.2f} MB | {stored / 1e6:,.2f} MB | {stored / max(plain, 1):.3f} |

Install ptwm-hf, and import it before loading:

```python
import ptwm_hf
{load if auto_class else "# then load the model as usual"}
```

`ptwm-hf decompress {repo} FOLDER` writes plain safetensors for other tools.
{_END}"""


def _sentence_on_loss(shards: Mapping[str, Shard]) -> str:
    """Say whether the weights are exact. If only some were rounded, or not all in one way, say which."""
    rounded: dict[str, set[str]] = {}  # the families of weights, by how they were rounded
    for name, shard in shards.items():
        if shard.manifest and (recipe := shard.manifest.recipe).lossy:
            how = f"`{recipe.lossy}`{recipe.rounding.removeprefix(recipe.lossy)}"
            rounded.setdefault(how, set()).add(names.family(name))
    if not rounded:
        return "It is lossless: the weights load bit for bit."
    size = f"The rounded files take {real_bits(shards.values()):.2f} bits a parameter."
    if list(rounded.values()) == [set(map(names.family, shards))]:
        return f"**Lossy:** matrices were rounded ({next(iter(rounded))}). {size}"
    parts = [f"in {_as_code(families)} ({how})" for how, families in sorted(rounded.items())]
    return f"**Lossy:** matrices were rounded {' and '.join(parts)}. {size}"


def _as_code(texts: Iterable[str]) -> str:
    """List each text once, as code. A file's name may hold anything, so what could be markup becomes a "?"."""
    return ", ".join(f"`{text}`" for text in sorted({re.sub(r"[^\w ./@-]", "?", text) for text in texts}))
