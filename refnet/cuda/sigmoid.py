"""The logistic sigmoid. Other kernels call its two device functions as well."""

import math

from numba import cuda

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["sigmoid_backward", "sigmoid_forward"]


def sigmoid_forward(x: DeviceArray) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(sigmoid_forward_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def sigmoid_forward_kernel(x: Array, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(x):
        y[i] = sigmoid(x[i])


@cuda.jit(device=True)
def sigmoid(x: float) -> float:
    e = math.exp(-abs(x))
    return (1 if x >= 0 else e) / (1 + e)


def sigmoid_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    dx = empty_like(x)
    blocks, threads = cover(x.size)
    launch(sigmoid_backward_kernel)[blocks, threads](dy, x, dx)
    return dx


@cuda.jit
def sigmoid_backward_kernel(dy: Array, x: Array, dx: Array) -> None:
    """One thread computes one element of dx."""
    i = cuda.grid(1)
    if i < len(x):
        dx[i] = dy[i] * sigmoid_derivative(x[i])


@cuda.jit(device=True)
def sigmoid_derivative(x: float) -> float:
    e = math.exp(-abs(x))
    return e / (1 + e) ** 2
