"""Gives an encoder-decoder the inputs of its decoder, which a tokenizer's or a processor's output lacks."""

from typing import TYPE_CHECKING, cast

import torch

from ptwm_hf.quantize import running
from ptwm_hf.quantize.arithmetic import QuickProducts
from ptwm_hf.quantize.running import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_GIVEN = {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
_MOST_TOKENS = 64  # of a transcript or a caption


def completed(model: torch.nn.Module, batch: Batch) -> Batch:
    """The batch; with `decoder_input_ids` if it needs them. The decoder repeats a text, and describes anything else."""
    if batch.args or batch.kwargs.keys() & _GIVEN or not running.setting(model, "is_encoder_decoder"):
        return batch
    owner = cast("PreTrainedModel", running.runnable(model))
    if (tokens := batch.named("input_ids")) is not None:
        start = running.setting(model, "decoder_start_token_id") or running.setting(model, "pad_token_id") or 0
        written = torch.nn.functional.pad(tokens[:, :-1], (1, 0), value=start)
    elif owner.can_generate():
        written = _generated(owner, batch)
    else:
        return batch
    return Batch((), batch.kwargs | {"decoder_input_ids": written})


@torch.no_grad()
def _generated(model: "PreTrainedModel", batch: Batch) -> torch.Tensor:
    def placed(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    inputs = {name: placed(value) for name, value in batch.kwargs.items()}
    with running.evaluating(model), QuickProducts():
        output = model.generate(**inputs, max_new_tokens=_MOST_TOKENS, num_beams=1, return_dict_in_generate=True)
    return output["sequences"][:, :-1].cpu()
