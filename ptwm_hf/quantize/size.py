"""Meets the size that was asked for, of a model or of one matrix.

`FileSize` counts the bytes that are not rounded, and `Search` finds the base scale at which the blobs fill the rest.
The spreads of the levels predict it. The weights are rounded in groups, each like the whole in its make-up, and each
group's real size corrects the prediction for the rest. So most weights are rounded only once.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch

from ptwm_hf import limits, nn
from ptwm_hf.codec.blob import encode_bytes
from ptwm_hf.codec.levels import DTYPES
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe, checked_bits
from ptwm_hf.codec.tensors import bytes_of, check_dense, element_of
from ptwm_hf.container import manifest, writer
from ptwm_hf.container.header import Spec
from ptwm_hf.quantize import rounding
from ptwm_hf.quantize.rounding import Rounder
from ptwm_hf.quantize.scratch import Scratch
from ptwm_hf.quantize.statistics import Importance
from ptwm_hf.quantize.weights import MatrixShape, Weight, is_in_range, place_of, streamed
from ptwm_hf.save_settings import as_saved

TOLERANCE = 0.05  # bits a parameter by which a result may fall short
_MARGIN = 0.004  # bits a parameter, for the headers of further shards
_FEWEST_BITS = 0.5  # a weight; with less, most of a model is zeros
_ATTEMPTS = 20
_GROUPS, _SMALLEST_GROUP = 8, 1 << 21  # the most groups, and the fewest weights that are worth one
_CLOSE_ENOUGH = 0.06  # octaves between a group's base scale and the best one
_COLUMN_FLOOR = 0.05  # of the median importance, so that no column of a lone matrix is given up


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
        if self._is_saved_as_it_is(weight.name):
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
        """Count the bytes of a tensor that stays exact. Each piece that it is saved as is compressed for itself."""
        pieces = {name: tensor} if self._is_saved_as_it_is(name) else as_saved(self._model, {name: tensor})
        return sum(writer.stored_size(key, _plain_item(piece), self._how) for key, piece in pieces.items())

    def _is_saved_as_it_is(self, name: str) -> bool:
        """Whether saving neither renames nor reshapes the tensor."""
        return name not in self._state or (name in self._saved and self._saved[name].shape == self._state[name].shape)

    def _saved_shapes(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        empty = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in state.items()}
        return as_saved(self._model, empty)


def item_of(tensor: torch.Tensor) -> writer.Item:
    """Describe a tensor to the writer, with its blob and its levels if it is kept."""
    item, layout = _plain_item(tensor), nn.own_layout(tensor)
    return item._replace(blob=layout.blob, levels=layout.levels()) if layout else item


def corrected(bias: Weight, correction: torch.Tensor) -> torch.Tensor:
    """Add a flat correction to a bias, on the device that the model has it on."""
    values = nn.plain(bias.slots[0].tensor.detach())
    return (values.float() + correction.to(values.device).view(values.shape)).to(values.dtype)


def _plain_item(tensor: torch.Tensor) -> writer.Item:
    return writer.Item(_spec(tensor), functools.partial(bytes_of, tensor))


def _identity(tensor: torch.Tensor) -> object:
    return place_of(tensor), tensor.shape


def _spec(tensor: torch.Tensor) -> Spec:
    return Spec.of(element_of(tensor.dtype), tuple(tensor.shape))


class OutOfReach(Exception):
    """The size cannot be met."""

    def __init__(self, least_bytes: float) -> None:
        super().__init__(least_bytes)
        self.least_bytes = least_bytes


class Search:
    """Rounds weights so that they take `budget` bytes, in a model of `parameters`. Their blobs go to `scratch`."""

    def __init__(self, rounders: Sequence[Rounder], budget: float, parameters: int, scratch: Scratch) -> None:
        # Only of the weights still to come.
        self._spreads = {rounder: rounder.spreads.double() * rounder.boost for rounder in rounders}
        self._surpluses: dict[Rounder, float] = {}  # bits a weight above the prediction, once it was rounded
        self._budget, self._spent, self._scratch = budget, 0, scratch
        self._bytes_per_bit = parameters / 8  # the bytes of one bit a parameter

    def run(self, advance: Callable[[int], object] = lambda elements: None) -> None:
        """Round every weight. `advance` is told of the elements that are rounded for the first time."""
        self._advance = advance
        *groups, last = _in_groups(list(self._spreads))
        for group in groups:
            scale = self._predict(self._bytes_left)
            self._round(group, scale)
            better = self._predict(self._bytes_left)
            if abs(math.log2(better / scale)) > _CLOSE_ENOUGH:  # the groups to come make up for a smaller miss
                self._round(group, better)
            for rounder in group:
                self._spent += rounder.size
                del self._spreads[rounder]
        self._fill_budget(last)

    @property
    def _bytes_left(self) -> float:
        return self._budget - self._spent

    def _round(self, group: Sequence[Rounder], scale: float) -> float:
        """Round the group, and return the bits a parameter that it leaves."""
        for rounder in group:
            rounder.round(scale, self._scratch)
            if rounder not in self._surpluses:
                self._advance(rounder.numel)
            predicted = float(_expected_bits([rounder], self._spreads[rounder][None] / scale))
            self._surpluses[rounder] = 8 * rounder.size / rounder.numel - predicted
        return (self._bytes_left - sum(rounder.size for rounder in group)) / self._bytes_per_bit

    def _fill_budget(self, group: Sequence[Rounder]) -> None:
        """Fill the budget with the last group: by prediction, then by bisection, as small tensors' sizes jump about."""
        too_fine, fitting = 0.0, math.inf  # the nearest scales so far that gave too large a size, and one that fits
        for attempt in range(_ATTEMPTS):
            aim = 0.01 if attempt < 2 else 0.025  # bits a parameter to leave
            scale = self._predict(self._bytes_left - aim * self._bytes_per_bit)
            is_bracketed = too_fine > 0 and fitting < math.inf
            if is_bracketed and (attempt > 2 or not too_fine < scale < fitting):
                scale = math.sqrt(too_fine * fitting)
            spare = self._round(group, scale)
            most_spare = TOLERANCE - _MARGIN if attempt else 0.02  # a second attempt is worth a closer fit
            if _MARGIN <= spare <= most_spare:
                return
            if spare > 0 and scale == fitting:  # the weights hold no more bits than this
                return
            if spare > _MARGIN:
                fitting = scale
            else:
                too_fine = scale
        if fitting == math.inf:
            raise OutOfReach(self._budget - spare * self._bytes_per_bit)
        self._round(group, fitting)

    def _predict(self, budget: float) -> float:
        """Predict the base scale at which the weights still to come take `budget` bytes."""
        rounders, spreads = list(self._spreads), torch.stack(list(self._spreads.values()))
        counts, usual = spreads.new_tensor([rounder.numel for rounder in rounders]), self._usual_surplus()
        surplus = float(counts @ spreads.new_tensor([self._surpluses.get(rounder, usual) for rounder in rounders]))
        bits, fewest = 8 * budget - surplus, _FEWEST_BITS * float(counts.sum())
        if bits < fewest:
            raise OutOfReach(self._spent + (fewest + surplus) / 8)
        largest = math.log2(float(spreads.max()) or 1)
        smallest = math.log2(float(spreads.where(spreads > 0, 2**largest).min()))
        low, high = smallest - 24, largest + 4  # bisect the scale's logarithm
        for _ in range(28):
            middle = (low + high) / 2
            if float(counts @ _expected_bits(rounders, spreads / 2**middle)) > bits:
                low = middle
            else:
                high = middle
        return 2**high

    def _usual_surplus(self) -> float:
        """Average the surpluses of the weights that are no larger than those to come: an embedding is unlike them."""
        largest = max((rounder.numel for rounder in self._spreads if rounder not in self._surpluses), default=0)
        alike = [rounder for rounder in self._surpluses if rounder.numel <= largest] or list(self._surpluses)
        elements = sum(rounder.numel for rounder in alike)
        return sum(self._surpluses[rounder] * rounder.numel for rounder in alike) / max(elements, 1)


