"""The hyperbolic tangent."""

import numpy as np

from refnet.cpu.runtime import Array

__all__ = ["tanh_backward", "tanh_forward"]


def tanh_forward(x: Array) -> Array:
    """y = tanh(x).

    x, y: (size,).
    """
    return np.tanh(x)


def tanh_backward(dy: Array, x: Array) -> Array:
    """dx = dy * (1 - y²), taken from x because 1 - y² has no digits left once y rounds to ±1.

    dy, x, dx: (size,).
    """
    decay = np.exp(-2 * np.abs(x))
    slope = 4 * (decay / (1 + decay) ** 2)
    return dy * slope
