"""The Gaussian error linear unit: x times the standard normal cdf."""

import math

from numba import cuda

from refnet.cpu.gelu import CUBIC, INV_SQRT_2PI, LINEAR, SATURATION, SQRT_HALF
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.sigmoid import sigmoid, sigmoid_derivative

__all__ = ["gelu_backward", "gelu_forward"]


def gelu_forward(x: DeviceArray, approximate: bool) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(gelu_forward_kernel)[blocks, threads](x, approximate, y)
    return y


@cuda.jit
def gelu_forward_kernel(x: Array, approximate: bool, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(x):
        y[i] = _cdf(_clamp(x[i]), approximate) * max(x[i], -SATURATION)


def gelu_backward(dy: DeviceArray, x: DeviceArray, approximate: bool) -> DeviceArray:
    dx = empty_like(x)
    blocks, threads = cover(x.size)
    launch(gelu_backward_kernel)[blocks, threads](dy, x, approximate, dx)
    return dx


@cuda.jit
def gelu_backward_kernel(dy: Array, x: Array, approximate: bool, dx: Array) -> None:
    """One thread computes one element of dx."""
    i = cuda.grid(1)
    if i < len(x):
        clamped = _clamp(x[i])
        derivative = _cdf(clamped, approximate) + clamped * _pdf(clamped, approximate)
        dx[i] = dy[i] * derivative


@cuda.jit(device=True)
def _clamp(x: float) -> float:
    """NaN stays NaN, which it would not with Numba's min and max."""
    return math.copysign(SATURATION, x) if abs(x) > SATURATION else x


@cuda.jit(device=True)
def _cdf(x: float, approximate: bool) -> float:
    if approximate:
        return sigmoid(x * (LINEAR + CUBIC * x * x))
    return 0.5 * math.erfc(-SQRT_HALF * x)


@cuda.jit(device=True)
def _pdf(x: float, approximate: bool) -> float:
    if approximate:
        inner_derivative = LINEAR + 3 * CUBIC * x * x
        return inner_derivative * sigmoid_derivative(x * (LINEAR + CUBIC * x * x))
    return INV_SQRT_2PI * math.exp(-0.5 * x * x)
