"""Carries patches into child processes.

Under spawn and forkserver a Process is pickled. It is given an attribute whose unpickling runs the
patches, which works whatever its class does in `run`, and before its arguments are unpickled.
"""

import pickle
import warnings
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

# Each patch that has run in this process, with the function that runs it in a child.
PATCHES: list[tuple[Function, Function]] = []
_ATTRIBUTE = "_ptwm_hf_patches"


def run_once(patch: Function, installer: Function) -> None:
    if all(patch != known for known, _ in PATCHES):
        PATCHES.append((patch, installer))
        try:
            patch()
        except BaseException:
            forget(patch)
            raise


def forget(patch: Function) -> None:
    PATCHES[:] = [pair for pair in PATCHES if pair[0] != patch]


def start(original: Function, process: Any) -> Any:
    state = {_ATTRIBUTE: _Carrier(), **vars(process)}
    vars(process).clear()
    vars(process).update(state)
    try:
        return original(process)
    finally:
        vars(process).pop(_ATTRIBUTE, None)


class _Carrier:
    def __reduce__(self) -> tuple[Any, ...]:
        portable = []
        for pair in PATCHES:
            try:
                portable.append(pickle.dumps(pair))
            except (pickle.PicklingError, AttributeError, TypeError):
                warnings.warn(f"{pair[0]!r} cannot be pickled, so it will not run in the child process", stacklevel=1)
        return _arrive, (portable,)


def _arrive(portable: list[bytes]) -> None:
    for patch, installer in map(pickle.loads, portable):  # from our own parent, like the rest of the Process
        installer(patch)
