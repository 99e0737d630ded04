"""Runs torch's own operator samples with a kept tensor in each place, beside the plain call."""

import contextlib
import random
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ptwm_hf.layouts.base import EXACT
from ptwm_hf.tensor.conversions import storage_of
from ptwm_hf.tensor.subclass import CompressedTensor
from ptwm_hf.tensor.view import Geometry

MODES = {"no_grad": torch.no_grad, "autograd": torch.enable_grad, "inference_mode": torch.inference_mode}
# Prefixes of the operators that do not repeat their own plain results.
ARBITRARY = ("empty", "new_empty", "resize_", "linalg.lstsq")


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if not op.name.startswith(ARBITRARY)}


def memory_of(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).clone()


def plain_twin(tensor):
    return Geometry.of(tensor).within(memory_of(tensor))


def kept_twin(tensor):
    return CompressedTensor.over(storage_of(memory_of(tensor), EXACT), *Geometry.of(tensor))


def is_dense_float(value):
    return type(value) is torch.Tensor and value.layout == torch.strided and value.is_floating_point()


def described(value):
    """A tensor's type, shape and bits. All NaNs count as one, as torch's own kernels do not agree on their bits."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    value = value.detach().to_dense().clone().resolve_conj().resolve_neg()
    value = torch.view_as_real(value) if value.is_complex() else value
    value = torch.where(value.isnan(), torch.nan, value) if value.is_floating_point() else value
    return value.dtype, value.shape, value.flatten().clone().contiguous().view(torch.uint8).numpy().tobytes()


def outcome(function, arguments, place, mode, out=None):
    """The results, each argument afterwards and the gradients, with argument number `place` kept."""
    leaves, structure = tree_flatten((arguments, out))
    wanted = [mode == "autograd" and is_dense_float(leaf) for leaf in leaves]
    leaves = [
        (kept_twin if number == place else plain_twin)(leaf) if is_dense_float(leaf) else leaf
        for number, leaf in enumerate(leaves)
    ]
    leaves = [leaf.clone() if type(leaf) is torch.Tensor and not is_dense_float(leaf) else leaf for leaf in leaves]
    inputs = [leaf.requires_grad_() for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]
    (args, kwargs), out = tree_unflatten(leaves, structure)
    torch.manual_seed(0)
    with MODES[mode]():
        results = tree_leaves(function(*args, **kwargs, **({} if out is None else {"out": out})))
    gradients = []
    if tracked := [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad and mode == "autograd"]:
        total = sum(result.to_dense().sum().real for result in tracked)
        gradients = torch.autograd.grad(total, inputs, allow_unused=True)
    return [described(value) for value in (*results, *filter(torch.is_tensor, leaves), *gradients)]


def calls(op, sample):
    """Each way to call the operator on the sample: (label, function, out, modes)."""
    yield "call", op, None, MODES
    if op.inplace_variant and not sample.broadcasts_input:
        yield "in place", op.inplace_variant, None, ("no_grad", "inference_mode")
    if op.supports_out:
        with contextlib.suppress(Exception):
            leaves, structure = tree_flatten(op(sample.input, *sample.args, **sample.kwargs))
            out = [torch.zeros_like(leaf) for leaf in leaves]
            yield "out=", op, out[0] if structure.is_leaf() else tuple(out), ("no_grad", "inference_mode")


def faults(op, dtype, most_samples):
    """Yields (label, fault or None) for each call. A refusal that names decompress_model is no fault."""
    if dtype not in op.supported_dtypes("cpu"):
        return
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    for sample in random.Random(0).sample(samples, min(most_samples, len(samples))):
        arguments = (sample.input, *sample.args), sample.kwargs
        for label, function, out, modes in list(calls(op, sample)):
            places = [number for number, leaf in enumerate(tree_leaves((arguments, out))) if is_dense_float(leaf)]
            for mode in modes:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    try:
                        expected = outcome(function, arguments, None, mode, out)
                    except Exception:
                        continue  # the plain call fails too
                    for place in places:
                        case = f"{op.full_name} {dtype}, {label}, {mode}, argument {place} kept"
                        try:
                            is_same = outcome(function, arguments, place, mode, out) == expected
                        except Exception as error:
                            yield case, None if "decompress_model" in str(error) else repr(error)[:200]
                        else:
                            yield case, None if is_same else "other bits"
