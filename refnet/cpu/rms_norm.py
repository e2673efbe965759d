"""Root-mean-square normalisation: layer norm without the mean and the bias."""

import numpy as np

from refnet.cpu.runtime import Array, row_sum

__all__ = ["rms_norm_backward", "rms_norm_forward"]


def rms_norm_forward(x: Array, weight: Array, eps: float) -> tuple[Array, tuple[Array]]:
    """y = x * rrms * weight, where rrms = 1 / sqrt(mean(x²) + eps).

    x, y: (rows, cols). weight: (cols,). rrms: (rows, 1).
    """
    squares = row_sum(x * x)
    rrms = 1 / np.sqrt(squares / x.shape[1] + eps)
    return x * rrms * weight, (rrms,)


def rms_norm_backward(dy: Array, x: Array, weight: Array, rrms: Array) -> tuple[Array, Array]:
    """dx = rrms * (dnormal - normal * mean(dnormal * normal)).

    `normal` is the row before the weight. An input reaches it directly, and through rrms.

    dy, x, dx: (rows, cols). weight, dweight: (cols,). rrms: (rows, 1).
    """
    cols = x.shape[1]
    normal = x * rrms
    dweight = row_sum((dy * normal)[None])
    dnormal = dy * weight
    via_rrms = row_sum(dnormal * normal) / cols
    return (dnormal - normal * via_rrms) * rrms, dweight.reshape(cols)
