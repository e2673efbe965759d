"""The sigmoid-weighted linear unit. SwiGLU calls its two device functions as well."""

from numba import cuda

from refnet.cpu.silu import SATURATION
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.sigmoid import sigmoid, sigmoid_derivative

__all__ = ["silu_backward", "silu_forward"]


def silu_forward(x: DeviceArray) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(silu_forward_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def silu_forward_kernel(x: Array, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(x):
        y[i] = silu(x[i])


@cuda.jit(device=True)
def silu(x: float) -> float:
    return sigmoid(x) * max(x, -SATURATION)


def silu_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    dx = empty_like(x)
    blocks, threads = cover(x.size)
    launch(silu_backward_kernel)[blocks, threads](dy, x, dx)
    return dx


@cuda.jit
def silu_backward_kernel(dy: Array, x: Array, dx: Array) -> None:
    """One thread computes one element of dx."""
    i = cuda.grid(1)
    if i < len(x):
        dx[i] = dy[i] * silu_derivative(x[i])


@cuda.jit(device=True)
def silu_derivative(x: float) -> float:
    return min(max(x, -SATURATION), SATURATION) * sigmoid_derivative(x) + sigmoid(x)
