"""What calibration gathers about a weight, and the importance that follows from it.

An error D in a matrix costs about `sum over outputs o of rows[o] * D[o] @ moments @ D[o]`, where `rows` is the
Fisher information of the outputs, and `moments` holds the second moments of the inputs, in diagonal blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize.scratch import Scratch, ScratchTensor
from ptwm_hf.quantize.weights import Weight

_LARGEST_BLOCK = 1536
_PANEL = 192  # rows of a block of moments
_BY_GRADIENT = 0.7  # the share of a token's weight that follows how much its output matters
_FAINTEST = 1e-28  # an importance that is fainter would underflow on its way to a step
# Each keeps what the calibration data seldom reached from being neglected. The floors are shares of the mean.
_DAMPING = 0.25  # of the median input's
_ROW_FLOOR, _EXPERT_FLOOR = 0.1, 0.25
_LOGIT_FLOOR, _LOOKUP_FLOOR = 0.5, 1.0  # text in another language lives wholly in rows at these floors


class Importance(NamedTuple):
    rows: torch.Tensor  # [outputs]
    columns: torch.Tensor  # [inputs]: the diagonal of the moments
    moments: torch.Tensor | None = None  # [blocks, size, size], of which the diagonal is not used


class BiasUse(NamedTuple):
    """Outputs `first` to `last` of a matrix get the elements of `bias` from `offset` on."""

    bias: Weight
    offset: int
    matrix: int
    first: int
    last: int


@dataclass
class Mean:
    total: torch.Tensor  # [groups of outputs, inputs]
    count: torch.Tensor


class Moments:
    """The sum of `x.T @ x` for one matrix, in equal diagonal blocks, held in scratch space.

    A block is symmetric, so only its panels of rows up to the diagonal are computed and stored.
    """

    def __init__(self, inputs: int, scratch: Scratch) -> None:
        self.blocks = -(-inputs // _LARGEST_BLOCK)
        self.size = -(-inputs // self.blocks)
        self._spans = list(windows(0, self.size, _PANEL))
        self._lengths = [self.blocks * (last - first) * last for first, last in self._spans]
        self._scratch = scratch
        self._stored: ScratchTensor | None = None

    def add(self, x: torch.Tensor) -> None:
        if padding := self.blocks * self.size - x.shape[1]:
            x = torch.nn.functional.pad(x, (0, padding))
        blocks = x.reshape(-1, self.blocks, self.size).transpose(0, 1)
        flat = self._stored.read(x.device) if self._stored else x.new_zeros(sum(self._lengths))
        for (first, last), panel in zip(self._spans, self._panels(flat), strict=True):
            for block, sums in zip(blocks, panel, strict=True):
                sums.addmm_(block[:, first:last].t(), block[:, :last])
        self._stored = self._stored or self._scratch.reserve(flat.shape, flat.dtype)
        self._stored.write(flat)

    def read(self, device: torch.device) -> torch.Tensor:
        """As [blocks, size, size]."""
        assert self._stored
        whole = torch.empty((self.blocks, self.size, self.size), dtype=torch.float32, device=device)
        for (first, last), panel in zip(self._spans, self._panels(self._stored.read(device)), strict=True):
            whole[:, first:last, :last] = panel
            whole[:, :first, first:last] = panel[..., :first].mT
        return whole

    def _panels(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(flat.split(self._lengths), self._spans, strict=True)
        return [part.view(self.blocks, last - first, last) for part, (first, last) in parts]


class Sums:
    """Sums over one kind of use: products, or the lookups of an embedding."""

    def __init__(self, weight: Weight, scratch: Scratch, floor: float) -> None:
        shape, device = weight.shape, weight.values.device
        self.rows = torch.zeros((shape.matrices, shape.outputs), dtype=torch.float32, device=device)
        self.columns = torch.zeros((shape.matrices, shape.inputs), dtype=torch.float32, device=device)
        self.moments = [Moments(shape.inputs, scratch) for _ in range(shape.matrices)]
        self.tokens, self.floor = [0] * shape.matrices, floor

    def add(self, matrix: int, x: torch.Tensor) -> None:
        self.columns[matrix] += x.square().sum(0)
        self.tokens[matrix] += len(x)
        self.moments[matrix].add(x)

    @property
    def is_informed(self) -> bool:
        scales = self.rows.mean(1) * self.columns.mean(1)
        return bool((scales > _FAINTEST).any() and scales.isfinite().all())

    def importance(self, matrix: int, with_moments: bool) -> Importance:
        """With the median input's moment as the unit, so that `rows` carries the scale."""
        tokens, columns, rows = max(self.tokens[matrix], 1), self.columns[matrix], self.rows[matrix]
        units = self.columns.where(self.columns > 0, torch.nan).nanquantile(0.5, 1, interpolation="lower").nan_to_num(0)
        scales = units / units.new_tensor(self.tokens).clamp(min=1)
        means = self.rows.mean(1) * scales
        if not means[matrix] > 0:  # an expert that no token reached is taken for an average one
            return Importance(means.sum().expand_as(rows) / (means > 0).sum().clamp(min=1), torch.ones_like(columns))
        floor = self.floor * means[matrix] + (_EXPERT_FLOOR * means.mean() if len(means) > 1 else 0)
        rows = (rows * scales[matrix]).where(rows > 0, means[matrix] * max(1 - self.floor, 0)) + floor
        # Few tokens give correlations that are mostly chance.
        doubt, damping = 0.01 + self.moments[matrix].size / tokens / 4, _DAMPING + min(16 / tokens, 1)
        moments = self.moments[matrix].read(rows.device).div_(units[matrix] * (1 + doubt)) if with_moments else None
        return Importance(rows, (columns / units[matrix]).where(columns > 0, 1) + damping, moments)


