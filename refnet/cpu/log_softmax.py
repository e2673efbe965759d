"""Log-softmax."""

from functools import singledispatch

import numpy as np

from refnet.cpu.primitives import Array, row_count, row_max, row_sum

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: Array) -> Array:
    """y = (x - x_max) - lse, where lse is the log-sum-exp of x - x_max.

    The order matters: if lse were first added to a large x_max, rounding would lose it.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    x_max = row_max(x)
    shifted = x - x_max
    lse = log_sum_exp(shifted)
    return np.subtract(shifted, lse, out=shifted)


@singledispatch  # refnet.testing registers its own, which allows for the plain logarithm.
def log_sum_exp(shifted: Array) -> Array:
    """log(sum(exp(x - x_max))), accurate even when the result is nearly 0.

    Each maximum adds exactly 1 to the sum, and 1 + 1e-8 is 1 in float32. So the ones are counted
    apart from the rest, and log1p supplies the first (Blanchard, Higham and Higham, 2021).
    """
    is_max = shifted == 0
    ones = row_count(is_max, shifted.dtype)
    terms = np.exp(shifted)
    terms[is_max] = 0
    rest = row_sum(terms)
    return np.log1p((ones - 1) + rest)


def log_softmax_backward(dy: Array, y: Array) -> Array:
    """dx = dy - exp(y) * sum(dy), because every output of a row subtracts the same lse.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    sum_dy = row_sum(dy)
    return dy - np.exp(y) * sum_dy
