"""The exponential linear unit."""

from functools import cache

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share

__all__ = ["elu_backward", "elu_forward"]


def elu_forward(x: DeviceArray, alpha: float) -> DeviceArray:
    """y = x where x > 0, else alpha * (exp(x) - 1). expm1 keeps its digits near 0.

    x, y: (size,).
    """
    y = empty_like(x)
    launch_shares(_forward, x, alpha, y)
    return y


@cache
def _forward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(x: Buffer, alpha: Real, y: Buffer) -> None:
        my_x = cuda.local.array(per_thread, real)
        load_share(my_x, x)
        for k in range(per_thread):
            my_x[k] = my_x[k] if my_x[k] > real(0) else alpha * math.expm1(my_x[k])
        store_share(y, my_x)

    return kernel


def elu_backward(dy: DeviceArray, x: DeviceArray, alpha: float) -> DeviceArray:
    """dx = dy where x > 0, else dy * alpha * exp(x).

    The slope is chosen, not blended by multiplying with a mask: exp(120) is inf, and 0 * inf NaN.

    dy, x, dx: (size,).
    """
    dx = empty_like(x)
    launch_shares(_backward, dy, x, alpha, dx)
    return dx


@cache
def _backward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(dy: Buffer, x: Buffer, alpha: Real, dx: Buffer) -> None:
        my_dy = cuda.local.array(per_thread, real)
        my_x = cuda.local.array(per_thread, real)
        load_share(my_dy, dy)
        load_share(my_x, x)
        for k in range(per_thread):
            slope = real(1) if my_x[k] > real(0) else alpha * math.exp(my_x[k])
            my_dy[k] *= slope
        store_share(dx, my_dy)

    return kernel
