"""Softmax, with a thread for each row. A row is x[i, :, j].

Every long sum in the plain kernels is in float64. One thread adds its terms in order, and in
float32 a million terms of 0.1 would then come out 1% too large.
"""

import math

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["softmax_backward", "softmax_forward"]


def softmax_forward(x: DeviceArray) -> DeviceArray:
    outer, _, inner = x.shape
    y = empty_like(x)
    blocks, threads = cover(inner, outer)
    launch(softmax_forward_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def softmax_forward_kernel(x: Array, y: Array) -> None:
    """One thread computes one row of y."""
    outer, n, inner = x.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner and n > 0:
        x_max = x[i, 0, j]
        for k in range(n):
            x_max = max(x_max, x[i, k, j])
        sum_exp = float64(0)
        for k in range(n):
            y[i, k, j] = math.exp(x[i, k, j] - x_max)
            sum_exp += y[i, k, j]
        for k in range(n):
            y[i, k, j] /= sum_exp


def softmax_backward(dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    outer, _, inner = y.shape
    dx = empty_like(y)
    blocks, threads = cover(inner, outer)
    launch(softmax_backward_kernel)[blocks, threads](dy, y, dx)
    return dx


@cuda.jit
def softmax_backward_kernel(dy: Array, y: Array, dx: Array) -> None:
    """One thread computes one row of dx."""
    outer, n, inner = y.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner:
        dot = float64(0)
        for k in range(n):
            dot += dy[i, k, j] * y[i, k, j]
        for k in range(n):
            dx[i, k, j] = y[i, k, j] * (dy[i, k, j] - dot)
