"""Finds the uses of weights among the operators that a forward pass runs, so that no module needs to be known."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from ptwm_hf.quantize.statistics import BiasUse
from ptwm_hf.quantize.weights import Layout, Weight, place_of

aten = torch.ops.aten
Pick = Callable[[torch.Tensor], torch.Tensor]


class Part(NamedTuple):
    """One matrix's share of an operator."""

    matrix: int
    first: int  # of its outputs
    last: int
    inputs: Callable[
        [], Iterator[tuple[torch.Tensor, Pick]]
    ]  # [tokens, groups, inputs]; [tokens, outputs] of a gradient


@dataclass(eq=False)
class Use:
    weight: Weight
    parts: list[Part]
    indices: torch.Tensor | None = None  # of a lookup, which has no parts
    bias: BiasUse | None = None
    edge: GradientEdge | None = None  # where the gradient of the output arrives


class Recorder(TorchDispatchMode):
    """Lists in `uses` what is done with the weights that `wants` accepts. It sets each one's layout when first seen."""

    def __init__(self, weights: Sequence[Weight], wants: Callable[[Weight], bool]) -> None:
        super().__init__()
        self._weights = sorted(weights, key=lambda weight: place_of(weight.values))
        self._starts, self._wants = [place_of(weight.values) for weight in self._weights], wants
        self.uses: list[Use] = []
        self._pending: tuple[Use, torch.Tensor] | None = None
        self._last: tuple[Use, torch.Tensor] | None = None

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.settle()
        if func in (aten.add.Tensor, aten.add_.Tensor) and self._last and not kwargs:
            last, product = self._last
            if _is_plain(args[0]) and args[0].data_ptr() == product.data_ptr() and last.bias is None:
                self._note_bias(last, args[1], args[0].shape[-1] if args[0].dim() else 0)
        output = func(*args, **kwargs or {})
        if func in _FINDERS and (use := _FINDERS[func](self, *args)):
            self.uses.append(use)
            self._pending = self._last = use, output
        return output

    def settle(self) -> None:
        """An output has its place in the graph once it is returned, and until an operator changes it in place."""
        if self._pending:
            (use, output), self._pending = self._pending, None
            use.edge = get_gradient_edge(output) if output.grad_fn else None

    def _find(self, view: object) -> tuple[Weight, int] | None:
        """The parameter that `view` lies in, and the element where it starts."""
        if not isinstance(view, torch.Tensor) or not _is_plain(view) or not view.numel():
            return None
        device, address = place_of(view)
        number = bisect.bisect_right(self._starts, (device, address)) - 1
        if number < 0 or self._starts[number][0] != device:
            return None
        weight, offset = self._weights[number], (address - self._starts[number][1]) // view.itemsize
        return (weight, offset) if offset < weight.values.numel() and view.dtype == weight.values.dtype else None

    def _accepts(self, weight: Weight, layout: Layout) -> bool:
        """A use that disagrees with the first is ignored."""
        if not weight.is_wanted or math.prod(layout[:3]) != weight.values.numel():
            return False
        weight.seen_as = weight.seen_as or layout
        return weight.seen_as == layout and self._wants(weight)

    def _note_bias(self, use: Use, bias: object, length: int) -> None:
        found = self._find(bias) if len(use.parts) == 1 else None
        if found and isinstance(bias, torch.Tensor) and bias.is_contiguous():
            matrix, first, last, _ = use.parts[0]
            if bias.numel() == length == last - first and bias.shape[-1] == length:
                use.bias = BiasUse(*found, matrix, first, last)

    def _product(self, triples: Sequence[tuple[torch.Tensor, torch.Tensor, Pick]]) -> Use | None:
        """Each is `x @ view`, with the way to its share of the gradient."""
        use = None
        for x, view, pick in triples:
            if not len(x) or not (found := self._find(view)):
                continue
            (weight, offset), (inputs, outputs) = found, view.shape
            takes_rows = view.stride() == (outputs, 1) and outputs > 1
            if not takes_rows and not view.t().is_contiguous():
                continue
            shape, columns = weight.values.shape, outputs if takes_rows else inputs
            matrices = math.prod(shape[:-2]) if shape[-1:] == (columns,) else 1
            layout = Layout(matrices, weight.values.numel() // matrices // columns, columns, takes_rows)
            matrix, first = divmod(offset // columns, max(layout.rows, 1))
            fits = first == 0 and inputs == layout.rows if takes_rows else first + outputs <= layout.rows
            if fits and offset % columns == 0 and self._accepts(weight, layout):
                use = use or Use(weight, [])
                use.parts.append(Part(matrix, first, first + outputs, functools.partial(_as_given, x, pick)))
        return use

    def _mm(self, left: torch.Tensor, right: torch.Tensor) -> Use | None:
        if self._find(right):
            return self._product([(left, right, torch.Tensor.detach)])
        return self._product([(right.t(), left.t(), torch.Tensor.t)])

    def _addmm(self, bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> Use | None:
        if use := self._mm(left, right):
            self._note_bias(use, bias, right.shape[1])
        return use

    def _bmm(self, left: torch.Tensor, right: torch.Tensor) -> Use | None:
        is_right = bool(self._find(right))
        if not is_right and not self._find(left):
            return None
        x, views = (left, right) if is_right else (right.mT, left.mT)

        def pick(numbers: slice, gradient: torch.Tensor) -> torch.Tensor:
            return (gradient if is_right else gradient.mT)[numbers].flatten(0, 1)

        runs = [slice(n, n + 1) for n in range(len(x))] if views.stride(0) else [slice(0, len(x))]
        return self._product([(x[run].flatten(0, 1), views[run.start], functools.partial(pick, run)) for run in runs])

    def _grouped_mm(
        self, x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor | None = None, *_: object
    ) -> Use | None:
        if ends is None or (x.dim(), stack.dim()) != (2, 3):
            return None
        runs = itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
        return self._product([(x[run], view, operator.itemgetter(run)) for run, view in zip(runs, stack, strict=True)])

    def _embedding(self, table: torch.Tensor, indices: torch.Tensor, *_: object) -> Use | None:
        found = self._find(table)
        is_wanted = (
            found and table.is_contiguous() and indices.numel() and self._accepts(found[0], Layout(1, *table.shape))
        )
        return Use(found[0], [], indices.flatten()) if found and is_wanted else None

    def _convolution(
        self, x: torch.Tensor, kernel: torch.Tensor, bias: torch.Tensor | None, *options: Any
    ) -> Use | None:
        stride, padding, dilation, is_transposed, _, groups = options
        found, layout = self._find(kernel), Layout(1, len(kernel), kernel[0].numel(), is_transposed)
        if not found or not kernel.is_contiguous() or not x.numel() or not self._accepts(found[0], layout):
            return None
        if is_transposed:
            return Use(found[0], [Part(0, 0, layout.columns, functools.partial(_spread_out, x, kernel.shape[1:]))])
        inputs = functools.partial(_patches, x, kernel.shape[2:], stride, padding, dilation, groups)
        use = Use(found[0], [Part(0, 0, layout.rows, inputs)])
        self._note_bias(use, bias, layout.rows)
        return use


_FINDERS: dict[OpOverload, Callable[..., Use | None]] = {
    aten.mm.default: Recorder._mm,
    aten.addmm.default: Recorder._addmm,
    aten.bmm.default: Recorder._bmm,
    aten._grouped_mm.default: Recorder._grouped_mm,
    aten.embedding.default: Recorder._embedding,
    aten.convolution.default: Recorder._convolution,
}
_PATCH_ELEMENTS = 1 << 24  # unfolded at a time


def _is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided  # type: ignore[attr-defined]


def _as_given(x: torch.Tensor, pick: Pick) -> Iterator[tuple[torch.Tensor, Pick]]:
    yield x[:, None], pick


def _patches(
    x: torch.Tensor, sizes: Sequence[int], stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Iterator[tuple[torch.Tensor, Pick]]:
    """A convolution is a product with the patches of its input."""
    rank = len(sizes)
    stride, padding, dilation = (option * (rank // len(option)) for option in (stride, padding, dilation))
    x = torch.nn.functional.pad(x, [side for side in reversed(padding) for _ in range(2)])
    for axis, size in enumerate(sizes):
        x = x.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    x = x.movedim(1, 1 + rank)  # [batch, *positions, channels, *kernel]
    samples, lines = max(_PATCH_ELEMENTS // x[0].numel(), 1), max(_PATCH_ELEMENTS // x[0, 0].numel(), 1)

    def pick(where: tuple[slice, slice], gradient: torch.Tensor) -> torch.Tensor:
        return gradient.movedim(1, -1)[where].flatten(0, -2)

    for sample, line in itertools.product(range(0, len(x), samples), range(0, x.shape[1], lines)):
        where = slice(sample, sample + samples), slice(line, line + lines)
        yield x[where].flatten(0, rank).flatten(1).unflatten(1, (groups, -1)), functools.partial(pick, where)


def _spread_out(x: torch.Tensor, shape: Sequence[int]) -> Iterator[tuple[torch.Tensor, Pick]]:
    """A transposed convolution sends each input to many places. They count as its channels' average one."""
    tokens = x.movedim(1, -1).flatten(0, -2)

    def pick(gradient: torch.Tensor) -> torch.Tensor:
        channels = gradient.movedim(1, -1).reshape(-1, shape[0]).float().square().mean(0).sqrt()
        return channels.repeat_interleave(math.prod(shape[1:])).expand(len(tokens), -1)

    yield tokens[:, None], pick
