"""One matrix: its size is met, and each step of the method lowers the error that it is meant to."""

import pytest
import torch

import ptwm_hf
from ptwm_hf.quantize import rounding
from ptwm_hf.quantize.statistics import Importance
from tests.support import reference
from tests.support import tensors as t


def bits_of(blob, tensor):
    return 8 * len(blob) / tensor.numel()


@pytest.mark.parametrize("bits", [2, 2.7, 4.25, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_size_is_met_near_the_least_possible_error(bits, dtype):
    matrix = t.weights(200, 300, dtype=dtype)
    blob = ptwm_hf.quantize_tensor(matrix, bits)
    values = ptwm_hf.decode(blob)
    assert bits - 0.05 <= bits_of(blob, matrix) <= bits
    assert reference.decode_blob(t.raw(blob)) == ([200, 300], t.raw(values))
    # No code does better than 4**-bits for normal values, and uniform steps lose a quarter of a bit.
    assert (values.float() - matrix.float()).square().mean() < 0.02**2 * 4 ** (0.5 - bits)


@pytest.mark.parametrize("scale", [1e-6, 1e10])
def test_any_scale(scale):
    matrix = t.weights(64, 128, dtype=torch.float32) * scale
    blob = ptwm_hf.quantize_tensor(matrix, 5)
    error = (ptwm_hf.decode(blob).double() - matrix.double()).norm() / matrix.double().norm()
    assert error < 0.07 and bits_of(blob, matrix) <= 5


def test_important_columns_are_kept_closer_and_none_is_given_up():
    matrix, importance = t.weights(256, 256), torch.logspace(-2, 2, 256)
    importance[0] = 0
    blind, aware = (ptwm_hf.decode(ptwm_hf.quantize_tensor(matrix, 4, given)) for given in (None, importance))
    blind, aware = ((values.float() - matrix.float()).square().mean(0) for values in (blind, aware))
    assert aware @ importance < 0.2 * (blind @ importance)
    assert aware[0] < 0.3 * 0.02**2


def test_a_huge_outlier_is_not_clipped():
    matrix = t.weights(128, 128, dtype=torch.float32)
    matrix[3, 5] = 900.0
    values = ptwm_hf.decode(ptwm_hf.quantize_tensor(matrix, 4))
    assert (values - matrix).abs().max() < 0.005


def test_zeros_stay_zeros():
    assert not ptwm_hf.decode(ptwm_hf.quantize_tensor(torch.zeros(64, 64), 3)).any()


def test_feedback_makes_up_for_errors_where_inputs_are_correlated(monkeypatch):
    matrix, mixing = t.weights(64, 96, dtype=torch.float32), t.weights(96, 96, dtype=torch.float32, seed=1)
    moments = mixing.t() @ (mixing * torch.logspace(0, -3, 96)[:, None])
    moments /= moments.diag().median()
    costs = []
    for given in (None, moments[None]):
        feedback = rounding.error_feedback(Importance(torch.ones(64), moments.diag() + 0.01, given))
        band = rounding.round_band(matrix, torch.ones(64), feedback, 0.002 / feedback.unit)
        error = band.values(torch.float32) - matrix
        costs.append(float((error @ moments * error).sum() * band.integers.float().var()))
    assert costs[1] < 0.4 * costs[0]


def test_a_common_direction_is_not_paid_for_in_every_row():
    plain = t.weights(1024, 256, dtype=torch.float32)
    leaning = plain + 3 * t.weights(256, dtype=torch.float32, seed=1)
    errors = [(ptwm_hf.decode(ptwm_hf.quantize_tensor(x, 4)) - x).norm() for x in (plain, leaning)]
    assert errors[1] < 1.15 * errors[0]


@pytest.mark.parametrize(
    ("scale", "weight", "importance"), [(1, torch.nan, 1), (1, 0, torch.inf), (1, 1e30, 1), (1e-20, 0, 1)]
)
def test_what_steps_cannot_hold_stays_exact(scale, weight, importance):
    matrix, importance = t.weights(64, 64) * scale, torch.full((64,), importance)
    matrix[5, 7] = weight
    with pytest.warns(UserWarning, match="exact"):
        assert t.same(ptwm_hf.decode(ptwm_hf.quantize_tensor(matrix, 4, importance)), matrix)


@pytest.mark.parametrize(
    ("tensor", "bits", "importance", "cause"),
    [
        (t.weights(64, 64), 1.5, None, "from 2 to 8"),
        (t.weights(4096), 4, None, "matrix"),
        (t.weights(64, 64, dtype=torch.int8), 4, None, "floats"),
        (t.weights(64, 64), 4, torch.ones(63), "64 columns"),
        (t.weights(64, 64), 4, -torch.ones(64), "not negative"),
        (t.weights(4, 4), 4, None, "too small"),
    ],
)
def test_bad_input(tensor, bits, importance, cause):
    with pytest.raises(ValueError, match=cause):
        ptwm_hf.quantize_tensor(tensor, bits, importance)


def test_no_row_vanishes():
    matrix = t.weights(128, 128) * torch.logspace(-4, 0, 128).bfloat16()[:, None]
    values = ptwm_hf.decode(ptwm_hf.quantize_tensor(matrix, 2))
    assert ((values - matrix).float().norm(dim=1) < matrix.float().norm(dim=1)).all()


def test_importance_of_any_range():
    matrix = t.weights(256, 256)
    assert 3.95 <= bits_of(ptwm_hf.quantize_tensor(matrix, 4, torch.logspace(-30, 30, 256)), matrix) <= 4
