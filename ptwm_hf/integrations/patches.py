"""Every monkey patch, and the means to undo them. docs/architecture.md says why each is needed.

A patch is applied when its module is imported, and its handler is imported when it is first called,
so this module stays cheap: a worker process that reads no weights never imports torch for our sake.
"""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from ptwm_hf.errors import BackendUnavailableError
from ptwm_hf.integrations import workers


class Patch(NamedTuple):
    """Calls of `module.name` go to `handler(original, *args, **kwargs)`, a function of this package."""

    module: str
    name: str
    handler: str
    everywhere: bool = False  # also where other modules have imported it by name


_MODELING, _LOADER = "transformers.modeling_utils", "transformers.core_model_loading"
_PATCHES = [
    Patch("safetensors", "safe_open", "safetensors_hooks.safe_open", everywhere=True),
    Patch("safetensors.torch", "load", "safetensors_hooks.load", everywhere=True),
    Patch("safetensors.torch", "save", "safetensors_hooks.save", everywhere=True),
    Patch("safetensors.torch", "save_file", "safetensors_hooks.save_file", everywhere=True),
    Patch("safetensors.torch", "storage_ptr", "safetensors_hooks.storage_ptr", everywhere=True),
    Patch("accelerate.utils.modeling", "id_tensor_storage", "safetensors_hooks.storage_id", everywhere=True),
    Patch(_MODELING, "PreTrainedModel.from_pretrained", "transformers.loading.from_pretrained"),
    Patch(_MODELING, "get_hf_quantizer", "transformers.loading.get_hf_quantizer"),
    Patch(_MODELING, "_get_resolved_checkpoint_files", "transformers.loading.resolve_files"),
    Patch(_MODELING, "load_state_dict", "transformers.loading.load_state_dict"),
    Patch(_LOADER, "spawn_materialize", "transformers.kept_weights.schedule"),
    Patch(_LOADER, "_materialize_copy", "transformers.kept_weights.materialize"),
    Patch(_LOADER, "set_param_for_module", "transformers.kept_weights.set_parameter"),
    Patch(_MODELING, "PreTrainedModel.get_memory_footprint", "transformers.kept_weights.memory_footprint"),
    # Reached through our own module, so torch is left alone until a weight is kept compressed.
    Patch("ptwm_hf.tensor.subclass", "torch.nn.Parameter.__setattr__", "transformers.kept_weights.set_attribute"),
    Patch(_MODELING, "PreTrainedModel.save_pretrained", "transformers.saving.save_pretrained"),
    Patch(_MODELING, "PreTrainedModel.push_to_hub", "transformers.saving.push_to_hub"),
]
_PROCESS_START = Patch("multiprocessing.process", "BaseProcess.start", "workers.start")

_lock = threading.RLock()
_installed = False
_applied: dict[Patch, tuple[Any, Any]] = {}  # the original and its replacement
_missing: set[str] = set()


def install() -> None:
    """Install the loading hook, here and in later child processes. `import ptwm_hf` has done so."""
    multi_process_patcher(_install_here)


def uninstall() -> None:
    """Undo every patch. The package's own functions, such as `load_file`, keep working."""
    global _installed
    with _lock:
        _installed = False
        workers.forget(_install_here)
        for patch in list(_applied):
            if patch is not _PROCESS_START or not workers.PATCHES:
                _revert(patch)
        _missing.clear()


def multi_process_patcher(patch_func: Callable[..., Any]) -> None:
    """Run `patch_func()` in this process and in every later child, once each, however often it is given.

    A forked child inherits the effect. Other children get the function by pickle, so it has to be
    defined at the top level of a module.
    """
    if not callable(patch_func):
        raise TypeError(f"patch_func must be callable, not {type(patch_func).__name__}")
    workers.run_once(patch_func, multi_process_patcher)
    _apply(_PROCESS_START, importlib.import_module(_PROCESS_START.module))


def require() -> None:
    """Raise unless transformers is fully patched. Called when ptwm is used, so plain loads never fail."""
    if not _installed:
        raise BackendUnavailableError("the ptwm hook is uninstalled; call ptwm_hf.install()")
    if _missing:
        version = getattr(sys.modules.get("transformers"), "__version__", "?")
        raise BackendUnavailableError(
            f"ptwm_hf needs {', '.join(sorted(_missing))}, which this installation (transformers {version}) "
            "lacks; upgrade ptwm-hf, or convert the checkpoint with `ptwm-hf decompress`"
        )


def _install_here() -> None:
    global _installed
    _installed = True
    for patch in _PATCHES:
        register_post_import_hook(functools.partial(_apply, patch), patch.module)
    register_post_import_hook(_register_quantizer, "transformers.quantizers.auto")


def _register_quantizer(module: ModuleType) -> None:
    try:
        importlib.import_module("ptwm_hf.integrations.transformers.quantizer")
    except ImportError as error:
        _missing.add(f"the quantizer registry ({error})")


def _apply(patch: Patch, module: ModuleType) -> None:
    with _lock:
        if patch in _applied or not (_installed or patch is _PROCESS_START):
            return
        try:
            owner, attribute = _owner(patch, module)
            original = inspect.getattr_static(owner, attribute)
        except AttributeError:
            _missing.add(f"{patch.module}.{patch.name}")
            return
        _applied[patch] = (original, replacement := _wrap(patch, original))
        _replace(patch, module, original, replacement)


def _revert(patch: Patch) -> None:
    original, replacement = _applied.pop(patch)
    _replace(patch, sys.modules[patch.module], replacement, original)


def _owner(patch: Patch, module: ModuleType) -> tuple[Any, str]:
    *path, attribute = patch.name.split(".")
    return functools.reduce(getattr, path, module), attribute


def _replace(patch: Patch, module: ModuleType, old: Any, new: Any) -> None:
    owner, attribute = _owner(patch, module)
    if inspect.getattr_static(owner, attribute, None) is old:  # else someone has wrapped ours, now inert
        setattr(owner, attribute, new)
        if isinstance(owner, type) and any(vars(base).get(attribute) is new for base in owner.__mro__[1:]):
            delattr(owner, attribute)  # it was inherited
    if patch.everywhere:
        for name, other in list(sys.modules.items()):
            # By its dictionary, because attribute access makes a lazy module load.
            if issubclass(type(other), ModuleType) and name != "safetensors._safetensors_rust":
                namespace = object.__getattribute__(other, "__dict__")
                namespace.update({key: new for key, value in list(namespace.items()) if value is old})


def _wrap(patch: Patch, original: Any) -> Any:
    if isinstance(original, classmethod):
        return classmethod(_wrap(patch, original.__func__))
    home, _, name = patch.handler.rpartition(".")

    def call(*args: Any, **kwargs: Any) -> Any:
        if patch not in _applied:
            return original(*args, **kwargs)
        return getattr(importlib.import_module(f"ptwm_hf.integrations.{home}"), name)(original, *args, **kwargs)

    if not isinstance(original, type):
        return functools.wraps(original)(call)

    class StandIn(type):
        """Keeps a class usable in annotations and `isinstance`."""

        __call__ = staticmethod(call)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original) or type(instance).__module__ == "ptwm_hf.api.files"

    return StandIn(original.__name__, (), {"__doc__": original.__doc__, "__module__": patch.module})
