"""Sums up what calibration sees of a weight, and derives its importance from that.

An error D in a matrix costs about `sum over outputs o of rows[o] * D[o] @ hessian @ D[o]`, where `rows` is the
Fisher information of the outputs, and `hessian` is the mean of `x.T @ x` over the inputs, in diagonal blocks.

Only the outputs' diagonal is kept. On SmolLM2 at 4 bits, feeding errors across outputs as well gained 1%, and three
times as many tokens lowered the KL divergence by only 3%.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize.scratch import Scratch, ScratchTensor
from ptwm_hf.quantize.weights import Weight

_LARGEST_BLOCK = 1536  # inputs
_PANEL = 192  # rows of a block of a Hessian
_BY_GRADIENT = 0.7  # the share of a token's weight that follows how much its output matters
_FAINTEST = 1e-28  # an importance that is fainter would underflow on its way to a scale
# Each keeps what the calibration data seldom reached from being neglected. The floors are shares of the mean.
_DAMPING = 0.25  # of the median of the Hessian's diagonal: far more than GPTQ's, as there are far fewer tokens
_ROW_FLOOR, _EXPERT_FLOOR = 0.1, 0.25
_LOGIT_FLOOR, _LOOKUP_FLOOR = 0.5, 1.0  # text in another language lives wholly in rows at these floors


class Importance(NamedTuple):
    """How much an error costs in each row and column of one matrix, as [outputs, inputs]."""

    rows: torch.Tensor  # [outputs]
    columns: torch.Tensor  # [inputs]: the Hessian's diagonal, with damping
    hessian: torch.Tensor | None = None  # [blocks, size, size], of which the diagonal is not used


class BiasUse(NamedTuple):
    """Outputs `first` to `last` of a matrix get the elements of `bias` from `offset` on."""

    bias: Weight
    offset: int
    matrix: int
    first: int
    last: int


@dataclass
class InputSum:
    """The sum of a layer's inputs. Their mean gives the mean error of each output, which its bias can take out."""

    total: torch.Tensor  # [groups of outputs, inputs]
    count: torch.Tensor


