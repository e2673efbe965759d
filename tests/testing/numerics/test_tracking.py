"""The running error against hand calculations, and the reference against 400-digit arithmetic."""

import mpmath
import numpy as np
import pytest
from mpmath import exp, fsum, mpf, sqrt

import refnet
from refnet.testing import check_parity, list_cases
from refnet.testing.numerics.passes import both_passes, random_gradient
from refnet.testing.numerics.precision import stated_precision
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.rules import Tracker
from refnet.testing.verdicts.comparison import judge
from refnet.testing.verdicts.expected import expected_of_layer
from tests.helpers import assert_close, f32

U = 2.0**-24
FLOAT32 = stated_precision("float32")


def tracked(value, error=0):
    value = np.array(value, float)
    return Tracked(Tracker(FLOAT32), value, np.full(value.shape, error, float))


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (lambda: tracked(3) + tracked(4), 7 * U),
        (lambda: tracked(1, 3e-4) - tracked(1, 4e-4), 5e-4),
        (lambda: tracked(2, 1e-4) * tracked(3, 2e-4), 5e-4),
        (lambda: np.log(tracked(4, 1e-4)), 1e-4 / 4),
        (lambda: np.sqrt(tracked(0, 1)), 2 / 4),
        (lambda: np.exp(tracked(-100)), np.exp(-100)),  # which may be flushed to 0
        (lambda: tracked([1, -1] * 8).sum(), U * 4 * 16),
        (lambda: tracked([1] * 16).sum(), U * (4 * 16 + 2 * 16)),
        (lambda: tracked([1, -1] * 8, 1e-2).sum(), 16e-2),
        (lambda: tracked([1, -1] * 8, 1e-2) @ np.ones(16), 4e-2),
        (lambda: tracked([1] * 16, 1e-2) @ np.ones(16), 16e-2),
        (lambda: np.max(tracked([5, 1], [0, 0.5])), 0),
        (lambda: np.where(tracked(1e-3, 1e-3) > 0, 8, 0), 4),
        (lambda: np.where(~(tracked(1e-3, 1e-3) > 0), 8, 0), 4),
        (lambda: np.where(tracked(1e-2, 1e-3) > 0, 8, 0), None),
        (lambda: tracked(1 / 3).astype(np.float16), 2**-11 / 3),
    ],
)
@np.errstate(invalid="ignore")
def test_each_rule_by_hand(result, error):
    if error is None:
        assert isinstance(result(), np.ndarray)
    else:
        assert_close(result().error, error, rtol=2e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.concatenate(np.split(x.T, 3)[::-1], axis=1).swapaxes(0, 1),
        lambda x: np.stack([x[0], np.flip(x, 1)[1]]).reshape(3, 2, order="F").take([2, 0], axis=0),
        lambda x: (x - x.mean(1, keepdims=True)) / np.std(x, axis=1, keepdims=True, ddof=1),
        lambda x: x.clip(max=0.5) ** 3 + np.logaddexp(x, 0) * np.full_like(x, 0.1),
        lambda x: np.dot(x, x.T) - np.maximum.reduce(x, 1) * (x > 0).sum(),
        lambda x: np.add.at(y := np.zeros_like(x), [1, 1], x) or y,
    ],
)
def test_tracking_changes_no_value_and_bounds_float32(function, rng):
    x = rng.normal(size=(2, 3)).astype(np.float32)
    result = function(tracked(x))
    assert_close(result.value, function(np.float64(x)), rtol=1e-14)
    assert np.all(np.abs(function(x) - result.value) <= 4 * result.error)
    assert result.error.max() < 100 * U


def as_layer(function):
    class Own(refnet.Layer):
        def forward(self, x, *, train=False, seed=None):
            return function(x if self.device == "cpu" else np.asarray(x)), None

        def backward(self, dy, cache):
            return (dy,), {}

    return Own()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (np.gradient, "np.gradient"),
        (lambda x: np.linalg.det(x.reshape(3, 1, 1)), "np.linalg.det"),
        (lambda x: x.compress([1, 1, 1]), "ndarray.compress"),
        (np.subtract.accumulate, "np.subtract.accumulate"),
    ],
)
def test_an_unknown_function_is_named_and_a_tolerance_can_be_stated(function, name):
    with pytest.raises(TypeError, match=f"through {name}. .* rtol= and atol="):
        check_parity(as_layer(function), f32([3, 1, 2]))
    check_parity(as_layer(function), f32([3, 1, 2]), rtol=1e-6).assert_ok()


def test_errors_that_are_lost_in_a_plain_array_are_mentioned():
    layer = as_layer(lambda x: np.asarray(x + 1000) - 1000)
    assert "as np.asarray does" in str(check_parity(layer, f32([0.1])))


