"""Log-softmax."""

import numpy as np

from refnet.cpu.runtime import Array, row_count, row_max, row_sum

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: Array) -> Array:
    """y = (x - peak) - log(total), in that order: added to a large peak, log(total) would vanish.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    peak = row_max(x)
    shifted = x - peak
    log_total = log_of_total(shifted)
    return np.subtract(shifted, log_total, out=shifted)


def log_of_total(shifted: Array) -> Array:
    """log(sum(exp(shifted))), right to the last digits even when it is nearly 0.

    Each peak adds exactly 1, and 1 + 1e-8 is 1 in float32. So the ones are counted apart from the
    rest, and log1p adds the first of them.
    """
    at_peak = shifted == 0
    ones = row_count(at_peak, shifted.dtype)
    terms = np.exp(shifted)
    terms[at_peak] = 0
    rest = row_sum(terms)
    return np.log1p((ones - 1) + rest)


def log_softmax_backward(dy: Array, y: Array) -> Array:
    """dx = dy - exp(y) * sum(dy), since every output has -log(total) in it.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    total = row_sum(dy)
    return dy - np.exp(y) * total
