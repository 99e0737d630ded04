"""How far one language model's predictions are from another's."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

SEED = 1  # of the text to judge on; calibration's is 0


class Quality(NamedTuple):
    kl: float  # nats a token, from the plain model's distribution
    top1: float  # the share of positions where both find the same token likeliest
    perplexity: float
    plain_perplexity: float
    tokens: int


@torch.no_grad()
def compare(
    model: torch.nn.Module, plain: torch.nn.Module, rows: Sequence[torch.Tensor], advance: Callable[[], object]
) -> Quality:
    """Over every position of each row of tokens, at least one of which has two. `advance` is called for each row."""
    divergence = agreed = loss = plain_loss = 0.0
    for row in rows:
        ours, theirs = (each(row[None], use_cache=False).logits[0].float().log_softmax(-1) for each in (model, plain))
        divergence += float((theirs.exp() * (theirs - ours)).where(theirs > -math.inf, 0).sum())
        agreed += float((ours.argmax(-1) == theirs.argmax(-1)).sum())
        loss -= float(ours[:-1].gather(1, row[1:, None]).sum())
        plain_loss -= float(theirs[:-1].gather(1, row[1:, None]).sum())
        advance()
    tokens = sum(map(len, rows))
    perplexities = (torch.tensor([loss, plain_loss], dtype=torch.float64) / (tokens - len(rows))).exp().tolist()
    return Quality(divergence / tokens, agreed / tokens, *perplexities, tokens)  # type: ignore[call-arg]
