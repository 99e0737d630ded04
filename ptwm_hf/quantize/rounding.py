"""Rounds one matrix to uniform steps, with no clipping: the entropy coder pays for the levels that are used.

A weight's step is `base_step / sqrt(row importance * column importance)`, which gives every weight of a model the
same share of the damage. The inputs are rounded in turn, and those still to come make up for the errors so far; a
column's importance is then only the part of its input that they cannot stand in for.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import CENTRE_LIMIT, LARGEST_LEVEL, STEP_LIMIT, Band, Levels, band_rows
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize.scratch import Scratch, ScratchBlob
from ptwm_hf.quantize.statistics import BiasUse, Importance, Mean
from ptwm_hf.quantize.weights import Weight

_KEPT_BITS = 3  # of a factor's mantissa: finer ones cost more to store than they gain
_AT_ONCE = 32  # columns, between two matrix products
_CENTRE_BITS = 8  # about what a centre takes in a file
_SAMPLED_ROWS = 1024


class Feedback(NamedTuple):
    """How to go through the inputs. They are padded to equal blocks, which do not affect one another."""

    column_steps: torch.Tensor  # [inputs]; steps here are about 1, so `unit` goes to the rows
    unit: float
    order: torch.Tensor | None = None  # [blocks * size]
    shares: torch.Tensor | None = None  # [blocks, size, size]: of the error in level j, what level k > j takes on


def feedback_of(importance: Importance) -> Feedback:
    columns, moments = importance.columns, importance.moments
    if moments is None:
        return Feedback(*_column_steps(columns.rsqrt()))
    count, size, _ = moments.shape
    diagonal = torch.nn.functional.pad(columns, (0, count * size - len(columns)), value=1).view(count, size)
    # The least important come last, so a factorisation in the opposite order has the variances that remain.
    backwards = diagonal.argsort(stable=True)
    ordered = moments.gather(1, backwards[..., None].expand_as(moments)).gather(
        2, backwards[:, None].expand_as(moments)
    )
    ordered.diagonal(0, 1, 2).copy_(diagonal.gather(1, backwards))
    factor, failed = torch.linalg.cholesky_ex(ordered)
    if failed.any():
        return feedback_of(importance._replace(moments=None))
    factor = factor.flip(1, 2)
    remaining = factor.diagonal(0, 1, 2)
    order = (backwards.flip(1) + size * torch.arange(count, device=factor.device)[:, None]).flatten()
    steps, unit = _column_steps(1 / remaining.flatten()[order.argsort()])
    in_order = steps[order].view(count, size)
    return Feedback(steps[: len(columns)], unit, order, factor * in_order[..., None] / (remaining * in_order)[:, None])


def rounded(values: torch.Tensor, rows: torch.Tensor, feedback: Feedback, base_step: float) -> Band:
    """The band of `values`, [outputs, inputs], whose outputs have the importance `rows`. It is on their device."""
    exact = values.float() / feedback.column_steps
    wanted = (base_step * feedback.unit * rows.rsqrt()).maximum(exact.abs().amax(1) * (16 / LARGEST_LEVEL))
    # Rows move to the next step one after another as the base step grows, so that the size has no jumps.
    thresholds = (torch.arange(len(rows), device=rows.device) + 0.5) / len(rows)
    row_steps = _shortened(wanted, thresholds).clamp(1 / STEP_LIMIT, STEP_LIMIT)
    exact /= row_steps[:, None]
    if centres := _centres(exact):
        exact.addcmul_(centres[0][:, None], centres[1], value=-1)
    peaks, places = exact.abs().max(1)
    signs = exact.gather(1, places[:, None])[:, 0].sign()
    levels = exact.round_() if feedback.order is None else _with_feedback(exact, feedback)
    # A row that would vanish keeps its largest weight: DoRA and weight norm divide by a row's length.
    lost = (~levels.any(1) & (peaks > 0) & (centres[0] == 0 if centres else True)).nonzero()[:, 0]
    levels[lost, places[lost]] = signs[lost]
    row_steps[lost] = _shortened(row_steps[lost] * peaks[lost]).clamp(1 / STEP_LIMIT, STEP_LIMIT)
    integers = levels.clamp_(-LARGEST_LEVEL, LARGEST_LEVEL).int()
    return Band(integers, row_steps, feedback.column_steps, *centres)


def expected_bits(spreads: torch.Tensor) -> torch.Tensor:
    """About the entropy of normal values with these deviations, rounded to integers."""
    return (1 + 2 * math.pi * math.e * spreads.square()).log2() / 2


def _with_feedback(exact: torch.Tensor, feedback: Feedback) -> torch.Tensor:
    assert feedback.order is not None and feedback.shares is not None
    (count, size, _), (outputs, inputs) = feedback.shares.shape, exact.shape
    places, takes = feedback.order.argsort()[:inputs], feedback.shares.mT.contiguous()
    errors = exact.new_zeros((count * size, outputs))  # a column holds its exact levels until it is rounded
    errors[places] = exact.t()
    errors = errors.view(count, size, outputs)
    levels = torch.empty_like(errors)
    for first in range(0, size, _AT_ONCE):
        last = min(first + _AT_ONCE, size)
        levels[:, first:last] = torch.baddbmm(errors[:, first:last], takes[:, first:last, :first], errors[:, :first])
        for j in range(first, last):
            aim = torch.baddbmm(levels[:, j : j + 1], takes[:, j : j + 1, first:j], errors[:, first:j])
            errors[:, j : j + 1] -= torch.round(aim, out=levels[:, j : j + 1])
    return exact.copy_(levels.view(-1, outputs)[places].t())


def _centres(exact: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The rank-one part of the levels, if it saves more than it costs. An embedding's rows lean one way."""
    sample = exact[:: -(-len(exact) // _SAMPLED_ROWS)]
    widths = sample.square().mean(0).sqrt() + 0.1
    even = sample / widths
    even /= even.square().mean(1, keepdim=True).sqrt() + 1e-3
    direction = even[: len(even) // 2 + 1].mean(0)
    for _ in range(4):
        direction = torch.nn.functional.normalize(even.t() @ (even @ direction), dim=0)
    columns = direction * widths
    left = torch.addr(sample, sample @ (direction / widths), columns, alpha=-1)
    saved = (expected_bits(sample.square().mean(0).sqrt()) - expected_bits(left.square().mean(0).sqrt())).mean()
    if not saved > 0.02 + _CENTRE_BITS * sum(exact.shape) / exact.numel():
        return ()
    rows = exact @ (direction / widths)
    balance = (columns.square().mean() / rows.square().mean()) ** 0.25
    centres = (_shortened(part).clamp(-CENTRE_LIMIT, CENTRE_LIMIT) for part in (rows * balance, columns / balance))
    return tuple(part.where(part.abs() >= 1 / 64, 0) for part in centres)


def _column_steps(wanted: torch.Tensor) -> tuple[torch.Tensor, float]:
    unit = float(wanted.median())
    return _shortened(wanted / unit).clamp(1 / STEP_LIMIT, STEP_LIMIT), unit


def _shortened(factors: torch.Tensor, thresholds: torch.Tensor | float = 0.5) -> torch.Tensor:
    """With a mantissa of `_KEPT_BITS`: rounded away from zero if within `thresholds` of a unit of the last place."""
    place = 1 << 23 - _KEPT_BITS
    raised = factors.contiguous().view(torch.int32) + (torch.as_tensor(thresholds) * (place - 1)).int()
    return (raised & -place).view(torch.float32)


_ABOUT_EXACT = 10  # bits a weight; with more, levels may be larger than the weight itself
_QUANTILES = 16
_SPREAD_ROWS = 512


@dataclass(eq=False)
class Task:
    """A weight to round. `pieces` has the rows of each tensor that it is saved as; each gets a blob."""

    weight: Weight
    importance: Callable[[int, bool], Importance]  # of a matrix; with its moments or not
    pieces: Sequence[int]
    means: dict[BiasUse, Mean] = field(default_factory=dict)
    exact_size: Callable[[], float] = lambda: math.inf
    bias_growth: Callable[[Weight, torch.Tensor], int] = lambda bias, shift: 0  # the bytes that a shift adds
    boost: float = 1.0  # its steps are this many times finer
    # The results of the latest rounding.
    blobs: list[ScratchBlob] = field(default_factory=list)  # none, if it stays exact
    shifts: dict[Weight, torch.Tensor] = field(default_factory=dict)  # for each bias, flat
    size: int = 0

    @property
    def count(self) -> int:
        return self.weight.values.numel()

    def spreads(self) -> torch.Tensor:
        """A sample of the deviations of its levels with a base step of 1, before any boost."""
        found, shape = [], self.weight.shape
        every = -(-shape.outputs // _SPREAD_ROWS)
        for matrix in range(0, shape.matrices, -(-shape.matrices // _QUANTILES)):
            sample, done = [], 0
            for part in self.weight.in_parts(matrix):
                sample.append(part[-done % every :: every].clone())
                done += len(part)
            rows, columns, _ = self.importance(matrix, False)
            squares = torch.cat(sample).square() * columns
            across = squares.mean(0).clamp(min=1e-30)
            down = (squares / across).mean(1) * rows[::every]
            found.append(torch.outer(_quantiles(down.sqrt()), _quantiles(across.sqrt())).flatten())
        return _quantiles(torch.cat(found))

    def round(self, base_step: float, scratch: Scratch) -> None:
        self.shifts, self.blobs = {}, []
        (_, rows, columns, _), values = self.weight.shape, self.weight.values
        starts = itertools.accumulate(self.pieces, initial=0)
        spans = []  # of each piece's bands
        for start, piece in zip(starts, self.pieces, strict=False):
            height = band_rows(min(piece, rows), columns, must_divide=piece > rows)
            spans.append([(start + first, start + last) for first, last in windows(0, piece, height)])
        bands = self._bands(itertools.chain(*spans), base_step / self.boost)
        for piece, own in zip(self.pieces, spans, strict=True):
            shape = tuple(values.shape) if len(self.pieces) == 1 else (piece, columns)
            heights = tuple(last - first for first, last in own)
            levels = Levels(values.dtype, shape, columns, heights, lambda _: next(bands))  # they are asked for in turn
            self.blobs.append(ScratchBlob(scratch, encode_levels(levels, Engine.default()), values.dtype, shape))
        self.size = sum(blob.size for blob in self.blobs) + sum(
            itertools.starmap(self.bias_growth, self.shifts.items())
        )
        if 8 * self.size > _ABOUT_EXACT * self.count and self.size >= self.exact_size():
            self.shifts, self.blobs, self.size = {}, [], int(self.exact_size())

    def _bands(self, spans: Iterator[tuple[int, int]], base_step: float) -> Iterator[Band]:
        """The band of each span of rows, on the CPU."""
        shape = self.weight.shape
        for matrix, within in itertools.groupby(spans, lambda span: span[0] // shape.rows):
            importance = self.importance(matrix, True)
            feedback, rows, whole = feedback_of(importance), importance.rows, None
            del importance
            for start, stop in within:
                first, last = start - matrix * shape.rows, stop - matrix * shape.rows
                if shape.inputs_first:
                    whole = whole or self._rounded(matrix, 0, shape.columns, rows, feedback, base_step).transposed()
                    band = whole.rows(first, last)
                else:
                    band = self._rounded(matrix, first, last, rows, feedback, base_step)
                yield Band._make(part if part is None else part.cpu() for part in band)
                del band  # before the next is made

    def _rounded(
        self, matrix: int, first: int, last: int, rows: torch.Tensor, feedback: Feedback, base_step: float
    ) -> Band:
        """Round these outputs, and add their mean errors to the shifts of their biases."""
        values = self.weight.read(matrix, first, last)
        band = rounded(values, rows[first:last], feedback, base_step)
        for use, mean in self.means.items():
            low, high = max(first, use.first), min(last, use.last)
            if use.matrix != matrix or low >= high:
                continue
            span = low - first, high - first
            errors = values[slice(*span)].float() - band.rows(*span).values(values.dtype).float()
            outputs = torch.arange(low - use.first, high - use.first, device=values.device)
            groups = outputs // ((use.last - use.first) // len(mean.total))
            mean_errors = (errors @ mean.total.t()).gather(1, groups[:, None])[:, 0] / mean.count.clamp(min=1)
            shift = self.shifts.setdefault(use.bias, errors.new_zeros(use.bias.values.numel()))
            shift[use.offset + outputs] += mean_errors
        return band


def _quantiles(values: torch.Tensor) -> torch.Tensor:
    """The middles of `_QUANTILES` equal shares of the values. torch's own `quantile` refuses a long vector."""
    places = (2 * torch.arange(_QUANTILES, device="cpu") + 1) * len(values) // (2 * _QUANTILES)
    return values.cpu().sort().values[places]
