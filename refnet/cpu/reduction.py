"""Sums, means and extremes of rows."""

import numpy as np

from refnet.cpu.runtime import Array, row_count, row_max, row_sum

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
    """dx = coeff * dy / sharers * slope. A mean has n sharers; tied extremes share too.

    dy, y: (outer, 1, inner). x, dx: (outer, n, inner).
    """
    sharers: Array | int = x.shape[1] if op == "mean" else 1
    if op in ("min", "max"):
        extreme = y if coeff == 1 else reduction_forward(x, op, 1.0)
        slope = x == extreme
        sharers = row_count(slope, x.dtype)
    elif op == "asum":
        slope = np.sign(x)
    elif op == "sumsq":
        slope = 2 * x
    else:
        slope = np.ones_like(x)
    return coeff * dy / sharers * slope
