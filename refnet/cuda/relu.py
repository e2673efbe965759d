"""The rectified linear unit."""

from numba import cuda

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["relu_backward", "relu_forward"]


def relu_forward(x: DeviceArray) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(relu_forward_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def relu_forward_kernel(x: Array, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(x):
        y[i] = 0 if x[i] <= 0 else x[i]  # Numba's max(x[i], 0) would turn NaN into 0.


def relu_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    dx = empty_like(x)
    blocks, threads = cover(x.size)
    launch(relu_backward_kernel)[blocks, threads](dy, x, dx)
    return dx


@cuda.jit
def relu_backward_kernel(dy: Array, x: Array, dx: Array) -> None:
    """One thread computes one element of dx."""
    i = cuda.grid(1)
    if i < len(x):
        dx[i] = 0 if x[i] <= 0 else dy[i]
