"""Finds the uses of weights among the operators that a forward pass runs, so that no module needs to be known."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from ptwm_hf.quantize.scratch import Activations, Saved, is_ordinary
from ptwm_hf.quantize.statistics import BiasUse
from ptwm_hf.quantize.weights import MatrixShape, Weight
from ptwm_hf.tensor.view import is_kept

aten = torch.ops.aten
Select = Callable[[torch.Tensor], torch.Tensor]
Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]  # inputs [tokens, groups, inputs], gradients [tokens, outputs]
_PATCH_ELEMENTS = 1 << 24  # unfolded at a time


class Part(NamedTuple):
    """One matrix's share of an operator."""

    matrix: int
    first: int  # of its outputs
    last: int
    pairs: Callable[[torch.Tensor, torch.Tensor], Pairs]  # of the operator's input, and its output's gradient


@dataclass(eq=False)
class Use:
    weight: Weight
    operand: Saved  # what the weight was multiplied by; for a lookup, the rows that it gave
    parts: list[Part]
    indices: torch.Tensor | None = None  # of a lookup, which has no parts
    bias: BiasUse | None = None


class Recorder(TorchDispatchMode):
    """Lists in `uses` what is done with the weights' stand-ins. It sets each weight's shape when it first sees it.

    A matrix is known by the source of its values. So a view of it is found, and so is a copy in another dtype; but
    once the model has written to it, it is not.
    """

    def __init__(self, known: Mapping[object, Weight], activations: Activations) -> None:
        super().__init__()
        self._known, self._activations = known, activations
        self.uses: dict[Use, GradientEdge] = {}  # with where the gradient of each one's output arrives
        self._pending: tuple[Use, torch.Tensor] | None = None
        self._last: tuple[Use, torch.Tensor] | None = None

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.note_edge()
        if func in (aten.add.Tensor, aten.add_.Tensor) and self._last and not kwargs:
            last, product = self._last
            if is_ordinary(args[0]) and args[0].data_ptr() == product.data_ptr() and last.bias is None:
                self._note_bias(last, args[1], args[0].shape[-1] if args[0].dim() else 0)
        output = func(*args, **kwargs or {})
        if func in _FINDERS and (use := _FINDERS[func](self, output, *args)):
            self._pending = self._last = use, output
        return output

    def note_edge(self) -> None:
        """List the latest use. Its output is in the graph once it is returned, and until it is changed in place."""
        if self._pending:
            (use, output), self._pending = self._pending, None
            if output.grad_fn:
                self.uses[use] = get_gradient_edge(output)

    def _find(self, view: object) -> tuple[Weight, int] | None:
        """The parameter that `view` lies in, and the element where it starts."""
        if not isinstance(view, torch.Tensor) or not (is_kept(view) or is_ordinary(view)) or not view.numel():
            return None
        weight = self._known.get(identity(view))
        return (weight, int(view.storage_offset())) if weight else None

    def _accepts(self, weight: Weight, shape: MatrixShape) -> bool:
        """Whether this use counts. One that disagrees with the first does not."""
        if not weight.is_wanted or math.prod(shape[:3]) != weight.values.numel():
            return False
        weight.seen_as = weight.seen_as or shape
        return weight.seen_as == shape

    def _note_bias(self, use: Use, bias: object, length: int) -> None:
        found = self._find(bias) if len(use.parts) == 1 else None
        if found and isinstance(bias, torch.Tensor) and bias.is_contiguous():
            matrix, first, last, _ = use.parts[0]
            if bias.numel() == length == last - first and bias.shape[-1] == length:
                use.bias = BiasUse(*found, matrix, first, last)

    def _product(self, operand: torch.Tensor, shares: Sequence[tuple[torch.Tensor, Select]]) -> Use | None:
        """Each share is `select(operand) @ view`. The same `select` takes its tokens from the output's gradient."""
        use = None
        for view, select in shares:
            if not (found := self._find(view)) or not is_ordinary(operand) or not len(select(operand)):
                continue
            (weight, offset), (inputs, outputs) = found, view.shape
            inputs_first = view.stride() == (outputs, 1) and outputs > 1
            if not inputs_first and not view.t().is_contiguous():
                continue
            size, columns = weight.values.shape, outputs if inputs_first else inputs
            matrices = math.prod(size[:-2]) if size[-1:] == (columns,) else 1
            shape = MatrixShape(matrices, weight.values.numel() // matrices // columns, columns, inputs_first)
            matrix, first = divmod(offset // columns, max(shape.rows, 1))
            fits = first == 0 and inputs == shape.rows if inputs_first else first + outputs <= shape.rows
            if fits and offset % columns == 0 and self._accepts(weight, shape):
                use = use or Use(weight, self._activations.save(operand), [])
                use.parts.append(Part(matrix, first, first + outputs, functools.partial(_selected, select)))
        return use

    def _mm(self, output: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> Use | None:
        if self._find(right):
            return self._product(left, [(right, torch.Tensor.detach)])
        return self._product(right, [(left.t(), torch.Tensor.t)])

    def _addmm(self, output: torch.Tensor, bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> Use | None:
        if use := self._mm(output, left, right):
            self._note_bias(use, bias, right.shape[1])
        return use

    def _bmm(self, output: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> Use | None:
        is_right = bool(self._find(right))
        if not is_right and not self._find(left):
            return None
        operand, views = (left, right) if is_right else (right, left.mT)

        def select(run: slice, tensor: torch.Tensor) -> torch.Tensor:
            return (tensor if is_right else tensor.mT)[run].flatten(0, 1)

        runs = [slice(n, n + 1) for n in range(len(views))] if views.stride(0) else [slice(0, len(views))]
        return self._product(operand, [(views[run.start], functools.partial(select, run)) for run in runs])

    def _grouped_mm(
        self, output: torch.Tensor, x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor | None = None, *_: object
    ) -> Use | None:
        if ends is None or (x.dim(), stack.dim()) != (2, 3):
            return None

        def select(start: int, stop: int, tensor: torch.Tensor) -> torch.Tensor:
            return tensor[start:stop]

        runs = itertools.pairwise([0, *ends.tolist()])
        return self._product(
            x, [(view, functools.partial(select, *run)) for run, view in zip(runs, stack, strict=True)]
        )

    def _embedding(self, output: torch.Tensor, table: torch.Tensor, indices: torch.Tensor, *_: object) -> Use | None:
        found = self._find(table)
        if not found or not table.is_contiguous() or not indices.numel():
            return None
        if not self._accepts(found[0], MatrixShape(1, len(table), table.shape[1])):
            return None
        return Use(found[0], self._activations.save(output), [], indices.flatten())

    def _convolution(
        self, output: torch.Tensor, x: torch.Tensor, kernel: torch.Tensor, bias: torch.Tensor | None, *options: Any
    ) -> Use | None:
        stride, padding, dilation, is_transposed, _, groups = options
        found, shape = self._find(kernel), MatrixShape(1, len(kernel), math.prod(kernel.shape[1:]), is_transposed)
        if not found or not kernel.is_contiguous() or not x.numel() or not self._accepts(found[0], shape):
            return None
        use = Use(found[0], self._activations.save(x), [])
        if is_transposed:
            use.parts.append(Part(0, 0, shape.columns, functools.partial(_spread_out, kernel.shape[1:])))
        else:
            pairs = functools.partial(_patches, kernel.shape[2:], stride, padding, dilation, groups)
            use.parts.append(Part(0, 0, shape.rows, pairs))
            self._note_bias(use, bias, shape.rows)
        return use


_FINDERS: dict[OpOverload, Callable[..., Use | None]] = {
    aten.mm.default: Recorder._mm,
    aten.addmm.default: Recorder._addmm,
    aten.bmm.default: Recorder._bmm,
    aten._grouped_mm.default: Recorder._grouped_mm,
    aten.embedding.default: Recorder._embedding,
    aten.convolution.default: Recorder._convolution,
}


def identity(tensor: torch.Tensor) -> object:
    """What a stand-in and all its views have in common."""
    return tensor.store.source if is_kept(tensor) else tensor.untyped_storage()


def _selected(select: Select, operand: torch.Tensor, gradient: torch.Tensor) -> Pairs:
    yield select(operand)[:, None], select(gradient)


def _patches(
    sizes: Sequence[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    x: torch.Tensor,
    gradient: torch.Tensor,
) -> Pairs:
    """A convolution is a product with the patches of its input."""
    rank = len(sizes)
    stride, padding, dilation = (option * (rank // len(option)) for option in (stride, padding, dilation))
    x = torch.nn.functional.pad(x, [side for side in reversed(padding) for _ in range(2)])
    for axis, size in enumerate(sizes):
        x = x.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    x, gradient = x.movedim(1, 1 + rank), gradient.movedim(1, -1)  # x is [batch, *positions, channels, *kernel]
    samples, lines = max(_PATCH_ELEMENTS // x[0].numel(), 1), max(_PATCH_ELEMENTS // x[0, 0].numel(), 1)
    for sample, line in itertools.product(range(0, len(x), samples), range(0, x.shape[1], lines)):
        where = slice(sample, sample + samples), slice(line, line + lines)
        yield x[where].flatten(0, rank).flatten(1).unflatten(1, (groups, -1)), gradient[where].flatten(0, -2)


def _spread_out(shape: Sequence[int], x: torch.Tensor, gradient: torch.Tensor) -> Pairs:
    """A transposed convolution sends each input to many places. They count as its channels' average one."""
    tokens = x.movedim(1, -1).flatten(0, -2)
    channels = gradient.movedim(1, -1).reshape(-1, shape[0]).float().square().nanmean(0).sqrt()
    yield tokens[:, None], channels.repeat_interleave(math.prod(shape[1:])).expand(len(tokens), -1)
