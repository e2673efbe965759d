import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import refnet
from refnet.testing import assert_matches, matching
from tests.helpers import f32


def test_a_failure_names_the_element_both_values_and_the_allowance():
    x = f32([[0, 0], [0, -30]])
    assert_matches(refnet.Softmax(), (x,), special.softmax(x, -1))
    with pytest.raises(AssertionError, match=r"FAILED +9.36e-14 +\S+e-19 +\[1, 1\] +0 +9.357"):
        assert_matches(refnet.Softmax(), (x,), f32([[0.5, 0.5], [1, 0]]))


@pytest.mark.parametrize(
    ("got", "problem"),
    [
        (f32([[0.5, 0.5]]), r"has shape \(1, 2\); expected \(2,\)"),
        (np.array([0.5, 0.5]), "has dtype float64; expected float32"),
        (f32([0.5, np.nan]), "FAILED"),
        ((f32([0.5, 0.5]), None), "holds"),
    ],
)
def test_the_wrong_kind_of_result(got, problem):
    with pytest.raises(AssertionError, match=problem):
        assert_matches(refnet.Softmax(), (f32([0, 0]),), got)


def test_arrays_as_people_pass_them(device):
    layer, x, y = refnet.LayerNorm(2, eps=0).on(device), f32([[1, 3], [2, 0]]), [[-1, 1], [1, -1]]
    for disguise in (np.asfortranarray, np.ndarray.tolist, refnet.cuda.to_device):
        assert_matches(layer, (disguise(x),), disguise(f32(y)))
    for dtype in (">f4", np.float16, ml_dtypes.bfloat16, np.float64):
        assert_matches(layer, (x.astype(dtype),), np.array(y, dtype))
    assert_matches(refnet.SoftmaxCrossEntropy(), (f32([0, 0]), 1), float(np.log(2)))
    with pytest.raises(TypeError, match=r"expected a tuple, as in \(x,\)"):
        assert_matches(layer, x, y)


def test_a_result_too_large_for_its_type_must_overflow():
    x = np.full(2, 60_000, np.float16)
    assert_matches(refnet.Reduction("sum"), (x,), np.float16(np.inf))
    for op, got in (("sum", 65_504), ("sum", -np.inf), ("mean", np.inf)):
        with pytest.raises(AssertionError):
            assert_matches(refnet.Reduction(op), (x,), np.float16(got))


def test_a_long_sum_is_inconclusive_unless_it_is_blocked_or_exact():
    layer, x = refnet.Reduction(), np.full(2**20, 0.1, np.float32)
    with pytest.raises(AssertionError, match=r"inconclusive(.|\n)*1,048,576 terms"):
        assert_matches(layer, (x,), x.sum())
    assert_matches(layer, (x,), x.sum(), summation="blocked")
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(layer, (x,), x.cumsum()[-1], summation="blocked")

    assert_matches(layer, (np.ones_like(x),), np.float32(2**20))
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(layer, (np.ones_like(x),), np.float32(2**20 - 1))


def test_a_convention_warns_or_if_strict_fails():
    arguments = refnet.Sigmoid(), (f32([-18]),), f32([0])
    with pytest.warns(UserWarning, match='the convention "tails"'):
        assert_matches(*arguments)
    with pytest.raises(AssertionError, match='the convention "tails"'):
        assert_matches(*arguments, strict=True)


def test_a_tolerance_that_zeros_would_meet_is_inconclusive():
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_matches(refnet.Reduction(), (f32([1e8, 0.5, -1e8]),), np.float32(0))


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_are_taken_in_blocks_only_if_they_are_independent(axis, rng, monkeypatch):
    monkeypatch.setattr(matching, "BLOCK", 4000)
    layer, x = refnet.Softmax(axis), rng.normal(size=(2001, 100)).astype(np.float32)
    y = special.softmax(x, axis)
    tracemalloc.start()
    assert_matches(layer, (x,), y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 2 * x.nbytes) == (axis == 1)

    y[2000, 7] *= 1.01
    with pytest.raises(AssertionError, match=r"\[2000, 7\]"):
        assert_matches(layer, (x,), y)
