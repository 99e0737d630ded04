"""Finds what matters in a model's output, for calibration and comparison alike."""

from collections.abc import Mapping

import torch
from torch.utils._pytree import tree_leaves

from ptwm_hf.quantize.running import Batch


def logits_of(output: object) -> torch.Tensor | None:
    """The output's `logits`, if they describe a choice among classes or tokens."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return logits if isinstance(logits, torch.Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1 else None


def tensors_of(output: object) -> list[torch.Tensor]:
    """The floating-point tensors that a user of the model wants: its logits, its sentence embeddings, or all."""
    if (logits := logits_of(output)) is not None:
        return [logits]
    if isinstance(output, Mapping):
        wanted = ["sentence_embedding"] if "sentence_embedding" in output else [key for key in output if key != "loss"]
        output = [output[key] for key in wanted]
    return [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def counted_positions(output: torch.Tensor, batch: Batch) -> torch.Tensor:
    """For each vector along the output's last axis, whether it belongs to a token, and not to padding."""
    for name in ("decoder_attention_mask", "attention_mask"):
        if (mask := batch.named(name)) is not None and mask.shape == output.shape[:-1]:
            return mask.to(output.device).bool()
    return output.new_ones(output.shape[:-1], dtype=torch.bool)


def draw(chances: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw an index for each row, as [rows, 1]. `multinomial` is far slower, and needs the device's generator."""
    bounds = chances.cumsum(1)
    points = torch.rand((len(bounds), 1), generator=generator, dtype=torch.float32, device="cpu").to(bounds.device)
    return torch.searchsorted(bounds, points * bounds[:, -1:], right=True).clamp(max=bounds.shape[1] - 1)
