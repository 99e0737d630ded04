"""`ptwm-hf run` puts this folder first on PYTHONPATH, so every Python that it starts imports the plugin.

That may be any Python, of any age, so this file uses no newer syntax and never stops it from starting.
"""

import importlib
import os
import sys


def _imported(name):  # type: (str) -> bool
    """Import a module, and return False if there is none. If it is there but fails, `site` prints the error."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        if getattr(error, "name", name) != name:
            raise
        return False
    return True


def _start():  # type: () -> None
    """Run any `sitecustomize` that this one hides, and then import the plugin."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        _imported("sitecustomize")  # the one that this hides, which may be what puts ptwm_hf on the path
    finally:
        sys.modules.setdefault("sitecustomize", this)
        _imported("ptwm_hf")


_start()
