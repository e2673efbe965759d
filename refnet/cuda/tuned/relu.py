"""The rectified linear unit.

The plain kernel's accesses are coalesced already, and its arithmetic is one comparison. What is
left to save is instructions, since each thread finds its index and checks its bounds for a single
element. Here vectorised loads and stores move 16 bytes at a time. They also widen and round 16-bit
elements in registers, for which the plain kernel needs extra launches.
"""

from refnet.cuda.language import Real, device_function
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.elementwise import apply_backward, apply_forward

__all__ = ["relu_backward", "relu_forward"]


def relu_forward(x: DeviceArray) -> DeviceArray:
    """y = max(x, 0), and NaN stays NaN.

    x, y: (size,).
    """
    return apply_forward(relu, x)


@device_function
def relu(x: Real) -> Real:
    real = type(x)
    return real(0) if x <= real(0) else x


def relu_backward(dy: DeviceArray, x: DeviceArray) -> DeviceArray:
    """dx = dy where x > 0, and 0 where x <= 0.

    dy, x, dx: (size,).
    """
    return apply_backward(relu_grad, dy, x)


@device_function
def relu_grad(dy: Real, x: Real) -> Real:
    real = type(x)
    return real(0) if x <= real(0) else dy
