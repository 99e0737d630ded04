"""Predicts the size of a model's weight file, before its matrices are rounded."""

import functools
from collections.abc import Sequence

import torch

from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import bytes_of, element_of
from ptwm_hf.container import manifest, writer
from ptwm_hf.container.header import Spec
from ptwm_hf.quantize.model import shifted
from ptwm_hf.quantize.weights import Weight, place_of


class FileLedger:
    """For one file with the model's state, and tied weights once. Make it while the weights stand in."""

    def __init__(self, model: torch.nn.Module, recipe: Recipe) -> None:
        self._model, self._how = model, writer.Compression(recipe, Engine.default())
        self.parameters = sum({_identity(weight): weight.numel() for weight in model.parameters()}.values())
        once: dict[object, tuple[str, torch.Tensor]] = {}
        for name, tensor in model.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                once.setdefault(_identity(tensor), (name, tensor))
        self._state = dict(once.values())
        self._saved = self._as_saved(self._state)

    def pieces(self, weight: Weight) -> Sequence[int]:
        matrices, rows, columns, _ = weight.layout
        saved = self._saved.get(weight.name)
        if weight.name not in self._state or (saved is not None and saved.shape == weight.values.shape):
            return [matrices * rows]
        parts = list(self._as_saved({weight.name: weight.values}).values())
        heights = [part.numel() // columns for part in parts]
        fit = matrices == 1 or (len(set(heights)) == 1 and heights[0] > 0 and rows % heights[0] == 0)
        if fit and sum(heights) == matrices * rows and all(part.shape[-1] == columns for part in parts):
            return heights
        return [matrices * rows]

    def besides(self, weights: Sequence[Weight]) -> int:
        specs = {name: _spec(tensor) for name, tensor in self._saved.items()}
        if hasattr(self._model, "save_pretrained"):
            record = manifest.Manifest(self._how.recipe, added_parameters=True)
            header = writer.header_room(specs, record, {"format": "pt", manifest.PARAMETERS: str(self.parameters)})
        else:  # through `save_file`
            header = writer.header_room(specs, manifest.Manifest(writer.unannounced(self._how.recipe)), {})
        rounded = {_identity(weight.values) for weight in weights}
        return 8 + header + sum(self._size(name, x) for name, x in self._state.items() if _identity(x) not in rounded)

    def exact_size(self, weight: Weight) -> int:
        return self._size(weight.name, weight.values)

    def growth(self, bias: Weight, shift: torch.Tensor) -> int:
        return self._size(bias.name, shifted(bias, shift)) - self.exact_size(bias)

    def _size(self, name: str, tensor: torch.Tensor) -> int:
        return writer.stored_size(name, writer.Item(_spec(tensor), functools.partial(bytes_of, tensor)), self._how)

    def _as_saved(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """transformers saves in its checkpoints' layout, in which each expert may be a tensor of its own."""
        empty = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
        if not hasattr(type(self._model), "can_generate"):
            return empty
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._model, empty)


def _identity(tensor: torch.Tensor) -> object:
    return place_of(tensor), tensor.shape


def _spec(tensor: torch.Tensor) -> Spec:
    return Spec.of(element_of(tensor.dtype), tuple(tensor.shape))
