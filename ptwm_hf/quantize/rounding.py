"""Rounds one weight to levels, with no clipping: the entropy coder pays only for the levels that are used.

An element's scale is `base scale / sqrt(row importance * column importance)`, which gives every element of a model
the same share of the damage. As in GPTQ, the columns are rounded in turn, and those still to come make up for the
errors so far. A column's importance is then only the part of its input that they cannot stand in for.

The functions here work on a matrix as [outputs, inputs]. `Rounder` applies them to a weight, a band at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import LARGEST_LEVEL, SCALE_LIMIT, SHIFT_LIMIT, Band, Levels, band_rows
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize.scratch import Scratch, ScratchBlob
from ptwm_hf.quantize.statistics import BiasUse, Importance, InputSum
from ptwm_hf.quantize.weights import Weight

_MANTISSA_BITS = 3  # of a scale or a shift: finer ones cost more to store than they gain
_LAZY_COLUMNS = 32  # are rounded between two large matmuls, as in GPTQ's lazy batches
_SHIFT_BITS = 8  # about what a shift takes in a file
_ROWS_FOR_SHIFTS, _ROWS_FOR_SPREADS = 1024, 512  # are sampled
_QUANTILES = 16
_ABOUT_EXACT = 10  # bits a weight; with more, levels may be larger than the weight itself


class ErrorFeedback(NamedTuple):
    """How to go through a matrix's columns. They are padded to equal blocks, which do not affect one another."""

    column_scales: torch.Tensor  # [inputs], about 1
    unit: float  # what was divided out of those, and goes to the rows' scales
    order: torch.Tensor | None = None  # [blocks * size]; None to round each element to its nearest level
    shares: torch.Tensor | None = None  # [blocks, size, size]: of the error in column j, what column k > j takes on


def error_feedback(importance: Importance) -> ErrorFeedback:
    """Find the columns' scales, order and shares, from the Cholesky factor of the Hessian."""
    columns, hessian = importance.columns, importance.hessian
    if hessian is None:
        return ErrorFeedback(*_column_scales(columns.rsqrt()))
    blocks, size, _ = hessian.shape
    diagonal = torch.nn.functional.pad(columns, (0, blocks * size - len(columns)), value=1).view(blocks, size)
    # The least important come last, so a factorisation in the opposite order has the variances that remain.
    backwards = diagonal.argsort(stable=True)
    ordered = hessian.gather(1, backwards[:, :, None].expand_as(hessian))
    ordered = ordered.gather(2, backwards[:, None, :].expand_as(hessian))
    ordered.diagonal(0, 1, 2).copy_(diagonal.gather(1, backwards))
    factor, failed = torch.linalg.cholesky_ex(ordered)
    if failed.any():
        return error_feedback(importance._replace(hessian=None))
    factor = factor.flip(1, 2)
    remaining = factor.diagonal(0, 1, 2)
    block_starts = size * torch.arange(blocks, device=factor.device)
    order = (backwards.flip(1) + block_starts[:, None]).flatten()
    scales, unit = _column_scales(1 / remaining.flatten()[order.argsort()])
    in_order = scales[order].view(blocks, size)
    shares = factor * in_order[:, :, None] / (remaining * in_order)[:, None, :]
    return ErrorFeedback(scales[: len(columns)], unit, order, shares)


def round_band(values: torch.Tensor, row_importance: torch.Tensor, feedback: ErrorFeedback, base_scale: float) -> Band:
    """Round some rows of a matrix. The band is on their device."""
    rows = len(values)
    exact = values.float() / feedback.column_scales  # the levels, before they are rounded
    finest = exact.abs().amax(1) * (16 / LARGEST_LEVEL)
    wanted = (base_scale * feedback.unit * row_importance.rsqrt()).maximum(finest)
    # Rows move to the next scale one after another as the base scale grows, so that the size has no jumps.
    thresholds = (torch.arange(rows, device=values.device) + 0.5) / rows
    row_scales = _storable_scales(wanted, thresholds)
    exact /= row_scales[:, None]
    row_shifts, column_shifts = _shifts(exact) or (None, None)
    if row_shifts is not None and column_shifts is not None:
        exact.addcmul_(row_shifts[:, None], column_shifts, value=-1)
    peaks, peak_columns = exact.abs().max(1)
    peak_signs = exact.gather(1, peak_columns[:, None])[:, 0].sign()
    levels = exact.round_() if feedback.order is None else _round_with_feedback(exact, feedback)

    # A row that would vanish keeps its largest weight: DoRA and weight norm divide by a row's length.
    vanishes = ~levels.any(1) & (peaks > 0)
    if row_shifts is not None:
        vanishes &= row_shifts == 0
    lost = vanishes.nonzero()[:, 0]
    levels[lost, peak_columns[lost]] = peak_signs[lost]
    row_scales[lost] = _storable_scales(row_scales[lost] * peaks[lost])
    integers = levels.clamp_(-LARGEST_LEVEL, LARGEST_LEVEL).int()
    return Band(integers, row_scales, feedback.column_scales, row_shifts, column_shifts)


