"""Log-softmax, with a thread for each row. A row is x[i, :, j]."""

import math

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: DeviceArray) -> DeviceArray:
    outer, _, inner = x.shape
    y = empty_like(x)
    blocks, threads = cover(inner, outer)
    launch(log_softmax_forward_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def log_softmax_forward_kernel(x: Array, y: Array) -> None:
    """One thread computes one row of y."""
    outer, n, inner = x.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner and n > 0:
        x_max, lse = max_and_log_sum_exp(x[i, :, j])
        for k in range(n):
            y[i, k, j] = (x[i, k, j] - x_max) - lse


@cuda.jit(device=True)
def max_and_log_sum_exp(row: Array) -> tuple[float, float]:
    """x_max, and log(sum(exp(row - x_max))), in which the ones are counted apart from the rest."""
    x_max = row[0]
    for k in range(len(row)):
        x_max = max(x_max, row[k])
    ones, rest = 0, float64(0)
    for k in range(len(row)):
        shifted = row[k] - x_max
        if shifted == 0:
            ones += 1
        else:
            rest += math.exp(shifted)
    return x_max, math.log1p((ones - 1) + rest)


def log_softmax_backward(dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    outer, _, inner = y.shape
    dx = empty_like(y)
    blocks, threads = cover(inner, outer)
    launch(log_softmax_backward_kernel)[blocks, threads](dy, y, dx)
    return dx


@cuda.jit
def log_softmax_backward_kernel(dy: Array, y: Array, dx: Array) -> None:
    """One thread computes one row of dx."""
    outer, n, inner = y.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner:
        sum_dy = float64(0)
        for k in range(n):
            sum_dy += dy[i, k, j]
        for k in range(n):
            dx[i, k, j] = dy[i, k, j] - math.exp(y[i, k, j]) * sum_dy
