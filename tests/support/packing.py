"""Loads weights as a model in vLLM does, without vLLM."""

import torch
import torch.nn.functional as F

from ptwm_hf.integrations.vllm import staging, weights
from tests.support import tensors as t
from tests.support.calibration import relative_error
from tests.support.tensors import values_of


def model_of(dtype=torch.bfloat16, device="cpu", **shapes):
    model = torch.nn.Module()
    for name, shape in shapes.items():
        model.add_module(name, layer := torch.nn.Module())
        layer.weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device), requires_grad=False)
        staging.stage(layer.weight, is_embedding=name == "embedding")
    return model


def load(model, checkpoint, put, is_packing=lambda name, layer: True):
    """`checkpoint` has tensors or levels, and `put(name, tensor)` is the model's own loading code."""
    levels = {name: each for name, each in checkpoint.items() if not torch.is_tensor(each)}
    tensors = ((name, values_of(each) if name in levels else each) for name, each in checkpoint.items())
    with staging.Packer(model, is_packing) as packer:
        for name, tensor in packer.watch(tensors, levels.get):
            put(name, tensor)
    packer.finish()
    return packer


def packed(source, dtype=torch.bfloat16, change=lambda tensor: tensor, device="cpu"):
    """The parameter that holds `change(source)`, and its plain values."""
    expected = change(source if torch.is_tensor(source) else values_of(source)).to(dtype)
    model = model_of(dtype, device, layer=expected.shape)
    load(model, {"w": source}, lambda name, tensor: model.layer.weight.data.copy_(change(tensor)))
    return model.layer.weight, expected


def assert_experts_agree(has_levels, device, size=64):
    """Four packed experts, against their plain values in float64."""

    def stack(rows, columns):
        source = t.levels(4 * rows, columns, band_rows=rows) if has_levels else t.weights(4 * rows, columns)
        weight, plain = packed(source, change=lambda tensor: tensor.view(4, rows, columns), device=device)
        assert bool(weight.packed.layout.levels()) == has_levels
        return weight.packed, plain.double()

    (gate_up, plain_gate_up), (down, plain_down) = stack(2 * size, size), stack(size, size)
    x, shares = t.weights(3, size) * 50, torch.tensor([[0.7, 0.3], [0.2, 0.8], [0.5, 0.5]])
    picks = torch.tensor([[3, 0], [1, 3], [2, -1]], dtype=torch.int32)
    gate, up = torch.einsum("tkoi,ti->tko", plain_gate_up[picks], x.double()).chunk(2, -1)
    outs = torch.einsum("tkoi,tki->tko", plain_down[picks], F.silu(gate) * up)
    expected = (outs * (shares * (picks >= 0))[..., None]).sum(1)
    found = weights.run_experts(x.to(device), gate_up, down, shares.to(device), picks.to(device), "silu").cpu()
    assert all(relative_error(*rows) < 0.02 for rows in zip(found, expected, strict=True))
