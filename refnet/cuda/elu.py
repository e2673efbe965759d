"""The exponential linear unit."""

import math

from numba import cuda

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["elu_backward", "elu_forward"]


def elu_forward(x: DeviceArray, alpha: float) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(elu_forward_kernel)[blocks, threads](x, alpha, y)
    return y


@cuda.jit
def elu_forward_kernel(x: Array, alpha: float, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(x):
        y[i] = x[i] if x[i] > 0 else alpha * math.expm1(x[i])


def elu_backward(dy: DeviceArray, x: DeviceArray, alpha: float) -> DeviceArray:
    dx = empty_like(x)
    blocks, threads = cover(x.size)
    launch(elu_backward_kernel)[blocks, threads](dy, x, alpha, dx)
    return dx


@cuda.jit
def elu_backward_kernel(dy: Array, x: Array, alpha: float, dx: Array) -> None:
    """One thread computes one element of dx."""
    i = cuda.grid(1)
    if i < len(x):
        derivative = 1 if x[i] > 0 else alpha * math.exp(x[i])
        dx[i] = dy[i] * derivative
