"""Reads checkpoints on the Hub: whole files through the cache, or byte ranges without it."""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, validate_repo_id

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
_ATTEMPTS = 4


class HubUnreachableError(PtwmError):
    """A file may well exist, but it is not cached, and the Hub is down or downloads are off."""


def is_repo_id(name: str) -> bool:
    """Tell whether `name` could be a Hub id. A bare name of a weight file is not taken for one."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not names.is_weights(name) or "/" in name


@contextlib.contextmanager
def errors_of(repo: str, failure: str = "not a local path, and the Hub request failed") -> Iterator[None]:
    """Turn the client's errors, which run to several lines, into one that names the repo."""
    try:
        yield
    except PtwmError:
        raise
    except GatedRepoError as error:
        raise PtwmError(
            f"{repo}: the repo is gated; ask for access on its page, then run `hf auth login` ({_detail(error)})"
        ) from error
    except RepositoryNotFoundError as error:
        raise PtwmError(f"{repo}: no such file or folder, and no such Hub repo that you may access") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, HfHubHTTPError):
            raise
        if isinstance(error, LocalEntryNotFoundError):
            cause = "downloads are off" if error.__cause__ is None else _detail(error.__cause__)
            raise HubUnreachableError(
                f"{repo}: it is not in the cache, and the Hub cannot be reached ({cause})"
            ) from error
        raise PtwmError(f"{repo}: {failure} ({_detail(error)})") from error


def is_missing_on_hub(error: PtwmError) -> bool:
    """Tell whether the Hub has answered that there is no such repo or commit."""
    cause = error.__cause__
    return isinstance(cause, RepositoryNotFoundError | RevisionNotFoundError) and not isinstance(cause, GatedRepoError)


def _detail(error: BaseException) -> str:
    return getattr(error, "server_message", None) or str(error).strip().partition("\n")[0] or type(error).__name__


