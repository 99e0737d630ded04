"""Runs the model on the calibration data, once forwards and once backwards, and gathers statistics.

Each use of a weight is added to its statistics as soon as the backward pass reaches it, and is then let go.
"""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf import progress
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize import running
from ptwm_hf.quantize.data import Batches, Data
from ptwm_hf.quantize.running import Batch, FastMatmuls
from ptwm_hf.quantize.scratch import Activations, Scratch
from ptwm_hf.quantize.statistics import Statistics
from ptwm_hf.quantize.uses import Recorder, Use, identity
from ptwm_hf.quantize.weights import Weight, some_names, warn

_ENOUGH_TOKENS = 1000  # with fewer there is a warning, unless the model is very narrow
_SLICE = 1 << 22  # elements held as float32 at a time
_LARGEST_INPUT = 16  # an input is scaled down to this many times the size that nine in ten stay below
FAINT_INPUT = 0.25  # of the median size. Below this, a token's gradient counts for less


@dataclass
class Findings:
    """What the passes have found."""

    statistics: dict[Weight, Statistics] = field(default_factory=dict)
    changed: list[Weight] = field(default_factory=list)  # by the model's forward pass
    overflows: int = 0  # batches in which some tokens were not finite, and were left out


class OutputGradients(NamedTuple):
    """Outputs, and random gradients for them whose covariance is the curvature of the loss."""

    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor]
    curvature: torch.Tensor | None = None  # its exact diagonal, for logits


def calibrate(
    model: torch.nn.Module,
    weights: Sequence[Weight],
    batches: Sequence[Batch],
    device: torch.device | None,
    scratch: Scratch,
) -> Findings:
    """Gather the statistics of each weight that the batches reach. Their Hessians lie in `scratch`."""
    findings, generator = Findings(), torch.Generator().manual_seed(0)
    with (
        running.standing_in(model, {weight: weight.values for weight in weights}, device) as stand_ins,
        running.config_overridden(model, "use_cache", False),
        Scratch(scratch.folder) as for_activations,
        progress.stage("Calibrating", len(batches)) as advance,
    ):
        known = {identity(stand_in): weight for weight, stand_in in stand_ins.items()}
        for batch in batches:
            activations = Activations(for_activations)
            with torch.enable_grad(), FastMatmuls():
                with activations.saving(), Recorder(known, activations) as recorder:
                    output = running.call(model, batch)
                recorder.note_edge()
                start = _output_gradients(output, batch, generator)
                del output
                _BackwardPass(findings, scratch).run(recorder, start)
            del recorder, start
            advance()
        for weight in weights:
            if weight.is_wanted and known.get(identity(weight.slots[0].tensor)) is not weight:
                findings.changed.append(weight)
    for weight in findings.changed:  # what was seen of it is not true of its stored values
        findings.statistics.pop(weight, None)
    return findings


