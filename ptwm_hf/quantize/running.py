"""Runs a model for calibration or comparison, quickly, and leaves it as it was, whatever its forward pass changes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ptwm_hf import nn
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.quantize.weights import Weight
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import KeptView, is_kept

aten = torch.ops.aten
_CPU_BAND, _DEVICE_BAND = 1 << 20, 1 << 25  # elements of a weight at a time. On a CPU they stay in the cache
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_MATMULS = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    _ATTENTION,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


class Batch(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    def named(self, name: str) -> torch.Tensor | None:
        """Return the tensor of that name among the keywords, or in a first argument that is a dictionary."""
        features = self.args[0] if self.args and isinstance(self.args[0], Mapping) else {}
        found = self.kwargs.get(name, features.get(name))
        return found if isinstance(found, torch.Tensor) else None


def forward_module(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model; or if it has no forward pass, as Qwen2.5-Omni has none, its first part that takes tokens."""
    if type(model).forward is not torch.nn.Module.forward:
        return model
    return next((part for part in model.children() if getattr(part, "main_input_name", None) == "input_ids"), model)


def takes_tokens(model: torch.nn.Module) -> bool:
    return getattr(forward_module(model), "main_input_name", None) == "input_ids"


def is_causal_lm(model: torch.nn.Module) -> bool:
    """Whether it is a causal language model."""
    can_generate = getattr(forward_module(model), "can_generate", None)
    return bool(
        can_generate and can_generate() and takes_tokens(model) and not config_value(model, "is_encoder_decoder")
    )


def call(model: torch.nn.Module, batch: Batch) -> object:
    """Call the model with a copy of the batch on its device.

    Inputs keep their dtypes. Only if the model refuses those do its floating-point inputs get its own.
    """
    model = forward_module(model)
    floats = [weight for weight in model.parameters() if weight.is_floating_point()]
    device = floats[0].device if floats else None
    own_dtype = max(floats, key=torch.numel).dtype if floats else None

    def run(dtype: torch.dtype | None) -> object:
        def placed(tensor: torch.Tensor) -> torch.Tensor:  # a copy, since a model may write to its input
            return tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)

        args, kwargs = tree_map_only(torch.Tensor, placed, (batch.args, batch.kwargs))
        return model(*args, **kwargs)

    given = {leaf.dtype for leaf in tree_leaves(tuple(batch)) if torch.is_tensor(leaf) and leaf.is_floating_point()}
    try:
        try:
            return run(None)
        except (RuntimeError, ValueError):
            if given <= {own_dtype}:
                raise
            return run(own_dtype)
    except Exception as error:
        error.add_note("In a batch of data=. Each one must hold arguments that the model's forward takes.")
        raise


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode. torch's random numbers are the same each time, and are then put back."""
    modes = {module: module.training for module in model.modules()}
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        model.eval()
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.default_generator.manual_seed(0)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(0)
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


@contextlib.contextmanager
def standing_in(
    model: torch.nn.Module, values: Mapping[Weight, torch.Tensor], device: torch.device | None
) -> Iterator[dict[Weight, torch.Tensor]]:
    """Give the model parameters of our own, which have these values, and copies of its buffers on `device`.

    Afterwards it has its own again, and its modules have their old attributes. So a forward pass that rescales
    weights and notes that it has, as RWKV's does, leaves neither trace.
    """
    stand_ins = {weight: _stand_in(weight, tensor) for weight, tensor in values.items()}
    by_name = {slot.name: stand_in for weight, stand_in in stand_ins.items() for slot in weight.slots}
    originals = [(slot, slot.tensor) for slot in nn.slots(model)]
    attributes = {module: dict(vars(module)) for module in model.modules()}
    copies: dict[torch.Tensor, torch.Tensor] = {}
    try:
        for slot, original in originals:
            if slot.name not in by_name and original not in copies:
                is_buffer = not isinstance(original, torch.nn.Parameter)
                copies[original] = original.to(device or original.device, copy=is_buffer)
            slot.table[slot.key] = by_name[slot.name] if slot.name in by_name else copies[original]
        # Some of transformers' other ways to run experts copy the weights, or hide them in a kernel.
        with evaluating(model), config_overridden(model, "_experts_implementation_internal", "eager"):
            yield stand_ins
    finally:
        for module, held in attributes.items():
            vars(module).clear()
            vars(module).update(held)
        for slot, original in originals:
            slot.table[slot.key] = original


def _stand_in(weight: Weight, values: torch.Tensor) -> torch.Tensor:
    """Make a weight's stand-in. A matrix takes part in autograd, and is plain only if it stays plain in the model."""
    stays_plain = values.dim() < 2 or not (weight.is_wanted or is_kept(weight.slots[0].tensor))
    if is_kept(values) and not stays_plain:
        values = CompressedTensor.over(Storage(*values.store.snapshot()), values.shape)
    else:
        values = nn.plain(values)
    return torch.nn.Parameter(values, requires_grad=values.dim() > 1)


@contextlib.contextmanager
def config_overridden(model: torch.nn.Module, name: str, value: object) -> Iterator[None]:
    """Change a setting in each of the model's transformers configs that has it turned on."""
    configs = {id(config): config for module in model.modules() if (config := getattr(module, "config", None))}
    candidates = [config for config in configs.values() if hasattr(config, "get_text_config")]
    changed = [(config, old) for config in candidates if (old := vars(config).get(name))]
    try:
        for config, _ in changed:
            setattr(config, name, value)
        yield
    finally:
        for config, old in changed:
            setattr(config, name, old)


