"""The exceptions that ptwm_hf raises, and how their messages quote users' text."""

import contextlib
import errno
import functools
from collections.abc import Iterator
from types import TracebackType

from safetensors import SafetensorError

UPGRADE = "it was written by a newer release or is damaged; upgrade ptwm-hf"


class PtwmError(SafetensorError):
    """Base of the errors about checkpoints, blobs and back ends. Code written for safetensors catches them too."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class CorruptCheckpointError(PtwmError):
    """A file or blob is damaged, incomplete, or past a documented limit."""


class UnsupportedFormatError(PtwmError):
    """A file or blob is in a format that this installation cannot read."""


class BackendUnavailableError(PtwmError):
    """A decoder or an integration was asked for that this installation lacks."""


def also(error: Exception, kind: type[Exception] = SafetensorError) -> Exception:
    """Return `error`, but of the type `kind` too.

    Our stand-ins for safetensors' functions raise one error that programs written for either library catch. Pickled
    errors name this function.
    """
    if isinstance(error, kind):
        return error
    arguments = error.__reduce__()[1]  # unlike `args`, these include an OSError's file name
    return _subclass_of_both(type(error), kind)(*arguments)  # type: ignore[arg-type]


@functools.cache
def _subclass_of_both(first: type[Exception], second: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[object, ...]:  # pickle could not find this class by its name
        kinds = [] if second is SafetensorError else [second]  # nor that one, in older releases
        return also, (first(*first.__reduce__(error)[1]), *kinds)

    return type(first.__name__, (first, second), {"__reduce__": reduce, "__module__": first.__module__})


def is_shortage(error: BaseException) -> bool:
    """Whether the process ran out of open files or memory. That says nothing about the file that it was reading."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@contextlib.contextmanager
def skipping_unreadable() -> Iterator[None]:
    """Leave the block if it meets a file that is missing, damaged or forbidden. A shortage is still an error."""
    try:
        yield
    except (PtwmError, OSError) as error:
        if is_shortage(error):
            raise


def printable(text: object) -> str:
    """Return `text` on one line, with control characters spelled out so that no terminal obeys them."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(error: Exception) -> str:
    """Describe an error in one line, for a terminal."""
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}")
    return printable(str(error).strip() or type(error).__name__)


class located:
    """Prefix any PtwmError raised inside with the file, and the tensor, that it concerns."""

    __slots__ = ("file", "tensor")

    def __init__(self, file: object, tensor: str | None = None) -> None:
        self.file, self.tensor = file, tensor

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, PtwmError):
            tensor = "" if self.tensor is None else f" tensor {self.tensor[:200]!r}:"
            error.args = (printable(f"{self.file}:{tensor} {error}"),)
