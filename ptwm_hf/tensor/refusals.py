"""What a kept weight cannot do is refused in one way, with the remedy."""

from collections.abc import Callable
from typing import NoReturn

import torch

from ptwm_hf.errors import PtwmError


def needs_plain(action: str) -> PtwmError:
    return PtwmError(f"{action} needs an ordinary weight, but this one is compressed; call decompress_model(model)")


def refused(action: str) -> Callable[..., NoReturn]:
    def method(*args: object, **kwargs: object) -> NoReturn:
        raise needs_plain(action)

    return method


class AbsentMemory(torch.UntypedStorage):
    """What `untyped_storage()` gives: a size and an identity, by which libraries find ties, but no bytes.

    It lies on the meta device, so that torch's C++ side, too, refuses to put it under a tensor.
    """

    token: int

    def data_ptr(self) -> int:
        return self.token

    def __repr__(self) -> str:
        return f"AbsentMemory(nbytes={self.nbytes()})"

    # Every other method that reaches for the bytes goes through one of these.
    __getitem__ = __setitem__ = __iter__ = __reduce__ = refused("Access to a weight's storage")
    clone = copy_ = fill_ = resize_ = byteswap = share_memory_ = refused("Access to a weight's storage")
    cpu = cuda = to = type = pin_memory = _to = _write_file = refused("Access to a weight's storage")
