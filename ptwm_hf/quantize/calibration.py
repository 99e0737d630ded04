"""Runs the model on the calibration data, once forwards and once backwards, and gathers statistics.

Each use of a weight is added to its statistics as soon as the backward pass reaches it, and is then let go.
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ptwm_hf import progress
from ptwm_hf.quantize import running
from ptwm_hf.quantize.data import Batches, Data
from ptwm_hf.quantize.running import Batch, QuickProducts
from ptwm_hf.quantize.scratch import Activations, Scratch
from ptwm_hf.quantize.statistics import Statistics
from ptwm_hf.quantize.uses import Recorder, Use, identity
from ptwm_hf.quantize.weights import Weight, listed, warn

_ENOUGH_TOKENS = 1000
_SLICE = 1 << 22  # elements held as float32 at a time
_WILD = 16  # an input is scaled down to this many times the size that nine in ten stay below
FAINT = 0.25  # of the median size. Below this, a token's gradient counts for less


@dataclass
class Findings:
    statistics: dict[Weight, Statistics] = field(default_factory=dict)
    changed: list[Weight] = field(default_factory=list)  # by the model's forward pass
    overflows: int = 0  # batches in which some tokens were not finite, and were left out


class Probes(NamedTuple):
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
    """Gather the statistics of each weight that the batches reach. Their moments lie in `scratch`."""
    findings, generator = Findings(), torch.Generator().manual_seed(0)
    with (
        running.standing_in(model, {weight: weight.values for weight in weights}, device) as stand_ins,
        running.configured(model, "use_cache", False),
        Scratch(scratch.folder) as for_activations,
        progress.stage("Calibrating", len(batches)) as advance,
    ):
        known = {identity(stand_in): weight for weight, stand_in in stand_ins.items()}
        for batch in batches:
            activations = Activations(for_activations)
            with torch.enable_grad(), QuickProducts():
                with activations.saving(), Recorder(known, activations) as recorder:
                    output = running.call(model, batch)
                recorder.note_edge()
                probes = _probes(output, batch, generator)
                del output
                _BackwardPass(findings, scratch).run(recorder, probes)
            del recorder, probes
            advance()
        findings.changed = [w for w in weights if w.is_wanted and known.get(identity(w.slots[0].tensor)) is not w]
    for weight in findings.changed:  # what was seen of it is not true of its stored values
        findings.statistics.pop(weight, None)
    return findings


@torch.no_grad()
def _probes(output: object, batch: Batch, generator: torch.Generator) -> Probes:
    """For logits, the loss is the KL divergence from the model itself. Otherwise it is the relative squared error."""
    logits = running.logits_of(output)
    if logits is None or not logits.requires_grad:
        leaves = [leaf for leaf in running.tensors_of(output) if leaf.requires_grad]
        return Probes(leaves, [_noise_for(leaf, generator) for leaf in leaves])
    flat, counted = logits.flatten(0, -2), running.counted_positions(logits, batch).flatten()
    gradient, curvature = torch.empty_like(flat), flat.new_zeros(flat.shape[1], dtype=torch.float32)
    at_once = max(_SLICE // flat.shape[1], 1)
    for rows, out, counts in zip(flat.split(at_once), gradient.split(at_once), counted.split(at_once), strict=True):
        chances = rows.float().softmax(-1).nan_to_num_(0)
        labels = running.draw(chances, generator)
        counts = (counts & (chances.sum(1) > 0))[:, None]
        curvature += (chances * (1 - chances) * counts).sum(0)
        out.copy_(chances.scatter_add_(1, labels, -torch.ones_like(labels, dtype=torch.float32)) * counts)
    return Probes([logits], [gradient.view(logits.shape)], curvature)


def _noise_for(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    is_finite = output.isfinite()
    size = output.where(is_finite, 0).float().square().mean().sqrt().clamp(min=1e-4)
    noise = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu").to(output.device)
    return (noise * is_finite / size).to(output.dtype)


class _BackwardPass:
    """That of one batch."""

    def __init__(self, findings: Findings, scratch: Scratch) -> None:
        self._findings, self._scratch = findings, scratch
        self._all_finite: list[torch.Tensor] = []  # for each use. They are read at the end, so a device never waits
        self._curvature: torch.Tensor | None = None
        self._logit_count = 0

    def run(self, recorder: Recorder, probes: Probes) -> None:
        if not probes.outputs or not recorder.uses:
            return
        self._curvature, self._logit_count = probes.curvature, probes.outputs[0].numel()
        for use, edge in recorder.uses.items():
            edge.node.register_prehook(functools.partial(self._arrived, use, edge.output_nr))
        try:
            # With these as its inputs, autograd visits every use, and computes no gradient of a weight.
            torch.autograd.backward(probes.outputs, probes.gradients, inputs=list(recorder.uses.values()))
        except RuntimeError as error:
            error.add_note("Calibration needs a backward pass through the model.")
            raise
        self._findings.overflows += not all(flag.item() for flag in self._all_finite)

    def _arrived(self, use: Use, number: int, gradients: Sequence[torch.Tensor | None]) -> None:
        if (gradient := gradients[number]) is not None:
            with _disable_current_modes():
                self._gather(use, gradient)

    def _gather(self, use: Use, gradient: torch.Tensor) -> None:
        if use.weight not in self._findings.statistics:
            self._findings.statistics[use.weight] = Statistics(use.weight, self._scratch)
        statistics, operand = self._findings.statistics[use.weight], use.operand()
        if use.indices is not None:
            gradient = gradient.reshape(len(use.indices), -1)
            _, counts, _ = self._screen(operand.reshape(gradient.shape), gradient)
            statistics.add_lookup(use.indices, gradient.float().nan_to_num(0, 0, 0) * counts[:, None])
            return
        curvature = None
        if gradient.numel() == self._logit_count:  # the last product of that size made the logits
            curvature, self._curvature = self._curvature, None
        for matrix, first, last, pairs in use.parts:
            for x, own_gradient in pairs(operand, gradient):
                groups = x.shape[1]
                scales, counts, finite = self._screen(x.flatten(1), own_gradient)
                x = x.float().nan_to_num(0, 0, 0).mul_(scales[:, None, None])
                if use.bias:
                    statistics.add_mean(use.bias, x, finite.sum())
                by_token, by_output = _squares(own_gradient, counts, groups)
                is_head = curvature is not None and len(curvature) == last - first
                if curvature is not None and is_head:  # a few draws would miss most of a vocabulary
                    by_output = curvature * (by_output.sum() / curvature.sum().clamp(min=1e-30))
                if groups > 1:  # they share one set of moments, so each one's own scale goes to its outputs
                    energies = x.square().mean((0, 2))
                    shares = energies / energies.mean().clamp(min=1e-30)
                    by_output *= shares.repeat_interleave(len(by_output) // groups)
                statistics.add_product(matrix, first, x.flatten(0, 1), by_token.flatten(), by_output, is_head)

    def _screen(self, x: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each token: a factor for its input, one for its gradient, and whether both are finite.

        The statistics multiply the mean of all inputs by the mean of all gradients, so one extreme token would make
        its layer look important, and leave the others too few bits. A wild input is therefore scaled down. And an
        untrained token, whose embedding is almost zero, gets an enormous gradient from each normalisation; but no
        error in a weight can act on so faint an input, so that gradient is scaled down with it.
        """
        sizes = x.abs().mean(1, dtype=torch.float32)
        finite = sizes.isfinite() & (gradient.abs().amax(1).float() < 1e15)  # so that its square is finite too
        self._all_finite.append(finite.all())
        usable = sizes.where(finite & (sizes > 0), torch.nan)
        median, high = usable.nanquantile(usable.new_tensor([0.5, 0.9]), interpolation="higher")
        scales = (_WILD * high / usable).clamp(max=1).nan_to_num(0)
        counts = (usable / (FAINT * median)).clamp(max=1).nan_to_num(0)
        return scales, counts, finite