def expected_bits(spreads: torch.Tensor) -> torch.Tensor:
    """Estimate the entropy of normal values with these standard deviations, once they are rounded to integers."""
    return (1 + 2 * math.pi * math.e * spreads.square()).log2() / 2


def _round_with_feedback(exact: torch.Tensor, feedback: ErrorFeedback) -> torch.Tensor:
    """Round `exact` in place, a column at a time. All blocks take their j-th column together."""
    assert feedback.order is not None and feedback.shares is not None
    (blocks, size, _), (outputs, inputs) = feedback.shares.shape, exact.shape
    turns = feedback.order.argsort()[:inputs]  # of each column
    takes = feedback.shares.mT.contiguous()
    errors = exact.new_zeros((blocks * size, outputs))  # a column holds its exact levels until it is rounded
    errors[turns] = exact.t()
    errors = errors.view(blocks, size, outputs)
    levels = torch.empty_like(errors)
    for first, last in windows(0, size, _LAZY_COLUMNS):
        levels[:, first:last] = torch.baddbmm(errors[:, first:last], takes[:, first:last, :first], errors[:, :first])
        for j in range(first, last):
            target = torch.baddbmm(levels[:, j : j + 1], takes[:, j : j + 1, first:j], errors[:, first:j])
            errors[:, j : j + 1] -= torch.round(target, out=levels[:, j : j + 1])
    return exact.copy_(levels.view(-1, outputs)[turns].t())


