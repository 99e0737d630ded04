"""A layout made of segments of other sources, such as a stack of experts whose blobs stay where they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ptwm_hf.codec.levels import Cuts, Levels, joined
from ptwm_hf.layouts.base import Decoder, Layout, Matrix, Product
from ptwm_hf.layouts.source import Source, UnparsedBlob


class Segment(NamedTuple):
    source: Source
    start: int
    length: int

    def levels(self) -> Levels | None:
        whole = self.source.values().levels()
        if not whole or not self.length or self.start % whole.columns or self.length % whole.columns:
            return None
        return whole.between(self.start // whole.columns, (self.start + self.length) // whole.columns)


class JoinedLayout(Layout):
    """`segments` is not empty. Its sources have one dtype and device, and are not joined themselves."""

    def __init__(self, segments: Sequence[Segment], shape: tuple[int, ...]) -> None:
        super().__init__(segments[0].source.dtype, shape, segments[0].source.device)
        self.segments = segments
        self._cuts = Cuts(segment.length for segment in segments)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in {segment.source.held for segment in self.segments})

    def levels(self) -> Levels | None:
        return (
            joined([segment.levels() for segment in self.segments], self.shape) if self.segments[0].levels() else None
        )

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        decoders = [
            (segment.source.layout().bind_decode(segment.start, segment.start + segment.length, past_cache), done)
            for segment, done in self.between(start, stop)
        ]

        def decode(out: torch.Tensor) -> None:
            for decoder, done in decoders:
                decoder(out.view(-1)[done:])

        return decoders[0][0] if len(decoders) == 1 else decode

    def bind_linear(self, matrix: Matrix, batch: tuple[int, ...], order: int | None = None) -> Product | None:
        segments, inputs = list(self.between(matrix.start, matrix.stop)), matrix.inputs
        if len(segments) == 1:
            return segments[0][0].source.layout().bind_linear(matrix._replace(start=segments[0][0].start), batch, order)
        if not matrix.transposed or any(segment.length % inputs for segment, _ in segments):
            return None
        parts = []
        for segment, done in segments:
            own = matrix._replace(start=segment.start, outputs=segment.length // inputs)
            if not (multiply := segment.source.layout().bind_linear(own, batch, order)):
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

    def between(self, start: int, stop: int) -> Iterator[tuple[Segment, int]]:
        """Yield the segments of this range, each with the number of the range's elements that precede it."""
        self.check_range(start, stop)
        for number, low, high, done in self._cuts.spans(start, stop):
            yield Segment(self.segments[number].source, self.segments[number].start + low, high - low), done


def segments_of(source: Source, start: int, stop: int) -> list[Segment]:
    """Return a range of `source` as segments. If it has not yet gone to its device, they are on the CPU."""
    if isinstance(source.held, JoinedLayout):
        return [segment for segment, _ in source.held.between(start, stop)]
    is_waiting = source.is_on_host and source.device.type != "cpu"
    return [Segment(Source(source.held) if is_waiting else source, start, stop - start)]


def join(segments: Sequence[Segment], shape: tuple[int, ...]) -> Source:
    """Return a source for `segments`. A single segment that is all of its source in this shape gives that source."""
    only = segments[0].source
    return only if len(segments) == 1 and only.shape == shape else Source(JoinedLayout(segments, shape))


def parts_of(source: Source) -> set[Layout | UnparsedBlob]:
    """Return the layouts and blobs that hold the memory of `source`."""
    held = source.held
    return {segment.source.held for segment in held.segments} if isinstance(held, JoinedLayout) else {held}
