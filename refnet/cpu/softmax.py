"""Softmax."""

import numpy as np

from refnet.cpu.runtime import Array, row_max, row_sum

__all__ = ["softmax_backward", "softmax_forward"]


def softmax_forward(x: Array) -> Array:
    """y = exp(x - peak) / total. The shift cancels in the ratio and keeps exp from overflowing.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    peak = row_max(x)
    y = x - peak
    np.exp(y, out=y)
    total = row_sum(y)
    y /= total
    return y


def softmax_backward(dy: Array, y: Array) -> Array:
    """dx = y * (dy - sum(dy * y)), the Jacobian diag(y) - y yᵀ applied without forming it.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    dot = row_sum(dy * y)
    return y * (dy - dot)
