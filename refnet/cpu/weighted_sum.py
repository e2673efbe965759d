"""A weighted sum of vectors, with different weights for each row. Variable selection uses it."""

from refnet.cpu.primitives import Array

__all__ = ["weighted_sum_backward", "weighted_sum_forward"]


def weighted_sum_forward(x: Array, weights: Array) -> Array:
    """y = sum(weights * x) over n.

    x: (rows, n, cols). weights: (rows, 1, n). y: (rows, 1, cols).
    """
    return weights @ x


def weighted_sum_backward(dy: Array, x: Array, weights: Array) -> tuple[Array, Array]:
    """dx = weights * dy, and dweights = sum(dy * x) over the columns.

    dy: (rows, 1, cols). dx and dweights are shaped as x and weights.
    """
    return weights.swapaxes(1, 2) * dy, dy @ x.swapaxes(1, 2)
