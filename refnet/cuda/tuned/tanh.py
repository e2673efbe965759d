"""The hyperbolic tangent.

The plain kernels spend a thread and a load on each element, and a 16-bit array passes through
float32 copies in global memory. Here `device/elementwise.py` applies the formulas to vectorised
loads, and converts in registers. The constants are cast, so that a float32 gradient is not computed
in float64.
"""

from refnet.cuda.language import Real, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.elementwise import apply_backward, apply_forward

__all__ = ["tanh_backward", "tanh_forward"]


def tanh_forward(x: DeviceArray) -> DeviceArray:
    """y = tanh(x).

    x, y: (size,).
    """
    return apply_forward(tanh, x)


@device_function
def tanh(x: Real) -> Real:
    return math.tanh(x)


def tanh_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy * (1 - y²), computed from x, because 1 - y² cancels to 0 once y rounds to ±1.

    dy, x, dx: (size,).
    """
    return apply_backward(tanh_grad, dy, x)


@device_function
def tanh_grad(dy: Real, x: Real) -> Real:
    real = type(x)
    e = math.exp(real(-2) * math.fabs(x))
    derivative = real(4) * e / ((real(1) + e) * (real(1) + e))
    return dy * derivative
