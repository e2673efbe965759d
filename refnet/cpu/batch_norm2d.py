"""Batch normalisation (Ioffe and Szegedy, 2015). In training it is layer norm over each channel."""

import numpy as np

from refnet.cpu.moments import (
    nan_if_infinite,
    reciprocal_root,
    row_mean,
    safe_scale,
    scaled_sum_squares,
)
from refnet.cpu.primitives import Array, row_sum

__all__ = ["batch_norm2d_backward", "batch_norm2d_forward"]


def batch_norm2d_forward(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running: tuple[Array, Array],
    eps: float,
    momentum: float,
    train: bool,
) -> tuple[Array, tuple[Array, Array, Array], tuple[Array, Array]]:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, and the new running statistics.

    In training the mean and variance are the channel's own, and the running ones move towards
    them. Otherwise the running ones are used. As in layer norm, the mean is kept in two parts, so
    that a large one loses no digits: a first estimate, and the residue, which is its error.
    A running variance that has overflowed is infinite, and using it gives NaN.

    x, y: (batch, channels, pixels). weight and bias may both be None. All else: (channels, 1).
    """
    running_mean, running_var = running
    if train:
        n = x.shape[0] * x.shape[2]
        mean = row_mean(_channels(x))
        centered = x - mean
        residue = row_mean(_channels(centered))
        centered -= residue
        sum_squares, scale = scaled_sum_squares(_channels(centered), eps)
        # The running variance estimates that of all the data, so it takes the unbiased one.
        variance, unbiased = sum_squares / n, sum_squares / (n - 1)
        running_mean = (1 - momentum) * running_mean + momentum * (mean + residue)
        running_var = (1 - momentum) * running_var + momentum * unbiased / scale / scale
    else:
        mean, residue = running_mean, np.zeros_like(running_mean)
        centered = x - mean
        scale = safe_scale(running_var + eps)
        variance = running_var * scale * scale
    rstd = reciprocal_root(nan_if_infinite(variance), scale, eps)

    y = centered
    y *= rstd
    if weight is not None:
        y *= weight
        y += bias
    return y, (mean, residue, rstd), (running_mean, running_var)


def batch_norm2d_backward(
    dy: Array, x: Array, weight: Array | None, statistics: tuple[Array, ...], train: bool
) -> tuple[Array, Array, Array]:
    """dx = rstd * weight * (dy - mean(dy) - x_hat * mean(dy * x_hat)).

    The last two terms come through the channel's mean and variance, so they are there only in
    training. Their sums are also the parameters' gradients, dbias and dweight.

    dy, x, dx: (batch, channels, pixels). weight may be None. All else: (channels, 1).
    """
    mean, residue, rstd = statistics
    x_hat = ((x - mean) - residue) * rstd
    dbias, dweight = row_sum(_channels(dy)), row_sum(_channels(dy * x_hat))
    dx = dy
    if train:
        n = x.shape[0] * x.shape[2]
        via_mean, via_variance = dbias / n, dweight / n
        dx = dy - via_mean - x_hat * via_variance
    return rstd * (dx if weight is None else weight * dx), dweight, dbias


def _channels(x: Array) -> Array:
    """Each channel as one row, which runs over the batch and the pixels."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)
