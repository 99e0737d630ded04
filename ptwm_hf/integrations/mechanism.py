"""Applies one patch, checks that it fits the installed library, and undoes it. `patches` has the table of all."""

import functools
import gc
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader
from inspect import Parameter
from types import FunctionType, ModuleType
from typing import Any

from ptwm_hf.errors import BackendUnavailableError

Function = Callable[..., Any]
Replacements = list[tuple[object, object]]  # pairs of an object and what takes its place

_lock = threading.RLock()


@dataclass(eq=False)
class Patch:
    """Sends the calls of a library's function to our `handler(original, *args, **kwargs)`.

    The patch *fits* if the handler's positional parameters are the original's first ones, and the original has those
    that the handler `uses`. Otherwise calls go to the original, and only what needs the patch is refused.

    Attributes:
        module: The library's module.
        name: The function in it, or "Class.method".
        handler: "module:function" in this package. That module is imported right after the library's.
        needed_for: What `patches.require` refuses if this patch does not fit.
        uses: The original's parameters that the handler reads by name.
        everywhere: Also replace the original in each module that has imported it by name.
        after: Wait until this module is imported too. By default, that is the library's top-level package.
        refuses_call_if: If the patch does not fit, a call whose arguments pass this test raises an error.
        stays_while: Keeps the patch in place after `uninstall()`, for as long as it returns True.
    """

    module: str
    name: str
    handler: str
    needed_for: str | None = None
    uses: tuple[str, ...] = ()
    everywhere: bool = False
    after: str | None = None
    refuses_call_if: Callable[..., bool] | None = None
    stays_while: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        self._is_enabled = False
        self._imported: ModuleType | None = None  # the library's module
        self._original: Function | None = None  # None while that module has no such name
        self._handler: Function | None = None
        self._fits: bool | None = None  # None until it is checked
        # Another library may wrap our wrapper, which then cannot be taken out, and we may wrap theirs in turn. So a
        # call can pass through several of our wrappers. Only the outermost runs the handler.
        self._wrappers: Replacements = []
        self._outermost: ContextVar[object] = ContextVar("ptwm_hf_patch", default=None)

    @property
    def handler_module(self) -> str:
        return f"{__package__}.{self.handler.partition(':')[0]}"

    def attach(self, module: ModuleType) -> None:
        """Start to patch `module`, which has been imported."""
        with _lock:
            self._imported = module
            self._update()
        import_problem(self.handler_module)  # import it now, and not in the middle of a call; `problem` reports errors

    def switch(self, is_enabled: bool) -> None:
        """Apply or undo the patch. Applying it again restores it if another library has overwritten it."""
        with _lock:
            self._is_enabled = is_enabled
            self._update()

    def retry_if_missing(self) -> None:
        """Look for the patched name again. A module that was only half imported may have it by now."""
        with _lock:
            if self._original is None:
                self._update()

    def problem(self) -> str | None:
        """Say why the handler cannot serve the calls. None if it can."""
        if self._original is None:
            return f"{self._label()} does not exist"
        if self._handler is None:
            if problem := import_problem(self.handler_module):
                return problem
            self._handler = getattr(sys.modules[self.handler_module], self.handler.partition(":")[2])
        fits = self._fits  # another thread's `install()` may reset it
        if fits is None:
            self._fits = fits = _fits(self._handler, self._original, self.uses, is_method="." in self.name)
        return None if fits else f"{self._label()} takes other arguments than ptwm_hf knows"

    def _label(self) -> str:
        """Name the patched function and its library's version, for an error."""
        library = self.module.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "?")
        return f"{self.module}.{self.name} ({library} {version})"

    def _is_active(self) -> bool:
        return self._is_enabled or (self.stays_while is not None and self.stays_while())

    def _update(self) -> None:
        """Apply or undo the patch, so that the library's present attribute matches what is wanted."""
        if self._imported is None:
            return
        class_name, _, attribute = self.name.rpartition(".")
        try:
            owner = getattr(self._imported, class_name) if class_name else self._imported
            current = inspect.getattr_static(owner, attribute)
        except AttributeError:
            self._original = None
            return
        original = next((original for original, wrapper in self._wrappers if wrapper is current), current)
        self._original, self._fits = _as_function(original, owner), None
        if not self._is_active():
            self._revert(owner, attribute, original, current)
        elif callable(self._original):
            self._apply(owner, attribute, original, current)

    def _apply(self, owner: object, attribute: str, original: Any, current: object) -> None:
        """Put our wrapper in the place of `original`. `current` is what stands there now."""
        wrapper = self._wrapper_of(original, owner)
        setattr(owner, attribute, wrapper)
        if not self.everywhere:
            return
        innermost = inspect.unwrap(original)  # modules may hold it from before another library wrapped it
        if not any(innermost is known for _, known in self._wrappers):
            self._wrapper_of(innermost, owner)
        _replace_in_modules(self._wrappers)
        # safetensors' Python functions call its native ones, so only an overlooked native one would read blobs.
        if original is current and not inspect.isfunction(original):
            _replace_outside_modules(original, wrapper)

    def _revert(self, owner: object, attribute: str, original: object, current: object) -> None:
        """Put `original` back, if `current` is our wrapper."""
        if current is not original:
            setattr(owner, attribute, original)
            if isinstance(owner, type) and any(vars(base).get(attribute) is original for base in owner.__mro__[1:]):
                delattr(owner, attribute)  # it was inherited
        if self.everywhere:
            _replace_in_modules([(wrapper, wrapped) for wrapped, wrapper in self._wrappers])

    def _wrapper_of(self, original: object, owner: object) -> object:
        """Return what takes the place of `original`. It is made only once."""
        for known, wrapper in self._wrappers:
            if known is original:
                return wrapper
        function = _as_function(original, owner)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._is_active() or self._outermost.get() not in (None, call):
                return function(*args, **kwargs)
            if problem := self.problem():
                if self.refuses_call_if and self.refuses_call_if(*args, **kwargs):
                    raise unavailable(f"this use of {self.name}", [problem])
                return function(*args, **kwargs)
            assert self._handler
            token = self._outermost.set(call)
            try:
                return self._handler(function, *args, **kwargs)
            finally:
                self._outermost.reset(token)

        wrapper = _wrap_like(original, function, call, self.module)
        self._wrappers.append((original, wrapper))
        return wrapper


