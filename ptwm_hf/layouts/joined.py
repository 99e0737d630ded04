"""Runs of other sources, one after another: a stack of experts whose blobs stay where they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ptwm_hf.codec.levels import Cuts, Levels, joined
from ptwm_hf.layouts.base import Decoder, Layout, Matrix, Product
from ptwm_hf.layouts.source import Source, Unparsed


class Run(NamedTuple):
    source: Source
    start: int
    length: int

    def levels(self) -> Levels | None:
        whole = self.source.values().levels()
        if not whole or not self.length or self.start % whole.columns or self.length % whole.columns:
            return None
        return whole.between(self.start // whole.columns, (self.start + self.length) // whole.columns)


class JoinedLayout(Layout):
    """`runs` is not empty. Its sources have one dtype and device, and are not joined themselves."""

    def __init__(self, runs: Sequence[Run], shape: tuple[int, ...]) -> None:
        super().__init__(runs[0].source.dtype, shape, runs[0].source.device)
        self.runs = runs
        self._cuts = Cuts(run.length for run in runs)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in {run.source.held for run in self.runs})

    def levels(self) -> Levels | None:
        return joined([run.levels() for run in self.runs], self.shape) if self.runs[0].levels() else None

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        decoders = [
            (run.source.layout().bind_decode(run.start, run.start + run.length, past_cache), done)
            for run, done in self.between(start, stop)
        ]

        def decode(out: torch.Tensor) -> None:
            for decoder, done in decoders:
                decoder(out.view(-1)[done:])

        return decoders[0][0] if len(decoders) == 1 else decode

    def bind_linear(self, matrix: Matrix, batch: tuple[int, ...], order: int | None = None) -> Product | None:
        runs, inputs = list(self.between(matrix.start, matrix.stop)), matrix.inputs
        if len(runs) == 1:
            return runs[0][0].source.layout().bind_linear(matrix._replace(start=runs[0][0].start), batch, order)
        if not matrix.transposed or any(run.length % inputs for run, _ in runs):
            return None
        parts = []
        for run, done in runs:
            own = matrix._replace(start=run.start, outputs=run.length // inputs)
            if not (multiply := run.source.layout().bind_linear(own, batch, order)):
                return None
            parts.append((multiply, slice(done // inputs, done // inputs + own.outputs)))

        def product(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
            results = []
            for multiply, outputs in parts:
                if (result := multiply(x, None if bias is None else bias[outputs])) is None:
                    return None
                results.append(result)
            return torch.cat(results, -1)

        return product

    def between(self, start: int, stop: int) -> Iterator[tuple[Run, int]]:
        """The runs of this range, each with how much of the range precedes it."""
        self.check_range(start, stop)
        for number, low, high, done in self._cuts.spans(start, stop):
            yield Run(self.runs[number].source, self.runs[number].start + low, high - low), done


def runs_of(source: Source, start: int, stop: int) -> list[Run]:
    """A range of a source. Runs of one that has not yet gone to its device are on the CPU."""
    if isinstance(source.held, JoinedLayout):
        return [run for run, _ in source.held.between(start, stop)]
    is_waiting = source.is_on_host and source.device.type != "cpu"
    return [Run(Source(source.held) if is_waiting else source, start, stop - start)]


def join(runs: Sequence[Run], shape: tuple[int, ...]) -> Source:
    """The source of `runs`: the only run's own, if that is all of it in this shape."""
    only = runs[0].source
    return only if len(runs) == 1 and only.shape == shape else Source(JoinedLayout(runs, shape))


def parts_of(source: Source) -> set[Layout | Unparsed]:
    """What holds the source's memory."""
    held = source.held
    return {run.source.held for run in held.runs} if isinstance(held, JoinedLayout) else {held}
