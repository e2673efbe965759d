"""The Gaussian error linear unit: x times the chance that a standard normal number is below x.

That chance, the cdf, is usually written (1 + erf(x / √2)) / 2, or approximately (1 + tanh(u)) / 2.
Both sums lose every digit once x is below about -5. erfc(-x / √2) / 2 and sigmoid(2u) are the same
functions, and lose none.
"""

import math

import numpy as np

from refnet.cpu.runtime import Array, erfc
from refnet.cpu.sigmoid import sigmoid_backward, sigmoid_forward

__all__ = ["gelu_backward", "gelu_forward"]

FAR = 40.0  # beyond ±FAR the cdf is exactly 0 or 1, even in float64
SQRT_HALF = math.sqrt(0.5)
PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
LINEAR = 2 * math.sqrt(2 / math.pi)  # 2u = LINEAR * x + CUBIC * x³
CUBIC = 0.044715 * LINEAR


def gelu_forward(x: Array, approximate: bool) -> Array:
    """y = x * cdf(x). Holding x within ±FAR changes nothing, but keeps -inf * 0 out.

    x, y: (size,).
    """
    return _cdf(_near(x), approximate) * np.maximum(x, -FAR)


def gelu_backward(dy: Array, x: Array, approximate: bool) -> Array:
    """dx = dy * (cdf(x) + x * density(x)), where the density is the cdf's derivative.

    dy, x, dx: (size,).
    """
    near = _near(x)
    slope = _cdf(near, approximate) + near * _density(near, approximate)
    return dy * slope


def _near(x: Array) -> Array:
    return np.clip(x, -FAR, FAR)


def _cdf(x: Array, approximate: bool) -> Array:
    if approximate:
        return sigmoid_forward(x * (LINEAR + CUBIC * x * x))
    return 0.5 * erfc(-SQRT_HALF * x)


def _density(x: Array, approximate: bool) -> Array:
    if approximate:
        return sigmoid_backward(LINEAR + 3 * CUBIC * x * x, x * (LINEAR + CUBIC * x * x))
    return PEAK_DENSITY * np.exp(-0.5 * x * x)
