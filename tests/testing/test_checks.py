"""The checks must fail on planted faults, and pass on hard inputs that have none."""

import numpy as np
import pytest

import refnet
from refnet.cuda import executor, to_device
from refnet.testing import check_gradients, check_parity
from tests.helpers import f32


def spoiled(cls, forward=None, backward=None, device="cuda"):
    """A subclass whose output or dx goes through a function on one back end."""

    class Spoiled(cls):
        def spoil(self, fault, array):
            if fault is None or self.device != device:
                return array
            return (to_device if device == "cuda" else np.asarray)(fault(np.array(array)))

        def forward(self, *inputs, **options):
            y, cache = super().forward(*inputs, **options)
            return self.spoil(forward, y), cache

        def backward(self, dy, cache):
            (dx, *others), grads = super().backward(dy, cache)
            return (self.spoil(backward, dx), *others), grads

    return Spoiled


def setting(index, value):
    def fault(array):
        array[index] = value
        return array

    return fault


def flush(array):
    return np.where(np.abs(array) < 1e-7, 0, array).astype(array.dtype)


def failures(report):
    return [(c.name, c.index) for c in report.comparisons if not c.ok]


X = f32([[0, -30, 1], [2, 3, -1]])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 0.5])
def test_one_wrong_element_on_either_side_is_found(value, device):
    report = check_parity(spoiled(refnet.Softmax, setting((1, 2), value), device=device)(), X)
    assert failures(report) == [("output", (1, 2))]


@pytest.mark.parametrize("cls", [refnet.Softmax, refnet.Sigmoid])
def test_zero_is_not_close_to_a_small_answer(cls):
    assert failures(check_parity(spoiled(cls, flush)(), X)) == [("output", (0, 1))]
    assert failures(check_parity(spoiled(cls, None, flush)(), X)) == [("d input 0", (0, 1))]


def test_zero_is_not_close_to_a_small_loss():
    layer = spoiled(refnet.SoftmaxCrossEntropy, flush)()
    assert failures(check_parity(layer, f32([0, -20]), 0)) == [("output", ())]


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 0.02), ("float32", 2e-5), ("float64", 1e-13)]
)
def test_a_small_relative_error_is_found(dtype, error, rng):
    layer = spoiled(refnet.LayerNorm, lambda y: y * (1 + error))(50).astype(dtype)
    assert not check_parity(layer, rng.normal(size=(4, 50)).astype(dtype)).ok


def test_an_element_dropped_from_a_long_sum_is_found():
    layer = spoiled(refnet.Reduction, lambda y: y - 1)()
    assert not check_parity(layer, np.ones(50_257, np.float32)).ok


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (np.float64, "has dtype float64; expected float32"),
        (np.ravel, "has shape (6,); expected (2, 3)"),
    ],
)
def test_the_wrong_dtype_or_shape(fault, problem):
    report = check_parity(spoiled(refnet.Softmax, fault)(), X)
    assert not report.ok
    assert f"output {problem}" in str(report)


def test_a_stated_tolerance_replaces_the_computed_one():
    layer = spoiled(refnet.Softmax, lambda y: y * 1.001)()
    assert check_parity(layer, X, rtol=2e-3).ok
    assert not check_parity(layer, X, rtol=5e-4).ok


HARD = {
    "large mean": lambda rng: rng.normal(1e3, 1, (5, 40)),
    "tiny": lambda rng: rng.normal(0, 1e-4, (5, 40)),
    "wide range": lambda rng: rng.normal(0, 40, (5, 40)),
    "constant": lambda rng: np.full((5, 40), 0.1),
    "ties and zeros": lambda rng: rng.integers(-1, 2, (5, 40)),
}


@pytest.mark.parametrize("kind", HARD)
def test_no_false_alarms(kind, dtype, rng):
    x = HARD[kind](rng).astype(dtype)
    for layer in (
        refnet.Softmax(),
        refnet.LogSoftmax(),
        refnet.LayerNorm(40),
        refnet.Reduction("mean"),
        refnet.Reduction("max", 1),
        refnet.Sequential(refnet.Linear(40, 8, seed=0), refnet.ReLU(), refnet.GLU(8, seed=0)),
    ):
        check_parity(layer.astype(dtype), x).assert_ok()
        check_gradients(layer.astype(dtype), x, max_elements=20).assert_ok()
    check_parity(refnet.SoftmaxCrossEntropy(), x, x.argmax(axis=1)).assert_ok()
    check_gradients(refnet.SoftmaxCrossEntropy(), x, x.argmax(axis=1)).assert_ok()


@pytest.mark.parametrize("fault", [lambda dx: dx * 1.001, np.zeros_like, setting((1, 2), np.nan)])
@pytest.mark.parametrize("coeff", [1, 1e-12])
def test_a_wrong_gradient_is_found_at_any_scale(fault, coeff, device):
    layer = spoiled(refnet.Reduction, None, fault, device)("sumsq", coeff=coeff).on(device)
    assert [name for name, _ in failures(check_gradients(layer, X))] == ["d input 0"]


def test_a_sample_reaches_the_last_element(rng):
    layer = spoiled(refnet.Tanh, None, setting((-1, -1), 0), "cpu")()
    report = check_gradients(layer, rng.normal(size=(30, 40)), max_elements=5)
    assert failures(report) == [("d input 0", (29, 39))]


def test_a_missing_or_wrong_parameter_gradient():
    class Careless(refnet.Linear):
        def backward(self, dy, cache):
            dinputs, grads = super().backward(dy, cache)
            return dinputs, {"weight": grads["weight"].T}

    report = check_gradients(Careless(3, 3, seed=0), X)
    assert [name for name, _ in failures(report)] == ["d weight", "d bias"]
    assert "d bias is missing" in str(report)


def test_masks_are_stepped_over_and_nan_is_refused():
    check_gradients(refnet.LogSoftmax(), [0, -np.inf, 1]).assert_ok()
    with pytest.raises(ValueError, match="output of Softmax is not finite"):
        check_gradients(refnet.Softmax(), [0, np.nan])


def test_a_report_cannot_pass_by_mistake():
    report = check_parity(spoiled(refnet.Softmax, flush)(), X)
    with pytest.raises(TypeError, match=r"use report\.ok"):
        assert report
    with pytest.raises(AssertionError, match=r"output +FAILED .* \[0, 1\]"):
        report.assert_ok()
    assert f"cuda ({executor()})" in repr(report)


def test_a_users_names_stay_text():
    report = check_gradients(type("<b>\x1b[2J", (refnet.Tanh,), {})(), X)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
