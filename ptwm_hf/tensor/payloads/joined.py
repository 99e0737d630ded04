"""Runs of other payloads, one after another: a stack of experts whose blobs stay where they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import Cuts, Levels, joined
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.tensor.payloads.base import Payload
from ptwm_hf.tensor.payloads.host import HostPayload


class Run(NamedTuple):
    payload: Payload
    start: int
    length: int

    def levels(self) -> Levels | None:
        whole = self.payload.levels()
        if not whole or not self.length or self.start % whole.columns or self.length % whole.columns:
            return None
        return whole.between(self.start // whole.columns, (self.start + self.length) // whole.columns)


class JoinedPayload(Payload):
    """`runs` is not empty, and its payloads have one dtype and device, and are not joined themselves."""

    def __init__(self, runs: Sequence[Run], shape: tuple[int, ...]) -> None:
        super().__init__(runs[0].payload.dtype, shape, runs[0].payload.device)
        self.runs = runs
        self._cuts = Cuts(run.length for run in runs)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts())

    def parts(self) -> set[Payload]:
        return {run.payload for run in self.runs}

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside a tensor of {self.numel}")
        at, out = 0, out.view(-1)
        for run in self.between(start, stop):
            run.payload.read_into(run.start, run.start + run.length, out[at:])
            at += run.length

    def levels(self) -> Levels | None:
        return joined([run.levels() for run in self.runs], self.shape)

    def blob(self) -> np.ndarray:
        if found := self.levels():
            return encode_levels(found, Engine.default())
        return HostPayload.encode(self.read(0, self.numel).view(self.shape)).blob()

    def product(self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        return self._by_runs(matrix, bias, lambda payload, part, own: payload.product(part, x, own))

    def ordered_product(
        self, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None, order: int
    ) -> torch.Tensor | None:
        return self._by_runs(matrix, bias, lambda payload, part, own: payload.ordered_product(part, x, own, order))

    def _by_runs(
        self,
        matrix: Matrix,
        bias: torch.Tensor | None,
        multiply: Callable[[Payload, Matrix, torch.Tensor | None], torch.Tensor | None],
    ) -> torch.Tensor | None:
        runs = list(self.between(matrix.start, matrix.start + matrix.inputs * matrix.outputs))
        if len(runs) == 1:
            return multiply(runs[0].payload, matrix._replace(start=runs[0].start), bias)
        if not matrix.transposed or any(run.length % matrix.inputs for run in runs):
            return None
        results, first = [], 0
        for run in runs:
            part = matrix._replace(start=run.start, outputs=run.length // matrix.inputs)
            result = multiply(run.payload, part, None if bias is None else bias[first : first + part.outputs])
            if result is None:
                return None
            results.append(result)
            first += part.outputs
        return torch.cat(results, 1)

    def between(self, start: int, stop: int) -> Iterator[Run]:
        for number, low, high, _ in self._cuts.spans(start, stop):
            yield Run(self.runs[number].payload, self.runs[number].start + low, high - low)


def runs_of(payload: Payload, start: int, stop: int) -> list[Run]:
    if isinstance(payload, JoinedPayload):
        return list(payload.between(start, stop))
    return [Run(payload, start, stop - start)]


def join(runs: Sequence[Run], shape: tuple[int, ...]) -> Payload:
    """The payload of `runs`: the only run's own, if that is all of it in this shape."""
    only = runs[0].payload
    is_whole = len(runs) == 1 and only.shape == shape
    return only if is_whole else JoinedPayload(runs, shape)
