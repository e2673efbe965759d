"""RMS normalisation, with a thread for each row."""

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.moments import nan_if_infinite, reciprocal_root, scaled_sum_squares
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["rms_norm_backward", "rms_norm_forward"]


def rms_norm_forward(
    x: DeviceArray, weight: DeviceArray, eps: float
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    y, rrms = empty_like(x), empty((len(x), 1), x.dtype)
    blocks, threads = cover(len(x))
    launch(rms_norm_forward_kernel)[blocks, threads](x, weight, eps, y, rrms)
    return y, (rrms,)


@cuda.jit
def rms_norm_forward_kernel(x: Array, weight: Array, eps: float, y: Array, rrms: Array) -> None:
    """One thread computes one row of y, and that row's rrms."""
    rows, cols = x.shape
    i = cuda.grid(1)
    if i < rows:
        sum_squares, scale = scaled_sum_squares(x[i], eps)
        rrms[i, 0] = reciprocal_root(sum_squares / cols, scale, eps)
        rrms[i, 0] = nan_if_infinite(rrms[i, 0])  # It may have been too large to store.
        for j in range(cols):
            y[i, j] = x[i, j] * rrms[i, 0] * weight[j]


def rms_norm_backward(
    dy: DeviceArray, x: DeviceArray, weight: DeviceArray, rrms: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    rows, cols = x.shape
    dx, dweight = empty_like(x), empty_like(weight)
    blocks, threads = cover(rows)
    launch(rms_norm_dx_kernel)[blocks, threads](dy, x, weight, rrms, dx)
    blocks, threads = cover(cols)
    launch(rms_norm_dweight_kernel)[blocks, threads](dy, x, rrms, dweight)
    return dx, dweight


@cuda.jit
def rms_norm_dx_kernel(dy: Array, x: Array, weight: Array, rrms: Array, dx: Array) -> None:
    """One thread computes one row of dx."""
    rows, cols = x.shape
    i = cuda.grid(1)
    if i < rows:
        via_rrms = float64(0)
        for j in range(cols):
            x_hat, dx_hat = x[i, j] * rrms[i, 0], dy[i, j] * weight[j]
            via_rrms += dx_hat * x_hat
        via_rrms /= cols
        for j in range(cols):
            x_hat, dx_hat = x[i, j] * rrms[i, 0], dy[i, j] * weight[j]
            dx[i, j] = (dx_hat - x_hat * via_rrms) * rrms[i, 0]


@cuda.jit
def rms_norm_dweight_kernel(dy: Array, x: Array, rrms: Array, dweight: Array) -> None:
    """One thread sums one column, since every row shares a column's weight."""
    rows, cols = x.shape
    j = cuda.grid(1)
    if j < cols:
        total = float64(0)
        for i in range(rows):
            x_hat = x[i, j] * rrms[i, 0]
            total += dy[i, j] * x_hat
        dweight[j] = total
