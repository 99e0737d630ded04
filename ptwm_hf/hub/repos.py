"""Reads checkpoints on the Hub: whole files through the cache, or byte ranges without it."""

import contextlib
import glob
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.tree import Folder, Tree
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.container.manifest import inside_name
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.errors import PtwmError

# Weights for other runtimes, which a safetensors checkpoint does not need.
_OTHER_WEIGHTS = (
    ".bin", ".ckpt", ".gguf", ".h5", ".mlmodel", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pb", ".pt", ".pth",
    ".tflite", ".h5.index.json", ".msgpack.index.json", ".bin.index.json",
)  # fmt: skip
_OTHER_RUNTIMES = ("coreml/", "onnx/", "openvino/", "runs/")


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not names.is_weights(name) or "/" in name


def is_downloaded(path: str) -> bool:
    """Whether a file lies in the Hub cache, or in a folder that `hf download --local-dir` filled."""
    for form in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
        for folder in form.parents:
            if folder.name in ("snapshots", "blobs") and folder.parent.name.startswith("models--"):
                return True
            if os.path.exists(folder / ".cache/huggingface/download" / f"{form.relative_to(folder)}.metadata"):
                return True
    return False


@contextlib.contextmanager
def errors_of(repo: str, failure: str = "not a local path, and the Hub request failed") -> Iterator[None]:
    """Turn the client's errors, which run to several lines, into one that names the repo."""
    try:
        yield
    except PtwmError:
        raise
    except RepositoryNotFoundError as error:
        raise PtwmError(f"{repo}: no such file or folder, and no such Hub repo that you may access") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, HfHubHTTPError):
            raise
        detail = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        raise PtwmError(f"{repo}: {failure} ({detail})") from error


def download(repo: str, revision: str | None, weights_only: bool = False) -> tuple[Folder, list[str]]:
    """The files of `repo` that a conversion needs, or just its weights."""
    with errors_of(repo):
        if constants.HF_HUB_OFFLINE:
            folder = Folder(snapshot_download(repo, revision=revision, local_files_only=True))
            return folder, _needed(folder.names(), weights_only)
        info = HfApi().model_info(repo, revision=revision)
        files = _needed([inside_name(file.rfilename) for file in info.siblings or []], weights_only)
        if not any(map(names.is_weights, files)):
            raise PtwmError(f"{repo}: it has no weights; expected *.safetensors or pytorch_model.bin")
        return Folder(snapshot_download(repo, revision=info.sha, allow_patterns=list(map(glob.escape, files)))), files


def _needed(files: list[str], weights_only: bool) -> list[str]:
    with_safetensors = {posixpath.dirname(name) for name in files if names.is_safetensors(name)}

    def is_needed(name: str) -> bool:
        if names.is_weights(name):
            return names.is_safetensors(name) or posixpath.dirname(name) not in with_safetensors
        return not (weights_only or name.endswith(_OTHER_WEIGHTS) or name.startswith(_OTHER_RUNTIMES))

    return [name for name in files if is_needed(name)]


class CachedRepo(Tree):
    """Each file is downloaded when it is asked for. The first one fixes the commit for the rest."""

    def __init__(self, repo: str, revision: str | None, options: dict[str, Any]) -> None:
        self.repo, self.revision, self._options, self.label = repo, revision, options, repo

    def find(self, name: str) -> Source | None:
        with errors_of(self.repo):
            try:
                path = Path(hf_hub_download(self.repo, name, revision=self.revision, **self._options))
            except EntryNotFoundError:  # offline too
                return None
        self.revision = path.parents[name.count("/")].name
        return FileSource(path)


class RemoteRepo(Tree):
    """Files are read by range requests, so looking at a header downloads only the header."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.label = repo
        with errors_of(repo):
            info = HfApi().model_info(repo, revision=revision, files_metadata=True)
        self._commit, self._sizes = info.sha, {file.rfilename: file.size for file in info.siblings or []}

    @classmethod
    def of_safetensors(cls, repo: str, revision: str | None) -> "RemoteRepo | None":
        """None if the weights have to be downloaded after all: offline, or in a format without a header."""
        remote = None if constants.HF_HUB_OFFLINE else cls(repo, revision)
        weights = list(filter(names.is_weights, _needed(remote.names(), True))) if remote else []
        return remote if all(map(names.is_safetensors, weights)) else None

    def names(self) -> list[str]:
        return sorted(self._sizes)

    def find(self, name: str) -> Source | None:
        if name not in self._sizes:
            return None
        return _RemoteFile(self.label, name, self._commit, self._sizes[name])


class _RemoteFile(Source):
    def __init__(self, repo: str, name: str, commit: str | None, size: int | None) -> None:
        self.name, self._url = f"{repo}/{name}", hf_hub_url(repo, name, revision=commit)
        with errors_of(self.name):
            self.size = (get_hf_file_metadata(self._url).size or 0) if size is None else size

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        if not len(out):
            return
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + len(out) - 1}", "Accept-Encoding": "identity"}
        with errors_of(self.name), get_session().stream("GET", self._url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            at = 0 if response.status_code == 206 else -start  # a mirror may ignore the range
            for piece in response.iter_bytes():
                wanted = piece[max(-at, 0) : len(out) - at]
                out[max(at, 0) :][: len(wanted)] = np.frombuffer(wanted, np.uint8)
                at += len(piece)
                if at >= len(out):
                    return
        raise PtwmError("the Hub's answer ended early")
