"""Batch normalisation (Ioffe and Szegedy, 2015). In training it is layer norm over each channel."""

import numpy as np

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

    x, y: (batch, channels, pixels). weight and bias may both be None. All else: (channels, 1).
    """
    running_mean, running_var = running
    if train:
        n = x.shape[0] * x.shape[2]
        mean = _channel_sum(x) / n
        centered = x - mean
        residue = _channel_sum(centered) / n
        centered -= residue
        sum_squares = _channel_sum(centered * centered)
        variance = sum_squares / n
        running_mean = (1 - momentum) * running_mean + momentum * (mean + residue)
        # This one estimates the variance of all the data, so it is the unbiased one.
        running_var = (1 - momentum) * running_var + momentum * (sum_squares / (n - 1))
    else:
        mean, residue, variance = running_mean, np.zeros_like(running_mean), running_var
        centered = x - mean
    rstd = 1 / np.sqrt(variance + eps)

    y = centered
    y *= rstd if weight is None else rstd * weight
    if bias is not None:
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
    dbias, dweight = _channel_sum(dy), _channel_sum(dy * x_hat)
    scale = rstd if weight is None else rstd * weight
    if not train:
        return scale * dy, dweight, dbias

    n = x.shape[0] * x.shape[2]
    via_mean, via_variance = dbias / n, dweight / n
    return scale * (dy - via_mean - x_hat * via_variance), dweight, dbias


def _channel_sum(x: Array) -> Array:
    """The sum over the batch and the pixels, with shape (channels, 1)."""
    return row_sum(x.swapaxes(0, 1).reshape(x.shape[1], -1))
