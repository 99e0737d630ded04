"""Puts one function in the place of another: how it looks, whether it fits, and where the other is held."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def function_of(attribute: Any, owner: object) -> Function:
    """An attribute of a module or class as a function that is given its `self` or `cls`.

    It goes through the attribute's own binding, because another library's wrapper may be a descriptor.
    """
    if isinstance(attribute, classmethod):
        return functools.wraps(attribute.__func__)(
            lambda cls, /, *args, **kwargs: attribute.__get__(None, cls)(*args, **kwargs)
        )
    return attribute.__get__(None, owner) if isinstance(owner, type) and hasattr(attribute, "__get__") else attribute


def fits(handler: Function, function: Function, uses: tuple[str, ...], is_method: bool) -> bool:
    """Whether the handler takes every call that `function` does, in the same sense, and finds what it `uses`."""
    try:
        theirs = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return callable(function) and not uses
    ours = inspect.signature(handler).parameters
    named = [name for name, held in ours.items() if held.kind in _POSITIONAL][1:]
    leading = [name for name, held in theirs.items() if held.kind in _POSITIONAL]
    if any(held.kind is held.VAR_POSITIONAL for held in theirs.values()):  # a wrapper, which passes the rest on
        named = named[: len(leading)]
    elif len(theirs) > len(named) and not any(held.kind is held.VAR_KEYWORD for held in ours.values()):
        return False
    return named[is_method:] == leading[is_method : len(named)] and all(name in theirs for name in uses)


def disguised(call: Function, original: object, function: Function, module: str) -> object:
    """`call`, with the kind, name and signature of `original`."""
    if isinstance(original, classmethod):
        return classmethod(functools.wraps(function)(call))
    if not isinstance(original, type):
        return functools.wraps(function)(call)
    kind, name = original, original.__name__

    class StandIn(type):
        """Keeps a class usable in annotations and `isinstance`."""

        __call__ = staticmethod(call)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind) or getattr(type(instance), "stands_in_for", None) == name

    return StandIn(name, (), {"__doc__": original.__doc__, "__module__": module})


def restore(owner: object, attribute: str, original: object) -> None:
    setattr(owner, attribute, original)
    if isinstance(owner, type) and any(vars(base).get(attribute) is original for base in owner.__mro__[1:]):
        delattr(owner, attribute)  # it was inherited


def rebind(pairs: list[tuple[object, object]]) -> None:
    """Wherever a module holds the first of a pair, give it the second."""
    new = {id(old): replacement for old, replacement in pairs}
    for module in list(sys.modules.values()) if new else ():
        if issubclass(type(module), ModuleType):
            _rebind_names(object.__getattribute__(module, "__dict__"), new)  # attribute access makes a lazy module load


def rebind_hidden(pairs: list[tuple[object, object]]) -> None:
    """The same for what no imported module shows: partials, defaults, class attributes and other namespaces.

    The functions of a spawned child's main script have such a namespace, of which `__main__` is only a copy.
    """
    new = {id(old): replacement for old, replacement in pairs}
    parts = []
    for holder in gc.get_referrers(*(old for old, _ in pairs)):
        if type(holder) is functools.partial and id(holder.func) in new:
            holder.__setstate__((new[id(holder.func)], holder.args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        elif type(holder) is dict and "__builtins__" in holder:
            _rebind_names(holder, new)
        elif type(holder) in (dict, tuple):
            parts.append(holder)
    for owner in gc.get_referrers(*parts):
        if type(owner) is FunctionType:
            owner.__defaults__ = owner.__defaults__ and tuple(new.get(id(held), held) for held in owner.__defaults__)
            _rebind_names(owner.__kwdefaults__ or {}, new)
        elif issubclass(type(owner), type):
            for name in [name for name, held in vars(owner).items() if id(held) in new]:
                setattr(owner, name, staticmethod(new[id(vars(owner)[name])]))  # type: ignore[arg-type]


def _rebind_names(namespace: dict[str, object], new: dict[int, object]) -> None:
    if not isinstance(namespace.get("__loader__"), ExtensionFileLoader):  # the original's home keeps it
        namespace.update({key: new[id(value)] for key, value in list(namespace.items()) if id(value) in new})
