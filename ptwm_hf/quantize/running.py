"""Runs a model for calibration or comparison, and leaves it as it was, whatever its forward pass changes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ptwm_hf import nn
from ptwm_hf.quantize.weights import Weight
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import is_kept


class Batch(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    def named(self, name: str) -> torch.Tensor | None:
        """The tensor of that name among the keywords, or in a first argument that is a dictionary of features."""
        features = self.args[0] if self.args and isinstance(self.args[0], Mapping) else {}
        found = self.kwargs.get(name, features.get(name))
        return found if isinstance(found, torch.Tensor) else None


def runnable(model: torch.nn.Module) -> torch.nn.Module:
    """The model; or if it has no forward pass, as Qwen2.5-Omni has none, its first part that takes tokens."""
    if type(model).forward is not torch.nn.Module.forward:
        return model
    return next((part for part in model.children() if getattr(part, "main_input_name", None) == "input_ids"), model)


def call(model: torch.nn.Module, batch: Batch) -> object:
    """The model's output for a copy of the batch on its device.

    Inputs keep their dtypes. Only if the model refuses those do its floating-point inputs get its own.
    """
    model = runnable(model)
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
        with evaluating(model), configured(model, "_experts_implementation_internal", "eager"):
            yield stand_ins
    finally:
        for module, held in attributes.items():
            vars(module).clear()
            vars(module).update(held)
        for slot, original in originals:
            slot.table[slot.key] = original


def _stand_in(weight: Weight, values: torch.Tensor) -> torch.Tensor:
    """Matrices take part in autograd, though they get no gradients. What stays plain in the model is plain here."""
    stays_plain = values.dim() < 2 or not (weight.is_wanted or is_kept(weight.slots[0].tensor))
    if is_kept(values) and not stays_plain:
        values = CompressedTensor.over(Storage(*values.store.snapshot()), values.shape)
    else:
        values = nn.plain(values)
    return torch.nn.Parameter(values, requires_grad=values.dim() > 1)


@contextlib.contextmanager
def configured(model: torch.nn.Module, name: str, value: object) -> Iterator[None]:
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


def setting(model: torch.nn.Module, name: str) -> int | None:
    """That number or flag of a transformers model's text config, or else of its whole config."""
    config = getattr(runnable(model), "config", None)
    if config is None or not hasattr(config, "get_text_config"):
        return None
    own = getattr(config.get_text_config(), name, None)
    found = getattr(config, name, None) if own is None or own is False else own
    return found if isinstance(found, int) else None
