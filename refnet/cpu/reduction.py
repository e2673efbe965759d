"""Sums, means and extremes of rows."""

import numpy as np

from refnet.cpu.primitives import Array, row_count, row_max, row_sum

__all__ = ["reduction_backward", "reduction_forward"]


def reduction_forward(x: Array, op: str, coeff: float) -> Array:
    """y = coeff * op(x), for sum, mean, asum (of |x|), sumsq (of x²), min or max.

    x: (outer, n, inner). y: (outer, 1, inner).
    """
    if op == "max":
        return coeff * row_max(x)
    if op == "min":
        return coeff * x.min(axis=1, keepdims=True)
    terms = np.abs(x) if op == "asum" else x * x if op == "sumsq" else x
    divisor = x.shape[1] if op == "mean" else 1
    return coeff * (row_sum(terms) / divisor)


def reduction_backward(dy: Array, x: Array, y: Array, op: str, coeff: float) -> Array:
    """dx = coeff * dy / count * derivative, where the derivative is that of each element's term.

    count is n for a mean, and the number of ties for min and max, which divide dy equally.

    dy, y: (outer, 1, inner). x, dx: (outer, n, inner).
    """
    count: Array | int = x.shape[1] if op == "mean" else 1
    if op in ("min", "max"):
        extreme = y if coeff == 1 else reduction_forward(x, op, coeff=1.0)
        derivative = x == extreme
        count = row_count(derivative, x.dtype)
    elif op == "asum":
        derivative = np.sign(x)
    elif op == "sumsq":
        derivative = 2 * x
    else:
        derivative = np.ones_like(x)
    return coeff * dy / count * derivative
