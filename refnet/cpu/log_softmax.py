"""Log-softmax."""

import numpy as np

from refnet.cpu.runtime import Array, row_max, row_sum

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: Array) -> Array:
    """y = (x - peak) - log(total), in that order: added to a large peak, log(total) would vanish.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    peak = row_max(x)
    shifted = x - peak
    log_total = np.log(row_sum(np.exp(shifted)))
    return shifted - log_total


def log_softmax_backward(dy: Array, y: Array) -> Array:
    """dx = dy - exp(y) * sum(dy), since every output has -log(total) in it.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    total = row_sum(dy)
    return dy - np.exp(y) * total
