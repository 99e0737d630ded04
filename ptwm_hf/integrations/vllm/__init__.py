"""The vLLM plugin: its entry point, and the patches for which vLLM has no extension point. See docs/vllm.md."""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ptwm_hf.errors import located
from ptwm_hf.integrations import patches

if TYPE_CHECKING:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import SafetensorsFileMetadata
    from vllm.config import VllmConfig

    from ptwm_hf.container.header import Spec

_PLUGIN = f"{__name__}.plugin"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. Importing this package has installed the hooks."""
    patches.require("vllm", patches.LOADING)
    importlib.import_module(_PLUGIN)


def update_config(original: Callable[..., None], config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    """Choose our loader, which neither a quantization method nor a checkpoint can ask vLLM for."""
    original(config, *args, **kwargs)
    if config.model_config and (plugin := sys.modules.get(_PLUGIN)):  # VLLM_PLUGINS may have left it out
        plugin.choose_loader(config)


def register_kernels(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Hide llvmlite, which runs our kernels, from a scan of all modules. In vLLM 0.32 that scan fails on it."""
    hidden = {name: sys.modules.pop(name) for name in ["llvmlite.binding.ffi"] if name in sys.modules}
    try:
        original(*args, **kwargs)
    finally:
        sys.modules.update(hidden)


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
