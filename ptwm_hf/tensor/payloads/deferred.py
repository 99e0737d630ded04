"""A payload that is parsed only when it is first needed: one in a mapped file, or one from a pickle."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.errors import CorruptCheckpointError, located
from ptwm_hf.tensor.payloads import forms
from ptwm_hf.tensor.payloads.base import Payload


class DeferredPayload(Payload):
    """`parse` gives a blob of `size` bytes. Errors name the place `where` it came from."""

    def __init__(
        self, dtype: torch.dtype, shape: tuple[int, ...], size: int, parse: Callable[[], Blob], where: located
    ) -> None:
        super().__init__(dtype, shape, CPU)
        self._size, self._parse, self._where = size, parse, where

    @functools.cached_property
    def _loaded(self) -> Payload:
        payload = forms.of_blob(self._parse())
        if (payload.dtype, payload.shape) != (self.dtype, self.shape):
            raise CorruptCheckpointError("its blob is of another dtype or shape than was recorded")
        self._size = payload.nbytes
        self._parsed()
        return payload

    def _parsed(self) -> None:
        del self._parse  # and with it the blob, if the payload has repacked that

    @property
    def nbytes(self) -> int:
        return self._size

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        with self._where:
            self._loaded.read_into(start, stop, out)

    def blob(self) -> np.ndarray:
        with self._where:
            return self._loaded.blob()

    def levels(self) -> Levels | None:
        with self._where:
            return self._loaded.levels()

    def gather(self, table: Table, indices: torch.Tensor) -> torch.Tensor:
        with self._where:
            return self._loaded.gather(table, indices)

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        with self._where:
            return self._loaded.product(matrix, x, bias)

    def ordered_product(
        self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int
    ) -> torch.Tensor | None:
        with self._where:
            return self._loaded.ordered_product(matrix, x, bias, order)


class MappedPayload(DeferredPayload):
    """Its `parse` can be sent to another process, which then shares the file's pages, and verifies them itself."""

    def _parsed(self) -> None:
        pass

    def __reduce__(self) -> tuple[object, ...]:
        return MappedPayload, (self.dtype, self.shape, self._size, self._parse, self._where)
