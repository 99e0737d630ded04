"""Keeps the guard in a config that is written without its weights."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError

from ptwm_hf.checkpoint import names
from ptwm_hf.container.marks import is_marked

_USUAL_NAMES = ("model", "diffusion_pytorch_model")


@contextlib.contextmanager
def guarding(config: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    """The path to write `config` to. If the weights beside it are compressed, it moves in later, with the guard.

    So neither a kill nor a link to the old config leaves compressed weights unguarded.
    """
    path = Path(config)
    beside = path.parent.glob(f"*{names.SUFFIX}") if path.name == names.CONFIG else ()
    compressed = [file.name for file in beside if is_marked(file)]
    if not compressed:
        yield config
        return
    from ptwm_hf.checkpoint import guard, staging

    # A file of another name may be the weights, or something else that the user has compressed.
    is_needed = any(name.startswith(_USUAL_NAMES) for name in compressed) or (
        path.is_file() and guard.OPENING.encode() in path.read_bytes()
    )
    if not is_needed:
        yield config
        return
    with staging.replacing(path) as draft:
        yield draft
        draft.write_bytes(guard.add(draft.read_bytes()))


def config_of(repo: str, revision: str | None, token: str | bool | None, name: str = names.CONFIG) -> bytes | None:
    for branch in dict.fromkeys([revision, None]):  # a new branch starts from the main one
        with contextlib.suppress(RevisionNotFoundError):
            try:
                return Path(hf_hub_download(repo, name, revision=branch, token=token)).read_bytes()
            except EntryNotFoundError:
                break
    return None
