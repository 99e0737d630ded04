"""What calibration gathers about a weight, and the importance that follows from it.

An error D in a matrix costs about `sum over outputs o of rows[o] * D[o] @ moments @ D[o]`, where `rows` is the
Fisher information of the outputs, and `moments` holds the second moments of the inputs, in diagonal blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ptwm_hf.quantize.weights import Layout, Weight

LARGEST_BLOCK = 1536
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
    count: int


def blocks_of(inputs: int) -> tuple[int, int]:
    count = -(-inputs // LARGEST_BLOCK)
    return count, -(-inputs // count)


def moment_bytes(layout: Layout) -> int:
    count, size = blocks_of(layout.inputs)
    return 4 * layout.matrices * count * size * size


class Role:
    """Sums over one kind of use: products, or the lookups of an embedding."""

    def __init__(self, layout: Layout, device: torch.device, is_full: bool, floor: float) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros((layout.matrices, *shape), dtype=torch.float32, device=device)

        count, size = blocks_of(layout.inputs)
        self.rows, self.columns, self.floor = zeros(layout.outputs), zeros(layout.inputs), floor
        self.moments = zeros(count, size, size) if is_full else None
        self.tokens = [0] * layout.matrices

    def add(self, matrix: int, x: torch.Tensor) -> None:
        self.columns[matrix] += x.square().sum(0)
        self.tokens[matrix] += len(x)
        if self.moments is not None:
            count, size, _ = self.moments.shape[1:]
            blocks = torch.nn.functional.pad(x, (0, count * size - x.shape[1])).view(-1, count, size).transpose(0, 1)
            self.moments[matrix].baddbmm_(blocks.mT, blocks)

    def importance(self, matrix: int, with_moments: bool) -> Importance:
        """With the median input's moment as the unit, so that `rows` carries the scale."""
        tokens, columns, rows = max(self.tokens[matrix], 1), self.columns[matrix], self.rows[matrix]
        units = self.columns.where(self.columns > 0, torch.nan).nanmedian(1).values.nan_to_num(0)
        scales = units / units.new_tensor(self.tokens).clamp(min=1)
        means = self.rows.mean(1) * scales
        if not means[matrix] > 0:  # an expert that no token reached is taken for an average one
            return Importance(means.sum().expand_as(rows) / (means > 0).sum().clamp(min=1), torch.ones_like(columns))
        floor = self.floor * means[matrix] + (_EXPERT_FLOOR * means.mean() if len(means) > 1 else 0)
        rows = (rows * scales[matrix]).where(rows > 0, means[matrix] * max(1 - self.floor, 0)) + floor
        # Few tokens give correlations that are mostly chance.
        doubt, damping = 0.01 + blocks_of(len(columns))[1] / tokens / 4, _DAMPING + min(16 / tokens, 1)
        moments = (
            self.moments[matrix] / (units[matrix] * (1 + doubt)) if with_moments and self.moments is not None else None
        )
        return Importance(rows, (columns / units[matrix]).where(columns > 0, 1) + damping, moments)


class Statistics:
    """Only if `is_full` are the moments gathered, and not just their diagonal."""

    def __init__(self, weight: Weight, is_full: bool) -> None:
        self._weight, self.is_full = weight, is_full
        self._roles: dict[bool, Role] = {}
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
        role = self._role(is_lookup=False)
        role.floor = _LOGIT_FLOOR if are_logits else role.floor
        role.rows[matrix, first : first + len(by_output)] += by_output
        shares = (by_token / by_token.mean()).nan_to_num(1)
        role.add(matrix, x * (_BY_GRADIENT * shares + 1 - _BY_GRADIENT).sqrt()[:, None])

    def add_lookup(self, indices: torch.Tensor, gradient: torch.Tensor) -> None:
        """A lookup's error reaches the loss through the gradient, so that takes the place of the inputs."""
        role = self._role(is_lookup=True)
        sizes = gradient.square().sum(1)
        # Accumulating by index_put is repeatable on a GPU too, which index_add is not.
        role.rows[0].index_put_((indices.long(),), sizes, accumulate=True)
        role.add(0, gradient / sizes.mean().sqrt().clamp(min=1e-30))

    def add_mean(self, use: BiasUse, x: torch.Tensor) -> None:
        """`x` is [tokens, groups of outputs, inputs]."""
        mean = self.means.setdefault(use, Mean(x.new_zeros(x.shape[1:]), 0))
        mean.total += x.sum(0)
        mean.count += len(x)

    def drop_moments(self) -> None:
        for role in self._roles.values():
            role.moments = None

    @property
    def is_finite(self) -> bool:
        sums = [part for role in self._roles.values() for part in (role.rows, role.columns)]
        return all(part.sum().isfinite() for part in [*sums, *(mean.total for mean in self.means.values())])

    @property
    def is_informed(self) -> bool:
        """Whether the model's output was seen to depend on the weight."""
        return bool(self._informed())

    def importance(self, matrix: int, with_moments: bool = True) -> Importance:
        """Of all roles together: a tied head is the embedding too."""
        parts = [role.importance(matrix, with_moments) for role in self._informed()]
        if len(parts) == 1:
            return parts[0]
        share = parts[0].rows.sum() / (parts[0].rows.sum() + parts[1].rows.sum())
        first, second = (part.moments for part in parts)
        moments = None if first is None or second is None else second.lerp(first, share)
        return Importance(parts[0].rows + parts[1].rows, parts[1].columns.lerp(parts[0].columns, share), moments)

    def _informed(self) -> list[Role]:
        return [role for role in self._roles.values() if (role.rows.mean(1) * role.columns.mean(1) > _FAINTEST).any()]

    def _role(self, is_lookup: bool) -> Role:
        if is_lookup not in self._roles:
            floor = _LOOKUP_FLOOR if is_lookup else _ROW_FLOOR
            self._roles[is_lookup] = Role(self._weight.layout, self._weight.values.device, self.is_full, floor)
        return self._roles[is_lookup]
