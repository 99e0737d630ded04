"""The vLLM plugin. Its default loader reads through safetensors, and so needs nothing here; its others do not."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from ptwm_hf.container.marks import is_marked
from ptwm_hf.errors import UnsupportedFormatError, located
from ptwm_hf.integrations import patches

if TYPE_CHECKING:
    import torch
    from huggingface_hub import HfApi
    from huggingface_hub.utils import SafetensorsFileMetadata

    from ptwm_hf.container.header import Spec

    Weights = Iterator[tuple[str, torch.Tensor]]


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. Importing this package has installed the hooks."""
    patches.require("vllm", patches.LOADING)


def raw_weights(original: Callable[..., Weights], hf_weights_files: list[str], *args: Any, **kwargs: Any) -> Weights:
    for path in filter(is_marked, hf_weights_files):
        _refuse(path)
    return _without_blobs(original(hf_weights_files, *args, **kwargs), hf_weights_files)


def weights_by_path(
    original: Callable[..., Weights],
    hf_weights_files: list[str],
    use_tqdm_on_load: bool,
    safetensors_load_strategy: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Weights:
    """The eager strategy gives safetensors a file's bytes alone, which tell of neither its index nor its base."""
    is_blind = safetensors_load_strategy == "eager" and any(map(is_marked, hf_weights_files))
    strategy = "lazy" if is_blind else safetensors_load_strategy
    return original(hf_weights_files, use_tqdm_on_load, strategy, *args, **kwargs)


def load_by_modelexpress(
    original: Callable[..., torch.nn.Module],
    loader: object,
    vllm_config: object,
    model_config: Any,
    *args: Any,
    **kwargs: Any,
) -> torch.nn.Module:
    """Another package does its reading, so only the config can tell."""
    from ptwm_hf.checkpoint import guard

    if guard.is_guard(getattr(model_config.hf_config, guard.KEY, None)):
        _refuse(model_config.model)
    return original(loader, vllm_config, model_config, *args, **kwargs)


def local_header(
    original: Callable[..., dict[str, Any]], path: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """vLLM takes the model's dtype, and which layers are quantized, from headers. There a blob is uint8."""
    header = original(path, *args, **kwargs)
    for name, spec in _blobs(header.get("__metadata__") or {}, path).items():
        header[name] |= {"dtype": spec.tag, "shape": list(spec.file_shape)}
    return header


def remote_header(
    original: Callable[..., SafetensorsFileMetadata], api: HfApi, repo_id: str, *args: Any, **kwargs: Any
) -> SafetensorsFileMetadata:
    header = original(api, repo_id, *args, **kwargs)
    true = {
        name: dataclasses.replace(header.tensors[name], dtype=spec.tag, shape=list(spec.file_shape))  # type: ignore[arg-type]
        for name, spec in _blobs(header.metadata, repo_id).items()
    }
    return dataclasses.replace(header, tensors=header.tensors | true) if true else header


def _blobs(metadata: Mapping[str, str], file: object) -> dict[str, Spec]:
    from ptwm_hf.container import manifest

    with located(file):
        return manifest.parse_vectors(metadata[manifest.VECTORS]) if manifest.VECTORS in metadata else {}


def _without_blobs(weights: Weights, files: list[str]) -> Weights:
    """Files in object storage cannot be looked at beforehand."""
    import torch

    from ptwm_hf.codec.blob import FOREIGN_MAGIC, MAGIC

    for name, tensor in weights:
        is_bytes = tensor.dtype == torch.uint8 and tensor.dim() == 1
        if is_bytes and bytes(tensor[:8].tolist()).startswith((MAGIC, FOREIGN_MAGIC)):
            _refuse(f"{os.path.dirname(files[0])}: tensor {name!r}")
        yield name, tensor


def _refuse(where: str) -> NoReturn:
    raise UnsupportedFormatError(
        f"{where}: it is compressed with ptwm, and this loader of vLLM would take its compressed bytes for weights; "
        "use --load-format safetensors on a folder or Hub id, or convert it with `ptwm-hf decompress`"
    )