@torch.no_grad()
def _output_gradients(output: object, batch: Batch, generator: torch.Generator) -> OutputGradients:
    """Draw the gradients that the backward pass starts from.

    For logits, the loss is the KL divergence from the model itself, so labels are drawn from its own distribution.
    For other outputs it is their relative squared error. Beside logits, its mean counts like the mean divergence.
    """
    logits, leaves = running.logits_of(output), [leaf for leaf in running.tensors_of(output) if leaf.requires_grad]
    if logits is None or not logits.requires_grad:
        return OutputGradients(leaves, [_noise_for(leaf, generator) for leaf in leaves])
    flat, counted = logits.flatten(0, -2), running.counted_positions(logits, batch).flatten()
    gradient, curvature = torch.empty_like(flat), flat.new_zeros(flat.shape[1], dtype=torch.float32)
    for first, last in windows(0, len(flat), max(_SLICE // flat.shape[1], 1)):
        probabilities = flat[first:last].float().softmax(-1).nan_to_num_(0)
        labels = running.draw(probabilities, generator)
        is_counted = (counted[first:last] & (probabilities.sum(1) > 0))[:, None]
        curvature += (probabilities * (1 - probabilities) * is_counted).sum(0)
        probabilities.scatter_add_(1, labels, -torch.ones_like(labels, dtype=torch.float32))  # that of cross-entropy
        gradient[first:last] = probabilities * is_counted
    others = [_noise_for(leaf, generator) * math.sqrt(len(flat) / max(leaf.numel(), 1)) for leaf in leaves[1:]]
    return OutputGradients(leaves, [gradient.view(logits.shape), *others], curvature)


def _noise_for(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw a gradient for an output that is not logits: normal noise, over the output's root mean square."""
    is_finite = output.isfinite()
    size = output.where(is_finite, 0).float().square().mean().sqrt().clamp(min=1e-4)
    noise = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu").to(output.device)
    return (noise * is_finite / size).to(output.dtype)


class _BackwardPass:
    """Runs the backward pass of one batch, and adds each use of a weight to its statistics."""

    def __init__(self, findings: Findings, scratch: Scratch) -> None:
        self._findings, self._scratch = findings, scratch
        self._all_finite: list[torch.Tensor] = []  # for each use. They are read at the end, so a device never waits
        self._curvature: torch.Tensor | None = None
        self._logit_count = 0

    def run(self, recorder: Recorder, start: OutputGradients) -> None:
        if not start.outputs or not recorder.uses:
            return
        self._curvature, self._logit_count = start.curvature, start.outputs[0].numel()
        for use, edge in recorder.uses.items():
            edge.node.register_prehook(functools.partial(self._on_gradient, use, edge.output_nr))
        try:
            # With these as its inputs, autograd visits every use, and computes no gradient of a weight.
            torch.autograd.backward(start.outputs, start.gradients, inputs=list(recorder.uses.values()))
        except RuntimeError as error:
            error.add_note("Calibration needs a backward pass through the model.")
            raise
        self._findings.overflows += not all(flag.item() for flag in self._all_finite)

    def _on_gradient(self, use: Use, number: int, gradients: Sequence[torch.Tensor | None]) -> None:
        if (gradient := gradients[number]) is not None:
            with _disable_current_modes():
                self._add_use(use, gradient)

    def _add_use(self, use: Use, gradient: torch.Tensor) -> None:
        if use.weight not in self._findings.statistics:
            self._findings.statistics[use.weight] = Statistics(use.weight, self._scratch)
        statistics, operand = self._findings.statistics[use.weight], use.operand()
        if use.indices is not None:
            gradient = gradient.reshape(len(use.indices), -1)
            _, gradient_factors, _ = self._token_factors(operand.reshape(gradient.shape), gradient)
            statistics.add_lookup(use.indices, gradient.float().nan_to_num(0, 0, 0) * gradient_factors[:, None])
            return
        curvature = None
        if gradient.numel() == self._logit_count:  # the last matmul of that size made the logits
            curvature, self._curvature = self._curvature, None
        for matrix, first, last, pairs in use.parts:
            for x, own_gradient in pairs(operand, gradient):
                groups = x.shape[1]
                input_factors, gradient_factors, finite = self._token_factors(x.flatten(1), own_gradient)
                x = x.float().nan_to_num(0, 0, 0).mul_(input_factors[:, None, None])
                if use.bias:
                    statistics.add_inputs(use.bias, x, finite.sum())
                by_token, by_output = _squares(own_gradient, gradient_factors, groups)
                is_head = curvature is not None and len(curvature) == last - first
                if curvature is not None and is_head:  # a few draws would miss most of a vocabulary
                    by_output = curvature * (by_output.sum() / curvature.sum().clamp(min=1e-30))
                if groups > 1:  # they share one Hessian, so each one's own magnitude goes to its outputs
                    energies = x.square().mean((0, 2))
                    shares = energies / energies.mean().clamp(min=1e-30)
                    by_output *= shares.repeat_interleave(len(by_output) // groups)
                statistics.add_matmul(matrix, first, x.flatten(0, 1), by_token.flatten(), by_output, is_head)

    def _token_factors(
        self, x: torch.Tensor, gradient: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return for each token a factor for its input, one for its gradient, and whether both are finite.

        The statistics multiply the mean of all inputs by the mean of all gradients, so one extreme token would make
        its layer look important, and leave the others too few bits. Such an input is therefore scaled down. And an
        untrained token, whose embedding is almost zero, gets an enormous gradient from each normalisation; but no
        error in a weight can act on so faint an input, so that gradient is scaled down with it.
        """
        sizes = x.abs().mean(1, dtype=torch.float32)
        finite = sizes.isfinite() & (gradient.abs().amax(1).float() < 1e15)  # so that its square is finite too
        self._all_finite.append(finite.all())
        sizes = sizes.where(finite & (sizes > 0), torch.nan)
        median, high = sizes.nanquantile(sizes.new_tensor([0.5, 0.9]), interpolation="higher")
        input_factors = (_LARGEST_INPUT * high / sizes).clamp(max=1).nan_to_num(0)
        gradient_factors = (sizes / (FAINT_INPUT * median)).clamp(max=1).nan_to_num(0)
        return input_factors, gradient_factors, finite


def _squares(gradient: torch.Tensor, factors: torch.Tensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sum the squares of `gradient` times its tokens' `factors`: for each token and group, and for each output."""
    by_token, by_output = [], gradient.new_zeros(gradient.shape[1], dtype=torch.float32)
    at_once = max(_SLICE // gradient.shape[1], 1)
    for rows, own_factors in zip(gradient.split(at_once), factors.split(at_once), strict=True):
        squares = (rows * own_factors[:, None]).square_().nan_to_num_(0, 0, 0)
        by_token.append(squares.unflatten(1, (groups, -1)).sum(2))
        by_output += squares.sum(0)
    return torch.cat(by_token), by_output


def check_data(findings: Findings, used: Batches, data: Data) -> None:
    """Warn of what went wrong in calibration, or refuse if that has left nothing to go by."""
    usable = {weight: found for weight, found in findings.statistics.items() if found.is_usable}
    if findings.overflows:
        where = f"The model's values are not finite in {findings.overflows} of {len(used.batches)} batches"
        if 2 * len(usable) < len(findings.statistics):
            raise ValueError(f"{where}, which leaves nothing to calibrate on. Check data=; float16 may need bfloat16")
        warn(f"{where}. Calibration left those tokens out")
    if findings.changed:
        warn(
            f"The model's forward pass changes {some_names(findings.changed)}. They are rounded as they were before "
            "it, without calibration. Save the model before you run it"
        )
    if not usable:
        warn("No output of the model was seen to depend on a weight, so the weights are rounded without calibration")
        return
    if used.source == "batches":
        count, unit = median_low(found.tokens for found in usable.values()), "inputs a layer"
    else:
        count, unit = sum(used.counts), "tokens"
    enough = min(_ENOUGH_TOKENS, 4 * max(weight.shape.inputs for weight in usable))
    if count < enough:
        items = data if isinstance(data, list | tuple) else [data]
        names_a_file = any(isinstance(item, str) and os.path.isfile(item) for item in items)
        advice = "A string is taken for the text itself: pass a file as a Path" if names_a_file else "Pass more data"
        warn(f"Calibration had only {count:,} {unit}, where it needs {enough:,} and does better with more. {advice}")