def test_a_relu_input_within_its_error_of_zero_may_fall_on_either_side():
    layer = refnet.Sequential(refnet.Linear(3, 1, weight_init=1), refnet.ReLU())
    for x, in_doubt in (([1e4, 1e-4, -1e4], True), ([1e4, 1, -1e4], False)):
        expected = expected_of_layer(layer, (f32([x]),), f32([[1]]), FLOAT32)["d input 0"]
        assert judge("dx", f32([[0, 0, 0]]), expected).ok == in_doubt


def test_a_deep_network_keeps_a_useful_tolerance(rng):
    layer = refnet.Sequential(*(refnet.GatedResidualNetwork(16, 16, 16, seed=i) for i in range(8)))
    x = rng.normal(size=(5, 16)).astype(np.float32)
    dy = random_gradient(x)
    expected = expected_of_layer(layer, (x,), dy, FLOAT32)
    for name, got in both_passes(layer, (x,), dy).items():
        assert judge(name, got, expected[name]).ok
        assert not judge(name, got * np.float32(1.001), expected[name]).ok


def log_softmax(x):
    """The maximum's own term, 1, is kept apart, since not even 400 digits hold 1 + 1e-430."""
    argmax = x.index(max(x))
    rest = fsum(exp(v - x[argmax]) for j, v in enumerate(x) if j != argmax)
    return [v - x[argmax] - mpmath.log1p(rest) for v in x]


def normalized(x, eps, weight, bias=None):
    mean = 0 if bias is None else fsum(x) / len(x)
    root = sqrt(fsum((v - mean) ** 2 for v in x) / len(x) + eps)
    return [
        (v - mean) / root * w + b for v, w, b in zip(x, weight, bias or [0] * len(x), strict=True)
    ]


FORMULAS = {  # of one row
    "softmax": lambda x: list(map(exp, log_softmax(x))),
    "log_softmax": log_softmax,
    "layer_norm": lambda x, weight, bias: normalized(x, mpf(1e-5), weight, bias),
    "rms_norm": lambda x, weight: normalized(x, mpf(1e-6), weight),
    "sigmoid": lambda x: [1 / (1 + exp(-v)) for v in x],
    "tanh": lambda x: list(map(mpmath.tanh, x)),
    "elu": lambda x: [v if v > 0 else mpmath.expm1(v) for v in x],
    "silu": lambda x: [v / (1 + exp(-v)) for v in x],
    "gelu": lambda x: [v * mpmath.ncdf(v) for v in x],
    "reduction": lambda x: [fsum(x)],
    "softmax_cross_entropy": lambda x, t: [
        -fsum(m * v for m, v in zip(t, log_softmax(x), strict=True) if m)
    ],
}


def exactly(formula, x, others, dy):
    """The output, and dx by differences. For those, -1e5 stands in for a mask."""

    with mpmath.workdps(400):
        y = np.array(formula(list(map(mpf, x)), *others), float).reshape(dy.shape)
        finite, h = np.array([mpf(v) for v in np.nan_to_num(x, neginf=-1e5)]), mpf(10) ** -40
        steps = np.eye(len(x)) * h
        rises = [
            np.subtract(
                formula(list(finite + step), *others), formula(list(finite - step), *others)
            )
            for step in steps
        ]
        return {"output": y, "d input 0": np.array(np.array(rises) @ dy.ravel() / (2 * h), float)}


def single_rows(case):
    """Each row's inputs, and what its formula takes after x."""
    logits, *target = case.inputs
    for row in np.ndindex(logits.shape[:-1]):
        targets = [t[row] for t in target]
        dense = [t if t.ndim else np.eye(case.width)[t] for t in targets]
        yield (logits[row], *targets), [list(map(mpf, a)) for a in (*case.params.values(), *dense)]


@pytest.mark.thorough
@pytest.mark.parametrize("name", FORMULAS)
def test_the_reference_against_mpmath_on_the_hard_cases(name):
    undefined = ["masked-row", "nan", "kink"]
    cases = list_cases(
        name, "float64", max_width=3, skip=["many-rows", "rank", "sizes", "long-sum", *undefined]
    )
    assert len({case.kind for case in cases}) >= 4
    for case in cases:
        layer = case.build()
        for inputs, others in single_rows(case):
            dy = random_gradient(layer(*inputs))
            expected = expected_of_layer(
                layer, inputs, dy, stated_precision("float64"), accurate_logs=True
            )
            for tensor, value in exactly(FORMULAS[name], inputs[0], others, dy).items():
                assert judge(tensor, value, expected[tensor]).ok, (case, tensor)
