"""Trials of a back end on a device, against the CPU. Each runs the very kernel that a real call is about to."""

from typing import NamedTuple

import numpy as np
import torch

from ptwm_hf.backends import packing
from ptwm_hf.backends.device_stream import DeviceStream, Layout
from ptwm_hf.backends.protocol import DeviceBackend, Matrix, Table
from ptwm_hf.codec.levels import Band, Levels, even_heights
from ptwm_hf.codec.tensors import CPU, SAME_SIZE_INTEGER

_EXPERTS, _ROWS = 2, 6  # a specimen has one row, then two such matrices


class WrongResult(Exception):
    pass


class Rows(NamedTuple):
    """A trial of `decode`, or of `gather`."""

    layout: Layout
    aligned: bool
    gathers: bool

    def run(self, backend: DeviceBackend, device: torch.device) -> None:
        stream, values = specimen(self.layout, self.aligned, device, finite=False)
        width, picks = values.shape[1], [3, 0, 3]
        found = torch.zeros_like(values, device=device)
        expected = torch.zeros_like(values)
        if self.gathers:
            indices, table = torch.tensor(picks, device=device), Table(width, len(values) - 1, width)
            backend.gather(stream, table, indices, found[:3])
            backend.gather(stream, table, indices + 4, found[: table.rows], in_place=True)
            expected[:3], expected[4], expected[7] = values[1:][picks], values[5], values[8]
        else:
            backend.decode(stream, width, 6 * width, found)
            expected[:5] = values[1:6]
        words = SAME_SIZE_INTEGER[values.itemsize]
        if not torch.equal(found.cpu().view(words), expected.view(words)):
            raise WrongResult(f"wrong {self.layout.dtype} weights")


class Product(NamedTuple):
    layout: Layout
    aligned: bool
    transposed: bool
    batch: int
    has_bias: bool
    routed: bool

    def run(self, backend: DeviceBackend, device: torch.device) -> None:
        stream, values = specimen(self.layout, self.aligned, device, finite=True)
        width, random = values.shape[1], np.random.default_rng(1)
        stack = values[1:].view(_EXPERTS, _ROWS, width).double()
        stack = stack.transpose(1, 2) if self.transposed else stack
        _, inputs, outputs = stack.shape
        x, bias = (
            torch.from_numpy(random.normal(size=size)).to(values.dtype) for size in ((self.batch, inputs), outputs)
        )
        experts = torch.arange(1, self.batch + 1, device=CPU) % _EXPERTS * self.routed
        found = backend.product(
            stream,
            Matrix(width, inputs, outputs, self.transposed),
            x.to(device),
            bias.to(device) if self.has_bias else None,
            experts.to(device) if self.routed else None,
        )
        if found is None:
            return
        terms = x.double()[:, :, None] * stack[experts]
        expected = terms.sum(1) + bias.double() * self.has_bias
        allowed = torch.finfo(values.dtype).eps * expected.abs() + 2.0**-19 * terms.abs().sum(1) + 2.0**-24
        if not ((found.cpu().double() - expected).abs() <= allowed).all():
            raise WrongResult(f"a wrong {self.layout.dtype} product")


def specimen(layout: Layout, aligned: bool, device: torch.device, finite: bool) -> tuple[DeviceStream, torch.Tensor]:
    """A stream of that layout on `device`, and its values on the CPU. Rows cross tiles, and many pairs escape."""
    random, shape = np.random.default_rng(0), (1 + _EXPERTS * _ROWS, 1280 if aligned else 1283)
    noise = random.normal(size=shape) * np.where(random.random(shape) < 0.05, 16, 1)
    if layout.is_levels:
        noise[3, :2] = (300, -300) if layout.is_wide else (100, -100)
        levels = _levels(layout, torch.from_numpy(noise * 2**layout.bit_planes).round().int(), random)
        stream = packing.pack_levels(levels, layout)
        values = torch.cat([band.values(layout.dtype) for band in levels.bands()])
    else:
        values = torch.from_numpy(noise / 64).to(layout.dtype)
        words = values.view(-1).view(SAME_SIZE_INTEGER[values.itemsize])
        if not finite:
            words[::7] = torch.from_numpy(random.integers(1 << 32, size=len(words[::7])))
        if layout.dtype == torch.float32:
            words &= -1 << (8 * (3 - layout.byte_planes))
        flat = values.view(-1)
        stream = packing.pack_floats(lambda start, stop, out: out.copy_(flat[start:stop]), layout.dtype, len(flat))
    assert stream.layout == layout
    return stream.over(stream.data.to(device)), values


def _levels(layout: Layout, integers: torch.Tensor, random: np.random.Generator) -> Levels:
    def factors(count: int, scale: float) -> torch.Tensor:
        return torch.from_numpy(scale * random.uniform(1, 2, count)).bfloat16().float()

    columns, step, bands = integers.shape[1], 2.0 ** -(3 + layout.bit_planes / 2), []
    for part in integers.split(5):
        centres = [factors(len(part), -1), factors(columns, 1)] if layout.factors == 2 else []
        bands.append(Band(part, factors(len(part), step), factors(columns, step), *centres))
    return Levels(layout.dtype, tuple(integers.shape), columns, even_heights(len(integers), 5), lambda: iter(bands))
