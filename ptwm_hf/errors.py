"""The exceptions that ptwm_hf raises, and how their messages quote users' text."""

from types import TracebackType

UPGRADE = "it was written by a newer release or is damaged; upgrade ptwm-hf"


class PtwmError(Exception):
    """Base of the errors about checkpoints, blobs and back ends."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class CorruptCheckpointError(PtwmError):
    """A file or blob is damaged, incomplete, or past a documented limit."""


class UnsupportedFormatError(PtwmError):
    """A file or blob is in a format that this installation cannot read."""


class BackendUnavailableError(PtwmError):
    """A decoder or an integration was asked for that this installation lacks."""


def printable(text: object) -> str:
    """Return `text` on one line, with control characters spelled out so that no terminal obeys them."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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
