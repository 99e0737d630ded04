"""Rounds a model with bitsandbytes' NF4, as transformers' `load_in_4bit` does: the layers, and not the embedding."""

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def round_layers(model: PreTrainedModel) -> float:
    """Leaves the model rounded, and returns its bits a parameter, with what is not rounded at 16."""
    size = 2 * model.num_parameters()
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            matrix = layer.weight.data.t() if isinstance(layer, Conv1D) else layer.weight.data
            packed, state = quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
            matrix.copy_(dequantize_4bit(packed, state))
            size += packed.nbytes + state.absmax.nbytes - 2 * matrix.numel()
    return 8 * size / model.num_parameters()
