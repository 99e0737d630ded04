"""Rounds a model with llama.cpp's own quantisers, called in its library, and reads the result with `gguf`."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

# What llama.cpp takes for rows that are no multiple of a type's 256.
FALLBACKS = {"Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class Quantiser:
    """The layers get an importance matrix from `tokens`. The embedding, which is also the head, gets none."""

    def __init__(self, library: Path, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        self._quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
        self._quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
        self._quantize.restype = ctypes.c_size_t
        self._embedding = model.get_input_embeddings().weight.data
        layers = [m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
        self._layers = {m: m.weight.data.t() if isinstance(m, Conv1D) else m.weight.data for m in layers}
        self._originals = {matrix: matrix.clone() for matrix in (self._embedding, *self._layers.values())}
        self._parameters = model.num_parameters()
        self._rest = 2 * (self._parameters - sum(matrix.numel() for matrix in self._originals))  # bytes, at 16 bits
        self._importance = dict.fromkeys(layers, torch.zeros(()))
        hooks = [layer.register_forward_pre_hook(self._watch) for layer in layers]
        with torch.no_grad():
            for part in tokens.split(4):
                model.base_model(part)
        for hook in hooks:
            hook.remove()

    def each(self, layer_type: str, embedding_types: list[str]) -> Iterator[tuple[str, float]]:
        """Leaves the model rounded in each way in turn, and yields its name and bits a parameter."""
        size = sum(self._round(matrix, layer_type, self._importance[m]) for m, matrix in self._layers.items())
        for kind in embedding_types:
            total = size + self._round(self._embedding, kind, None) + self._rest
            yield f"{layer_type} + {kind}", 8 * total / self._parameters

    def _watch(self, layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        self._importance[layer] = self._importance[layer] + inputs[0].flatten(0, -2).square().mean(0)

    def _round(self, matrix: torch.Tensor, name: str, importance: torch.Tensor | None) -> int:
        (rows, columns), source = matrix.shape, self._originals[matrix].contiguous()
        kind = gguf.GGMLQuantizationType[FALLBACKS.get(name, name) if columns % 256 else name]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        packed = np.empty((rows, columns // block * size), np.uint8)
        weights = None if importance is None else importance.data_ptr()
        assert self._quantize(kind, source.data_ptr(), packed.ctypes.data, 0, rows, columns, weights) == packed.size
        matrix.copy_(torch.from_numpy(gguf.dequantize(packed, kind)))
        return packed.size
