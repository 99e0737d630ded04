"""Checks that every device layout must pass with every back end, on the CPU or on a GPU."""

import itertools
import warnings

import torch

import ptwm_hf
from ptwm_hf.codec.levels import joined
from ptwm_hf.layouts.base import EXACT, Matrix, Role, Table
from ptwm_hf.layouts.device.rows import Stack
from ptwm_hf.layouts.float_rows import format as float_format
from ptwm_hf.layouts.float_rows.layout import FloatRowLayout
from ptwm_hf.layouts.level_rows.layout import LevelRowLayout
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.tiles import packing
from ptwm_hf.layouts.tiles.layout import TileLayout
from tests.support import tensors as t
from tests.support.files import ROOT
from tests.support.tensors import same, weights, with_outliers

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
INPUTS_FIRST = Role(fused=True, inputs_first=True)


class Target:
    """Makes layouts on a device for a back end, even where they would be no smaller than plain."""

    def __init__(self, device, backend):
        self.device, self.backend = device, backend

    def tiles(self, tensor):
        return self._placed(TileLayout(*packing.pack(PlainLayout.of(tensor)), tuple(tensor.shape)))

    def float_rows(self, tensor, role=EXACT):
        stack = Stack.of(tuple(tensor.shape), tensor.shape[-1], role)
        packed = float_format.pack(PlainLayout.of(tensor), stack, self.device, 1)
        return self._placed(FloatRowLayout(*packed, tuple(tensor.shape), stack))

    def level_rows(self, levels, role=EXACT):
        return self._placed(LevelRowLayout(levels, Stack.of(levels.shape, levels.columns, role), self.device))

    def _placed(self, layout):
        layout = layout.to(self.device)
        layout.backend = self.backend
        return layout


def stacked(*shape, **options):
    """Levels with a band for each matrix."""
    return t.levels(shape[0] * shape[1], shape[2], band_rows=shape[1], **options)._replace(shape=shape)


def every_pattern():
    """Matrices in which each of the 65,536 patterns is among its neighbours, among strangers, and among weights."""
    patterns = torch.arange(1 << 16).short()
    shuffled = patterns[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))]
    among_weights = torch.stack([weights(1 << 16).view(torch.int16), patterns], 1)
    return [each.view(torch.bfloat16).view(-1, 2048) for each in (patterns, shuffled, among_weights)]


def assert_decodes(layout, values):
    assert same(layout.decode(0, layout.numel), values.reshape(-1)), (type(layout), values.dtype, values.shape)


def check_tiles(target):
    cases = [with_outliers(weights(2056, dtype=dtype)) for dtype in FLOATS] + [t.noise(1501, d) for d in FLOATS]
    cases += [weights(n) for n in (1, 1023, 1024, 1025, 33_000)] + [torch.zeros(2048).bfloat16(), -weights(999).abs()]
    cases += [weights(3000).float(), weights(3000, dtype=torch.float16).float()]
    cases += [torch.arange(1 << 16).short().view(dtype) for dtype in FLOATS[:2]]
    for tensor in cases:
        assert_decodes(target.tiles(tensor), tensor)


def check_float_rows(target):
    cases = [with_outliers(weights(*shape)) for shape in [(1, 1), (5, 31), (3, 4128), (2, 3, 97)]]
    for tensor in [*cases, torch.zeros(2, 64).bfloat16(), weights(4, 64) * 2.0**-125, *every_pattern()]:
        assert_decodes(target.float_rows(tensor), tensor)
    for tensor in cases[1::2]:
        assert_decodes(target.float_rows(tensor, INPUTS_FIRST), tensor)


def check_level_rows(target):
    cases = [t.levels(23, 200, dtype, 10, shifted=dtype != torch.float16) for dtype in FLOATS]
    cases += [t.levels(70, 3, band_rows=66, shifted=True), t.levels(2, 2999, band_rows=1, spread=0.003)]
    cases += [t.levels(9, 256, spread=spread) for spread in (60, 3000)] + [t.levels(9, 256, torch.float32)]
    cases[-1].band(0).integers[0, :2] = torch.tensor([(1 << 31) - 1, -1 << 31])
    cases.append(joined([t.levels(3, 96), t.levels(8, 96, shifted=True, seed=1)], (11, 96)))
    cases.append(t.levels(12, 96, band_rows=5)._replace(shape=(3, 4, 96)))  # bands that cross matrices
    cases.append(t.levels(6, 45)._replace(shape=(6, 5, 3, 3)))
    for levels in cases:
        assert_decodes(target.level_rows(levels), t.values_of(levels))
    assert_decodes(target.level_rows(levels := stacked(2, 40, 7, shifted=True), INPUTS_FIRST), t.values_of(levels))


