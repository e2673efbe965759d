"""Softmax, in the numerically stable form that first subtracts each row's maximum."""

import numpy as np

from refnet.cpu.primitives import Array, row_max, row_sum

__all__ = ["softmax_backward", "softmax_forward"]


def softmax_forward(x: Array) -> Array:
    """y = exp(x - x_max) / sum_exp. The shift cancels in the ratio, and prevents overflow.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    x_max = row_max(x)
    y = x - x_max
    np.exp(y, out=y)
    sum_exp = row_sum(y)
    y /= sum_exp
    return y


def softmax_backward(dy: Array, y: Array) -> Array:
    """dx = y * (dy - sum(dy * y)), the Jacobian diag(y) - y yᵀ applied without forming it.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    dot = row_sum(dy * y)
    return y * (dy - dot)
