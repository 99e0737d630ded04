"""Installs and uninstalls the hooks into other libraries.

Each library has a module or folder of its name here, which is imported right after the library is. So this
stays cheap: a worker process that reads no weights never imports torch for our sake.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from ptwm_hf.integrations import children, mechanism

LIBRARIES = ("multiprocessing", "torch", "safetensors", "diffusers", "transformers", "vllm")


def install() -> None:
    """Install the loading hook, here and in later child processes. `import ptwm_hf` has done so."""
    children.remember(install, None)
    mechanism.switch(True)


def uninstall() -> None:
    """Undo every patch. The package's own functions, such as `load_file`, keep working."""
    children.forget(install)
    mechanism.switch(False)


def multi_process_patcher(patch_func: Callable[..., Any]) -> None:
    """Run `patch_func()` in this process and in every later child, once each, however often it is given.

    A forked child inherits the effect. Other children get the function by pickle, so it has to be
    defined at the top level of a module.
    """
    if not callable(patch_func):
        raise TypeError(f"patch_func must be callable, not {type(patch_func).__name__}")
    if children.remember(patch_func, multi_process_patcher):
        try:
            patch_func()
        except BaseException:
            children.forget(patch_func)
            raise
    mechanism.switch(mechanism.is_installed())  # carrying it takes a patch, even after uninstall()


def _hook_into(library: ModuleType) -> None:
    importlib.import_module(f"{__package__}.{library.__name__}")


for _library in LIBRARIES:
    register_post_import_hook(_hook_into, _library)
