"""Predicts the size of a model's weight file, before its matrices are rounded."""

import functools
from collections.abc import Mapping, Sequence

import torch

from ptwm_hf import nn
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import bytes_of, element_of
from ptwm_hf.container import manifest, writer
from ptwm_hf.container.header import Spec
from ptwm_hf.quantize.weights import Weight, place_of


class FileSize:
    """Counts the bytes of one file that holds the model's state, with tied weights once, and `carried` too."""

    def __init__(self, model: torch.nn.Module, recipe: Recipe, carried: Mapping[str, writer.Item]) -> None:
        self._model, self._how, self._carried = model, writer.Compression(recipe, Engine.default()), carried
        self.parameters = sum({_identity(weight): weight.numel() for weight in model.parameters()}.values())
        once: dict[object, tuple[str, torch.Tensor]] = {}
        for name, tensor in model.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                once.setdefault(_identity(tensor), (name, tensor))
        self._state = dict(once.values())
        self._saved = self._saved_shapes(self._state)

    def pieces(self, weight: Weight) -> Sequence[int]:
        """Return the rows of each tensor that the weight is saved as."""
        matrices, rows, columns, _ = weight.shape
        saved = self._saved.get(weight.name)
        if weight.name not in self._state or (saved is not None and saved.shape == weight.values.shape):
            return [matrices * rows]
        parts = list(self._saved_shapes({weight.name: weight.values}).values())
        heights = [part.numel() // columns for part in parts]
        are_whole_rows = sum(heights) == matrices * rows and all(part.shape[-1] == columns for part in parts)
        divide_each_matrix = len(set(heights)) == 1 and heights[0] > 0 and rows % heights[0] == 0
        if are_whole_rows and (matrices == 1 or divide_each_matrix):
            return heights
        return [matrices * rows]

    def bytes_besides(self, weights: Sequence[Weight]) -> int:
        """Count the bytes of everything but these weights' blobs."""
        specs = {name: item.spec for name, item in self._carried.items()}
        specs |= {name: _spec(tensor) for name, tensor in self._saved.items()}
        if hasattr(self._model, "save_pretrained"):
            record = manifest.Manifest(self._how.recipe, added_parameters=True)
            header = writer.header_room(specs, record, {"format": "pt", manifest.PARAMETERS: str(self.parameters)})
        else:  # through `save_file`
            header = writer.header_room(specs, manifest.Manifest(writer.unannounced(self._how.recipe)), {})
        rounded = {_identity(weight.slots[0].tensor) for weight in weights}
        exact = sum(self._size(name, x) for name, x in self._state.items() if _identity(x) not in rounded)
        carried = sum(writer.stored_size(name, item, self._how) for name, item in self._carried.items())
        return 8 + header + exact + carried

    def exact_size(self, weight: Weight) -> int:
        return self._size(weight.name, weight.slots[0].tensor)

    def bias_growth(self, bias: Weight, correction: torch.Tensor) -> int:
        return self._size(bias.name, corrected(bias, correction)) - self.exact_size(bias)

    def _size(self, name: str, tensor: torch.Tensor) -> int:
        return writer.stored_size(name, writer.Item(_spec(tensor), functools.partial(bytes_of, tensor)), self._how)

    def _saved_shapes(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        empty = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in state.items()}
        return nn.as_saved(self._model, empty)


def item_of(tensor: torch.Tensor) -> writer.Item:
    """Describe a tensor to the writer, with its blob and its levels if it is kept."""
    item = writer.Item(_spec(tensor), functools.partial(bytes_of, tensor))
    layout = nn.own_layout(tensor)
    return item._replace(blob=layout.blob, levels=layout.levels()) if layout else item


def corrected(bias: Weight, correction: torch.Tensor) -> torch.Tensor:
    """Add a flat correction to a bias, on the device that the model has it on."""
    values = nn.plain(bias.slots[0].tensor.detach())
    return (values.float() + correction.to(values.device).view(values.shape)).to(values.dtype)


def _identity(tensor: torch.Tensor) -> object:
    return place_of(tensor), tensor.shape


def _spec(tensor: torch.Tensor) -> Spec:
    return Spec.of(element_of(tensor.dtype), tuple(tensor.shape))
