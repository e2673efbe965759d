"""The rectified linear unit."""

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["relu_backward", "relu_forward"]


def relu_forward(x: Array) -> Array:
    """y = max(x, 0), and NaN stays NaN.

    x, y: (size,).
    """
    return np.maximum(x, 0)


def relu_backward(dy: Array, x: Array) -> Array:
    """dx = dy where x > 0, and 0 where x <= 0.

    dy, x, dx: (size,).
    """
    return np.where(x <= 0, 0, dy)
