"""The hyperbolic tangent."""

import math

from numba import cuda

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["tanh_backward", "tanh_forward"]


def tanh_forward(x: DeviceArray) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(tanh_forward_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def tanh_forward_kernel(x: Array, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(x):
        y[i] = math.tanh(x[i])


def tanh_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    dx = empty_like(x)
    blocks, threads = cover(x.size)
    launch(tanh_backward_kernel)[blocks, threads](dy, x, dx)
    return dx


@cuda.jit
def tanh_backward_kernel(dy: Array, x: Array, dx: Array) -> None:
    """One thread computes one element of dx."""
    i = cuda.grid(1)
    if i < len(x):
        dx[i] = dy[i] * tanh_derivative(x[i])


@cuda.jit(device=True)
def tanh_derivative(x: float) -> float:
    e = math.exp(-2 * abs(x))
    return 4 * (e / (1 + e) ** 2)
