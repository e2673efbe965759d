"""The logistic sigmoid."""

from functools import cache

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share

__all__ = ["sigmoid_backward", "sigmoid_forward"]


def sigmoid_forward(x: DeviceArray) -> DeviceArray:
    """y = 1 / (1 + exp(-x)), which for x < 0 is exp(x) / (1 + exp(x)), so exp never overflows.

    x, y: (size,).
    """
    y = empty_like(x)
    launch_shares(_forward, x, y)
    return y


@cache
def _forward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(x: Buffer, y: Buffer) -> None:
        my_x = cuda.local.array(per_thread, real)
        load_share(my_x, x)
        for k in range(per_thread):
            my_x[k] = sigmoid(my_x[k])
        store_share(y, my_x)

    return kernel


@device_function
def sigmoid(x: Real) -> Real:
    real = type(x)
    decay = math.exp(-math.fabs(x))
    return (real(1) if x >= real(0) else decay) / (real(1) + decay)


def sigmoid_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy * y * (1 - y), taken from x because 1 - y has no digits left once y rounds to 1.

    dy, x, dx: (size,).
    """
    dx = empty_like(x)
    launch_shares(_backward, dy, x, dx)
    return dx


@cache
def _backward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(dy: Buffer, x: Buffer, dx: Buffer) -> None:
        my_dy = cuda.local.array(per_thread, real)
        my_x = cuda.local.array(per_thread, real)
        load_share(my_dy, dy)
        load_share(my_x, x)
        for k in range(per_thread):
            my_dy[k] *= sigmoid_slope(my_x[k])
        store_share(dx, my_dy)

    return kernel


@device_function
def sigmoid_slope(x: Real) -> Real:
    real = type(x)
    decay = math.exp(-math.fabs(x))
    return decay / ((real(1) + decay) * (real(1) + decay))
