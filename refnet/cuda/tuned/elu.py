"""The exponential linear unit (Clevert et al., 2015).

The plain kernel loads one element for each thread, and multiplies by alpha in float64, which is
slow on most GPUs. Here the formula stays in the compute type. `device/elementwise.py` gives it
vectorised loads and stores, and fuses the conversions of 16-bit arrays into the same launch.
"""

from refnet.cuda.language import Real, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.elementwise import apply_backward, apply_forward

__all__ = ["elu_backward", "elu_forward"]


def elu_forward(x: DeviceArray, alpha: float) -> DeviceArray:
    """y = x where x > 0, else alpha * (exp(x) - 1). expm1 avoids cancellation near 0.

    x, y: (size,).
    """
    return apply_forward(elu, x, alpha)


@device_function
def elu(x: Real, alpha: Real) -> Real:
    real = type(x)
    return x if x > real(0) else alpha * math.expm1(x)


def elu_backward(dy: DeviceArray, x: DeviceArray, alpha: float) -> DeviceArray:
    """dx = dy where x > 0, else dy * alpha * exp(x).

    Multiplying the two cases by masks would not do: exp(120) is inf, and 0 * inf is NaN.

    dy, x, dx: (size,).
    """
    return apply_backward(elu_grad, dy, x, alpha)


@device_function
def elu_grad(dy: Real, x: Real, alpha: Real) -> Real:
    real = type(x)
    derivative = real(1) if x > real(0) else alpha * math.exp(x)
    return dy * derivative
