"""Tensors to test with, and comparison by bits."""

import numpy as np
import torch

from ptwm_hf import nn
from ptwm_hf.codec.blob import Blob, encode_bytes
from ptwm_hf.codec.levels import Band, Levels, even_heights
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.pages import MemoryPages, seal
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.codec.tensors import bytes_of, element_of, read_tensor
from ptwm_hf.dtypes import BY_NAME
from ptwm_hf.layouts.levels.layout import LevelsLayout
from ptwm_hf.layouts.source import Source

DTYPES = [getattr(torch, name) for name in BY_NAME if hasattr(torch, name)]
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
METHODS = ["huffman", "rans"]


def raw(tensor):
    """A tensor's bytes, by torch's means alone."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg()
    flat = (flat.view(torch.uint8) if flat.itemsize == 1 else flat).clone(memory_format=torch.contiguous_format)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and raw(a) == raw(b)


def all_same(a, b):
    return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)


def weights(*shape, dtype=torch.bfloat16, seed=0):
    """Values that compress as trained ones do, in any dtype."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if dtype.is_complex:
        return torch.stack([values, values.flip(0)], -1).to(dtype.to_real()).view(dtype)[..., 0]
    if BY_NAME[str(dtype)[6:]].mantissa:
        return (values * (0.02 if dtype.itemsize > 1 else 1)).to(dtype)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    return values > 1 if dtype == torch.bool else (values * 3).to(integers).view(dtype)


def noise(count, dtype, seed=0):
    """Every bit random: NaN payloads, infinities and subnormals among the rest."""
    data = np.random.default_rng(seed).integers(256, size=count * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(data).view(dtype)


def with_outliers(tensor, seed=0):
    """One element in 500 replaced by random bits."""
    data = tensor.reshape(-1).view(torch.uint8).view(-1, tensor.itemsize).clone()
    data[::500] = noise(len(data[::500]), tensor.dtype, seed).view(torch.uint8).view(-1, tensor.itemsize)
    return data.view(tensor.dtype).view(tensor.shape)


def scaled(rows, columns, dtype=torch.bfloat16):
    """A matrix whose rows and columns have scales of their own."""
    scales = (weights(rows, 1, seed=1).float() * 50).exp() * (weights(columns, seed=2).float() * 50).exp()
    return (weights(rows, columns, dtype=torch.float32) * scales).to(dtype)


def tuned(tensor):
    return (tensor.float() + weights(*tensor.shape, dtype=torch.float32, seed=9) * 0.02).to(tensor.dtype)


def levels(rows, columns, dtype=torch.bfloat16, band_rows=None, spread=4.0, shifted=False, seed=0):
    """Levels as calibration leaves them: lines differ in spread, a column is huge, and a few lie anywhere."""
    generator, band_rows, bands = torch.Generator().manual_seed(seed), band_rows or rows, []

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    for first in range(0, rows, band_rows):
        height = min(band_rows, rows - first)
        integers = normal(height, columns) * spread * (normal(height, 1) / 2).exp() * (normal(columns) / 2).exp()
        integers[:, columns // 3] *= 100
        integers.view(-1)[5::997] *= 1000
        vectors = [(normal(length) / 2).exp() / 32 for length in (height, columns)]
        vectors += [normal(length).round(decimals=2) for length in (height, columns)] * shifted
        bands.append(Band(integers.round().int(), *(vector.bfloat16().float() for vector in vectors)))
    return Levels(dtype, (rows, columns), columns, even_heights(rows, band_rows), bands.__getitem__)


def values_of(levels):
    return torch.cat([band.values(levels.dtype) for band in levels.bands()]).view(levels.shape)


def kept_levels(levels):
    return nn.adopt(Source(LevelsLayout(levels)))


def calibrated(levels):
    """A sample: the values of `levels`, and a recipe that knows their steps."""
    steps = StepBook()
    for band in levels.bands():
        steps.add_band(band, levels.dtype)
    return values_of(levels), Recipe(lossy="calibrated", already_rounded=True, steps=steps), None


class Base:
    description = "the test's base"

    def __init__(self, tensor):
        self.data, self.size = bytes_of(tensor), tensor.nbytes

    def read_bytes(self, start, stop):
        return self.data[start:stop]


def encode(tensor, recipe=None, base=None, engine=None):
    """A blob as an array, with the options that the public `encode` does not have."""
    element, engine = element_of(tensor.dtype), engine or Engine.default()
    base = None if base is None else Base(base)
    return encode_bytes(bytes_of(tensor), element, tuple(tensor.shape), recipe or Recipe(), engine, base)


def parse(blob, base=None, engine=None):
    return Blob(MemoryPages(blob, engine or Engine.default()), lambda: Base(base))


def decode(blob, base=None, engine=None):
    return read_tensor(parse(blob, base, engine), engine or Engine.default())


def resealed(blob):
    """`blob` with checksums that hold, whatever was done to its body."""
    seal(blob, Engine.default())
    return blob


def specimens(rows=40, columns=130):
    """For every kind of node, a tensor that becomes it: name -> (tensor, recipe, base)."""
    matrix, rans = weights(rows, columns), Recipe("rans")
    pruned = matrix * (weights(rows, columns, seed=3) > 0.01)
    return {
        "stored": (noise(rows * columns // 50, torch.int16), None, None),
        "constant": (torch.full((rows, columns), 1.5), None, None),
        "zstd": (torch.ones(rows, columns).tril() + 1, None, None),
        "tiered": (with_outliers(matrix), None, None),
        "tiered-float32": (matrix.half().float(), None, None),
        "rans": (with_outliers(weights(4 * rows, columns, dtype=torch.int8) * 7), rans, None),
        "rans-grid": (with_outliers(scaled(4 * rows, columns)), rans, None),
        "sparse": (pruned, None, None),
        "unchanged": (matrix, None, matrix),
        "difference": (tuned(matrix), None, matrix),
        "difference-rans": (tuned(weights(8 * rows, columns)), rans, weights(8 * rows, columns)),
        "fixed_point": (matrix, Recipe("rans", "fixed_point", 9), None),
        "rowwise": (matrix, Recipe("huffman", "rowwise", 4), None),
        "calibrated": calibrated(levels(rows, columns)),
        "calibrated-bands": calibrated(levels(rows, columns, torch.float16, rows // 2 - 1, shifted=True)),
    }
