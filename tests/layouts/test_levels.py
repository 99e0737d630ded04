"""Packed levels give the format's values, multiply as they do, and stay small."""

import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ptwm_hf.codec.blob import encode_levels
from ptwm_hf.codec.levels import DTYPES, Band, Levels, joined
from ptwm_hf.codec.native import heap, isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import Matrix, Table
from ptwm_hf.layouts.levels import packing
from ptwm_hf.layouts.levels.layout import LevelsLayout, PackedLayout
from ptwm_hf.layouts.tiered.layout import LANES
from tests.codec.test_malformed import guarded, guarded_scratch  # noqa: F401
from tests.codec.test_neon import needs_emulator, neon  # noqa: F401
from tests.support import layouts
from tests.support import tensors as t

# Every instruction set with the commonest dtype, and every dtype with the fastest set: each pair is compiled anew.
KERNELS = {(name, torch.bfloat16) for name in isa.supported()} | {(isa.supported()[0], dtype) for dtype in DTYPES}


@pytest.fixture(params=sorted(KERNELS, key=str), ids=str)
def dtype(request, monkeypatch):
    monkeypatch.setattr(isa, "default", lambda: request.param[0])
    return request.param[1]


def one_band(integers, dtype=torch.float32):
    band = Band(integers, *(torch.ones(length) for length in integers.shape))
    return Levels(dtype, tuple(integers.shape), integers.shape[1], (len(integers),), lambda number: band)


def integers_of(levels):
    return torch.cat([band.integers for band in levels.bands()])


def check_products(layout, values, first, last, batch):
    """Within the rounding of the weights, in both directions, with rows `first` to `last` as the matrix."""
    for transposed in (True, False):
        matrix = values[first:last].double().t() if transposed else values[first:last].double()
        x, bias = t.weights(batch, len(matrix), dtype=values.dtype), t.weights(matrix.shape[1], dtype=values.dtype)
        result = layouts.product(layout, Matrix(first * values.shape[1], *matrix.shape, transposed), x, bias)
        if isa.default() == "scalar":
            assert result is None
            continue
        bound = (x.double().abs() @ matrix.abs() + bias.abs()) * 2 * max(torch.finfo(x.dtype).eps, 1e-4)
        assert ((result - (x.double() @ matrix + bias)).abs() <= bound + 1e-4).all()