def _in_groups(rounders: Sequence[Rounder]) -> list[list[Rounder]]:
    """Deal the weights out to groups of like size, largest first.

    The first group and the last may be rounded several times, so those with the largest weights come between.
    """
    count = min(max(sum(rounder.numel for rounder in rounders) // _SMALLEST_GROUP, 1), _GROUPS, len(rounders))
    groups: list[list[Rounder]] = [[] for _ in range(count)]
    sizes = [0] * count
    for rounder in sorted(rounders, key=lambda rounder: -rounder.numel):
        smallest = sizes.index(min(sizes))
        groups[smallest].append(rounder)
        sizes[smallest] += rounder.numel
    return [groups[-1], *groups[:-1]]


def _expected_bits(rounders: Sequence[Rounder], spreads: torch.Tensor) -> torch.Tensor:
    """Estimate the bits that an element of each weight takes. None takes more than its dtype."""
    widths = spreads.new_tensor([8 * rounder.weight.values.itemsize for rounder in rounders])
    return rounding.expected_bits(spreads).mean(1).minimum(widths)


def quantize_tensor(tensor: torch.Tensor, bits: float, importance: torch.Tensor | None = None) -> torch.Tensor:
    """Round a matrix to a blob of `bits` an element (2 to 8), for `decode`. This is lossy.

    `importance` has a number for each column (the last axis), such as the mean square of that input. What is made
    small is the sum of the squared errors, each times its column's importance.
    """
    bits = checked_bits(bits)
    check_dense(tensor)
    if tensor.dtype not in DTYPES or tensor.dim() < 2 or not tensor.numel():
        raise ValueError(f"expected a matrix of 16- or 32-bit floats, not {tensor.dtype} {list(tensor.shape)}")
    if (length := tensor.shape[-1]) > limits.BAND_ELEMENTS:
        raise ValueError(f"a row can have at most {limits.BAND_ELEMENTS:,} elements to be rounded, not {length:,}")
    given = torch.ones(length) if importance is None else torch.as_tensor(importance).detach().cpu().double()
    if given.shape != (length,) or (given < 0).any():
        raise ValueError(f"importance must have one number, not negative, for each of the {length} columns")
    if not (given.isfinite().all() and is_in_range(tensor)):
        warnings.warn(
            "The tensor is left exact, as it or its importance is not finite, or far out of range", stacklevel=2
        )
        exact = encode_bytes(
            bytes_of(tensor), element_of(tensor.dtype), tuple(tensor.shape), Recipe("rans"), Engine.default()
        )
        return torch.from_numpy(exact)
    median = given[given > 0].median() if given.any() else 1
    columns = (given / median + _COLUMN_FLOOR).clamp(max=1e8)
    shape = MatrixShape(1, tensor.numel() // length, length)
    ones = torch.ones(shape.rows, dtype=torch.float32, device=tensor.device)
    weight = Weight("", streamed(tensor, tensor.device), seen_as=shape)
    rounder = Rounder(weight, lambda *_: Importance(ones, columns.to(ones)), [shape.rows])
    with Scratch() as scratch:
        try:
            Search([rounder], bits * tensor.numel() / 8, tensor.numel(), scratch).run()
        except OutOfReach:
            raise ValueError(
                f"a matrix of shape {list(tensor.shape)} is too small to hold its scales in {bits:g} bits"
            ) from None
        return torch.from_numpy(rounder.blobs[0].blob())