def stacks(target, width):
    """Six matrices of [4, width] in each layout, with their values."""
    values, levels = with_outliers(weights(6, 4, width)), stacked(6, 4, width)
    yield target.tiles(values), values
    for role in (EXACT, INPUTS_FIRST) if width < 100 else (EXACT,):
        yield target.float_rows(values, role), values
        yield target.level_rows(levels, role), t.values_of(levels)


def check_ranges(target):
    for layout, values in [*stacks(target, 416), *stacks(target, 5)]:
        width = values.shape[-1]
        ranges = [(0, 0), (5, 6), (width, 3 * width), (4 * width, 8 * width), (3 * width - 1, 9 * width + 1)]
        for (start, stop), before in zip([*ranges, ranges[2]], [8, 3, 8, 8, 8, 3], strict=True):  # 3 is not aligned
            out = torch.ones(stop - start + 24, dtype=values.dtype, device=target.device)
            layout.decode(start, stop, out[before:])
            ones = values.new_ones(24)
            assert same(out, torch.cat([ones[:before], values.view(-1)[start:stop], ones[before:]]))


def check_lookups(target):
    indices = torch.tensor([3, 9, 0, 9, 3, 9, 1, 9], dtype=torch.int32, device=target.device)[::2]
    for dtype, width in [(torch.float16, 1024), (torch.float32, 2050)]:
        table = with_outliers(weights(9, width, dtype=dtype))
        assert same(target.tiles(table).gather(Table(width, 8, width), indices), table[1:][[3, 0, 3, 1]])
    for layout, values in [*stacks(target, 288), *stacks(target, 5)]:
        width = values.shape[-1]
        for table in (Table(width, 8, width), Table(4 * width, 5, 4 * width), Table(3, 4, 7)):
            rows = values.view(-1)[table.start : table.stop].view(table.rows, -1)
            assert same(layout.gather(table, indices), rows[[3, 0, 3, 1]])


def check_experts(target):
    for layout, values in stacks(target, 300):
        for ends, decoded in [([0, 2, 2, 2, 3, 3], [1, 4]), ([1, 1, 1, 1, 1, 9], range(6)), ([0] * 6, [])]:
            out, expected = values.new_zeros(7300, device=target.device), torch.zeros_like(values)
            expected[decoded] = values[decoded]
            on_device = torch.tensor(ends, dtype=torch.int32, device=target.device)
            layout.decode_used_experts(Table(0, 6, 1200), on_device, out, ends[-1])
            assert same(out[:7200], expected.view(-1)) and not out[7200:].any()


def check_public_decode(target):
    device, backend, golden = (
        target.device,
        target.backend,
        ptwm_hf.safe_open(ROOT / "tests/golden/v1/huffman.safetensors"),
    )
    for name in golden.offset_keys():
        if hasattr(stored := golden.get_slice(name).stored, "load_blob"):
            blob = torch.from_numpy(stored.load_blob().pages.blob).to(device)
            assert same(ptwm_hf.decode(blob, backend=backend), golden.get_tensor(name)), name
    for tensor in [*(weights(2049, dtype=dtype) for dtype in t.DTYPES[:22]), weights(0, 3), weights(1)[0]]:
        assert same(ptwm_hf.decode(ptwm_hf.encode(tensor).to(device), backend=backend), tensor), tensor.dtype
    tensor = weights(50, 101)
    out = torch.empty_like(tensor, device=device)
    assert same(ptwm_hf.decode(ptwm_hf.encode(tensor, "rans").to(device), out, backend), tensor)
    blob = ptwm_hf.quantize_tensor(weights(20, 200), 5)
    assert same(ptwm_hf.decode(blob.to(device), backend=backend), ptwm_hf.decode(blob))


def assert_product(result, x, matrices, bias=0, rounded=False):
    """Within float32's sums and the result's rounding; if terms may be `rounded` too, within that of each term."""
    terms = x.double()[:, :, None] * matrices.double()
    expected, eps = terms.sum(1) + bias, torch.finfo(x.dtype).eps
    allowed = eps * expected.abs() + 2e-6 * terms.abs().sum(1) + rounded * 2 * eps * terms.square().sum(1).sqrt()
    assert result.dtype == x.dtype and ((result.cpu().double() - expected).abs() <= allowed).all()


