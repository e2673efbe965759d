"""A weighted sum of vectors, with different weights for each row."""

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["weighted_sum_backward", "weighted_sum_forward"]


def weighted_sum_forward(x: DeviceArray, weights: DeviceArray) -> DeviceArray:
    rows, _, cols = x.shape
    y = empty((rows, 1, cols), x.dtype)
    blocks, threads = cover(cols, rows)
    launch(weighted_sum_forward_kernel)[blocks, threads](x, weights, y)
    return y


@cuda.jit
def weighted_sum_forward_kernel(x: Array, weights: Array, y: Array) -> None:
    """One thread computes one element of y."""
    rows, n, cols = x.shape
    j, i = cuda.grid(2)
    if i < rows and j < cols:
        total = float64(0)
        for k in range(n):
            total += weights[i, 0, k] * x[i, k, j]
        y[i, 0, j] = total


def weighted_sum_backward(
    dy: DeviceArray, x: DeviceArray, weights: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    rows, n, _ = x.shape
    dx, dweights = empty_like(x), empty_like(weights)
    blocks, threads = cover(n, rows)
    launch(weighted_sum_backward_kernel)[blocks, threads](dy, x, weights, dx, dweights)
    return dx, dweights


@cuda.jit
def weighted_sum_backward_kernel(
    dy: Array, x: Array, weights: Array, dx: Array, dweights: Array
) -> None:
    """One thread computes the gradients of one vector and of its weight."""
    rows, n, cols = x.shape
    k, i = cuda.grid(2)
    if i < rows and k < n:
        total = float64(0)
        for j in range(cols):
            dx[i, k, j] = weights[i, 0, k] * dy[i, 0, j]
            total += dy[i, 0, j] * x[i, k, j]
        dweights[i, 0, k] = total
