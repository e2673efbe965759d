"""The exponential linear unit (Clevert et al., 2015)."""

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["elu_backward", "elu_forward"]


def elu_forward(x: Array, alpha: float) -> Array:
    """y = x where x > 0, else alpha * (exp(x) - 1). expm1 avoids cancellation near 0.

    x, y: (size,).
    """
    return np.where(x > 0, x, alpha * np.expm1(x))


def elu_backward(dy: Array, x: Array, alpha: float) -> Array:
    """dx = dy where x > 0, else dy * alpha * exp(x).

    Multiplying the two cases by masks would not do: exp(120) is inf, and 0 * inf is NaN.

    dy, x, dx: (size,).
    """
    derivative = np.where(x > 0, 1, alpha * np.exp(x))
    return dy * derivative
