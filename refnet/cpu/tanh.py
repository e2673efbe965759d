"""The hyperbolic tangent."""

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["tanh_backward", "tanh_forward"]


def tanh_forward(x: Array) -> Array:
    """y = tanh(x).

    x, y: (size,).
    """
    return np.tanh(x)


def tanh_backward(dy: Array, x: Array) -> Array:
    """dx = dy * (1 - y²), computed from x, because 1 - y² cancels to 0 once y rounds to ±1.

    dy, x, dx: (size,).
    """
    e = np.exp(-2 * np.abs(x))
    derivative = 4 * (e / (1 + e) ** 2)
    return dy * derivative