def config_value(model: torch.nn.Module, name: str) -> int | None:
    """Look up a number or a flag in a transformers model's text config, or else in its whole config."""
    config = getattr(forward_module(model), "config", None)
    if config is None or not hasattr(config, "get_text_config"):
        return None
    own = getattr(config.get_text_config(), name, None)
    found = getattr(config, name, None) if own is None or own is False else own
    return found if isinstance(found, int) else None


def logits_of(output: object) -> torch.Tensor | None:
    """Return the output's `logits`, if they describe a choice among classes or tokens."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return logits if isinstance(logits, torch.Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1 else None


def tensors_of(output: object) -> list[torch.Tensor]:
    """Return the floating-point outputs that a user wants: the sentence embeddings, or else all but a loss.

    Any logits come first. The hidden states, attentions and caches that transformers gives beside them are left out.
    """
    logits, is_of_transformers = logits_of(output), hasattr(output, "to_tuple")
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        names = [name for name in output if not str(name).endswith("loss")]
        if "sentence_embedding" in names:
            names = ["sentence_embedding"]
        elif is_of_transformers and logits is not None:
            names = [name for name in names if torch.is_tensor(output[name]) and "hidden_state" not in name]
        output = [output[name] for name in names]
    floats = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    return floats if logits is None else [logits, *(leaf for leaf in floats if leaf is not logits)]


def counted_positions(output: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Say for each vector along the output's last axis whether it belongs to a token, and not to padding."""
    for name in ("decoder_attention_mask", "attention_mask"):
        if (mask := batch.named(name)) is not None and mask.shape == output.shape[:-1]:
            return mask.to(output.device).bool()
    return output.new_ones(output.shape[:-1], dtype=torch.bool)


def draw(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw an index for each row, as [rows, 1]. `multinomial` is far slower, and needs the device's generator."""
    bounds = probabilities.cumsum(1)
    points = torch.rand((len(bounds), 1), generator=generator, dtype=torch.float32, device="cpu").to(bounds.device)
    return torch.searchsorted(bounds, points * bounds[:, -1:], right=True).clamp(max=bounds.shape[1] - 1)


class FastMatmuls(TorchDispatchMode):
    """Runs matmuls quickly, though not with torch's bits.

    A kept weight is multiplied a band at a time, and a CPU that only emulates 16-bit arithmetic works in float32.
    """

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func not in _MATMULS:
            return func(*args, **kwargs)
        tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
        if func in (aten.mm.default, aten.addmm.default) and not kwargs:
            *bias, x, weight = tensors
            if is_kept(weight) and _suits_bands(x, weight):
                return _in_bands(x, weight, *bias)
        first = tensors[0]
        # Operands that disagree are left to torch, whose error says that an input has the wrong dtype.
        if not _is_emulated(first) or first.dtype != tensors[1].dtype:
            return func(*args, **kwargs)
        return _in_float32(func, args, kwargs, first.dtype)


def _suits_bands(x: torch.Tensor, weight: KeptView) -> bool:
    agree = (x.dtype, x.device, x.shape[-1]) == (weight.store.dtype, weight.device, len(weight))
    is_dense = weight.is_contiguous() or weight.stride() == (1, len(weight))
    return agree and is_dense and weight.dtype == x.dtype and not is_kept(x) and weight.numel() > 0


def _in_bands(x: torch.Tensor, weight: KeptView, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `x @ weight + bias`. A band is some of the weight's rows as they lie: its inputs, or its outputs."""
    inputs, outputs = weight.shape
    start, inputs_first = int(weight.storage_offset()), weight.is_contiguous()
    rows, length = (inputs, outputs) if inputs_first else (outputs, inputs)
    spans = windows(0, rows, max((_CPU_BAND if x.is_cpu else _DEVICE_BAND) // length, 256))
    x = x.float() if _is_emulated(x) else x

    def band(first: int, last: int) -> torch.Tensor:
        return weight.store.read(start + first * length, start + last * length).view(-1, length).to(x.dtype)

    def finished(sums: torch.Tensor, columns: slice) -> torch.Tensor:
        added = sums if bias is None else sums + nn.plain(bias).expand(len(x), outputs)[:, columns]
        return added.to(weight.dtype)

    if inputs_first:
        parts = (x[:, first:last] @ band(first, last) for first, last in spans)
        total = next(parts)
        for part in parts:
            total = total.float().add_(part)
        return finished(total, slice(None))
    results = [finished(x @ band(first, last).t(), slice(first, last)) for first, last in spans]
    return torch.cat(results, 1) if len(results) > 1 else results[0]


def _in_float32(func: OpOverload, args: Sequence[object], kwargs: dict[str, object], dtype: torch.dtype) -> object:
    """Run an operator in float32, and give its results in `dtype`."""

    def widened(value: object) -> object:
        return nn.plain(value).float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    result = func(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    if func is _ATTENTION:  # its second result is always float32
        return result[0].to(dtype), result[1]
    return tuple(None if part is None else part.to(dtype) for part in result)


def _is_emulated(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _emulated_dtypes()


@functools.cache
def _emulated_dtypes() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return {torch.bfloat16, torch.float16}
    # oneDNN says that it has bfloat16 with any AVX-512, but emulates it without the instructions for it.
    lacks_bfloat16 = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    is_native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported() and not lacks_bfloat16,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return {dtype for dtype in is_native if not is_native[dtype]}


def check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}; of a pipeline, pass one component")
