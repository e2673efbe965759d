"""RMS normalisation (Zhang and Sennrich, 2019): layer norm without the mean and the bias."""

from refnet.cpu.moments import reciprocal_root, scaled_sum_squares
from refnet.cpu.primitives import Array, row_sum

__all__ = ["rms_norm_backward", "rms_norm_forward"]


def rms_norm_forward(x: Array, weight: Array, eps: float) -> tuple[Array, tuple[Array]]:
    """y = x * rrms * weight, where rrms = 1 / sqrt(mean(x²) + eps).

    x, y: (rows, cols). weight: (cols,). rrms: (rows, 1).
    """
    sum_squares, scale = scaled_sum_squares(x, eps)
    rrms = reciprocal_root(sum_squares / x.shape[1], scale, eps)
    return x * rrms * weight, (rrms,)


def rms_norm_backward(dy: Array, x: Array, weight: Array, rrms: Array) -> tuple[Array, Array]:
    """dx = rrms * (dx_hat - x_hat * mean(dx_hat * x_hat)).

    x_hat is the normalised row, before the weight. An input reaches it directly, and through rrms.

    dy, x, dx: (rows, cols). weight, dweight: (cols,). rrms: (rows, 1).
    """
    cols = x.shape[1]
    x_hat = x * rrms
    dweight = row_sum((dy * x_hat)[None])
    dx_hat = dy * weight
    via_rrms = row_sum(dx_hat * x_hat) / cols
    return (dx_hat - x_hat * via_rrms) * rrms, dweight.reshape(cols)
