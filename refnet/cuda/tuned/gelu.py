"""The Gaussian error linear unit: x times the standard normal cdf (Hendrycks and Gimpel, 2016).

The plain kernel evaluates erfc or exp in float64, and chooses between the two cdfs as it runs. Here
the arithmetic is in the compute type, and compile-time specialisation gives each cdf a kernel of
its own. Loads and stores are vectorised by `device/elementwise.py`.

The cdf is usually written (1 + erf(x / √2)) / 2, or approximately (1 + tanh(u)) / 2. Both sums lose
every digit to cancellation once x is below about -5. erfc(-x / √2) / 2 and sigmoid(2u) are the same
functions, and lose none.
"""

from functools import cache

from refnet.cpu.gelu import CUBIC, INV_SQRT_2PI, LINEAR, SATURATION, SQRT_HALF
from refnet.cuda.language import DeviceFunction, Real, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.elementwise import apply_backward, apply_forward
from refnet.cuda.tuned.device.reduce import maximum, minimum
from refnet.cuda.tuned.sigmoid import sigmoid, sigmoid_grad

__all__ = ["gelu_backward", "gelu_forward"]


def gelu_forward(x: DeviceArray, approximate: bool) -> DeviceArray:
    """y = x * cdf(x). Clamping x changes no finite result, but avoids -inf * 0, which is NaN.

    x, y: (size,).
    """
    return apply_forward(_gelu(approximate), x)


@cache
def _gelu(approximate: bool) -> DeviceFunction:
    """`approximate` is a compile-time constant, so that each kernel holds only one cdf."""

    @device_function
    def gelu(x: Real) -> Real:
        real = type(x)
        return _cdf(_clamp(x), approximate) * maximum(x, real(-SATURATION))

    return gelu


def gelu_backward(dy: DeviceArray, x: DeviceArray, approximate: bool) -> DeviceArray:
    """dx = dy * (cdf(x) + x * pdf(x)), by the product rule. The pdf is the cdf's derivative.

    dy, x, dx: (size,).
    """
    return apply_backward(_gelu_grad(approximate), dy, x)


@cache
def _gelu_grad(approximate: bool) -> DeviceFunction:
    @device_function
    def gelu_grad(dy: Real, x: Real) -> Real:
        clamped = _clamp(x)
        derivative = _cdf(clamped, approximate) + clamped * _pdf(clamped, approximate)
        return dy * derivative

    return gelu_grad


@device_function
def _clamp(x: Real) -> Real:
    real = type(x)
    return minimum(maximum(x, real(-SATURATION)), real(SATURATION))


@device_function
def _cdf(x: Real, approximate: bool) -> Real:
    real = type(x)
    if approximate:
        return sigmoid(x * (real(LINEAR) + real(CUBIC) * x * x))
    return real(0.5) * math.erfc(real(-SQRT_HALF) * x)


@device_function
def _pdf(x: Real, approximate: bool) -> Real:
    real = type(x)
    if approximate:
        inner_derivative = real(LINEAR) + real(3 * CUBIC) * x * x
        return sigmoid_grad(inner_derivative, x * (real(LINEAR) + real(CUBIC) * x * x))
    return real(INV_SQRT_2PI) * math.exp(real(-0.5) * x * x)