class BlockHessian:
    """The sum of `x.T @ x` for one matrix, in equal diagonal blocks, held in scratch space.

    A block is symmetric, so only its panels of rows up to the diagonal are computed and stored.
    """

    def __init__(self, inputs: int, scratch: Scratch) -> None:
        self.blocks = math.ceil(inputs / _LARGEST_BLOCK)
        self.size = math.ceil(inputs / self.blocks)
        self._spans = list(windows(0, self.size, _PANEL))
        self._lengths = [self.blocks * (last - first) * last for first, last in self._spans]
        self._scratch = scratch
        self._stored: ScratchTensor | None = None

    def add(self, x: torch.Tensor) -> None:
        """Add the inputs `x`, which are [tokens, inputs]."""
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
        """Return the sum, as [blocks, size, size]."""
        assert self._stored
        whole = torch.empty((self.blocks, self.size, self.size), dtype=torch.float32, device=device)
        for (first, last), panel in zip(self._spans, self._panels(self._stored.read(device)), strict=True):
            whole[:, first:last, :last] = panel
            whole[:, :first, first:last] = panel[..., :first].mT
        return whole

    def _panels(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(flat.split(self._lengths), self._spans, strict=True)
        return [part.view(self.blocks, last - first, last) for part, (first, last) in parts]


class UseSums:
    """Sums over one kind of use of a weight: matmuls, or the lookups of an embedding."""

    def __init__(self, weight: Weight, scratch: Scratch, floor: float) -> None:
        shape, device = weight.shape, weight.values.device
        self.rows = torch.zeros((shape.matrices, shape.outputs), dtype=torch.float32, device=device)
        self.columns = torch.zeros((shape.matrices, shape.inputs), dtype=torch.float32, device=device)
        self.hessians = [BlockHessian(shape.inputs, scratch) for _ in range(shape.matrices)]
        self.tokens, self.floor = [0] * shape.matrices, floor

    def add(self, matrix: int, x: torch.Tensor) -> None:
        self.columns[matrix] += x.square().sum(0)
        self.tokens[matrix] += len(x)
        self.hessians[matrix].add(x)

    @property
    def is_usable(self) -> bool:
        magnitudes = self.rows.mean(1) * self.columns.mean(1)
        return bool((magnitudes > _FAINTEST).any() and magnitudes.isfinite().all())

    def importance(self, matrix: int, with_hessian: bool) -> Importance:
        """Derive a matrix's importance. The median of its Hessian's diagonal is 1, so `rows` carries the magnitude."""
        tokens, columns, rows = max(self.tokens[matrix], 1), self.columns[matrix], self.rows[matrix]
        # These three have a number for each matrix of the weight.
        reached = self.columns.where(self.columns > 0, torch.nan)
        medians = reached.nanquantile(0.5, 1, interpolation="lower").nan_to_num(0)
        medians_per_token = medians / medians.new_tensor(self.tokens).clamp(min=1)
        means = self.rows.mean(1) * medians_per_token
        if not means[matrix] > 0:  # an expert that no token reached is taken for an average one
            return Importance(means.sum().expand_as(rows) / (means > 0).sum().clamp(min=1), torch.ones_like(columns))

        floor = self.floor * means[matrix] + (_EXPERT_FLOOR * means.mean() if len(means) > 1 else 0)
        if_unreached = means[matrix] * max(1 - self.floor, 0)
        rows = (rows * medians_per_token[matrix]).where(rows > 0, if_unreached) + floor
        damping = _DAMPING + min(16 / tokens, 1)
        columns = (columns / medians[matrix]).where(columns > 0, 1) + damping
        if not with_hessian:
            return Importance(rows, columns)
        # Few tokens give correlations that are mostly chance, so those are shrunk.
        shrinkage = 0.01 + self.hessians[matrix].size / tokens / 4
        hessian = self.hessians[matrix].read(rows.device).div_(medians[matrix] * (1 + shrinkage))
        return Importance(rows, columns, hessian)


class Statistics:
    """All that calibration has seen of one weight."""

    def __init__(self, weight: Weight, scratch: Scratch) -> None:
        self._weight, self._scratch = weight, scratch
        self.matmuls: UseSums | None = None
        self.lookups: UseSums | None = None
        self.input_sums: dict[BiasUse, InputSum] = {}

    def add_matmul(
        self,
        matrix: int,
        first: int,
        x: torch.Tensor,
        by_token: torch.Tensor,
        by_output: torch.Tensor,
        are_logits: bool,
    ) -> None:
        """Add a matmul. `by_token` and `by_output` sum the squared gradients of the outputs from `first` on."""
        sums = self.matmuls = self.matmuls or UseSums(self._weight, self._scratch, _ROW_FLOOR)
        sums.floor = _LOGIT_FLOOR if are_logits else sums.floor
        sums.rows[matrix, first : first + len(by_output)] += by_output
        shares = (by_token / by_token.mean()).nan_to_num(1)
        sums.add(matrix, x * (_BY_GRADIENT * shares + 1 - _BY_GRADIENT).sqrt()[:, None])

    def add_lookup(self, indices: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add a lookup. Its error reaches the loss through the gradient, so that takes the place of the inputs."""
        sums = self.lookups = self.lookups or UseSums(self._weight, self._scratch, _LOOKUP_FLOOR)
        sizes = gradient.square().sum(1)
        # Accumulating by index_put is repeatable on a GPU too, which index_add is not.
        sums.rows[0].index_put_((indices.long(),), sizes, accumulate=True)
        sums.add(0, gradient / sizes.mean().sqrt().clamp(min=1e-30))

    def add_inputs(self, use: BiasUse, x: torch.Tensor, count: torch.Tensor) -> None:
        """Add to a bias's inputs. `x` is [tokens, groups of outputs, inputs], and zero but for `count` tokens."""
        inputs = self.input_sums.setdefault(use, InputSum(x.new_zeros(x.shape[1:]), torch.zeros_like(count)))
        inputs.total += x.sum(0)
        inputs.count += count

    @property
    def is_usable(self) -> bool:
        """Whether the model's output was seen to depend on the weight."""
        return bool(self._usable_sums())

    @property
    def tokens(self) -> int:
        """How many vectors the weight was used with."""
        return max((sum(sums.tokens) for sums in (self.matmuls, self.lookups) if sums), default=0)

    def importance(self, matrix: int, with_hessian: bool = True) -> Importance:
        """Derive a matrix's importance, from both kinds of use together: a tied head is the embedding too."""
        parts = [sums.importance(matrix, with_hessian) for sums in self._usable_sums()]
        if len(parts) == 1:
            return parts[0]
        head, table = parts
        share = head.rows.sum() / (head.rows.sum() + table.rows.sum())
        hessian = None if head.hessian is None or table.hessian is None else table.hessian.lerp(head.hessian, share)
        return Importance(head.rows + table.rows, table.columns.lerp(head.columns, share), hessian)

    def _usable_sums(self) -> list[UseSums]:
        return [sums for sums in (self.matmuls, self.lookups) if sums and sums.is_usable]