def test_any_shape_and_range(dtype):
    @settings(max_examples=25)
    @given(st.integers(1, 200), st.integers(1, 300), st.sampled_from([0.1, 1, 4, 60]), st.booleans(), st.data())
    def check(rows, columns, spread, shifted, data):
        levels = t.levels(rows, columns, dtype, data.draw(st.integers(-(-rows // 3), rows)), spread, shifted)
        layout, values = LevelsLayout(levels), t.values_of(levels)
        assert t.same(layout.decode(0, layout.numel), values.view(-1))
        assert torch.equal(integers_of(layout.levels()), integers_of(levels))
        start, stop = sorted(data.draw(st.integers(0, layout.numel)) for _ in range(2))
        fenced = torch.full((stop - start + 64,), 7, dtype=dtype)
        layout.decode(start, stop, fenced[32:])
        assert (
            t.same(fenced[32:-32], values.view(-1)[start:stop]) and (fenced[:32] == 7).all() & (fenced[-32:] == 7).all()
        )
        if values.isfinite().all():
            first = data.draw(st.integers(0, rows - 1))
            check_products(layout, values, first, data.draw(st.integers(first + 1, rows)), data.draw(st.integers(1, 8)))

    check()


@pytest.mark.parametrize("shape", [(64, 64), (5, 66_000)])
def test_any_integer_and_very_long_rows(shape):
    noise = t.noise(shape[0] * shape[1], torch.int32).view(shape)
    noise[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    for integers in (noise, noise * (noise % 401 == 0), noise >> 28, noise * 0):
        layout = LevelsLayout(one_band(integers))
        assert torch.equal(integers_of(layout.levels()), integers)
        assert t.same(layout.decode(0, layout.numel).view(shape), integers.float())


def test_bands_of_different_heights(dtype):
    levels = joined([t.levels(rows, 90, dtype, spread=1, seed=rows) for rows in (5, 70, 9)], (84, 90))
    layout, values = LevelsLayout(levels), t.values_of(levels)
    assert t.same(layout.decode(400, 7000), values.view(-1)[400:7000]) and layout.levels().heights == (5, 70, 9)
    check_products(layout, values, 2, 80, 2)


def test_rows_are_looked_up():
    levels = t.levels(300, 50, band_rows=128, shifted=True)
    layout, values = LevelsLayout(levels), t.values_of(levels)
    for indices in (torch.tensor([299, 0, 128, 0]), torch.arange(0, 300, 7)):
        assert t.same(layout.gather(Table(0, 300, 50), indices), values[indices])
    with pytest.raises(IndexError):
        layout.gather(Table(0, 299, 50), torch.tensor([299]))


def multiplied(integers, x):
    matrix = Matrix(0, integers.shape[1], len(integers), True)
    return layouts.product(LevelsLayout(one_band(integers, x.dtype)), matrix, x, None)


def spread_levels(rows, columns, spread=4.0):
    generator = torch.Generator().manual_seed(0)
    spreads = spread * 2 ** torch.randn(columns, generator=generator)
    return (torch.randn(rows, columns, generator=generator) * spreads).round().int()


@pytest.mark.parametrize("columns", [20, 300, 2100])
def test_a_huge_input_does_not_drown_its_neighbours(columns, dtype):
    """Its weights are zero, so the result is the others' alone, to within float32's rounding of the huge one."""
    integers, x = spread_levels(70, columns), t.weights(2, columns, dtype=torch.float32).sign().to(dtype) / 3
    integers[:, 5], x[0, 5] = 0, 2.0**14
    if (result := multiplied(integers, x)) is None:
        pytest.skip("no vector instructions")
    expected = x.double() @ integers.double().t()
    assert ((result - expected).abs() <= expected.abs() * torch.finfo(dtype).eps + 0.25).all()
    assert t.same(result[1:], multiplied(integers, x[1:]))  # nor does it reach the rest of its batch


@pytest.mark.parametrize("scale", [2.0**-59, 1.0, 2.0**59])
@pytest.mark.parametrize("size", [1, 2 - 2**-13, 2 - 2**-14, 2 - 2**-23])
def test_the_largest_products_do_not_overflow(size, scale):
    for level in (-128, 127):
        integers, x = torch.full((8, 512), level, dtype=torch.int32), torch.full((2, 512), size * scale)
        x[1] *= -1
        torch.testing.assert_close(multiplied(integers, x), x @ integers.float().t(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("case", ["nan", "inf", "tiny", "huge", "far apart"])
def test_inputs_out_of_range_get_the_exact_product(case):
    levels, x = one_band(spread_levels(70, 400), torch.bfloat16), t.weights(3, 400)
    next(levels.bands()).integers[:, :64] = 0  # whole groups with no bits at all
    x[1] *= {"tiny": 1e-33, "huge": 1e36}.get(case, 1)
    x[1, 63] = {"nan": torch.nan, "inf": torch.inf, "far apart": 1e7}.get(case, 0)
    kept = t.kept_levels(levels)
    kept.store.set_role(layouts.FUSED)
    assert layouts.product(kept.store.layout_without_casts(), Matrix(0, 400, 70, True), x, None) is None
    assert t.same(x @ kept.t(), x @ t.values_of(levels).t())


@pytest.mark.parametrize("spread", [1, 8, 500])
def test_float32_sums_of_positive_inputs_are_about_as_close_as_torchs(spread):
    integers, x = spread_levels(64, 20_000, spread), t.weights(2, 20_000, dtype=torch.float32).abs() + 1
    expected = x.double() @ integers.double().t()
    assert (multiplied(integers, x) - expected).norm() < 2e-6 * expected.norm()
    assert not multiplied(integers, x * 0).any()


def test_long_rows_multiply_and_seldom_split_a_field(dtype):
    levels = t.levels(70, 2100, dtype, shifted=True)
    check_products(LevelsLayout(levels), t.values_of(levels), 1, 70, 3)
    widths = np.repeat([6, 5, 4, 3, 0], [9, 25, 21, 7, 2]).astype(np.uint8)
    sequence = packing._sequence(widths)
    ends = widths[sequence].cumsum(dtype=np.int64)
    assert sorted(sequence) == list(range(64)) and ((ends - widths[sequence]) // 16 < (ends - 1) // 16).sum() <= 2


@pytest.mark.parametrize("columns", [1024, 2048])
@pytest.mark.parametrize("bits", [2.5, 3, 4, 5.5, 8])
def test_memory_is_close_to_the_file(bits, columns):
    generator = torch.Generator().manual_seed(0)
    octaves = torch.randn(1024, 1, generator=generator) / 2 + torch.randn(columns, generator=generator) / 3
    levels = one_band((torch.randn(1024, columns, generator=generator) * 2 ** (bits - 2.05 + octaves)).round().int())
    blob, layout = encode_levels(levels, Engine.default()), LevelsLayout(levels)
    assert 8 * (layout.nbytes - len(blob)) / layout.numel < 0.8
    assert np.array_equal(layout.blob(), blob)


def sum_in_lanes(x, values):
    """As torch's own kernel does: 64 sums in float32, a fused step at a time, which are then added by halves."""
    products = (x.double()[:, None] * values.double()).unflatten(-1, (-1, 64))
    sums = torch.zeros_like(products[:, :, 0]).float()
    for step in products.unbind(2):
        sums = (sums + step).float()
    while sums.shape[-1] > 1:
        sums = sum(sums.chunk(2, -1))
    return sums[..., 0]


@pytest.mark.parametrize("shifted", [False, True])
def test_an_exact_product_has_the_bits_of_the_decoded_weights(shifted, dtype):
    for rows, columns, spread, batch in [(5, 64, 0.3, 1), (150, 192, 4, 3), (70, 2112, 60, 8)]:
        levels = t.levels(rows, columns, dtype, -(-rows // 2), spread, shifted)
        for band in levels.bands():
            band.integers.clamp_(-(2**15), 2**15 - 1)
        values, x = t.values_of(levels)[2:], t.weights(batch, columns, dtype=dtype) / 64
        result = layouts.product(LevelsLayout(levels), Matrix(2 * columns, columns, rows - 2, True), x, None, LANES)
        if isa.default() == "scalar" or dtype == torch.float32:
            assert result is None
        elif values.isfinite().all():
            assert t.same(result, sum_in_lanes(x, values).to(dtype))


def test_an_exact_product_rounds_ties_to_even_and_declines_wide_levels():
    integers, ones = torch.arange(-2048, 2048, dtype=torch.int32).view(64, 64), torch.eye(64).bfloat16()
    matrix = Matrix(0, 64, 64, True)
    results = [
        layouts.product(LevelsLayout(one_band(integers, x.dtype)), matrix, x, None, LANES) for x in ones.split(8)
    ]
    if results[0] is None:
        pytest.skip("no vector instructions")
    assert t.same(torch.cat(results).t(), integers.bfloat16())
    assert layouts.product(LevelsLayout(one_band(integers * 17, ones.dtype)), matrix, ones[:1], None, LANES) is None


def test_products_do_not_depend_on_threads(monkeypatch):
    layout, results = LevelsLayout(t.levels(700, 700, torch.float32, shifted=True)), []
    for threads in (1, 2, 5):
        monkeypatch.setattr(Engine, "default", lambda threads=threads: Engine(isa.default(), threads))
        x = t.weights(3, 700, dtype=torch.float32)
        results.append([t.raw(layouts.product(layout, Matrix(0, 700, 700, way), x, None)) for way in (True, False)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("mode", "bits"), [("rowwise", 2), ("rowwise", 4), ("rowwise", 8), ("fixed_point", 8)])
def test_the_older_modes_hold_their_levels_too(mode, bits, dtype):
    tensor = t.weights(130, 1000, dtype=dtype)
    tensor[7] = 0.25
    blob = t.encode(tensor, Recipe("rans", mode, bits), engine=Engine(isa.supported()[0], 1))
    values, parsed = t.decode(blob, engine=Engine(isa.supported()[0], 1)), t.parse(blob)
    layout = choice.of_blob(parsed)
    assert choice.is_quick(parsed) and isinstance(layout, PackedLayout)
    assert layout.nbytes < len(blob) + 1.4 * layout.numel / 8
    assert t.same(layout.decode(0, layout.numel), values.view(-1))
    check_products(layout, values, 3, 129, 2)
    assert layout.blob()[4] == 1 and t.same(t.decode(layout.blob()), values)


def test_a_kept_tensor_is_exact_pickles_small_and_passes_gradients():
    levels = t.levels(200, 96, shifted=True)
    kept, values = t.kept_levels(levels), t.values_of(levels)
    again = pickle.loads(pickle.dumps(kept))
    assert again.store.source.held.nbytes <= kept.store.source.held.nbytes < values.nbytes / 2
    inputs = [t.weights(5, 96).requires_grad_() for _ in range(2)]
    outputs = [torch.nn.functional.linear(x, weight) for x, weight in zip(inputs, (again, values), strict=True)]
    sum(outputs).sum().backward()
    assert t.same(*outputs) and t.same(inputs[0].grad, inputs[1].grad)


@needs_emulator
@pytest.mark.xdist_group("neon")
def test_neon_packs_decodes_and_multiplies_alike(neon, monkeypatch):  # noqa: F811
    levels, x = t.levels(70, 70, shifted=True), t.weights(2, 70)

    def results():
        layout = LevelsLayout(levels)
        products = [layouts.product(layout, Matrix(0, 70, 70, way), x, x[0]) for way in (True, False)]
        return [t.raw(result) for result in (layout.decode(0, 4900), *products)]

    expected = results()
    monkeypatch.setattr(Engine, "default", lambda threads=None: neon)
    assert results() == expected


def test_no_kernel_leaves_its_buffers(guarded_scratch, monkeypatch):  # noqa: F811
    monkeypatch.setattr(heap, "lasting_copy", lambda data: guarded(len(data)))
    for rows, columns in [(1, 1), (67, 17), (130, 1000), (5, 2100), (67, 64), (5, 2112)]:
        levels = t.levels(rows, columns, spread=30, shifted=True)
        layout, out = LevelsLayout(levels), torch.from_numpy(guarded(2 * rows * columns)).view(torch.bfloat16)
        layout.decode(0, layout.numel, out)
        assert t.same(out, t.values_of(levels).view(-1))
        for inputs, outputs, transposed in [(columns, rows, True), (rows, columns, False)]:
            x, bias = (torch.from_numpy(guarded(2 * n)).view(torch.bfloat16) for n in (8 * inputs, outputs))
            matrix = Matrix(0, inputs, outputs, transposed)
            result = layouts.product(layout, matrix, x.view(8, inputs), bias)
            assert result is None or not result.any()
            x[-inputs:] = t.weights(inputs)
            assert result is None or layouts.product(layout, matrix, x[None, -inputs:], bias).any()
            layouts.product(layout, matrix, x.view(8, inputs), bias, LANES)


def test_a_bound_decoder_keeps_the_memory_that_it_reads():
    layout = LevelsLayout(levels := t.levels(8, 64))
    launch, band = layout._bind_unpack(layout._bands[0], 0, 8, torch.int32), weakref.ref(layout._bands[0])
    del layout
    assert band() is not None
    launch((out := torch.empty((8, 64), dtype=torch.int32)).data_ptr())
    assert torch.equal(out, levels.band(0).integers)
