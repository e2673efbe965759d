"""ReLU."""

from functools import cache

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share

__all__ = ["relu_backward", "relu_forward"]


def relu_forward(x: DeviceArray) -> DeviceArray:
    """y = max(x, 0), with NaN passed on.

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
            if my_x[k] <= real(0):
                my_x[k] = real(0)
        store_share(y, my_x)

    return kernel


def relu_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy where x > 0, and 0 where x <= 0.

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
            if my_x[k] <= real(0):
                my_dy[k] = real(0)
        store_share(dx, my_dy)

    return kernel
