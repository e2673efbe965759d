"""Each NumPy function that an Op can follow: its value, its rounding error and its gradient."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from refnet.testing import Op, check_gradients
from refnet.testing.numerics.precision import stated_precision
from refnet.testing.numerics.tracing.derivatives import ELEMENTWISE
from refnet.testing.verdicts.comparison import judge
from refnet.testing.verdicts.expected import expected_of_layer


def filled(x, w):
    y = np.zeros((2, *x.shape))
    y[0, :, ::2] = x[:, 1::2] * 2
    y[1] += x
    y[1, 0] = w[0]
    y[y > 1] = 0.5
    return y


def added_at(x, w):
    y = np.zeros_like(w)
    np.add.at(y, [1, 1, 3], x)
    np.put_along_axis(y, np.array([[0], [2], [1], [0]]), w[:, :1] ** 2, 1)
    return y


def in_place(x, w):
    x -= x.mean(-1, keepdims=True)
    np.exp(x, out=x)
    total = np.zeros(4)
    for row in x:
        total += row
    return np.divide(total, w, out=np.zeros_like(w), where=w > 0)


# Of x, which is 3 × 4, and w, which is 4 × 4.
FORMULAS = [
    lambda x, w: np.einsum("ij,kj->ik", x, w),
    lambda x, w: np.einsum("ij,jk,kl", x, w, w),
    lambda x, w: np.einsum("...j,jj->...j", x, w),
    lambda x, w: np.einsum("...a,...b->...ab", x[:, None], w, optimize=True),
    lambda x, w: np.einsum("ij, kl -> ", x, w) + np.einsum("ii", w) + np.einsum("ba", x),
    lambda x, w: np.cumsum(x, 0) + x.cumsum().reshape(3, 4) + np.add.accumulate(w)[1:],
    lambda x, w: np.cumprod(x, 1) + w.prod(0) + np.maximum.accumulate(x, 1),
    lambda x, w: np.logaddexp.reduce(x, 1) + np.logaddexp.accumulate(x, axis=0)[:, 0],
    lambda x, w: np.pad(x, 1) + np.pad(x, 1, constant_values=2) + np.pad(x, 1, "reflect"),
    lambda x, w: np.outer(x[0], w) + np.multiply.outer(x[1], w.ravel()),
    lambda x, w: np.tensordot(x, w, 1) + np.tensordot(x, w[1:]) + np.inner(x, w),
    lambda x, w: np.dot(x, w[0]) + x.dot(w)[:, 0] + np.vdot(w, w) + np.vecdot(x, w[0]),
    lambda x, w: w[0] @ w + w[1] @ w[2] + (x[None] @ np.stack([w, w.T])).sum((0, 1)),
    lambda x, w: np.linalg.norm(x) + np.linalg.norm(x, axis=0) + np.linalg.norm(w, 1, 1),
    lambda x, w: np.linalg.norm(x, np.inf, -1) + np.linalg.vector_norm(x, axis=1, ord=3),
    lambda x, w: sliding_window_view(x, 2, 1) * w[0, :2],
    lambda x, w: x.var(0, ddof=1) + np.std(w, axis=-1) + x.mean() + np.trace(w),
    lambda x, w: x.max(0) - np.min(w, axis=1) + x.max(initial=0) + x.sum(0, where=x > 0),
    lambda x, w: np.sort(x) + np.take_along_axis(w, np.argsort(x), 0) + np.diff(w, axis=0),
    lambda x, w: np.concatenate(np.split(x, [1, 3], -1)[::-1], -1) + np.vstack([w[0], w[2:]]),
    lambda x, w: np.append(x, w) * np.hstack([w.ravel(), np.ones(12)]),
    lambda x, w: np.tril(w) + np.diag(x[0]) + np.roll(w, 1).T + np.repeat(x[:2], 2, 0),
    lambda x, w: x[[0, 0, 2]] * w[x.argmax(-1)] + np.flip(x) + np.tile(w[0, :2], 2),
    lambda x, w: np.where(x > w[0], x, np.expm1(x)) + np.clip(x, -0.5, w[1]) + x * (x > 0),
    lambda x, w: np.where((x > 0) & ~(x > 1), np.log(x), -1) + np.round(x, 1),
    lambda x, w: np.where(np.tri(4, dtype=bool), w, -np.inf).max(-1) + np.full_like(w, x[0, 0]),
    lambda x, w: np.asarray(x, np.float64) * np.array([w[0], w[1], w[2]]) + np.linspace(0, 1, 4),
    lambda x, w: special.softmax(x, -1) + special.log_softmax(x) + special.logsumexp(w, axis=0),
    lambda x, w: x**2 + 2**x + abs(x) ** w[0] + 1 / (2 + x % 1) + np.nan_to_num(-x),
    lambda x, w: x * np.hanning(4) + np.interp(np.arange(4), [0, 3], [1, 2]),
    filled,
    added_at,
    in_place,
]


@pytest.mark.parametrize("position", range(len(FORMULAS)))
@np.errstate(all="ignore")
def test_a_formula(position, rng):
    formula, op = FORMULAS[position], Op(FORMULAS[position], "3 4, 4 4")
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 4), (4, 4)))
    exact = formula(np.float64(x), np.float64(w))
    expected = expected_of_layer(op, (x, w), None, stated_precision("float32"))["output"]
    np.testing.assert_allclose(expected.value, exact, rtol=1e-12, atol=1e-14)
    assert judge("float32", formula(x.copy(), w.copy()), expected).ok
    assert expected.allowed.max() < 1e-4 * np.abs(exact).max()
    check_gradients(op, x, w).assert_ok()

    # The gradients are the same when their errors are carried along.
    dy = rng.normal(size=exact.shape)
    tracked = expected_of_layer(op, (x, w), dy, stated_precision("float32"))
    for i, plain in enumerate(op.backward(dy, op.forward(x, w)[1])[0]):
        np.testing.assert_allclose(tracked[f"d input {i}"].value, plain, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_derivative_against_finite_differences(name, rng):
    ufunc = getattr(np, name, None) or getattr(special, name)
    low = 0.1 if name in ("sqrt", "logit", "xlogy") or "log" in name or "power" in name else -0.9
    inputs = rng.uniform(low, 0.9, (ufunc.nin, 8))
    check_gradients(Op(ufunc, ", ".join("n" * ufunc.nin)), *inputs).assert_ok()
