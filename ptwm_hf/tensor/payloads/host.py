"""A blob in the CPU's memory."""

import numpy as np
import torch

from ptwm_hf.backends import cpu
from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.codec.blob import Blob, check_magic, encode_bytes
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, bytes_of, dtype_of, element_of
from ptwm_hf.tensor.payloads.base import Payload


class HostPayload(Payload):
    def __init__(self, parsed: Blob) -> None:
        assert isinstance(parsed.pages, MemoryPages)
        super().__init__(dtype_of(parsed.element), parsed.shape, CPU)
        parsed.pages.verify_all()
        self.parsed, self.data = parsed, parsed.pages.blob
        root = parsed.root
        self.stream = cpu.HostStream(root, address(self.data), parsed.element) if isinstance(root, Tiered) else None

    @classmethod
    def encode(cls, tensor: torch.Tensor, for_device: bool = False) -> "HostPayload":
        engine, element = Engine.default(), element_of(tensor.dtype)
        data = encode_bytes(bytes_of(tensor), element, tuple(tensor.shape), Recipe(), engine, for_device=for_device)
        return cls(Blob(MemoryPages(data, engine, verified=True)))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def blob(self) -> np.ndarray:
        return self.data

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if self.stream and 0 <= start < stop <= self.numel:  # every layer of every token comes this way
            cpu.decode(self.stream, start, stop, out)
        else:
            unit = self.parsed.element.size
            self.parsed.read(start * unit, stop * unit, out.data_ptr(), Engine.default())

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        return cpu.product(self.stream, matrix, x, bias) if self.stream else None


def parse_copy(blob: torch.Tensor) -> Blob:
    """From a private copy of `blob`, so that it cannot change once it is verified."""
    data = bytes_of(blob).copy()
    check_magic(data[:5].tobytes())
    return Blob(MemoryPages(data, Engine.default()))
