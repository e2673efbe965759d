"""Batch normalisation. A thread takes one channel for a sum, and one element for all else."""

from numba import cuda
from numpy import float64

from refnet.cuda.convert import full
from refnet.cuda.grid import Array, cover, launch, unravel_3d
from refnet.cuda.moments import (
    nan_if_infinite,
    reciprocal_root,
    row_mean,
    safe_scale,
    scaled_sum_squares,
)
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["batch_norm2d_backward", "batch_norm2d_forward"]

Statistics = tuple[Array, Array, Array]  # mean, residue and rstd
Running = tuple[Array, Array]  # the running mean and variance


def batch_norm2d_forward(
    x: DeviceArray,
    weight: DeviceArray | None,
    bias: DeviceArray | None,
    running: tuple[DeviceArray, DeviceArray],
    eps: float,
    momentum: float,
    train: bool,
) -> tuple[DeviceArray, Statistics, Running]:
    channels = x.shape[1]
    if weight is None:
        weight, bias = full((channels, 1), 1, x.dtype), full((channels, 1), 0, x.dtype)
    y = empty_like(x)
    statistics = empty_like(weight), empty_like(weight), empty_like(weight)
    blocks, threads = cover(channels)
    if train:
        before, running = running, (empty_like(weight), empty_like(weight))
        centered = empty_like(x)
        launch(batch_statistics_kernel)[blocks, threads](
            x, before, eps, momentum, centered, statistics, running
        )
    else:
        launch(running_statistics_kernel)[blocks, threads](running, eps, statistics)
    blocks, threads = cover(x.size)
    launch(batch_norm2d_forward_kernel)[blocks, threads](x, weight, bias, statistics, y)
    return y, statistics, running


@cuda.jit
def batch_statistics_kernel(
    x: Array,
    before: Running,
    eps: float,
    momentum: float,
    centered: Array,
    statistics: Statistics,
    running: Running,
) -> None:
    """One thread finds one channel's statistics, and moves the running ones towards them."""
    batch, channels, pixels = x.shape
    (mean, residue, rstd), (running_mean, running_var) = statistics, running
    c = cuda.grid(1)
    if c < channels:
        mean[c, 0] = row_mean(x[:, c])
        for i in range(batch):
            for j in range(pixels):
                centered[i, c, j] = x[i, c, j] - mean[c, 0]
        residue[c, 0] = row_mean(centered[:, c])
        for i in range(batch):
            for j in range(pixels):
                centered[i, c, j] -= residue[c, 0]
        sum_squares, scale = scaled_sum_squares(centered[:, c], eps)

        n = batch * pixels
        variance, unbiased = sum_squares / n, sum_squares / (n - 1)
        rstd[c, 0] = reciprocal_root(nan_if_infinite(variance), scale, eps)
        rstd[c, 0] = nan_if_infinite(rstd[c, 0])  # It may have been too large to store.
        old_mean, old_var = before[0][c, 0], before[1][c, 0]
        running_mean[c, 0] = (1 - momentum) * old_mean + momentum * (mean[c, 0] + residue[c, 0])
        running_var[c, 0] = (1 - momentum) * old_var + momentum * unbiased / scale / scale


@cuda.jit
def running_statistics_kernel(running: Running, eps: float, statistics: Statistics) -> None:
    """One thread takes one channel's statistics from the running ones."""
    (running_mean, running_var), (mean, residue, rstd) = running, statistics
    c = cuda.grid(1)
    if c < len(mean):
        mean[c, 0], residue[c, 0] = running_mean[c, 0], 0
        scale = safe_scale(running_var[c, 0] + eps)
        variance = running_var[c, 0] * scale * scale
        rstd[c, 0] = reciprocal_root(nan_if_infinite(variance), scale, eps)
        rstd[c, 0] = nan_if_infinite(rstd[c, 0])


@cuda.jit
def batch_norm2d_forward_kernel(
    x: Array, weight: Array, bias: Array, statistics: Statistics, y: Array
) -> None:
    """One thread computes one element of y."""
    index = cuda.grid(1)
    if index < x.size:
        i, c, j = unravel_3d(index, x.shape)
        y[i, c, j] = _x_hat(x[i, c, j], c, statistics) * weight[c, 0] + bias[c, 0]


@cuda.jit(device=True)
def _x_hat(x: float, c: int, statistics: Statistics) -> float:
    mean, residue, rstd = statistics
    return ((x - mean[c, 0]) - residue[c, 0]) * rstd[c, 0]


def batch_norm2d_backward(
    dy: DeviceArray,
    x: DeviceArray,
    weight: DeviceArray | None,
    statistics: tuple[DeviceArray, ...],
    train: bool,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    channels = x.shape[1]
    weight = full((channels, 1), 1, x.dtype) if weight is None else weight
    dx, dweight, dbias = empty_like(x), empty_like(weight), empty_like(weight)
    blocks, threads = cover(channels)
    launch(batch_norm2d_dparams_kernel)[blocks, threads](dy, x, statistics, dweight, dbias)
    blocks, threads = cover(x.size)
    launch(batch_norm2d_dx_kernel)[blocks, threads](
        dy, x, weight, statistics, dweight, dbias, train, dx
    )
    return dx, dweight, dbias


@cuda.jit
def batch_norm2d_dparams_kernel(
    dy: Array, x: Array, statistics: Statistics, dweight: Array, dbias: Array
) -> None:
    """One thread sums over one channel."""
    batch, channels, pixels = x.shape
    c = cuda.grid(1)
    if c < channels:
        sum_dy_x_hat, sum_dy = float64(0), float64(0)
        for i in range(batch):
            for j in range(pixels):
                sum_dy_x_hat += dy[i, c, j] * _x_hat(x[i, c, j], c, statistics)
                sum_dy += dy[i, c, j]
        dweight[c, 0], dbias[c, 0] = sum_dy_x_hat, sum_dy


@cuda.jit
def batch_norm2d_dx_kernel(
    dy: Array,
    x: Array,
    weight: Array,
    statistics: Statistics,
    dweight: Array,
    dbias: Array,
    train: bool,
    dx: Array,
) -> None:
    """One thread computes one element of dx."""
    _, _, rstd = statistics
    index = cuda.grid(1)
    if index < x.size:
        i, c, j = unravel_3d(index, x.shape)
        total = dy[i, c, j]
        if train:
            n = x.shape[0] * x.shape[2]
            via_mean, via_variance = dbias[c, 0] / n, dweight[c, 0] / n
            total = total - via_mean - _x_hat(x[i, c, j], c, statistics) * via_variance
        dx[i, c, j] = rstd[c, 0] * (weight[c, 0] * total)
