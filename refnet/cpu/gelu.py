"""The Gaussian error linear unit: x times the standard normal cdf (Hendrycks and Gimpel, 2016).

The cdf is usually written (1 + erf(x / √2)) / 2, or approximately (1 + tanh(u)) / 2. Both sums lose
every digit to cancellation once x is below about -5. erfc(-x / √2) / 2 and sigmoid(2u) are the same
functions, and lose none.
"""

import math

import numpy as np

from refnet.cpu.primitives import Array, erfc
from refnet.cpu.sigmoid import sigmoid_backward, sigmoid_forward

__all__ = ["gelu_backward", "gelu_forward"]

SATURATION = 40.0  # Beyond ±SATURATION the cdf is exactly 0 or 1, even in float64.
SQRT_HALF = math.sqrt(0.5)
INV_SQRT_2PI = 1 / math.sqrt(2 * math.pi)
LINEAR = 2 * math.sqrt(2 / math.pi)  # 2u = LINEAR * x + CUBIC * x³
CUBIC = 0.044715 * LINEAR


def gelu_forward(x: Array, approximate: bool) -> Array:
    """y = x * cdf(x). Clamping x changes no finite result, but avoids -inf * 0, which is NaN.

    x, y: (size,).
    """
    return _cdf(_clamp(x), approximate) * np.maximum(x, -SATURATION)


def gelu_backward(dy: Array, x: Array, approximate: bool) -> Array:
    """dx = dy * (cdf(x) + x * pdf(x)), by the product rule. The pdf is the cdf's derivative.

    dy, x, dx: (size,).
    """
    clamped = _clamp(x)
    derivative = _cdf(clamped, approximate) + clamped * _pdf(clamped, approximate)
    return dy * derivative


def _clamp(x: Array) -> Array:
    return np.clip(x, -SATURATION, SATURATION)


def _cdf(x: Array, approximate: bool) -> Array:
    if approximate:
        return sigmoid_forward(x * (LINEAR + CUBIC * x * x))
    return 0.5 * erfc(-SQRT_HALF * x)


def _pdf(x: Array, approximate: bool) -> Array:
    if approximate:
        inner_derivative = LINEAR + 3 * CUBIC * x * x
        return sigmoid_backward(inner_derivative, x * (LINEAR + CUBIC * x * x))
    return INV_SQRT_2PI * np.exp(-0.5 * x * x)
