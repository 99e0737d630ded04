"""Makes sure that a bad model is never made in silence: it judges the calibration data, and then the result."""

import functools
import os
import statistics
import warnings
from collections.abc import Mapping, Sequence

import torch

from ptwm_hf import progress
from ptwm_hf.errors import printable
from ptwm_hf.quantize import comparison, running
from ptwm_hf.quantize.arithmetic import QuickProducts
from ptwm_hf.quantize.calibration import Findings
from ptwm_hf.quantize.data import Batches, Data
from ptwm_hf.quantize.running import Batch
from ptwm_hf.quantize.weights import Weight, streamed

_ENOUGH_TOKENS = 1000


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
        count, unit = statistics.median_low(found.tokens for found in informed.values()), "inputs a layer"
    else:
        count, unit = sum(used.counts), "tokens"
    enough = min(_ENOUGH_TOKENS, 4 * max(weight.shape.inputs for weight in informed))
    if count < enough:
        items = data if isinstance(data, list | tuple) else [data]
        names_a_file = any(isinstance(item, str) and os.path.isfile(item) for item in items)
        advice = "A string is taken for the text itself: pass a file as a Path" if names_a_file else "Pass more data"
        warn(f"Calibration had only {count:,} {unit}, where it needs {enough:,} and does better with more. {advice}")


def judge_result(
    model: torch.nn.Module,
    weights: Sequence[Weight],
    changes: Mapping[Weight, torch.Tensor],
    bits: float,
    used: Batches,
    held_out: Batches,
    device: torch.device | None,
) -> None:
    """Report what the model loses by these `changes`, and warn if that is far more than `bits` should cost."""

    def run(values: Mapping[Weight, torch.Tensor], batch: Batch) -> object:
        with running.standing_in(model, values, device), running.configured(model, "use_cache", False), QuickProducts():
            return running.call(model, batch)

    plain: dict[Weight, torch.Tensor] = {weight: weight.values for weight in weights}
    new = plain | {weight: streamed(values, weight.values.device) for weight, values in changes.items()}
    batches = held_out.batches or used.batches
    loss = comparison.compare(functools.partial(run, new), functools.partial(run, plain), batches, is_causal=False)
    if loss is None:
        warn("The rounded model was not checked: the plain one has no finite floating-point output to compare with")
        return
    if not held_out.batches:
        data = "the only batch, which it was calibrated on"
    else:
        data = f"{sum(held_out.counts):,} held-out {'batch(es)' if held_out.source == 'batches' else 'tokens'}"
    progress.report(f"Loss at {bits:g} bits, on {data}: {loss}")
    figure, limit = (loss.relative_error, _error_limit(bits)) if loss.kl is None else (loss.kl, _kl_limit(bits))
    if not figure <= limit:  # or it is not a number
        warn(
            f"The rounded model is far worse than {bits:g} bits should give. On {data}: {loss}. Check that data= is "
            "like the model's real inputs, or ask for more bits"
        )


def _kl_limit(bits: float) -> float:
    """About ten times the KL divergence of a small language model of that size."""
    return min(max(100 * 4**-bits, 0.02), 3)


def _error_limit(bits: float) -> float:
    """About six times the relative error of a single matrix of that size."""
    return min(max(8 * 2**-bits, 0.08), 0.9)


def listed(weights: Sequence[Weight]) -> str:
    names = ", ".join(repr(weight.name) for weight in weights[:3])
    return f"{names} and {len(weights) - 3} more" if len(weights) > 3 else names


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)