def check_product(layout, values, transposed, batch, has_bias=True, rounded=False):
    """With the middle one of three matrices, from inputs that are not aligned."""
    matrix, device = values[1].t() if transposed else values[1], layout.device
    x, bias = weights(batch, len(matrix), dtype=values.dtype, seed=1) * 50, weights(matrix.shape[1], dtype=values.dtype)
    unaligned = torch.cat([x.new_ones(1), x.view(-1)]).to(device)[1:].view(1, *x.shape)
    product = layout.bind_linear(Matrix(matrix.numel(), *matrix.shape, transposed), (1, batch))
    for _ in range(1 + (device.type == "cuda")):  # a second call is launched directly
        assert_product(
            product(unaligned, bias.to(device) if has_bias else None)[0], x, matrix, bias * has_bias, rounded
        )


def between_nans(rows, columns, dtype=torch.bfloat16):
    """Three matrices, of which a product with the middle one must not notice the others."""
    values = weights(3, rows, columns, dtype=dtype)
    values[0] = values[2] = torch.nan
    return values


def check_tile_products(target):
    cases = [(torch.bfloat16, batch, 2048, True) for batch in (1, 2, 4)] + [(torch.float16, 3, 333, True)]
    cases += [(torch.float32, 3, 1504, True), (torch.bfloat16, 1, 1536, False), (torch.float16, 3, 72, False)]
    for dtype, batch, width, transposed in cases:
        values = between_nans(9, width, dtype)
        check_product(target.tiles(values), values, transposed, batch)


def check_float_row_products(target):
    cases = [(1, 9, 1056), (1, 5, 333), (2, 70, 256), (16, 33, 1000), (17, 9, 2304), (33, 40, 96), (64, 1030, 64)]
    for number, (batch, rows, columns) in enumerate(cases):
        values = between_nans(rows, columns)
        values[1, ::2, 3::7] *= 2.0**22  # exceptions that dominate their rows
        check_product(target.float_rows(values), values, True, batch, has_bias=number % 3 != 1)
    for batch in (1, 5):
        values = between_nans(100, 9)
        check_product(target.float_rows(values, INPUTS_FIRST), values, False, batch)


def check_level_row_products(target):
    cases = [(1, 9, 3200, {"shifted": True}), (1, 70, 333, {}), (3, 5, 96, {"dtype": torch.float16})]
    cases += [(2, 5, 96, {"dtype": torch.float32, "spread": 3000}), (2, 70, 333, {}), (32, 9, 640, {"shifted": True})]
    for number, (batch, rows, columns, options) in enumerate(cases):
        levels = t.levels(3 * rows, columns, band_rows=rows - 2, **options)._replace(shape=(3, rows, columns))
        check_product(target.level_rows(levels), t.values_of(levels), True, batch, number % 3 != 1, rounded=True)
    for batch in (1, 5):
        levels = stacked(3, 333, 9)
        check_product(target.level_rows(levels, INPUTS_FIRST), t.values_of(levels), False, batch, rounded=True)


def check_routed_products(target):
    picks = torch.tensor([0, 1, 1, 3])
    for transposed, shape in [(True, (4, 6, 1096)), (True, (4, 6, 35)), (False, (4, 40, 8))]:
        values, levels, role = weights(*shape), stacked(*shape), EXACT if transposed else INPUTS_FIRST
        values[2] = torch.nan
        cases = [(target.tiles(values), values), (target.float_rows(values, role), values)]
        for layout, stack in [*cases, (target.level_rows(levels, role), t.values_of(levels))]:
            matrices = stack.transpose(1, 2) if transposed else stack
            x, first = weights(4, matrices.shape[1], seed=1), Matrix(0, *matrices.shape[1:], transposed)
            result = layout.bind_routed(first, 4, 4)(x.to(target.device), picks.to(target.device))
            assert_product(result, x, matrices[picks], rounded=stack is not values)


def scrambled(target):
    """Tiles whose bytes changed after they were built, as by a stray write."""
    layouts = [target.tiles(weights(5, 1000, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
    for layout, header in itertools.product(layouts, (-1, 0x7FFFFFFF, -0x80000000)):
        layout.tiles.records.zero_()  # every pair escapes
        layout.tiles.headers.fill_(header)
        yield layout


READS = [check_tiles, check_float_rows, check_level_rows, check_ranges, check_lookups, check_experts]
READS += [check_public_decode]
PRODUCTS = [check_tile_products, check_float_row_products, check_level_row_products, check_routed_products]


def check_all(device, backend, checks=None):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ptwm_hf's")  # a self-check that fails
        for check in checks or READS + PRODUCTS * (backend == "triton"):
            check(Target(device, backend))