def download(repo: str, revision: str | None, weights_only: bool = False) -> tuple[Folder, list[str]]:
    """Download the files of `repo` that a conversion needs, or just its weights. Offline, use the cached ones."""
    with errors_of(repo):
        try:
            info = HfApi().model_info(repo, revision=revision)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except Exception as error:
            try:  # no pattern, or it would miss the files that we skip
                folder = Folder(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
            except LocalEntryNotFoundError as missing:
                if isinstance(error, HfHubHTTPError) and error.response.status_code < 500:  # it has answered
                    raise error from None
                raise missing from error
            return folder, _needed_files(folder.names(), weights_only)
        files = _needed_files([file.rfilename for file in info.siblings or []], weights_only)
        if not any(map(names.is_weights, files)):
            raise PtwmError(f"{repo}: it has no weights; expected *.safetensors or pytorch_model.bin")
        # By the revision's name, which the cache then knows offline.
        folder = Folder(snapshot_download(repo, revision=revision, allow_patterns=list(map(glob.escape, files))))
        if folder.path.name != info.sha:  # a commit has landed meanwhile
            folder = Folder(snapshot_download(repo, revision=info.sha, allow_patterns=list(map(glob.escape, files))))
        return folder, files


def _needed_files(files: list[str], weights_only: bool) -> list[str]:
    """Choose the files to download: one format of each model's weights, and no other runtime's."""
    chosen = names.chosen_entries(files)

    def is_needed(name: str) -> bool:
        if names.is_weights(name):
            return names.is_safetensors(name) or not names.is_safetensors(chosen.get(names.family(name), name))
        return not (weights_only or name.endswith(_OTHER_WEIGHTS) or name.startswith(_OTHER_RUNTIMES))

    return [inside_name(name) for name in files if is_needed(name)]


class CachedRepo(Tree):
    """A repo whose files are each downloaded when they are asked for. The first one fixes the commit for the rest."""

    def __init__(self, repo: str, revision: str | None, options: Mapping[str, Any]) -> None:
        self.repo, self.revision, self._options, self.label = repo, revision, dict(options), repo

    def find(self, name: str) -> Source | None:
        with errors_of(self.repo):
            try:
                path = Path(hf_hub_download(self.repo, name, revision=self.revision, **self._options))
            except RemoteEntryNotFoundError:
                return None
        self.revision = path.parents[name.count("/")].name
        return FileSource(path)

    def first(self, names: Iterable[str]) -> str | None:
        """Return the first of `names` that the repo has. Without the Hub, return the first that is cached."""
        cache = self._options.get("cache_dir")
        is_commit, unreachable = bool(re.fullmatch("[0-9a-f]{40}", self.revision or "")), None
        for name in names:
            cached = try_to_load_from_cache(self.repo, name, cache, self.revision)  # a path, a mark of absence, or None
            is_cached = isinstance(cached, str)
            is_known_absent = is_commit and cached is not None and not is_cached  # a branch may have gained it since
            if is_cached or not (unreachable or is_known_absent):
                try:
                    if self.find(name):
                        return name
                except HubUnreachableError as error:
                    unreachable = error
        if unreachable:
            raise unreachable
        return None


class RemoteRepo(Tree):
    """A repo whose files are read by range requests, so looking at a header downloads only the header."""

    def __init__(self, repo: str, revision: str | None, token: bool | str | None = None) -> None:
        self.label, self._token = repo, token
        with errors_of(repo):
            info = HfApi().model_info(repo, revision=revision, files_metadata=True, token=token)
        self._commit, self._sizes = info.sha, {file.rfilename: file.size for file in info.siblings or []}

    @classmethod
    def of_safetensors(cls, repo: str, revision: str | None) -> "RemoteRepo | None":
        """Open the repo, unless its weights have to be downloaded after all: offline, or if they have no headers."""
        if constants.HF_HUB_OFFLINE:
            return None
        remote = cls(repo, revision)
        weights = filter(names.is_weights, _needed_files(remote.names(), weights_only=True))
        return remote if all(map(names.is_safetensors, weights)) else None

    def names(self) -> list[str]:
        return sorted(self._sizes)

    def find(self, name: str) -> Source | None:
        if name not in self._sizes:
            return None
        return _RemoteFile(self.label, name, self._commit, self._sizes[name], self._token)


class _RemoteFile(Source):
    """A file on the Hub that is read by range requests."""

    def __init__(
        self, repo: str, name: str, commit: str | None, size: int | None, token: bool | str | None = None
    ) -> None:
        self._token = token
        self.name, self._url = f"{repo}/{name}", hf_hub_url(repo, name, revision=commit)
        with errors_of(self.name):
            self.size = (get_hf_file_metadata(self._url, token=token).size or 0) if size is None else size

    def read_into(self, start: int, out: np.ndarray, engine: Engine | None = None) -> None:
        if not len(out):
            return
        with errors_of(self.name, "the Hub request failed"):
            for attempts_left in reversed(range(_ATTEMPTS)):
                # The client tries again until an answer begins; one that then breaks off is asked for here.
                with self._request(start, len(out)) as response:
                    hf_raise_for_status(response)
                    try:
                        return _receive(response.iter_bytes(), 0 if response.status_code == 206 else start, out)
                    except Exception:
                        if not attempts_left:
                            raise

    def _request(self, start: int, size: int) -> contextlib.AbstractContextManager[Any]:
        headers = build_hf_headers(token=self._token) | {
            "Range": f"bytes={start}-{start + size - 1}",
            "Accept-Encoding": "identity",
        }
        return http_stream_backoff("GET", self._url, headers=headers, timeout=60)


def _receive(pieces: Iterator[bytes], skipped: int, out: np.ndarray) -> None:
    """Fill `out` from an answer, less its first `skipped` bytes. A mirror may ignore the range, and send it all."""
    at = -skipped  # where in `out` the next piece begins
    for piece in pieces:
        wanted = piece[max(-at, 0) : len(out) - at]
        out[max(at, 0) :][: len(wanted)] = np.frombuffer(wanted, np.uint8)
        at += len(piece)
        if at >= len(out):
            return
    raise ConnectionError("its answer ended early")
