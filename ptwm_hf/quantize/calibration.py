"""Runs the model on the calibration data, forwards and backwards, and gathers statistics."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd.graph import GradientEdge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ptwm_hf.quantize.statistics import Statistics
from ptwm_hf.quantize.uses import Recorder, Use
from ptwm_hf.quantize.weights import Weight

Batch = Mapping[str, Any] | Sequence[Any] | torch.Tensor
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
_SLICE = 1 << 22  # elements held as float32 at a time


def observe(
    model: torch.nn.Module,
    batches: Sequence[Batch],
    weights: Sequence[Weight],
    statistics_of: Callable[[Weight], Statistics | None],
    advance: Callable[[], object],
) -> None:
    """Add to each used weight's statistics, if it is given any. Random draws are the same in every call."""
    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        with torch.enable_grad(), quick_products(model):
            with Recorder(weights, lambda weight: statistics_of(weight) is not None) as recorder:
                output = _run(model, batch)
            recorder.settle()
            outputs, probes, curvature = _probes(output, batch, generator)
            uses, logits = recorder.uses, outputs[0].numel() if curvature is not None else 0
            edges = [use.edge for use in uses if use.edge]
            found = _gradients(outputs, edges, probes) if outputs and edges else ()
        gradients = dict(zip((use for use in uses if use.edge), found, strict=False))
        del output, outputs, probes, found, edges, recorder
        with torch.no_grad():
            while uses:
                gradient = gradients.pop(use := uses.pop(), None)
                is_head = gradient is not None and gradient.numel() == logits and use.indices is None
                _gather(use, gradient, curvature if is_head else None, statistics_of(use.weight))
                logits = 0 if is_head else logits
        advance()


def _run(model: torch.nn.Module, batch: Batch) -> object:
    first = next(model.parameters())
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())

    def placed(tensor: torch.Tensor) -> torch.Tensor:  # a copy, since a model may write to its input
        return tensor.detach().to(first.device, dtype if tensor.is_floating_point() else None, copy=True)

    batch = tree_map_only(torch.Tensor, placed, dict(batch) if isinstance(batch, Mapping) else batch)
    try:
        return model(**batch) if isinstance(batch, Mapping) else model(*[batch] if torch.is_tensor(batch) else batch)
    except Exception as error:
        error.add_note("In a calibration batch. Each one in data= must hold tensors that the model's forward takes.")
        raise


def _gradients(
    outputs: list[torch.Tensor], edges: list[GradientEdge], probes: list[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    try:
        return torch.autograd.grad(outputs, edges, probes, allow_unused=True)
    except RuntimeError as error:
        error.add_note("Calibration needs a backward pass. If the model keeps a cache, put use_cache=False in data=.")
        raise


def _probes(
    output: object, batch: Batch, generator: torch.Generator
) -> tuple[list[torch.Tensor], list[torch.Tensor], torch.Tensor | None]:
    """Outputs, and random gradients for them whose covariance is the curvature of the loss.

    For logits that loss is the KL divergence from the model itself, and the curvature's exact diagonal comes too.
    For anything else it is the relative squared error.
    """
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if not (
        isinstance(logits, torch.Tensor) and logits.requires_grad and logits.dim() in (2, 3) and logits.shape[-1] > 1
    ):
        outputs = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.requires_grad]
        noise = [torch.randn(leaf.shape, generator=generator, device="cpu").to(leaf.device) for leaf in outputs]
        sizes = [leaf.detach().float().square().mean().sqrt().clamp(min=1e-4) for leaf in outputs]
        return outputs, [(x / size).to(leaf.dtype) for x, size, leaf in zip(noise, sizes, outputs, strict=True)], None
    flat = logits.detach().flatten(0, -2)
    probe, curvature = torch.empty_like(flat), flat.new_zeros(flat.shape[1], dtype=torch.float32)
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    is_masked = isinstance(mask, torch.Tensor) and mask.shape == logits.shape[:-1]
    counted = mask.flatten().bool().to(flat.device) if is_masked else flat.new_ones(len(flat), dtype=torch.bool)  # type: ignore[union-attr]
    for rows, out, kept in zip(
        *(x.split(max(_SLICE // flat.shape[1], 1)) for x in (flat, probe, counted[:, None])), strict=True
    ):
        chances = rows.float().softmax(-1)
        labels = draw(chances, generator)
        curvature += (chances * (1 - chances) * kept).sum(0)
        out.copy_(chances.scatter_add_(1, labels, -torch.ones_like(labels, dtype=torch.float32)) * kept)
    return [logits], [probe.view(logits.shape)], curvature


def draw(chances: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """An index for each row, as [rows, 1]. `multinomial` is many times slower, and needs the device's generator."""
    bounds = chances.cumsum(1)
    points = torch.rand((len(bounds), 1), generator=generator, dtype=torch.float32, device="cpu").to(bounds.device)
    return torch.searchsorted(bounds, points * bounds[:, -1:], right=True).clamp(max=bounds.shape[1] - 1)


def _gather(
    use: Use, gradient: torch.Tensor | None, curvature: torch.Tensor | None, statistics: Statistics | None
) -> None:
    assert statistics
    if use.indices is not None and gradient is not None:
        statistics.add_lookup(use.indices, gradient.reshape(len(use.indices), -1).float())
    for matrix, first, last, inputs in use.parts:
        for x, pick in inputs():
            x, groups = x.float(), x.shape[1]
            if use.bias:
                statistics.add_mean(use.bias, x)
            if gradient is None:
                continue
            by_token, by_output = _squares(pick(gradient), groups)
            is_head = curvature is not None and len(curvature) == last - first
            if curvature is not None and is_head:  # a few draws would miss most of a vocabulary
                by_output = curvature * (by_output.sum() / curvature.sum().clamp(min=1e-30))
            if groups > 1:  # they share one set of moments, so each one's own scale goes to its outputs
                energies = x.square().mean((0, 2))
                by_output *= (energies / energies.mean().clamp(min=1e-30)).repeat_interleave(len(by_output) // groups)
            statistics.add_product(matrix, first, x.flatten(0, 1), by_token.flatten(), by_output, is_head)


def _squares(gradient: torch.Tensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Summed for each token and group, and for each output."""
    by_token, by_output = [], gradient.new_zeros(gradient.shape[1], dtype=torch.float32)
    for rows in gradient.split(max(_SLICE // gradient.shape[1], 1)):
        squares = rows.float().square()
        by_token.append(squares.unflatten(1, (groups, -1)).sum(2))
        by_output += squares.sum(0)
    return torch.cat(by_token), by_output


class _Widened(TorchDispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and _is_emulated(args[-1]):
            return func(*(x.float() for x in args), **kwargs or {}).to(args[-1].dtype)
        return func(*args, **kwargs or {})


def quick_products(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """On a CPU without 16-bit arithmetic, torch's products are many times slower than converting to float32."""
    return _Widened() if any(map(_is_emulated, model.parameters())) else contextlib.nullcontext()


def _is_emulated(tensor: torch.Tensor) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(tensor.dtype)
    if not (name and tensor.is_cpu):
        return False
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