def _squares(gradient: torch.Tensor, counts: torch.Tensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The squares of `gradient` times `counts`, summed for each token and group, and for each output."""
    by_token, by_output = [], gradient.new_zeros(gradient.shape[1], dtype=torch.float32)
    at_once = max(_SLICE // gradient.shape[1], 1)
    for rows, factors in zip(gradient.split(at_once), counts.split(at_once), strict=True):
        squares = (rows * factors[:, None]).square_().nan_to_num_(0, 0, 0)
        by_token.append(squares.unflatten(1, (groups, -1)).sum(2))
        by_output += squares.sum(0)
    return torch.cat(by_token), by_output


def judge_data(findings: Findings, used: Batches, data: Data) -> None:
    """Warn of what went wrong in calibration, or refuse if it has found nothing for that reason."""
    informed = {weight: found for weight, found in findings.statistics.items() if found.is_informed}
    if findings.overflows:
        where = f"The model's values are not finite in {findings.overflows} of {len(used.batches)} batches"
        if 2 * len(informed) < len(findings.statistics):
            raise ValueError(f"{where}, which leaves nothing to calibrate on. Check data=; float16 may need bfloat16")
        warn(f"{where}. Calibration left those tokens out")
    if findings.changed:
        warn(
            f"The model's forward pass changes {listed(findings.changed)}. They are rounded as they were before it, "
            "without calibration. Save the model before you run it"
        )
    if not informed:
        warn("No output of the model was seen to depend on a weight, so the weights are rounded without calibration")
        return
    if used.source == "batches":
        count, unit = median_low(found.tokens for found in informed.values()), "inputs a layer"
    else:
        count, unit = sum(used.counts), "tokens"
    enough = min(_ENOUGH_TOKENS, 4 * max(weight.shape.inputs for weight in informed))
    if count < enough:
        items = data if isinstance(data, list | tuple) else [data]
        names_a_file = any(isinstance(item, str) and os.path.isfile(item) for item in items)
        advice = "A string is taken for the text itself: pass a file as a Path" if names_a_file else "Pass more data"
        warn(f"Calibration had only {count:,} {unit}, where it needs {enough:,} and does better with more. {advice}")
