"""The fully connected layer."""

from numba import cuda
from numpy import float64

from refnet.cuda.convert import full
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["linear_backward", "linear_forward"]


def linear_forward(x: DeviceArray, weight: DeviceArray, bias: DeviceArray | None) -> DeviceArray:
    rows, outputs = len(x), len(weight)
    bias = full((outputs,), 0, x.dtype) if bias is None else bias
    y = empty((rows, outputs), x.dtype)
    blocks, threads = cover(outputs, rows)
    launch(linear_forward_kernel)[blocks, threads](x, weight, bias, y)
    return y


@cuda.jit
def linear_forward_kernel(x: Array, weight: Array, bias: Array, y: Array) -> None:
    """One thread computes one element of y."""
    j, i = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        total = float64(bias[j])
        for k in range(x.shape[1]):
            total += x[i, k] * weight[j, k]
        y[i, j] = total


def linear_backward(
    dy: DeviceArray, x: DeviceArray, weight: DeviceArray, has_bias: bool
) -> tuple[DeviceArray, DeviceArray, DeviceArray | None]:
    (rows, inputs), outputs = x.shape, len(weight)
    dx, dweight = empty_like(x), empty_like(weight)
    blocks, threads = cover(inputs, rows)
    launch(linear_dx_kernel)[blocks, threads](dy, weight, dx)
    blocks, threads = cover(inputs, outputs)
    launch(linear_dweight_kernel)[blocks, threads](dy, x, dweight)
    if not has_bias:
        return dx, dweight, None
    dbias = empty((outputs,), x.dtype)
    blocks, threads = cover(outputs)
    launch(linear_dbias_kernel)[blocks, threads](dy, dbias)
    return dx, dweight, dbias


@cuda.jit
def linear_dx_kernel(dy: Array, weight: Array, dx: Array) -> None:
    """One thread computes one element of dx = dy @ weight."""
    k, i = cuda.grid(2)
    if i < dx.shape[0] and k < dx.shape[1]:
        total = float64(0)
        for j in range(dy.shape[1]):
            total += dy[i, j] * weight[j, k]
        dx[i, k] = total


@cuda.jit
def linear_dweight_kernel(dy: Array, x: Array, dweight: Array) -> None:
    """One thread computes one element of dweight = dy.T @ x."""
    k, j = cuda.grid(2)
    if j < dweight.shape[0] and k < dweight.shape[1]:
        total = float64(0)
        for i in range(dy.shape[0]):
            total += dy[i, j] * x[i, k]
        dweight[j, k] = total


@cuda.jit
def linear_dbias_kernel(dy: Array, dbias: Array) -> None:
    """One thread sums one column of dy."""
    j = cuda.grid(1)
    if j < len(dbias):
        total = float64(0)
        for i in range(dy.shape[0]):
            total += dy[i, j]
        dbias[j] = total
