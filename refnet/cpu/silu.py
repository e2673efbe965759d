"""The sigmoid-weighted linear unit (Elfwing et al., 2017), also called swish."""

import numpy as np

from refnet.cpu.primitives import Array
from refnet.cpu.sigmoid import sigmoid_backward, sigmoid_forward

__all__ = ["silu_backward", "silu_forward"]

SATURATION = 800.0  # Beyond ±SATURATION the sigmoid is exactly 0 or 1, even in float64.


def silu_forward(x: Array) -> Array:
    """y = x * sigmoid(x). Clamping x changes no finite result, but avoids -inf * 0, which is NaN.

    x, y: (size,).
    """
    return sigmoid_forward(x) * np.maximum(x, -SATURATION)


def silu_backward(dy: Array, x: Array) -> Array:
    """dx = dy * (x * sigmoid'(x) + sigmoid(x)), by the product rule, with x clamped again.

    dy, x, dx: (size,).
    """
    derivative = sigmoid_backward(np.clip(x, -SATURATION, SATURATION), x) + sigmoid_forward(x)
    return dy * derivative
