"""The Gaussian error linear unit: x times the chance that a standard normal number is below x.

That chance, the cdf, is usually written (1 + erf(x / √2)) / 2, or approximately (1 + tanh(u)) / 2.
Both sums lose every digit once x is below about -5. erfc(-x / √2) / 2 and sigmoid(2u) are the same
functions, and lose none.
"""

from functools import cache

from refnet.cpu.gelu import CUBIC, FAR, LINEAR, PEAK_DENSITY, SQRT_HALF
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share
from refnet.cuda.runtime.teams import maximum, minimum
from refnet.cuda.sigmoid import sigmoid, sigmoid_slope

__all__ = ["gelu_backward", "gelu_forward"]


def gelu_forward(x: DeviceArray, approximate: bool) -> DeviceArray:
    """y = x * cdf(x). Holding x within ±FAR changes nothing, but keeps -inf * 0 out.

    x, y: (size,).
    """
    y = empty_like(x)
    launch_shares(_forward, x, y, approximate=approximate)
    return y


@cache
def _forward(real: Real, per_thread: int, approximate: bool) -> Kernel:
    @cuda.jit
    def kernel(x: Buffer, y: Buffer) -> None:
        my_x = cuda.local.array(per_thread, real)
        load_share(my_x, x)
        for k in range(per_thread):
            my_x[k] = _cdf(_near(my_x[k]), approximate) * maximum(my_x[k], real(-FAR))
        store_share(y, my_x)

    return kernel


def gelu_backward(dy: DeviceArray, x: DeviceArray, approximate: bool) -> DeviceArray:
    """dx = dy * (cdf(x) + x * density(x)), where the density is the cdf's derivative.

    dy, x, dx: (size,).
    """
    dx = empty_like(x)
    launch_shares(_backward, dy, x, dx, approximate=approximate)
    return dx


@cache
def _backward(real: Real, per_thread: int, approximate: bool) -> Kernel:
    @cuda.jit
    def kernel(dy: Buffer, x: Buffer, dx: Buffer) -> None:
        my_dy = cuda.local.array(per_thread, real)
        my_x = cuda.local.array(per_thread, real)
        load_share(my_dy, dy)
        load_share(my_x, x)
        for k in range(per_thread):
            near = _near(my_x[k])
            slope = _cdf(near, approximate) + near * _density(near, approximate)
            my_dy[k] *= slope
        store_share(dx, my_dy)

    return kernel


@device_function
def _near(x: Real) -> Real:
    real = type(x)
    return minimum(maximum(x, real(-FAR)), real(FAR))


@device_function
def _cdf(x: Real, approximate: bool) -> Real:
    real = type(x)
    if approximate:
        return sigmoid(x * (real(LINEAR) + real(CUBIC) * x * x))
    return real(0.5) * math.erfc(real(-SQRT_HALF) * x)


@device_function
def _density(x: Real, approximate: bool) -> Real:
    real = type(x)
    if approximate:
        inner_slope = real(LINEAR) + real(3 * CUBIC) * x * x
        return inner_slope * sigmoid_slope(x * (real(LINEAR) + real(CUBIC) * x * x))
    return real(PEAK_DENSITY) * math.exp(real(-0.5) * x * x)
