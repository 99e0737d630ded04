"""Handlers that load a model straight into compressed weights, and that decode on the target device."""

import inspect
from typing import Any

import torch

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.container.stored import CodedTensor
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.reading import LoadSlice
from ptwm_hf.integrations.state import LOAD
from ptwm_hf.integrations.transformers import FAST_LOADING, FOOTPRINT, KEEPING, LOADER, MODELING


@patch(LOADER, "spawn_materialize", FAST_LOADING)
def schedule(original: Any, thread_pool: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Our tensors are read one at a time, each on all threads; the loader's own threads would compete."""
    return original(None if isinstance(tensor, LoadSlice) else thread_pool, tensor, *args, **kwargs)


@patch(LOADER, "_materialize_copy", KEEPING)
def materialize(original: Any, tensor: Any, device: Any = None, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Where transformers reads a tensor."""
    if not isinstance(tensor, LoadSlice):
        return original(tensor, device, dtype, *args, **kwargs)
    stored, load, target = tensor.stored, tensor.load, CPU if device is None else torch.device(device)
    is_adoptable = target.type != "meta" and dtype in (None, dtype_of(stored.spec.element))
    if load.config and load.keeps_compressed and is_adoptable and isinstance(stored, CodedTensor):
        from ptwm_hf import nn
        from ptwm_hf.tensor.payloads import forms, transfer

        blob = stored.load_blob()
        if forms.is_quick(blob):
            with stored.located:
                return nn.adopt(transfer.moved(forms.of_blob(blob), target), load.config.fused)
    return original(tensor if target.type == "cpu" else tensor.whole(target), device, dtype, *args, **kwargs)


@patch(LOADER, "set_param_for_module", KEEPING, uses=("model", "target_name", "param_value"))
def set_parameter(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Where transformers puts a finished tensor, after any renaming and fusing, into the model."""
    load = LOAD.get()
    if not (load and load.config and load.keeps_compressed):
        return original(*args, **kwargs)
    from ptwm_hf import nn

    call = inspect.signature(original).bind(*args, **kwargs)
    model, name, value = (call.arguments[key] for key in ("model", "target_name", "param_value"))
    kept = is_kept(model, name, value, load.config)
    call.arguments["param_value"] = nn.compressed(value, load.config.fused) if kept else nn.plain(value)
    if getattr(call.arguments.get("hf_quantizer"), "quantization_config", None) is load.config:
        call.arguments["hf_quantizer"] = None  # with one, some releases skip their check of the shape
    return original(*call.args, **call.kwargs)


def is_kept(model: Any, name: str, tensor: torch.Tensor, config: Any) -> bool:
    """Floating matrices are kept compressed. Vectors are too small to matter, and buffers and adapters change."""
    module, _, attribute = name.rpartition(".")
    if tensor.dim() < 2 or not tensor.is_floating_point() or getattr(model, "_hf_peft_config_loaded", False):
        return False
    if attribute not in model.get_submodule(module)._parameters:
        return False
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    source = ties.get(name, name)
    aliases = [source, *(tied for tied, origin in ties.items() if origin == source)]
    return not any(f".{part}." in f".{alias}." for part in config.modules_to_not_convert or () for alias in aliases)


@patch(MODELING, "PreTrainedModel.get_memory_footprint", FOOTPRINT)
def memory_footprint(original: Any, model: Any, *args: Any, **kwargs: Any) -> int:
    weights = [weight for weight in model.parameters() if is_compressed(weight)]
    held = sum(payload.nbytes for payload in {weight.store.payload for weight in weights})
    return original(model, *args, **kwargs) - sum(weight.nbytes for weight in weights) + held
