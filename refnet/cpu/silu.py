"""The sigmoid-weighted linear unit, also called swish."""

import numpy as np

from refnet.cpu.runtime import Array
from refnet.cpu.sigmoid import sigmoid_backward, sigmoid_forward

__all__ = ["silu_backward", "silu_forward"]

FAR = 800.0  # beyond ±FAR the sigmoid is exactly 0 or 1, even in float64


def silu_forward(x: Array) -> Array:
    """y = x * sigmoid(x). Holding x above -FAR changes nothing, but keeps -inf * 0 out.

    x, y: (size,).
    """
    return sigmoid_forward(x) * np.maximum(x, -FAR)


def silu_backward(dy: Array, x: Array) -> Array:
    """dx = dy * (x * sigmoid'(x) + sigmoid(x)), by the product rule, with x held within ±FAR.

    dy, x, dx: (size,).
    """
    slope = sigmoid_backward(np.clip(x, -FAR, FAR), x) + sigmoid_forward(x)
    return dy * slope
