"""The sigmoid-weighted linear unit (Elfwing et al., 2017), also called swish.

The plain kernel's Python constants promote its arithmetic to float64, and it moves one element with
each load. Here every constant is cast to the compute type. The formulas are inlined into the
kernels of `device/elementwise.py`, whose vectorised loads and stores also convert 16-bit elements.
"""

from refnet.cpu.silu import SATURATION
from refnet.cuda.language import Real, device_function
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.elementwise import apply_backward, apply_forward
from refnet.cuda.tuned.sigmoid import sigmoid, sigmoid_grad

__all__ = ["silu_backward", "silu_forward"]


def silu_forward(x: DeviceArray) -> DeviceArray:
    """y = x * sigmoid(x). Clamping x changes no finite result, but avoids -inf * 0, which is NaN.

    x, y: (size,).
    """
    return apply_forward(silu, x)


@device_function
def silu(x: Real) -> Real:
    real = type(x)
    return sigmoid(x) * max(x, real(-SATURATION))  # max drops a NaN, but the sigmoid keeps it.


def silu_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy * (x * sigmoid'(x) + sigmoid(x)), by the product rule, with x clamped again.

    dy, x, dx: (size,).
    """
    return apply_backward(silu_grad, dy, x)


@device_function
def silu_grad(dy: Real, x: Real) -> Real:
    real = type(x)
    derivative = sigmoid_grad(min(max(x, real(-SATURATION)), real(SATURATION)), x) + sigmoid(x)
    return dy * derivative
