"""Locking that survives a fork: the package's one lock, which a fork waits for.

A forked child has only the thread that forked. It would wait for ever for a lock that another thread held at that
moment, and find half changed whatever that lock guards.
"""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Owner = TypeVar("Owner")
Value = TypeVar("Value")
LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class cached_property(Generic[Owner, Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11, which a forked child could inherit."""

    def __init__(self, compute: Callable[[Owner], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Owner, owner: object = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
