"""Carries the patches into child processes.

Under spawn and forkserver a Process is pickled. It is given an attribute whose unpickling installs them,
which works whatever its class does in `run`, and before its arguments are unpickled.
"""

from collections.abc import Callable
from multiprocessing.process import BaseProcess

from ptwm_hf.integrations import children
from ptwm_hf.integrations.mechanism import Feature, patch

CHILDREN = Feature("reading compressed files in child processes")
_ATTRIBUTE = "_ptwm_hf_patches"


def _has_errands() -> bool:
    return bool(children.ERRANDS)


@patch("multiprocessing.process", "BaseProcess.start", CHILDREN, wanted=_has_errands)
@patch("multiprocess.process", "BaseProcess.start", CHILDREN, wanted=_has_errands)  # the copy that datasets uses
def start(original: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    state = {_ATTRIBUTE: children.Carrier(), **vars(process)}
    vars(process).clear()
    vars(process).update(state)
    try:
        return original(process)
    finally:
        vars(process).pop(_ATTRIBUTE, None)