class Statistics:
    """All that is known of one weight."""

    def __init__(self, weight: Weight, scratch: Scratch) -> None:
        self._weight, self._scratch = weight, scratch
        self.products: Sums | None = None
        self.lookups: Sums | None = None
        self.means: dict[BiasUse, Mean] = {}

    def add_product(
        self,
        matrix: int,
        first: int,
        x: torch.Tensor,
        by_token: torch.Tensor,
        by_output: torch.Tensor,
        are_logits: bool,
    ) -> None:
        """`by_token` and `by_output` sum the squared gradients of the outputs, which start at `first`."""
        sums = self.products = self.products or Sums(self._weight, self._scratch, _ROW_FLOOR)
        sums.floor = _LOGIT_FLOOR if are_logits else sums.floor
        sums.rows[matrix, first : first + len(by_output)] += by_output
        shares = (by_token / by_token.mean()).nan_to_num(1)
        sums.add(matrix, x * (_BY_GRADIENT * shares + 1 - _BY_GRADIENT).sqrt()[:, None])

    def add_lookup(self, indices: torch.Tensor, gradient: torch.Tensor) -> None:
        """A lookup's error reaches the loss through the gradient, so that takes the place of the inputs."""
        sums = self.lookups = self.lookups or Sums(self._weight, self._scratch, _LOOKUP_FLOOR)
        sizes = gradient.square().sum(1)
        # Accumulating by index_put is repeatable on a GPU too, which index_add is not.
        sums.rows[0].index_put_((indices.long(),), sizes, accumulate=True)
        sums.add(0, gradient / sizes.mean().sqrt().clamp(min=1e-30))

    def add_mean(self, use: BiasUse, x: torch.Tensor, count: torch.Tensor) -> None:
        """`x` is [tokens, groups of outputs, inputs], with zeros for all but `count` tokens."""
        mean = self.means.setdefault(use, Mean(x.new_zeros(x.shape[1:]), torch.zeros_like(count)))
        mean.total += x.sum(0)
        mean.count += count

    @property
    def is_informed(self) -> bool:
        """Whether the model's output was seen to depend on the weight."""
        return bool(self._informed())

    @property
    def tokens(self) -> int:
        """How many vectors the weight was used with."""
        return max((sum(sums.tokens) for sums in (self.products, self.lookups) if sums), default=0)

    def importance(self, matrix: int, with_moments: bool = True) -> Importance:
        """Of both kinds of use together: a tied head is the embedding too."""
        parts = [sums.importance(matrix, with_moments) for sums in self._informed()]
        if len(parts) == 1:
            return parts[0]
        share = parts[0].rows.sum() / (parts[0].rows.sum() + parts[1].rows.sum())
        first, second = (part.moments for part in parts)
        moments = None if first is None or second is None else second.lerp(first, share)
        return Importance(parts[0].rows + parts[1].rows, parts[1].columns.lerp(parts[0].columns, share), moments)

    def _informed(self) -> list[Sums]:
        return [sums for sums in (self.products, self.lookups) if sums and sums.is_informed]
