"""The logistic sigmoid."""

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["sigmoid_backward", "sigmoid_forward"]


def sigmoid_forward(x: Array) -> Array:
    """y = 1 / (1 + exp(-x)), which for x < 0 is exp(x) / (1 + exp(x)), so exp never overflows.

    x, y: (size,).
    """
    e = np.exp(-np.abs(x))
    return np.maximum(e, x >= 0) / (1 + e)  # The numerator is 1 where x >= 0.


def sigmoid_backward(dy: Array, x: Array) -> Array:
    """dx = dy * y * (1 - y), computed from x, because 1 - y cancels to 0 once y rounds to 1.

    dy, x, dx: (size,).
    """
    e = np.exp(-np.abs(x))
    derivative = e / (1 + e) ** 2
    return dy * derivative
