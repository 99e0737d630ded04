"""Measures how far one model's outputs are from another's: for `compare_models`, and to check a rounded model."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ptwm_hf import progress
from ptwm_hf.quantize import generation, running
from ptwm_hf.quantize.data import Batches, Data, batches_of
from ptwm_hf.quantize.running import Batch, FastMatmuls
from ptwm_hf.quantize.weights import Weight, streamed, warn

if TYPE_CHECKING:
    from ptwm_hf.quantize.data import Tokenizer

COMPARED_TOKENS = 4096  # that a model writes to be compared on
_SLICE = 1 << 21  # elements held as float32 at a time


@dataclass(frozen=True)
class Comparison:
    """How far a model's outputs are from the plain model's. A figure that does not apply is None."""

    relative_error: float  # the length of the difference, over that of the plain outputs
    cosine: float  # of the angle between the outputs
    kl: float | None = None  # for logits: the mean KL divergence from the plain model's distribution, in nats
    top1: float | None = None  # for logits: the share of positions where both find the same class likeliest
    perplexity: float | None = None  # for a causal language model
    plain_perplexity: float | None = None

    def __str__(self) -> str:
        of_logits = "" if self.kl is None else f"KL divergence {self.kl:.4f}, top-1 agreement {self.top1:.1%}, "
        return f"{of_logits}relative error {self.relative_error:.4f}, cosine {self.cosine:.5f}"


@torch.no_grad()
def _compare(
    run: Callable[[Batch], object], run_plain: Callable[[Batch], object], batches: Sequence[Batch], is_causal: bool
) -> tuple[Comparison | None, Comparison | None]:
    """Compare two ways to run the batches: in all their outputs, and in those that are not logits.

    Padding is left out, and so is what is not finite in the plain output. A result is None if that leaves nothing.
    """
    totals, without_logits = _Totals(), _Totals()
    with progress.stage("Comparing", len(batches)) as advance:
        for batch in batches:
            plain = run_plain(batch)
            logits, theirs = running.logits_of(plain), running.tensors_of(plain)
            ours = running.tensors_of(run(batch))
            if (shapes := [list(x.shape) for x in ours]) != (plain_shapes := [list(x.shape) for x in theirs]):
                raise ValueError(
                    f"the models cannot be compared: their outputs have shapes {shapes} and {plain_shapes}"
                )
            for own, other in zip(ours, theirs, strict=True):
                if not other.numel():
                    continue
                counted = running.counted_positions(other, batch)
                if other is logits:
                    totals.add(own, other, counted, True, _next_tokens(batch, other) if is_causal else None)
                else:
                    totals.add(own, other, counted)
                    without_logits.add(own, other, counted)
            advance()
    return totals.result(), without_logits.result()


def _next_tokens(batch: Batch, logits: torch.Tensor) -> torch.Tensor | None:
    """Return the token that each position should predict, or -1."""
    tokens = batch.args[0] if batch.args else batch.named("input_ids")
    if not isinstance(tokens, torch.Tensor) or tokens.shape != logits.shape[:-1] or tokens.is_floating_point():
        return None
    tokens = tokens.to(logits.device).long().where(running.counted_positions(logits, batch), -1)
    return torch.nn.functional.pad(tokens[..., 1:], (0, 1), value=-1)


@dataclass
class _Totals:
    positions: int = 0
    error: float = 0  # these four are sums of products
    own: float = 0
    plain: float = 0
    both: float = 0
    logit_positions: int = 0  # positions with logits
    divergence: float = 0
    agreed: int = 0
    predictions: int = 0  # positions with a next token
    cross_entropy: float = 0
    plain_cross_entropy: float = 0

    def add(
        self,
        ours: torch.Tensor,
        theirs: torch.Tensor,
        counted: torch.Tensor,
        are_logits: bool = False,
        targets: torch.Tensor | None = None,
    ) -> None:
        width = theirs.shape[-1] if theirs.dim() else 1
        ours, theirs, counted = ours.reshape(-1, width), theirs.reshape(-1, width), counted.flatten()
        at_once = max(_SLICE // width, 1)
        for first in range(0, len(theirs), at_once):
            rows = slice(first, first + at_once)
            own, plain = ours[rows].to(theirs.device).float(), theirs[rows].float()
            # A model may rule a token out with a logit of minus infinity, or of the dtype's least value.
            ruled_out = (plain <= torch.finfo(theirs.dtype).min) & are_logits
            usable = counted[rows] & (plain.isfinite() | ruled_out).all(1) & ~ruled_out.all(1)
            own, plain, ruled_out = own[usable], plain[usable], ruled_out[usable]
            self._add_values(own.masked_fill(ruled_out, 0), plain.masked_fill(ruled_out, 0))
            if are_logits:
                self._add_logits(own, plain, None if targets is None else targets.flatten()[rows][usable])

    def _add_values(self, own: torch.Tensor, plain: torch.Tensor) -> None:
        self.positions += len(plain)
        self.error += float((own - plain).square().sum())
        self.own += float(own.square().sum())
        self.plain += float(plain.square().sum())
        self.both += float((own * plain).sum())

    def _add_logits(self, own: torch.Tensor, plain: torch.Tensor, targets: torch.Tensor | None) -> None:
        own, plain = own.log_softmax(1), plain.log_softmax(1)
        probabilities = plain.exp()
        self.logit_positions += len(plain)
        self.divergence += float((probabilities * (plain - own)).where(probabilities > 0, 0).sum())
        self.agreed += int((own.argmax(1) == plain.argmax(1)).sum())
        if targets is not None:
            known = (targets >= 0) & (targets < plain.shape[1])
            self.predictions += int(known.sum())
            self.cross_entropy -= float(own[known].gather(1, targets[known, None]).sum())
            self.plain_cross_entropy -= float(plain[known].gather(1, targets[known, None]).sum())

    def result(self) -> Comparison | None:
        if not self.positions:
            return None
        lengths = math.sqrt(self.own * self.plain)
        relative_error = math.sqrt(self.error / self.plain) if self.plain else (math.inf if self.error else 0.0)
        cosine = self.both / lengths if lengths else float(self.own == self.plain)
        if not self.logit_positions:
            return Comparison(relative_error, cosine)
        kl, top1 = self.divergence / self.logit_positions, self.agreed / self.logit_positions
        if not self.predictions:
            return Comparison(relative_error, cosine, kl, top1)
        cross_entropies = torch.tensor(
            [self.cross_entropy, self.plain_cross_entropy], dtype=torch.float64, device="cpu"
        )
        return Comparison(relative_error, cosine, kl, top1, *(cross_entropies / self.predictions).exp().tolist())


def compare_models(
    model: torch.nn.Module, plain: torch.nn.Module, data: Data = None, *, tokenizer: "Tokenizer" = None
) -> Comparison:
    """Measure how far the outputs of `model` are from those of `plain`. Each runs in its own dtype, on its own device.

    The result has `relative_error` and `cosine`; `kl` and `top1` where there are logits; and `perplexity` and
    `plain_perplexity` for causal language models. Those that do not apply are None.

    `data` and `tokenizer` are as for `quantize_model`. Without data, `plain` must be a causal language model, and
    writes a text that is not the one that it would be calibrated on.
    """
    running.check_module(model)
    running.check_module(plain)
    if data is not None:
        batches = batches_of(plain, data, tokenizer, rows=1).batches
    elif running.is_causal_lm(plain):
        batches = generation.text_to_compare_on(plain, COMPARED_TOKENS)
    else:
        raise ValueError(f"{type(plain).__name__} is not a causal language model, so it needs data= to be compared on")
    return compare_on(model, plain, batches)


def compare_on(model: torch.nn.Module, plain: torch.nn.Module, batches: list[Batch]) -> Comparison:
    """Compare two models on these batches."""

    def run(module: torch.nn.Module, batch: Batch) -> object:
        with running.evaluating(module), running.config_overridden(module, "use_cache", False), FastMatmuls():
            return running.call(module, batch)

    with torch.compiler.set_stance("force_eager"):
        found, _ = _compare(
            functools.partial(run, model), functools.partial(run, plain), batches, running.is_causal_lm(plain)
        )
    if found is None:
        raise ValueError(f"{type(plain).__name__} has no finite floating-point output for this data to compare with")
    return found


def check_result(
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
        with (
            running.standing_in(model, values, device),
            running.config_overridden(model, "use_cache", False),
            FastMatmuls(),
        ):
            return running.call(model, batch)

    plain: dict[Weight, torch.Tensor] = {weight: weight.values for weight in weights}
    new = plain | {weight: streamed(values, weight.values.device) for weight, values in changes.items()}
    batches = held_out.batches or used.batches
    loss, without_logits = _compare(
        functools.partial(run, new), functools.partial(run, plain), batches, is_causal=False
    )
    if loss is None:
        warn("The rounded model was not checked: the plain one has no finite floating-point output to compare with")
        return
    if not held_out.batches:
        data = "the only batch, which it was calibrated on"
    else:
        data = f"{sum(held_out.counts):,} held-out {'batch(es)' if held_out.source == 'batches' else 'tokens'}"
    progress.report(f"Loss at {bits:g} bits, on {data}: {loss}")
    # A figure that is not a number is within no limit.
    if loss.kl is not None and not loss.kl <= _kl_limit(bits):
        figures = str(loss)
    elif without_logits and not without_logits.relative_error <= _error_limit(bits):
        figures = str(loss) if loss.kl is None else f"{without_logits}, in the outputs beside the logits"
    else:
        return
    warn(
        f"The rounded model is far worse than {bits:g} bits should give. On {data}: {figures}. Check that data= is "
        "like the model's real inputs, or ask for more bits"
    )


def _kl_limit(bits: float) -> float:
    """Return about ten times the KL divergence of a small language model of that size."""
    return min(max(100 * 4**-bits, 0.02), 3)


def _error_limit(bits: float) -> float:
    """Return about six times the relative error of a single matrix of that size."""
    return min(max(8 * 2**-bits, 0.08), 0.9)
