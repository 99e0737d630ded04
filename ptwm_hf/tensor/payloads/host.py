"""A blob in the CPU's memory."""

import numpy as np
import torch

from ptwm_hf.backends import cpu
from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.codec.blob import Blob, encode_bytes, parse_bytes
from ptwm_hf.codec.native import heap
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.codec.pages import MappedPages, MemoryPages
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, bytes_of, dtype_of, element_of
from ptwm_hf.tensor.payloads.base import Payload


class HostPayload(Payload):
    def __init__(self, parsed: Blob) -> None:
        assert isinstance(parsed.pages, MemoryPages)
        super().__init__(dtype_of(parsed.element), parsed.shape, CPU)
        if not isinstance(parsed.pages, MappedPages):
            parsed.pages.verify_all()
        self.parsed, self._pages, self.data = parsed, parsed.pages, parsed.pages.blob
        root = parsed.root
        self.stream = cpu.HostStream(root, address(self.data), parsed.element) if isinstance(root, Tiered) else None

    @classmethod
    def encode(cls, tensor: torch.Tensor) -> "HostPayload":
        engine, element = Engine.default(), element_of(tensor.dtype)
        data = encode_bytes(bytes_of(tensor), element, tuple(tensor.shape), Recipe(), engine)
        return cls(Blob(MemoryPages(heap.lasting_copy(data), engine, verified=True)))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def blob(self) -> np.ndarray:
        self._pages.verify_all()
        return self.data

    def verified_stream(self, start: int, stop: int) -> cpu.HostStream | None:
        """The tiered stream, if there is one, once the blocks of elements `start` to `stop` are verified."""
        if self.stream and not self._pages.is_verified:
            node = self.stream.node
            block = node.BLOCK * node.fields.word // self.dtype.itemsize
            self._pages.fetch(node.offsets.item(start // block), node.offsets.item(-(-stop // block)))
        return self.stream

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if 0 <= start < stop <= self.numel and (stream := self.verified_stream(start, stop)):
            cpu.decode(stream, start, stop, out)
        else:
            unit = self.parsed.element.size
            self.parsed.read(start * unit, stop * unit, out.data_ptr(), Engine.default())

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        stream = self.verified_stream(matrix.start, matrix.start + matrix.inputs * matrix.outputs)
        return cpu.product(stream, matrix, x, bias) if stream else None

    def ordered_product(
        self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int
    ) -> torch.Tensor | None:
        stream = self.verified_stream(matrix.start, matrix.start + matrix.inputs * matrix.outputs)
        return cpu.ordered_product(stream, matrix, x, bias, order) if stream else None


def parse_copy(blob: torch.Tensor) -> Blob:
    """From a private copy of `blob`, so that it cannot change once it is verified."""
    return parse_bytes(bytes_of(blob).copy(), Engine.default())
