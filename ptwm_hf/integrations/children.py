"""The functions that every child process has to run, and the object that carries them there."""

import pickle
import warnings
from collections.abc import Callable
from typing import NamedTuple

Function = Callable[[], object]


class Errand(NamedTuple):
    function: Function
    runner: Callable[[Function], object] | None  # runs it in the child, unless it is simply called


ERRANDS: list[Errand] = []


def remember(function: Function, runner: Callable[[Function], object] | None) -> bool:
    """Whether the function is new."""
    is_new = all(function != errand.function for errand in ERRANDS)
    if is_new:
        ERRANDS.append(Errand(function, runner))
    return is_new


def forget(function: Function) -> None:
    ERRANDS[:] = [errand for errand in ERRANDS if errand.function != function]


class Carrier:
    """Unpickling it runs the errands."""

    def __reduce__(self) -> tuple[Callable[[list[bytes]], None], tuple[list[bytes]]]:
        portable = []
        for errand in ERRANDS:
            try:
                portable.append(pickle.dumps(errand))
            except (pickle.PicklingError, AttributeError, TypeError):
                message = f"{errand.function!r} cannot be pickled, so it will not run in the child process"
                warnings.warn(message, stacklevel=1)
        return _arrive, (portable,)


def _arrive(portable: list[bytes]) -> None:
    for function, runner in map(pickle.loads, portable):  # from our own parent, like the rest of the Process
        if runner:
            runner(function)
        else:
            function()