def import_problem(module: str) -> str | None:
    """Import `module`, and say why if that fails."""
    try:
        importlib.import_module(module)
    except Exception as error:  # whatever a changed library makes it raise
        return f"{module} cannot be imported ({type(error).__name__}: {error})"
    return None


def unavailable(what: str, problems: list[str]) -> BackendUnavailableError:
    """Make the error for a request whose patches do not fit the installed library."""
    return BackendUnavailableError(
        f"{what} is unavailable in this installation: {'; '.join(dict.fromkeys(problems))}. "
        "Upgrade ptwm-hf; `ptwm-hf compress` and `ptwm-hf decompress` work regardless"
    )


def _as_function(attribute: Any, owner: object) -> Function:
    """Return an attribute of a module or class as a function that takes its `self` or `cls` explicitly.

    It goes through the attribute's own binding, because another library's wrapper may be a descriptor.
    """
    if isinstance(attribute, classmethod):

        @functools.wraps(attribute.__func__)
        def call_on_class(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return attribute.__get__(None, cls)(*args, **kwargs)

        return call_on_class
    if isinstance(owner, type) and hasattr(attribute, "__get__"):
        return attribute.__get__(None, owner)
    return attribute


def _fits(handler: Function, original: Function, uses: tuple[str, ...], is_method: bool) -> bool:
    """Tell whether the handler takes every call that `original` takes, in the same sense, and finds what it `uses`."""
    try:
        theirs = inspect.signature(original)
    except (TypeError, ValueError):  # a native function
        return callable(original) and not uses
    ours = inspect.signature(handler)
    our_names, their_names = _positional_names(ours)[1:], _positional_names(theirs)
    if _has_kind(theirs, Parameter.VAR_POSITIONAL):  # a wrapper, which passes the rest on
        our_names = our_names[: len(their_names)]
    elif len(theirs.parameters) > len(our_names) and not _has_kind(ours, Parameter.VAR_KEYWORD):
        return False
    first = 1 if is_method else 0  # a handler has its own name for `self`
    return our_names[first:] == their_names[first : len(our_names)] and all(name in theirs.parameters for name in uses)


def _positional_names(signature: inspect.Signature) -> list[str]:
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]


def _has_kind(signature: inspect.Signature, kind: object) -> bool:
    return any(parameter.kind is kind for parameter in signature.parameters.values())


def _wrap_like(original: object, function: Function, call: Function, module: str) -> object:
    """Give `call` the kind, name and signature of `original`, which is `function` as its owner stores it."""
    if isinstance(original, classmethod):
        return classmethod(functools.wraps(function)(call))
    if not isinstance(original, type):
        return functools.wraps(function)(call)
    original_class, name = original, original.__name__

    class ClassWrapper(type):
        """Keeps a patched class, such as `safe_open`, usable in annotations and `isinstance`."""

        __call__ = staticmethod(call)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original_class) or getattr(type(instance), "stands_in_for", None) == name

    return ClassWrapper(name, (), {"__doc__": original.__doc__, "__module__": module})


def _replace_in_modules(replacements: Replacements) -> None:
    """Make the replacements in the globals of every imported module."""
    if not replacements:
        return
    by_id = {id(old): new for old, new in replacements}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # attribute access would make a lazy module load
            _replace_values(namespace, by_id)


def _replace_outside_modules(old: object, new: Any) -> None:
    """Replace `old` where no imported module shows it: in partials, defaults, class attributes and other namespaces.

    The functions of a spawned child's main script have such a namespace, of which `__main__` is only a copy.
    """
    by_id = {id(old): new}
    containers = []  # each may be a function's defaults or a class's attributes
    for holder in gc.get_referrers(old):
        if type(holder) is functools.partial and holder.func is old:
            holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        elif type(holder) is dict and "__builtins__" in holder:
            _replace_values(holder, by_id)
        elif type(holder) in (dict, tuple):
            containers.append(holder)
    for owner in gc.get_referrers(*containers):
        if type(owner) is FunctionType:
            if owner.__defaults__:
                owner.__defaults__ = tuple(new if default is old else default for default in owner.__defaults__)
            _replace_values(owner.__kwdefaults__ or {}, by_id)
        elif issubclass(type(owner), type):
            for name in [name for name, value in vars(owner).items() if value is old]:
                setattr(owner, name, staticmethod(new))


def _replace_values(namespace: dict[str, object], by_id: dict[int, object]) -> None:
    """Replace the values of a namespace whose `id` is in `by_id`."""
    if isinstance(namespace.get("__loader__"), ExtensionFileLoader):  # the native module that defines the original
        return
    if by_id.keys().isdisjoint(map(id, list(namespace.values()))):  # as in nearly all modules, and this test is quick
        return
    namespace.update({key: by_id[id(value)] for key, value in list(namespace.items()) if id(value) in by_id})
