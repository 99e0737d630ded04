"""Declares patches, applies them as their modules are imported, and undoes them. See docs/patches.md."""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

from wrapt import register_post_import_hook

from ptwm_hf.errors import BackendUnavailableError
from ptwm_hf.integrations import wrappers
from ptwm_hf.integrations.wrappers import Function

Handler = TypeVar("Handler", bound=Function)

PATCHES: list["Patch"] = []
_lock = threading.RLock()
_installed = False


def is_installed() -> bool:
    return _installed


def switch(installed: bool) -> None:
    """Apply or undo every patch. Applying again restores those that another library has overwritten."""
    global _installed
    with _lock:
        _installed = installed
        for declared in PATCHES:
            declared.update()


class Feature:
    """Something that a user can ask for. It works if its patches do, and the features that it `needs`."""

    def __init__(self, description: str, *needs: "Feature") -> None:
        self.description, self._needs = description, needs
        self.modules: list[str] = []  # ours, which declare its patches

    def require(self) -> None:
        """Raise unless the feature works. Call it once the feature is asked for, so that plain use never fails."""
        if not _installed:
            raise BackendUnavailableError("the ptwm hook is uninstalled; call ptwm_hf.install()")
        _retry()
        if problems := list(dict.fromkeys(self._problems())):
            raise BackendUnavailableError(
                f"{self.description} is unavailable in this installation: {'; '.join(problems)}. "
                "Upgrade ptwm-hf; `ptwm-hf compress` and `ptwm-hf decompress` work regardless"
            )

    def _problems(self) -> Iterator[str]:
        for needed in self._needs:
            yield from needed._problems()
        yield from filter(None, map(_import_problem, self.modules))
        for declared in [declared for declared in PATCHES if self in declared.needed_for]:
            if problem := _import_problem(declared.module) or declared.problem:
                yield problem


def when_imported(trigger: str, module: str, *needed_for: Feature) -> None:
    """Import our `module` right after `trigger`. If that fails, only the features `needed_for` do."""
    for feature in needed_for:
        feature.modules.append(module)

    def on_import(_: ModuleType) -> None:
        _import_problem(module)
        _retry()

    register_post_import_hook(on_import, trigger)


def patch(
    module: str,
    name: str,
    *needed_for: Feature,
    uses: tuple[str, ...] = (),
    asked_by: Callable[..., bool] | None = None,
    everywhere: bool = False,
    wanted: Callable[[], bool] = is_installed,
) -> Callable[[Handler], Handler]:
    """Send calls of `module.name` to the decorated `handler(original, *args, **kwargs)`.

    The handler's positional parameters must be the original's first ones, and the original must have those that
    the handler `uses` by name. Otherwise calls go to the original, and the features `needed_for` are off.

    Args:
        asked_by: Whether a call's arguments ask for those features. Such a call then fails, if the patch is off.
        everywhere: Also replace the original where other modules have imported it by name.
        wanted: Whether the patch should be in place.
    """

    def declare(handler: Handler) -> Handler:
        PATCHES.append(declared := Patch(module, name, handler, needed_for, uses, asked_by, everywhere, wanted))
        register_post_import_hook(declared.on_import, module)
        return handler

    return declare


@dataclass(eq=False)
class Patch:
    """A patch can have several wrappers, because one that another library has wrapped cannot be taken out.

    All are live while the patch is wanted, and the outermost that a call meets runs the handler.
    """

    module: str
    name: str
    handler: Function
    needed_for: tuple[Feature, ...]
    uses: tuple[str, ...]
    asked_by: Callable[..., bool] | None
    everywhere: bool
    wanted: Callable[[], bool]
    problem: str | None = None
    is_missing: bool = False
    _imported: ModuleType | None = None
    _wrapped: list[tuple[object, object]] = field(default_factory=list)  # each original, with its wrapper
    _outermost: ContextVar[object] = field(default_factory=lambda: ContextVar("ptwm_hf_patch", default=None))

    def on_import(self, module: ModuleType) -> None:
        with _lock:
            self._imported = module
            self.update()

    def update(self) -> None:
        if self._imported is None:
            return
        *path, attribute = self.name.split(".")
        try:
            owner = functools.reduce(getattr, path, self._imported)
            current = inspect.getattr_static(owner, attribute)
        except AttributeError:
            self.problem, self.is_missing = f"{self._label} does not exist", True
            return
        self.is_missing = False
        if self.wanted():
            self._apply(owner, attribute, current)
        else:
            self._revert(owner, attribute, current)

    def _apply(self, owner: object, attribute: str, current: object) -> None:
        original = next((original for original, wrapper in self._wrapped if current is wrapper), current)
        function = wrappers.function_of(original, owner)
        is_compatible = wrappers.fits(self.handler, function, self.uses, is_method=isinstance(owner, type))
        self.problem = None if is_compatible else f"{self._label} takes other arguments than ptwm_hf knows"
        if not callable(function):
            return
        setattr(owner, attribute, self._wrapper(original, owner))
        if self.everywhere:
            innermost = inspect.unwrap(function)  # modules may hold it from before another library wrapped it
            if not any(innermost is wrapper for _, wrapper in self._wrapped):
                self._wrapper(innermost, owner)
            wrappers.rebind(self._wrapped)
            # Python functions call into native ones, so only an overlooked native one would read blobs.
            if original is current and not inspect.isfunction(function):
                wrappers.rebind_hidden([(original, self._wrapper(original, owner))])

    def _revert(self, owner: object, attribute: str, current: object) -> None:
        for original, wrapper in self._wrapped:
            if current is wrapper:
                wrappers.restore(owner, attribute, original)
        if self.everywhere:
            wrappers.rebind([(wrapper, original) for original, wrapper in self._wrapped])

    def _wrapper(self, original: object, owner: object) -> object:
        for known, wrapper in self._wrapped:
            if known is original:
                return wrapper
        function = wrappers.function_of(original, owner)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.wanted() or self._outermost.get() not in (None, call):
                return function(*args, **kwargs)
            if self.problem:
                for feature in self.needed_for if self.asked_by and self.asked_by(*args, **kwargs) else ():
                    feature.require()
                return function(*args, **kwargs)
            token = self._outermost.set(call)
            try:
                return self.handler(function, *args, **kwargs)
            finally:
                self._outermost.reset(token)

        self._wrapped.append((original, wrapper := wrappers.disguised(call, original, function, self.module)))
        return wrapper

    @property
    def _label(self) -> str:
        library = self.module.partition(".")[0]
        return f"{self.module}.{self.name} ({library} {getattr(sys.modules[library], '__version__', '?')})"


def _retry() -> None:
    """A patch that was declared while its module was only half imported has not found its name."""
    with _lock:
        for declared in [declared for declared in PATCHES if declared.is_missing]:
            declared.update()


def _import_problem(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # whatever a changed library makes it raise
        return f"{module} cannot be imported ({type(error).__name__}: {error})"
    return None