def _shifts(exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Find the rows' and the columns' shifts, if they save more than they cost.

    Their product is the rank-one part of the levels. It is large in an embedding, whose rows all lean one way.
    """
    stride = math.ceil(len(exact) / _ROWS_FOR_SHIFTS)
    sample = exact[::stride]
    spreads_before = sample.square().mean(0).sqrt()
    widths = spreads_before + 0.1
    normalised = sample / widths
    normalised /= normalised.square().mean(1, keepdim=True).sqrt() + 1e-3
    direction = normalised[: len(normalised) // 2 + 1].mean(0)
    for _ in range(4):  # power iteration
        direction = torch.nn.functional.normalize(normalised.t() @ (normalised @ direction), dim=0)
    columns = direction * widths
    residual = torch.addr(sample, sample @ (direction / widths), columns, alpha=-1)
    saved_bits = (expected_bits(spreads_before) - expected_bits(residual.square().mean(0).sqrt())).mean()
    if not saved_bits > 0.02 + _SHIFT_BITS * sum(exact.shape) / exact.numel():  # or it is not a number
        return None
    rows = exact @ (direction / widths)
    balance = (columns.square().mean() / rows.square().mean()) ** 0.25
    return _storable_shifts(rows * balance), _storable_shifts(columns / balance)


def _column_scales(wanted: torch.Tensor) -> tuple[torch.Tensor, float]:
    unit = float(wanted.median())
    return _storable_scales(wanted / unit), unit


def _storable_scales(scales: torch.Tensor, thresholds: torch.Tensor | float = 0.5) -> torch.Tensor:
    return _shorten_mantissas(scales, thresholds).clamp(1 / SCALE_LIMIT, SCALE_LIMIT)


def _storable_shifts(shifts: torch.Tensor) -> torch.Tensor:
    shifts = _shorten_mantissas(shifts, 0.5).clamp(-SHIFT_LIMIT, SHIFT_LIMIT)
    return shifts.where(shifts.abs() >= 1 / 64, 0)


def _shorten_mantissas(values: torch.Tensor, thresholds: torch.Tensor | float) -> torch.Tensor:
    """Keep `_MANTISSA_BITS` of each: round away from zero if within `thresholds` of a unit of the last place."""
    last_place = 1 << (23 - _MANTISSA_BITS)
    raised = values.contiguous().view(torch.int32) + (torch.as_tensor(thresholds) * (last_place - 1)).int()
    return (raised & -last_place).view(torch.float32)


@dataclass(eq=False)
class Rounder:
    """Rounds one weight to blobs, and corrects its biases. The search may ask again, with another base scale."""

    weight: Weight
    importance: Callable[[int, bool], Importance]  # of one of its matrices; with the Hessian or not
    pieces: Sequence[int]  # the rows of each tensor that the weight is saved as; each gets a blob
    input_sums: dict[BiasUse, InputSum] = field(default_factory=dict)
    exact_size: Callable[[], float] = lambda: math.inf  # its bytes without loss
    bias_growth: Callable[[Weight, torch.Tensor], int] = lambda bias, correction: 0  # the bytes that a correction adds
    boost: float = 1.0  # its scales are this many times finer than its importance asks
    # The results of the latest rounding.
    blobs: list[ScratchBlob] = field(default_factory=list)  # none, if it stays exact
    bias_corrections: dict[Weight, torch.Tensor] = field(default_factory=dict)  # flat
    size: int = 0  # bytes

    @property
    def numel(self) -> int:
        return self.weight.values.numel()

    @functools.cached_property
    def spreads(self) -> torch.Tensor:
        """Estimate quantiles of the standard deviations of its levels, at a base scale of 1 and before any boost."""
        found, shape = [], self.weight.shape
        row_stride = math.ceil(shape.outputs / _ROWS_FOR_SPREADS)
        for matrix in range(0, shape.matrices, math.ceil(shape.matrices / _QUANTILES)):
            sample, rows_read = [], 0
            for part in self.weight.in_parts(matrix):
                first_sampled = -rows_read % row_stride
                sample.append(part[first_sampled::row_stride].clone())
                rows_read += len(part)
            importance = self.importance(matrix, False)
            squares = torch.cat(sample).square() * importance.columns
            by_column = squares.mean(0).clamp(min=1e-30)
            by_row = (squares / by_column).mean(1) * importance.rows[::row_stride]
            found.append(torch.outer(_quantiles(by_row.sqrt()), _quantiles(by_column.sqrt())).flatten())
        return _quantiles(torch.cat(found))

    def round(self, base_scale: float, scratch: Scratch) -> None:
        """Round the weight, and set the results. It stays exact if that is smaller."""
        self.bias_corrections, self.blobs = {}, []
        (_, rows, columns, _), values = self.weight.shape, self.weight.values
        spans_by_piece, start = [], 0  # the rows of each band
        for piece in self.pieces:
            height = band_rows(min(piece, rows), columns, must_divide=piece > rows)
            spans_by_piece.append([(start + first, start + last) for first, last in windows(0, piece, height)])
            start += piece
        bands = self._bands(itertools.chain(*spans_by_piece), base_scale / self.boost)
        for piece, spans in zip(self.pieces, spans_by_piece, strict=True):
            shape = tuple(values.shape) if len(self.pieces) == 1 else (piece, columns)
            heights = tuple(last - first for first, last in spans)
            levels = Levels(values.dtype, shape, columns, heights, lambda _: next(bands))  # they are asked for in turn
            self.blobs.append(ScratchBlob(scratch, encode_levels(levels, Engine.default()), values.dtype, shape))
        self.size = sum(blob.size for blob in self.blobs)
        self.size += sum(self.bias_growth(bias, correction) for bias, correction in self.bias_corrections.items())
        if 8 * self.size > _ABOUT_EXACT * self.numel and self.size >= self.exact_size():
            self.bias_corrections, self.blobs, self.size = {}, [], int(self.exact_size())

    def _bands(self, spans: Iterator[tuple[int, int]], base_scale: float) -> Iterator[Band]:
        """Yield the band of each span of the weight's rows, on the CPU."""
        shape = self.weight.shape
        for matrix, own_spans in itertools.groupby(spans, lambda span: span[0] // shape.rows):
            importance = self.importance(matrix, True)
            feedback, rows = error_feedback(importance), importance.rows
            del importance  # with its Hessian
            whole = None
            if shape.inputs_first:  # each band has some of the inputs, so all are rounded together
                whole = self._round_outputs(matrix, 0, shape.outputs, rows, feedback, base_scale).transposed()
            for start, stop in own_spans:
                first, last = start - matrix * shape.rows, stop - matrix * shape.rows
                if whole:
                    band = whole.rows(first, last)
                else:
                    band = self._round_outputs(matrix, first, last, rows, feedback, base_scale)
                yield Band._make(None if part is None else part.cpu() for part in band)
                del band  # before the next is made

    def _round_outputs(
        self, matrix: int, first: int, last: int, rows: torch.Tensor, feedback: ErrorFeedback, base_scale: float
    ) -> Band:
        """Round these outputs of a matrix, and add their mean errors to the corrections of their biases."""
        values = self.weight.read(matrix, first, last)
        band = round_band(values, rows[first:last], feedback, base_scale)
        for use, inputs in self.input_sums.items():
            low, high = max(first, use.first), min(last, use.last)
            if use.matrix != matrix or low >= high:
                continue
            rounded = band.rows(low - first, high - first).values(values.dtype)
            errors = values[low - first : high - first].float() - rounded.float()
            outputs = torch.arange(low - use.first, high - use.first, device=values.device)
            groups = outputs // ((use.last - use.first) // len(inputs.total))  # of a grouped convolution
            summed_errors = (errors @ inputs.total.t()).gather(1, groups[:, None])[:, 0]
            correction = self.bias_corrections.setdefault(use.bias, errors.new_zeros(use.bias.values.numel()))
            correction[use.offset + outputs] += summed_errors / inputs.count.clamp(min=1)
        return band


def _quantiles(values: torch.Tensor) -> torch.Tensor:
    """Return the middles of `_QUANTILES` equal shares of the values. torch's own `quantile` refuses a long vector."""
    middles = (2 * torch.arange(_QUANTILES, device="cpu") + 1) * len(values) // (2 * _QUANTILES)
    return values.cpu().sort().values[middles]
