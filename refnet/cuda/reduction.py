"""Sums, means and extremes, with a thread for each row. A row is x[i, :, j]."""

import math

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["reduction_backward", "reduction_forward"]

# A kernel cannot be passed a string, so it gets the operation's place in this tuple.
OPS = ("sum", "mean", "asum", "sumsq", "min", "max")
SUM, MEAN, ASUM, SUMSQ, MIN, MAX = range(6)


def reduction_forward(x: DeviceArray, op: str, coeff: float) -> DeviceArray:
    outer, _, inner = x.shape
    y = empty((outer, 1, inner), x.dtype)
    blocks, threads = cover(inner, outer)
    launch(reduction_forward_kernel)[blocks, threads](x, OPS.index(op), coeff, y)
    return y


@cuda.jit
def reduction_forward_kernel(x: Array, op: int, coeff: float, y: Array) -> None:
    """One thread reduces one row."""
    outer, n, inner = x.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner:
        if op in (MIN, MAX):
            y[i, 0, j] = coeff * _extreme(x[i, :, j], op)
        else:
            total = float64(0)
            for k in range(n):
                value = x[i, k, j]
                total += abs(value) if op == ASUM else value * value if op == SUMSQ else value
            divisor = n if op == MEAN else 1
            y[i, 0, j] = coeff * (total / divisor)


@cuda.jit(device=True)
def _extreme(row: Array, op: int) -> float:
    """The row's minimum or maximum, or NaN if it has one. Numba's min and max would drop it."""
    extreme = row[0]
    for value in row:
        if (value < extreme if op == MIN else value > extreme) or math.isnan(value):
            extreme = value
    return extreme


def reduction_backward(
    dy: DeviceArray, x: DeviceArray, y: DeviceArray, op: str, coeff: float
) -> DeviceArray:
    outer, _, inner = x.shape
    dx = empty_like(x)
    kernel = extreme_backward_kernel if op in ("min", "max") else sum_backward_kernel
    blocks, threads = cover(inner, outer)
    launch(kernel)[blocks, threads](dy, x, OPS.index(op), coeff, dx)
    return dx


@cuda.jit
def extreme_backward_kernel(dy: Array, x: Array, op: int, coeff: float, dx: Array) -> None:
    """One thread divides one dy equally among the elements that tie for the row's extreme."""
    outer, n, inner = x.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner:
        extreme, count = _extreme(x[i, :, j], op), 0
        for k in range(n):
            count += 1 if x[i, k, j] == extreme else 0
        for k in range(n):
            derivative = 1 if x[i, k, j] == extreme else 0
            dx[i, k, j] = coeff * dy[i, 0, j] / count * derivative


@cuda.jit
def sum_backward_kernel(dy: Array, x: Array, op: int, coeff: float, dx: Array) -> None:
    """One thread computes one row of dx."""
    outer, n, inner = x.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner:
        count = n if op == MEAN else 1
        for k in range(n):
            value = x[i, k, j]
            sign = 1 if value > 0 else -1 if value < 0 else value
            derivative = sign if op == ASUM else 2 * value if op == SUMSQ else 1
            dx[i, k, j] = coeff * dy[i, 0, j] / count * derivative
