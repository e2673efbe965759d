"""The logistic sigmoid.

In the plain kernel the literal 1 makes Numba divide in float64, and each thread loads only one
element. Here `real(1)` keeps the division in the compute type, and `device/elementwise.py` supplies
vectorised loads and stores. A 16-bit array is converted in registers, not in launches of its own.
"""

from refnet.cuda.language import Real, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.elementwise import apply_backward, apply_forward

__all__ = ["sigmoid_backward", "sigmoid_forward"]


def sigmoid_forward(x: DeviceArray) -> DeviceArray:
    """y = 1 / (1 + exp(-x)), which for x < 0 is exp(x) / (1 + exp(x)), so exp never overflows.

    x, y: (size,).
    """
    return apply_forward(sigmoid, x)


@device_function
def sigmoid(x: Real) -> Real:
    real = type(x)
    e = math.exp(-math.fabs(x))
    return (real(1) if x >= real(0) else e) / (real(1) + e)


def sigmoid_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy * y * (1 - y), computed from x, because 1 - y cancels to 0 once y rounds to 1.

    dy, x, dx: (size,).
    """
    return apply_backward(sigmoid_grad, dy, x)


@device_function
def sigmoid_grad(dy: Real, x: Real) -> Real:
    real = type(x)
    e = math.exp(-math.fabs(x))
    derivative = e / ((real(1) + e) * (real(1) + e))
    return dy * derivative
