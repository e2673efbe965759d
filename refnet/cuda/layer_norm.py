"""Layer normalisation, with a thread for each row."""

from numba import cuda
from numpy import float64

from refnet.cuda.convert import full
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.moments import nan_if_infinite, reciprocal_root, row_mean, scaled_sum_squares
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["layer_norm_backward", "layer_norm_forward"]


def layer_norm_forward(
    x: DeviceArray, weight: DeviceArray | None, bias: DeviceArray | None, eps: float
) -> tuple[DeviceArray, tuple[DeviceArray, ...]]:
    rows, cols = x.shape
    if weight is None:
        weight, bias = full((cols,), 1, x.dtype), full((cols,), 0, x.dtype)
    y = empty_like(x)
    mean, residue, rstd = (empty((rows, 1), x.dtype) for _ in range(3))
    blocks, threads = cover(rows)
    launch(layer_norm_forward_kernel)[blocks, threads](x, weight, bias, eps, y, mean, residue, rstd)
    return y, (mean, residue, rstd)


@cuda.jit
def layer_norm_forward_kernel(
    x: Array,
    weight: Array,
    bias: Array,
    eps: float,
    y: Array,
    mean: Array,
    residue: Array,
    rstd: Array,
) -> None:
    """One thread computes one row of y, and that row's statistics."""
    rows, cols = x.shape
    i = cuda.grid(1)
    if i < rows:
        centered = y[i]  # The thread has no room for a whole row, so it works in the output's.
        mean[i, 0] = row_mean(x[i])
        for j in range(cols):
            centered[j] = x[i, j] - mean[i, 0]
        residue[i, 0] = row_mean(centered)
        for j in range(cols):
            centered[j] -= residue[i, 0]
        sum_squares, scale = scaled_sum_squares(centered, eps)
        rstd[i, 0] = reciprocal_root(nan_if_infinite(sum_squares / cols), scale, eps)
        rstd[i, 0] = nan_if_infinite(rstd[i, 0])  # It may have been too large to store.
        for j in range(cols):
            y[i, j] = centered[j] * rstd[i, 0] * weight[j] + bias[j]


def layer_norm_backward(
    dy: DeviceArray, x: DeviceArray, weight: DeviceArray | None, statistics: tuple[DeviceArray, ...]
) -> tuple[DeviceArray, DeviceArray | None, DeviceArray | None]:
    rows, cols = x.shape
    x_hat, dx = empty_like(x), empty_like(x)
    weight_or_ones = full((cols,), 1, x.dtype) if weight is None else weight
    blocks, threads = cover(rows)
    launch(layer_norm_dx_kernel)[blocks, threads](dy, x, weight_or_ones, *statistics, x_hat, dx)
    if weight is None:
        return dx, None, None

    dweight, dbias = empty_like(weight), empty_like(weight)
    blocks, threads = cover(cols)
    launch(layer_norm_dparams_kernel)[blocks, threads](dy, x_hat, dweight, dbias)
    return dx, dweight, dbias


@cuda.jit
def layer_norm_dx_kernel(
    dy: Array,
    x: Array,
    weight: Array,
    mean: Array,
    residue: Array,
    rstd: Array,
    x_hat: Array,
    dx: Array,
) -> None:
    """One thread computes one row of x_hat and of dx."""
    rows, cols = x.shape
    i = cuda.grid(1)
    if i < rows:
        via_mean, via_variance = float64(0), float64(0)
        for j in range(cols):
            x_hat[i, j] = ((x[i, j] - mean[i, 0]) - residue[i, 0]) * rstd[i, 0]
            dx_hat = dy[i, j] * weight[j]
            via_mean += dx_hat
            via_variance += dx_hat * x_hat[i, j]
        via_mean, via_variance = via_mean / cols, via_variance / cols
        for j in range(cols):
            dx_hat = dy[i, j] * weight[j]
            dx[i, j] = rstd[i, 0] * (dx_hat - via_mean - x_hat[i, j] * via_variance)


@cuda.jit
def layer_norm_dparams_kernel(dy: Array, x_hat: Array, dweight: Array, dbias: Array) -> None:
    """One thread sums one column, since every row shares a column's weight and bias."""
    rows, cols = dy.shape
    j = cuda.grid(1)
    if j < cols:
        sum_dy_x_hat, sum_dy = float64(0), float64(0)
        for i in range(rows):
            sum_dy_x_hat += dy[i, j] * x_hat[i, j]
            sum_dy += dy[i, j]
        dweight[j], dbias[j] = sum_dy_x_hat, sum_dy
