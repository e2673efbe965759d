"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

from refnet.cpu.moments import nan_if_infinite, reciprocal_root, row_mean, scaled_sum_squares
from refnet.cpu.primitives import Array, row_sum

__all__ = ["layer_norm_backward", "layer_norm_forward"]


def layer_norm_forward(
    x: Array, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, tuple[Array, ...]]:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias.

    Rounding the mean of a row like [30000, 30001, 30003] loses digits that the result needs. As in
    the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983), the mean of the centred row
    measures that error. It is called the residue, and is subtracted too.

    x, y: (rows, cols). weight, bias: (cols,), or both None. The statistics: (rows, 1).
    """
    cols = x.shape[1]
    mean = row_mean(x)
    centered = x - mean
    residue = row_mean(centered)
    centered -= residue
    sum_squares, scale = scaled_sum_squares(centered, eps)
    rstd = reciprocal_root(nan_if_infinite(sum_squares / cols), scale, eps)

    y = centered * rstd
    if weight is not None:
        y *= weight
        y += bias
    return y, (mean, residue, rstd)


def layer_norm_backward(
    dy: Array, x: Array, weight: Array | None, statistics: tuple[Array, ...]
) -> tuple[Array, Array | None, Array | None]:
    """dx = rstd * (dx_hat - mean(dx_hat) - x_hat * mean(dx_hat * x_hat)).

    x_hat is the normalised row, before the weight and bias. The three terms are the three ways in
    which an input reaches it: directly, through the mean, and through the variance.

    dy, x, dx: (rows, cols). weight, dweight, dbias: (cols,), or all None.
    """
    cols = x.shape[1]
    mean, residue, rstd = statistics
    x_hat = ((x - mean) - residue) * rstd
    dx_hat = dy if weight is None else dy * weight

    via_mean = row_sum(dx_hat) / cols
    via_variance = row_sum(dx_hat * x_hat) / cols
    dx = (dx_hat - via_mean - x_hat * via_variance) * rstd
    if weight is None:
        return dx, None, None

    dweight = row_sum((dy * x_hat)[None])
    dbias = row_sum(dy[None])
    return dx, dweight.reshape(cols), dbias.reshape(cols)
