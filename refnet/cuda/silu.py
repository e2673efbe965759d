"""The sigmoid-weighted linear unit, also called swish."""

from functools import cache

from refnet.cpu.silu import FAR
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share
from refnet.cuda.sigmoid import sigmoid, sigmoid_slope

__all__ = ["silu_backward", "silu_forward"]


def silu_forward(x: DeviceArray) -> DeviceArray:
    """y = x * sigmoid(x). Holding x above -FAR changes nothing, but keeps -inf * 0 out.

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
            # max drops a NaN, but the sigmoid passes it on.
            my_x[k] = sigmoid(my_x[k]) * max(my_x[k], real(-FAR))
        store_share(y, my_x)

    return kernel


def silu_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy * (x * sigmoid'(x) + sigmoid(x)), by the product rule, with x held within ±FAR.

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
            near = min(max(my_x[k], real(-FAR)), real(FAR))
            slope = near * sigmoid_slope(my_x[k]) + sigmoid(my_x[k])
            my_dy[k] *= slope
        store_share(dx, my_dy)

    return kernel
