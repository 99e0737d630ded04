"""Runs initializers, such as `ptwm_hf.install`, in every child process.

A forked child inherits their effect. Under spawn and forkserver, a Process is pickled. It is given an attribute whose
unpickling runs them, which works whatever its class does in `run`.
"""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

Function = Callable[[], object]
Runner = Callable[[Function], object]

_ATTRIBUTE = "_ptwm_hf_patches"


class Initializer(NamedTuple):
    function: Function
    runner: Runner | None  # the child calls `runner(function)`, or without one, `function()`


INITIALIZERS: list[Initializer] = []


def add_initializer(function: Function, runner: Runner | None = None) -> bool:
    """Have each later child run `function`. Returns False if it was added before."""
    if any(function == known.function for known in INITIALIZERS):
        return False
    INITIALIZERS.append(Initializer(function, runner))
    return True


def remove_initializer(function: Function) -> None:
    INITIALIZERS[:] = [known for known in INITIALIZERS if known.function != function]


def has_initializers() -> bool:
    return bool(INITIALIZERS)


def start(original: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    """Start a process with the initializers attached. They come first, so they run before its arguments are loaded."""
    attributes = {_ATTRIBUTE: _InitializeOnUnpickling(), **vars(process)}
    vars(process).clear()
    vars(process).update(attributes)
    try:
        return original(process)
    finally:
        vars(process).pop(_ATTRIBUTE, None)


class _InitializeOnUnpickling:
    """An object whose unpickling runs the initializers."""

    def __reduce__(self) -> tuple[Callable[[list[bytes]], None], tuple[list[bytes]]]:
        pickles = []
        for initializer in INITIALIZERS:
            try:
                pickles.append(pickle.dumps(initializer))
            except (pickle.PicklingError, AttributeError, TypeError):
                message = f"{initializer.function!r} cannot be pickled, so it will not run in the child process"
                warnings.warn(message, stacklevel=1)
        return _initialize, (pickles,)


def _initialize(pickles: list[bytes]) -> None:
    """Run the pickled initializers, in the child."""
    for function, runner in map(pickle.loads, pickles):  # from our own parent, like the rest of the Process
        if runner:
            runner(function)
        else:
            function()
