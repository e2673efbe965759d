"""GELU and SiLU against their textbook formulas, worked out to 400 digits."""

import mpmath
import numpy as np
import pytest

import refnet
from refnet._util.dtypes import finfo
from tests.helpers import assert_close, run


def tanh_gelu(x):
    u = mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
    return x * (1 + mpmath.tanh(u)) / 2


# The layer, its formula, and where its tail is about to underflow in float32 and in float64.
CASES = {
    "gelu": (refnet.GELU(), lambda x: x * (1 + mpmath.erf(x / mpmath.sqrt(2))) / 2, (-12.5, -37)),
    "tanh gelu": (refnet.GELU("tanh"), tanh_gelu, (-9.5, -21)),
    "silu": (refnet.SiLU(), lambda x: x / (1 + mpmath.exp(-x)), (-85, -700)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_the_tails_keep_their_digits(name, dtype, device):
    layer, formula, ends = CASES[name]
    x = np.array([ends[dtype == "float64"], -8, -5, -3, -1e-20, 1e-20, 0.5, 3, 30], dtype)
    with mpmath.workdps(400):
        points = [mpmath.mpf(float(value)) for value in x]
        y = np.array([float(formula(point)) for point in points])
        slope = np.array([float(mpmath.diff(formula, point)) for point in points])

    got, (dx,), _ = run(layer.on(device), x)
    # A few roundings, each magnified as a change of x in its last digit would be.
    rtol = 4 * np.finfo(dtype).eps * (1 + np.abs(x * slope / y))
    np.testing.assert_array_less(np.abs(got / y - 1), rtol)
    np.testing.assert_array_less(np.abs(dx / slope - 1), rtol)


@pytest.mark.parametrize("name", CASES)
def test_infinities_huge_values_and_nan(name, dtype, device):
    huge = float(finfo(dtype).max)
    x = np.array([-np.inf, -huge, 0, huge, np.inf, np.nan], dtype)
    y, (dx,), _ = run(CASES[name][0].on(device), x)
    assert_close(y, [0, 0, 0, huge, np.inf, np.nan], rtol=0)
    assert_close(dx, [0, 0, 0.5, 1, 1, np.nan], rtol=0)
